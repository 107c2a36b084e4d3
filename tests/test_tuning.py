"""What a loaded table does to calls and plans."""

import threading

import pytest
import torch

import rapt
from cases import E4M3, Case, Problem, captured, forcing, over, uneven
from rapt import _core
from reference import bits_of
from tables import LONG, NEVER, entry_for, start_python, survey, tuned_to, write_table
from traces import counted, new_buffer, planned_items, slices_of

pytestmark = pytest.mark.usefixtures("untuned")

SHAPES = {
    "decode": Case(q_lengths=(1,) * 5, key_lengths=(7000, 17, 0, 900, 2048), kv_heads=1),
    "fp8 d64": Case(q_lengths=(1, 2), key_lengths=(4000, 333), dim=64, kv_dtype=E4M3, kv_scales="head"),
    "d256 sinks": Case(q_lengths=(4, 4), key_lengths=(2500, 40), dim=256, causal=True, sinks=torch.float32),
    "mixed": Case(q_lengths=(1, 150, 1, 3), key_lengths=(2000, 1500, 70, 900), causal=True),
    "many requests": Case(q_lengths=(1,) * 299 + (40,), key_lengths=(*uneven(299, 200), 900), kv_heads=1),
    "extend": Case((70, 9), (2100, 0), (70, 9), dim=192, v_dim=128, page_size=1, causal=True, window_left=1500),
    "masked, odd dim": Case(q_lengths=(33, 2), key_lengths=(1900, 60), dim=17, mask="bits"),
    "latent": Case((1, 2), (1500, 300), kv_heads=1, group=64, dim=576, v_dim=512, v_place="in k", page_size=64),
}


def never_split(device):
    return NEVER if device == "cpu" else {"kernel": "decode", "split": "never"}


def reductions(problem, **changes):
    """Those that a call without a plan really runs."""
    buffer = new_buffer(problem.device)
    problem.attention(trace=buffer, **changes)
    return counted(slices_of(buffer))["reduction"]


@over(SHAPES)
def test_every_candidate_is_taken_and_right(case, device):
    problem = Problem(case, device)
    found = survey(problem)
    assert found.candidates
    for choice in found.candidates:
        _core.apply_choice(found.bucket, choice)
        result, plan = problem.new_result(), problem.plan()
        assert tuned_to(survey(problem, result=result).launch) == tuned_to(problem.describe(plan)) == str(choice)
        problem.verify(result)
        problem.verify(problem.run(plan))


def test_table_changes_the_items_of_calls_and_new_plans(device, tmp_path):
    problem = Problem(LONG, device)
    earlier = problem.plan()
    assert reductions(problem) > 0
    rapt.load_tuning(write_table(tmp_path / "table.json", entry_for(problem, never_split(device))))
    assert reductions(problem) == 0
    later = problem.plan()
    assert tuned_to(problem.describe(earlier)) is None

    rapt.load_tuning(None)
    assert reductions(problem) > 0
    assert tuned_to(problem.describe(later)).endswith("split never")
    assert planned_items(problem.describe(later))["reduction"] == 0
    problem.verify(problem.run(later))


def test_plan_looks_up_each_batch_and_each_run(device, tmp_path):
    long, longer = Problem(LONG, device), Problem(LONG.but(key_lengths=(9000,)), device)
    rapt.load_tuning(write_table(tmp_path / "table.json", entry_for(longer, never_split(device))))
    plan = long.plan()
    with_sinks = Problem(longer.case.but(sinks=torch.float32), device)
    for problem, is_tuned in ((long, False), (longer, True), (with_sinks, False), (long, False)):
        problem.update(plan)
        assert (planned_items(problem.describe(plan))["reduction"] == 0) == is_tuned
        problem.verify(problem.run(plan))


KEYED = Case(q_lengths=(3, 3, 3), key_lengths=(100, 100, 100), fresh_lengths=(3, 3, 3), causal=True, padding_rows=0)


