"""A trace has an event for each item of the plan, and recording it changes nothing else."""

import re
from pathlib import Path

import pytest
import torch

import rapt
from cases import Case, Problem, over
from reference import assert_same_bits
from traces import blocks_of, counted, new_buffer, planned_items, slices_of

pytestmark = pytest.mark.filterwarnings("error:events were lost")

SPLIT = Case(q_lengths=(1, 19, 0, 4, 1), key_lengths=(9000, 2500, 7, 300, 0), group=7, causal=True)
UNSPLIT = SPLIT.but(key_lengths=(12, 16, 7, 9, 0))
LATENT = {"kv_heads": 1, "dim": 576, "v_dim": 512, "v_place": "in k"}
# Narrow slices exist only for groups that are wider.
CHANGES = {"latent": LATENT, "latent-32": LATENT | {"group": 40}, "striped": LATENT}


def draw(case: Case, backend: str) -> Problem:
    problem = Problem(case.but(**CHANGES.get(backend, {})), "cpu" if backend == "cpu" else "cuda")
    assert problem.kernel() == backend
    return problem


def verify_trace(problem: Problem, **resources):
    """Returns the plan's items."""
    plan, buffer = problem.plan(**resources), new_buffer(problem.device)
    items = planned_items(problem.describe(plan))
    for call in (lambda **trace: problem.run(plan, **trace), lambda **trace: problem.attention(**resources, **trace)):
        traced, plain = call(trace=buffer), call()
        problem.verify(traced)
        for got, want in zip(traced, plain, strict=True):
            assert_same_bits(got, want)
        assert counted(slices_of(buffer)) == items
    return items


def test_split_keys(every_backend):
    items = verify_trace(draw(SPLIT, every_backend))
    assert set(+items) == {"prefill", "reduction"} | (set() if every_backend == "latent-32" else {"decode"})


def test_a_trace_changes_no_bit_under_a_scale_of_zero(every_backend):
    problem = draw(UNSPLIT, every_backend)
    assert_same_bits(
        problem.attention(v_scale=0.0, trace=new_buffer(problem.device)).out, problem.attention(v_scale=0.0).out
    )


