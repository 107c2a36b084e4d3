"""Batches, shapes and numbers on which attention kernels have gone quietly wrong, along every route."""

import faulthandler
import math
import sys

import pytest
import torch

import rapt
from cases import E4M3, Case, Problem, Result, poisoned
from problems import Crafted, assert_same_results, cache_tensors, replace_cache
from rapt._reference import row_errors
from rapt.compat import flashinfer
from reference import assert_rows_close, bits_of
from routes import DOORS, KERNELS, PLANS, ROUTES, along, cases_along, taking

BASE = Case(q_lengths=(1,), key_lengths=(1000,), causal=True)


def decodes(*key_lengths: int, **changes) -> Case:
    return BASE.but(q_lengths=(1,) * len(key_lengths), key_lengths=key_lengths, **changes)


@cases_along(
    ROUTES,
    {
        "keys between none": decodes(0, 17, 0),
        "no keys": decodes(0),
        "no keys, not causal": decodes(0, causal=False),
        "no requests": decodes(padding_rows=0),
        "no query rows": BASE.but(q_lengths=(0,), key_lengths=(20,), padding_rows=0),
        "more queries than keys": BASE.but(q_lengths=(34,), key_lengths=(1,), page_size=1),
        "no keys beside split ones": decodes(0, 8192, kv_heads=1),
        "padding requests": BASE.but(q_lengths=(3, 2, 0, 1, 1, 0), key_lengths=(700, 40, 0, 0, 0, 0)),
    },
)
def test_empty_requests_and_batches(route, case):
    problem = route.draw(case)
    problem.verify(route.call(problem))


@cases_along(ROUTES, {"16 requests": decodes(*(0,) * 16)})
def test_a_cache_of_no_pages(route, case):
    problem = route.draw(case)
    replace_cache(problem, {name: tensor[:0] for name, tensor in cache_tensors(problem).items()})
    problem.verify(route.call(problem))


def test_two_empty_states_merge_into_an_empty_one(device):
    out, lse = torch.zeros(3, 4, 64, dtype=torch.bfloat16, device=device), torch.full((3, 4), -math.inf, device=device)
    stacks = (torch.stack([part, part], dim=1) for part in (out, lse))
    for merged in (
        rapt.merge([(out, lse)] * 2),
        flashinfer.merge_state(out, lse, out, lse),
        flashinfer.merge_states(*stacks),
    ):
        assert torch.equal(merged[0], out) and torch.equal(merged[1], lse)


@cases_along(
    KERNELS + DOORS,
    {
        "bfloat16": decodes(2, page_size=1),
        "float16": decodes(2, page_size=1, dtype=torch.float16),
        "split": decodes(3000),
    },
)
def test_very_negative_logits_are_not_taken_for_hidden(route, case):
    levels = {"q": 64, "k": -64, "v": 1}
    problem = route.draw(case, Crafted, craft=lambda name, values, _: values.fill_(levels[name[-1]]))
    result = route.call(problem)
    problem.verify(result)
    assert problem.expected.lse.max() < -46_000


@cases_along(
    ROUTES,
    {
        "FP8 scales": decodes(300, kv_dtype=E4M3, kv_scales="float"),
        "FP8 scales, one key": decodes(1, kv_dtype=E4M3, kv_scales="float"),
        "a sink beside one key": decodes(1, sinks=torch.float32),
    },
)
def test_scales_and_sinks_apply_once(route, case):
    problem = route.draw(case)
    problem.verify(route.call(problem))


@cases_along(KERNELS + DOORS, {"10 heads": decodes(700, 3, group=5, kv_dtype=E4M3, sinks=torch.float32)})
def test_nothing_is_read_beyond_the_sinks(route, case):
    """Tiles have more rows than there are heads. The sinks alone in their memory are for compute-sanitizer."""
    problem = route.draw(case)
    sinks, nan = problem.run_options["sinks"], poisoned((64,), torch.float32, route.device)
    for placed in (sinks.contiguous(), torch.cat([nan, sinks, nan])[64:-64]):
        problem.run_options["sinks"] = placed
        problem.verify(route.call(problem))


@cases_along(ROUTES, {"257 after 5": BASE.but(q_lengths=(257,), key_lengths=(262,), group=2, mask="bool")})
def test_a_mask_shows_keys_that_causal_would_hide(route, case):
    problem = route.draw(case.but(key_lengths=(5,)) if route.fit(case).fresh_lengths else case)
    problem.batch_options["mask"].data.fill_(True)
    Problem(problem.case.but(mask=None, causal=False), route.device).verify(route.call(problem))