def test_each_feature_and_size_has_its_own_bucket():
    changes = [
        {},
        {"dtype": torch.float16},
        {"kv_dtype": E4M3},
        {"kv_heads": 4},
        {"group": 2},
        {"dim": 64, "v_dim": 128},
        {"v_dim": 64},
        {"v_place": "in k"},
        {"page_size": 8},
        {"key_form": "ragged"},
        {"fresh_lengths": None},
        {"causal": False},
        {"mask": "bool"},
        {"mask": "bool", "mask_fresh_only": True},
        {"window_left": 0},
        {"window_left": 40},
        {"sinks": torch.float32},
        {"temperature_length": 50},
        {"q_lengths": (3, 3, 11)},
        {"key_lengths": (100, 100, 300)},
        {"q_lengths": (3, 6), "key_lengths": (100, 200), "fresh_lengths": (3, 6)},
    ]
    buckets = [str(survey(Problem(KEYED.but(**change), "cpu")).bucket) for change in changes]
    assert [change for change, bucket in zip(changes, buckets, strict=True) if buckets.count(bucket) > 1] == []


@pytest.mark.parametrize(
    "one, other",
    [
        (KEYED, KEYED.but(q_lengths=(1, 10, 5), key_lengths=(400, 1, 30), soft_cap=3.0, layout="HND")),
        (LONG.but(padding_rows=0), LONG.but(padding_rows=0, causal=True)),
    ],
    ids=["near sizes", "lone queries"],
)
def test_like_calls_share_a_bucket(one, other):
    assert str(survey(Problem(one, "cpu")).bucket) == str(survey(Problem(other, "cpu")).bucket)


def test_entry_is_for_its_number_of_workers(device, tmp_path):
    problem = Problem(LONG, device)
    entry = entry_for(problem, never_split(device), max_sms=1)
    rapt.load_tuning(write_table(tmp_path / "table.json", entry))
    assert tuned_to(survey(problem, max_sms=1).launch)
    entry["key"]["workers"] = 2
    rapt.load_tuning(write_table(tmp_path / "table.json", entry))
    assert not tuned_to(survey(problem, max_sms=1).launch)


def test_batch_invariance_ignores_tables(device, tmp_path):
    problem = Problem(LONG, device)
    before = problem.attention(batch_invariant=True)
    rapt.load_tuning(write_table(tmp_path / "table.json", entry_for(problem, never_split(device))))
    assert reductions(problem, batch_invariant=True) > 0
    for after in (problem.attention(batch_invariant=True), problem.run(problem.plan(batch_invariant=True))):
        assert torch.equal(after.out[:1], before.out[:1])


UNFIT = {
    "cpu": [{"tile_rows": 193}, {"split": "no-queue"}],
    "cuda": [
        {"kernel": "decode", "tile_rows": 48},
        {"kernel": "decode", "split": "no-queue"},
        {"kernel": "latent"},
    ],
}


def test_choice_that_does_not_fit_leaves_the_default(device, tmp_path):
    problem = Problem(LONG, device)
    usual = survey(problem).launch, problem.describe(problem.plan())
    for choice in UNFIT[device]:
        rapt.load_tuning(write_table(tmp_path / "table.json", entry_for(problem, {"kernel": "cpu"} | choice)))
        assert (survey(problem).launch, problem.describe(problem.plan())) == usual


def test_tables_change_while_other_threads_call(tmp_path):
    problem, seen, is_done = Problem(LONG, "cpu"), set(), threading.Event()
    choices = NEVER, {"kernel": "cpu", "split": "more"}
    paths = [write_table(tmp_path / choice["split"], entry_for(problem, choice)) for choice in choices]

    def keep_loading():
        while not is_done.is_set():
            for path in (*paths, None):
                rapt.load_tuning(path)

    loader = threading.Thread(target=keep_loading)
    loader.start()
    try:
        for _ in range(2000):
            result = problem.new_result()
            seen.add(tuned_to(survey(problem, result=result).launch))
            problem.verify(result)
            if len(seen) == 3:
                break
    finally:
        is_done.set()
        loader.join()
    assert seen == {None, "cpu, split never", "cpu, split more"}