def test_unsplit_keys(every_backend):
    problem = draw(UNSPLIT, every_backend)
    items = verify_trace(problem, scratch=torch.empty(16, dtype=torch.uint8, device=problem.device))
    assert items["prefill"] > 0
    assert items["reduction"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("every_backend", ["prefill", "mixed"], indirect=True)
def test_tiles_from_the_queue(every_backend):
    verify_trace(draw(Case((700, 1, 900, 1), (700, 50, 900, 9), kv_heads=8, dim=64, causal=True), every_backend))


@pytest.mark.parametrize("tokens, name", [(8, "decode"), (9, "prefill")])
def test_up_to_32_rows_per_kv_head_count_as_decode(device, tokens, name):
    buffer = new_buffer(device)
    Problem(Case((tokens,), (tokens,), group=4), device).attention(trace=buffer)
    assert set(counted(slices_of(buffer))) == {name}


def test_a_buffer_that_is_used_again_holds_the_last_call(device):
    long, short, buffer = Problem(SPLIT, device), Problem(Case((1,), (9,)), device), new_buffer(device)
    long.attention(trace=buffer)
    plan = short.plan(max_sms=1)
    short.run(plan, trace=buffer)
    assert blocks_of(buffer) == 1
    assert counted(slices_of(buffer)) == planned_items(short.describe(plan))


def test_late_records_give_true_times():
    """The words are laid out by hand, as docs/tracing.md describes them."""
    second, start = 10**9, 5 * 2**32 - 1000

    def plain(time, writer, is_end):
        return time % 2**32 << 32 | writer << 12 | 1 << 2 | is_end

    def late(time, gap):
        return time % 2**32 << 32 | gap >> 30 << 4 | 2 << 2 | 3

    first = [plain(start, 0, 0), late(start + 61 * second, 61 * second), 0, 0]
    other = [late(start + 3 * second, 3 * second), plain(start + 7 * second, 1, 1)]
    other += [late(start + 12 * second, 5 * second), late(start + 3612 * second, 3600 * second)]
    words = [1 << 32 | 2, *(word for pair in zip(first, other, strict=True) for word in pair)]
    records = rapt._trace.read(torch.tensor(words, dtype=torch.uint64)).records
    times = {writer: [record for record in records if record.writer == writer] for writer in (0, 1)}
    origin = times[0][0].nanoseconds
    assert [(record.kind, record.nanoseconds - origin) for record in times[0]] == [(0, 0), (1, 61 * second)]
    assert [(record.kind, (record.nanoseconds - origin) / second) for record in times[1]] == [
        (0, 3),
        (1, 7),
        (0, 12),
        (1, 3612),
    ]


def test_a_failed_export_leaves_the_earlier_file(tmp_path, monkeypatch):
    path, buffer = tmp_path / "trace", new_buffer("cpu")
    path.write_bytes(b"earlier")
    Problem(UNSPLIT, "cpu").attention(trace=buffer)

    def interrupted(path, data, write=Path.write_bytes):
        write(path, data[:1])
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rapt.export_trace(buffer, path)
    assert path.read_bytes() == b"earlier"


def test_a_small_buffer_loses_events_with_a_warning_and_is_not_overrun(every_backend):
    problem = draw(SPLIT, every_backend)
    plan, whole = problem.plan(), new_buffer(problem.device)
    want = problem.run(plan, trace=whole)
    blocks, events, guard = blocks_of(whole), len(slices_of(whole)), 1 << 14
    for words in (1, 2, 4, blocks + 2, 2 * blocks + 1):
        memory = torch.zeros(guard + words + guard, dtype=torch.int64, device=problem.device)
        buffer = memory[guard:-guard]
        assert_same_bits(problem.run(plan, trace=buffer).out, want.out)
        assert not memory[:guard].any()
        assert not memory[-guard:].any()
        with pytest.warns(UserWarning, match=rf"too small: its size is {words}, .* 1 \+ {2 * blocks} x") as warned:
            kept = slices_of(buffer)
        assert len(kept) < events
        assert int(re.search(r"at least (\d+)", str(warned[0].message))[1]) > words
    assert kept, "the last size holds an event of every block"


def test_a_buffer_of_the_documented_size_is_just_enough(device):
    problem = Problem(SPLIT, device)
    plan = problem.plan(max_sms=1)
    items = planned_items(problem.describe(plan))
    enough, short = (new_buffer(device, 1 + 2 * items.total() - lacking) for lacking in (0, 1))
    problem.run(plan, trace=enough)
    problem.run(plan, trace=short)
    assert counted(slices_of(enough)) == items
    with pytest.warns(UserWarning, match=f"at least {len(enough)} and"):
        assert len(slices_of(short)) == items.total() - 1


BAD_BUFFERS = {
    "32-bit words": (torch.zeros(8, dtype=torch.int32), TypeError),
    "no tensor": ([0] * 8, TypeError),
    "two axes": (torch.zeros(2, 4, dtype=torch.uint64), ValueError),
    "no words": (torch.zeros(0, dtype=torch.uint64), ValueError),
}


@over(BAD_BUFFERS | {"gaps": (torch.zeros(8, dtype=torch.uint64)[::2], ValueError)}, "buffer, error")
def test_a_call_refuses_a_bad_buffer(buffer, error):
    with pytest.raises(error, match=r"^trace\b"):
        Problem(UNSPLIT, "cpu").attention(trace=buffer)


@pytest.mark.gpu
def test_the_buffer_is_on_the_calls_device():
    with pytest.raises(ValueError, match=r"^trace\b"):
        Problem(UNSPLIT, "cuda").attention(trace=new_buffer("cpu"))


@over(BAD_BUFFERS | {"no first word": (torch.tensor([0, 1]), ValueError)}, "buffer, error")
def test_the_exporter_refuses_a_bad_buffer(tmp_path, buffer, error):
    with pytest.raises(error, match=r"^buffer\b"):
        rapt.export_trace(buffer, tmp_path / "trace")
    assert not (tmp_path / "trace").exists()