@cases_along(
    DOORS,
    {f"{kv * group}/{kv}": decodes(300, kv_heads=kv, group=group) for kv, group in [(4, 7), (8, 5), (4, 16), (1, 64)]},
)
def test_groups_that_fill_no_tile(route, case):
    problem = route.draw(case)
    problem.verify(route.call(problem))


@cases_along(
    [route for route in KERNELS + DOORS if not route.is_mla],
    {
        "224": BASE.but(q_lengths=(17,), key_lengths=(17,), kv_heads=8, group=2, dim=224),
        "512": BASE.but(q_lengths=(17,), key_lengths=(17,), kv_heads=4, group=2, dim=512),
        "512, one query": decodes(17, kv_heads=4, group=2, dim=512),
    },
)
def test_unusual_head_sizes(route, case):
    problem = route.draw(case)
    problem.verify(route.call(problem))


@along(route for route in KERNELS + DOORS if route.fit(BASE).slot_axis and route.fit(BASE).key_form != "ragged")
def test_unusual_page_sizes(route):
    for page_size in (1, 3, 64, 256, 480, 784):
        problem = route.draw(BASE.but(page_size=page_size))
        problem.verify(route.call(problem))


@cases_along(KERNELS + DOORS, {"pages of 128": decodes(32, 64, 96, 48, dim=64, page_size=128)})
def test_unused_slots_do_not_change_a_bit(route, case):
    problem = route.draw(case)
    with_nan = route.call(problem)
    problem.verify(with_nan)
    for tensor in cache_tensors(problem).values():
        tensor.nan_to_num_(0)
    assert_same_results(route.call(problem), with_nan)


@cases_along(PLANS + DOORS, {"17 keys": BASE.but(q_lengths=(17,), key_lengths=(17,), page_size=1)})
def test_calls_on_nan_never_show_in_the_next(route, case):
    """The call on NaN fills whole tiles, of which the next one uses a corner."""
    clean, dirty, call = route.draw(case), route.draw(case.but(key_lengths=(512,))), route.open()
    for tensor in cache_tensors(dirty).values():
        bits_of(tensor).fill_(-1)
    first = call(clean)
    clean.verify(first)
    assert call(dirty).out[:17].isnan().all()
    repeats = [(call(dirty), call(clean))[1].out for _ in range(100 if route.device == "cuda" else 3)]
    assert (bits_of(torch.stack(repeats)) == bits_of(first.out)).all()


@along(KERNELS)
def test_a_prefix_and_a_suffix_merge_into_the_whole(route):
    problem = route.draw(BASE.but(q_lengths=(4,), key_lengths=(3072 + 64,), padding_rows=0))
    parts = [problem.attention(**{bound: problem.index([3072])}) for bound in ("end_keys", "first_keys")]
    problem.verify(Result(*rapt.merge(parts)))


@pytest.mark.parametrize("queries", [1, 128])
@along(taking(BASE.but(kv_dtype=E4M3), KERNELS))
def test_sums_over_an_fp8_cache_do_not_drift(route, queries):
    """With Q = 0 the output is the mean of V, and stays so however often the same pages are listed."""

    def craft(name, values, _):
        return values.zero_() if name == "q" else values.uniform_(0.5, 1.5)

    case = BASE.but(q_lengths=(queries,), key_lengths=(1024,), kv_heads=1, group=1, kv_dtype=E4M3, key_form="table")
    problem = route.draw(case.but(causal=False, padding_rows=0), Crafted, craft=craft)
    long = rapt.BlockTable(problem.keys.table[:, :64].repeat(1, 128), problem.keys.lengths * 128, 16)
    short_error = row_errors(problem.attention().out, problem.expected.out).max()
    too_small_to_split = torch.empty(16, dtype=torch.uint8, device=route.device)
    for scratch in (None, too_small_to_split) if route.device == "cuda" else (None,):
        out = problem.attention(keys=long, scratch=scratch).out
        assert_rows_close(out, problem.expected.out, case.dtype)
        assert row_errors(out, problem.expected.out).max() <= 1.5 * short_error


WINDOWED = BASE.but(q_lengths=(257,), kv_heads=8, kv_dtype=E4M3, window_left=128, sampled_queries=16)


@along(taking(WINDOWED, KERNELS + DOORS))
def test_windows_that_skip_whole_steps_of_fp8_do_not_hang(route):
    """Nothing in the process can stop a kernel that hangs, so the time-out ends the process."""
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    try:
        for length in (257, 512, 1024) if route.device == "cuda" else (257,):
            problem = route.draw(WINDOWED.but(q_lengths=(length,), key_lengths=(length,)))
            problem.verify(route.call(problem))
    finally:
        faulthandler.cancel_dump_traceback_later()