SHOW_CHOICE = """
import sys
from tables import *
print(tuned_to(survey(Problem(LONG, sys.argv[1]), max_sms=1).launch))
"""


def test_variable_applies_a_table_and_warns_of_other_devices(device, tmp_path):
    entry = entry_for(Problem(LONG, device), never_split(device), max_sms=1)
    path = write_table(tmp_path / "table.json", entry, entry | {"device": "NVIDIA Z9"})
    shown, warned = start_python(SHOW_CHOICE, device, RAPT_TUNING=path).communicate()
    assert shown.endswith("split never\n")
    assert warned.count(f"RAPT_TUNING: {path}: the entries for 'NVIDIA Z9' are not applied") == 1


def test_variable_that_names_no_table_fails_the_call(tmp_path):
    _, error = start_python(SHOW_CHOICE, "cpu", RAPT_TUNING=tmp_path / "absent").communicate()
    assert f"ValueError: RAPT_TUNING: cannot read {tmp_path}/absent: No such file" in error


@pytest.mark.gpu
def test_kernel_that_cannot_serve_the_tensors_is_not_taken(tmp_path):
    aligned, unaligned = Problem(LONG, "cuda"), Problem(LONG.but(views="unaligned"), "cuda")
    rapt.load_tuning(write_table(tmp_path / "table.json", entry_for(aligned, never_split("cuda"))))
    plan = aligned.plan()
    assert str(survey(aligned).bucket) == str(survey(unaligned).bucket)
    assert survey(unaligned).launch.startswith("general")
    assert unaligned.describe(plan).startswith("general")
    unaligned.verify(unaligned.run(plan))
    with forcing("general"):
        assert survey(aligned).launch.startswith("general")


@pytest.mark.gpu
@pytest.mark.parametrize("scratch_bytes", [64 << 20, 100_000])
def test_graphs_follow_updates_on_every_tuned_schedule(hopper, scratch_bytes, tmp_path):
    """One plan meets many choices, and so has more schedules than one launch of the planner makes."""
    choices = [
        {"kernel": kernel, "split": split}
        for kernel in ("decode", "prefill", "mixed", "general")
        for split in ("never", "more")
    ]
    choices += [{"kernel": kernel, "split": "no-queue"} for kernel in ("prefill", "mixed")]
    choices += [{"kernel": "decode", "split": split} for split in ("default", "less")]
    base = Case(q_lengths=(1, 40, 2), key_lengths=(1500, 700, 30), causal=True)
    sizes = [(rows, keys) for rows in (2, 50, 150, 300) for keys in (600, 1500, 3500)]
    problems = [Problem(base.but(padding_rows=rows, key_lengths=(keys, 40, 30)), "cuda") for rows, keys in sizes]
    rapt.load_tuning(write_table(tmp_path / "table.json", *map(entry_for, problems, choices)))
    plan = problems[0].plan(scratch=torch.empty(scratch_bytes, dtype=torch.uint8, device="cuda"))

    for problem, choice in zip(problems, choices, strict=True):
        problem.update(plan)
        assert tuned_to(problem.describe(plan)).startswith(choice["kernel"])
        result = problem.new_result()
        graph = captured(lambda problem=problem, result=result: problem.run(plan, result))
        graph.replay()
        problem.verify(result)

        # The first request alone is a batch that no entry is for.
        keys = problem.keys
        plan.update(problem.queries[:2], rapt.PageList(keys.indptr[:2], keys.indices, keys.lengths[:1], keys.page_size))
        for part in result:
            bits_of(part).fill_(-1)
        graph.replay()
        problem.verify(result, dropped=(1, 2))
