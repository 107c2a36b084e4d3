"""What only a GPU has: graphs, streams, kernels that overlap, and very large caches."""

import itertools
import subprocess
import sys

import pytest
import torch

import rapt
from cases import Case, Problem, captured, over, uneven
from reference import assert_same_bits, bits_of
from routes import GPU_KERNELS, along
from staging import Stage, occupy_stream, verify_on_streams

pytestmark = pytest.mark.gpu

BASE = Case(causal=True)
STEPS = [
    BASE.but(q_lengths=(1, 1, 1, 1), key_lengths=(16, 3, 40, 9)),
    BASE.but(q_lengths=(1, 4, 0, 2), key_lengths=(4096, 7, 0, 900), seed=1),
    BASE.but(q_lengths=(1, 1, 1, 0), key_lengths=(0, 2500, 33, 0), seed=2),
]
CROWDED_STEPS = [BASE.but(q_lengths=(1, 0, 0) * 100, key_lengths=uneven(300, 900, seed), seed=seed) for seed in (0, 1)]

few_and_many = pytest.mark.parametrize("steps", [STEPS, CROWDED_STEPS], ids=["4 requests", "300 requests"])


@few_and_many
def test_a_graph_of_update_and_run(kernel, steps):
    stage = Stage(steps)
    plan, result = stage.fixed.plan(), stage.fixed.new_result()

    def step():
        stage.fixed.update(plan)
        stage.fixed.run(plan, result)

    stage.verify_replays(captured(step), result)


@pytest.mark.parametrize("place", ["device", "host"])
def test_a_graph_of_run_follows_eager_updates_to_other_tensors_and_more_requests(kernel, place):
    stage = Stage([*STEPS, CROWDED_STEPS[0]])
    batches = [Problem(problem.case.but(index_place=place), "cuda") for problem in stage.problems]
    plan, result = batches[0].plan(), stage.fixed.new_result()
    graph = captured(lambda: stage.fixed.run(plan, result))
    stage.verify_replays(graph, result, before_replay=lambda step: batches[step].update(plan))


def test_a_graph_of_run_follows_a_new_visibility(kernel):
    problem = Problem(Case(), "cuda")
    plan, result = problem.plan(causal=True, window_left=3), problem.new_result()
    graph = captured(lambda: problem.run(plan, result))
    plan.update(problem.queries, problem.keys, causal=False, window_left=-1)
    graph.replay()
    problem.verify(result)


def test_a_graph_does_not_read_beyond_its_scales_when_the_batch_grows():
    stage = Stage([STEPS[0], CROWDED_STEPS[0]])
    plan, scales = stage.problems[0].plan(), torch.ones(4, 2, device="cuda")
    graph = captured(lambda: stage.fixed.run(plan, k_scale=scales))
    stage.load(1)
    stage.problems[1].update(plan)
    graph.replay()
    with pytest.raises(ValueError, match="k_scale"):
        rapt.check()


def test_index_tensors_on_the_host_cannot_be_captured():
    problem = Problem(STEPS[0].but(index_place="host"), "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="keys"):
        problem.attention()


@few_and_many
def test_a_graph_of_attention(kernel, steps):
    stage = Stage(steps)
    result = stage.fixed.new_result()
    stage.verify_replays(captured(lambda: stage.fixed.attention(result, scratch=None)), result)


def test_a_fault_in_a_graph_is_reported_and_the_graph_lives_on():
    stage = Stage(STEPS)
    result = stage.fixed.new_result()
    graph = captured(lambda: stage.fixed.attention(result, scratch=None))
    stage.fixed.keys.indices[0] = -1
    graph.replay()
    with pytest.raises(ValueError, match="page id -1"):
        rapt.check()
    stage.problems[0].verify(result, faulty=[0])
    stage.verify_replays(graph, result)


def verify_calls_right_after_writes(route, steps, writer: str, call: str) -> None:
    stage = Stage([route.fit(case) for case in steps])
    plan, results = stage.fixed.plan(), [stage.fixed.new_result() for _ in steps]
    scratch = stage.fixed.new_scratch()
    buffer, *images = (memory.view(torch.bfloat16).view(-1, 2, 1, 128) for memory in (stage.buffer, *stage.images))
    slots = torch.arange(len(buffer), device="cuda")

    def all_steps():
        for step, result in enumerate(results):
            if writer == "append":
                rapt.append(*images[step].unbind(1), buffer, None, slots)
            else:
                stage.load(step)
            if call == "update and run":
                stage.fixed.update(plan)
            if call == "attention":
                stage.fixed.attention(result, scratch=scratch)
            else:
                stage.fixed.run(plan, result)

    graph = captured(all_steps)
    graph.replay()
    for problem, result in zip(stage.problems, results, strict=True):
        problem.verify(result)
    first = torch.cat([result.out for result in results])
    differs = torch.zeros_like(first, dtype=torch.bool)
    for _ in range(1000 // len(steps)):
        graph.replay()
        differs |= bits_of(torch.cat([result.out for result in results])) != bits_of(first)
    assert not differs.any()


@pytest.mark.parametrize("call", ["attention", "update and run"])
@pytest.mark.parametrize("writer", ["torch", "append"])
@along(GPU_KERNELS)
def test_the_previous_kernel_may_write_every_input(route, writer, call):
    """Kernels are launched before the previous one has ended, and must trust nothing that they read until it has."""
    verify_calls_right_after_writes(route, STEPS, writer, call)


@pytest.mark.parametrize("call", ["attention", "run"])
@along(GPU_KERNELS)
def test_the_previous_kernel_may_move_the_pages_of_the_same_lengths(route, call):
    """The plan still holds, and what was prefetched is of other pages."""
    verify_calls_right_after_writes(route, [STEPS[1].but(seed=seed) for seed in range(3)], "append", call)


def test_one_run_may_write_the_queries_of_the_next(kernel):
    problem = Problem(Case(key_lengths=(3000, 2, 3, 5), padding_rows=0), "cuda")
    plan, layers = problem.plan(), [problem.q, *(problem.new_result().out for _ in range(8))]

    def all_layers():
        for q, out in itertools.pairwise(layers):
            plan.run(q, problem.k, problem.v, out=out)

    captured(all_layers).replay()
    for q, out in itertools.pairwise(layers):
        torch.cuda.synchronize()
        assert not out.isnan().any()
        assert_same_bits(out, plan.run(q, problem.k, problem.v))


@few_and_many
def test_nothing_synchronises(steps):
    problem = Problem(steps[1], "cuda")

    def every_call():
        plan = problem.plan(scratch=None)
        problem.update(plan)
        return problem.run(plan), problem.attention(scratch=None)

    every_call()  # CUDA loads a kernel at its first launch, and that synchronises
    busy = occupy_stream()
    results = every_call()
    assert not busy.query()
    for result in results:
        problem.verify(result)


@pytest.mark.parametrize("place", ["device", "host"])
def test_updates_and_runs_queue_up_in_order(place):
    problems = [Problem(case.but(index_place=place), "cuda") for case in STEPS]
    plan, results = problems[0].plan(), [problem.new_result() for problem in problems]
    problems[0].run(plan)
    occupy_stream()
    for problem, result in zip(problems, results, strict=True):
        problem.update(plan)
        problem.run(plan, result)
        problem.keys.lengths.zero_()  # as a server reuses its buffers
    for problem, result in zip(problems, results, strict=True):
        problem.verify(result)


def test_calls_run_on_the_current_stream():
    stage, side = Stage(STEPS), torch.cuda.Stream()
    plan = stage.fixed.plan()
    stage.fixed.run(plan)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        occupy_stream()
        stage.load(1)
        stage.fixed.update(plan)
        results = stage.fixed.run(plan), stage.fixed.attention()
    side.synchronize()
    for result in results:
        stage.problems[1].verify(result)


@over({"split keys": STEPS[1:], "queued tiles": [Case((n,) * 9, (n,) * 9, kv_heads=8) for n in (130, 170)]}, "cases")
def test_calls_on_two_streams_do_not_disturb_each_other(kernel, cases):
    verify_on_streams([Problem(case, "cuda") for case in cases], [torch.cuda.Stream() for _ in cases])


def test_a_cache_beyond_32_bit_offsets(kernel):
    problem = Problem(STEPS[1].but(v_place="combined", key_form="last page"), "cuda")
    pages, _, page_size, *_ = problem.k.shape
    first_page = 2**32 // problem.k.stride(0) - pages // 2  # the pages straddle element 2^32
    cache = problem.k.new_empty(first_page + pages, *problem.k.shape[1:])
    k, v = (side.flatten(0, 1) for side in problem.k.unbind(1))
    rapt.append(k, v, cache, None, torch.arange(len(k), device="cuda") + first_page * page_size)
    assert_same_bits(cache[first_page:], problem.k)
    problem.keys.indices[:-1] += first_page
    problem.verify(problem.attention(k=cache))


# Without a plan, nothing that one call has worked out may serve a later one whose batch differs.
REPEATED = Case(q_lengths=(2, 2, 1, 40), key_lengths=(1500,) * 4, key_form="table")
REPEATED_MLA = REPEATED.but(kv_heads=1, group=16, dim=576, v_dim=512, v_place="in k")
repeated_on_each_kernel = pytest.mark.parametrize(
    "kernel, case",
    [("prefill", REPEATED), ("latent", REPEATED_MLA), ("striped", REPEATED_MLA), ("general", REPEATED)],
    indirect=["kernel"],
    ids=["prefill", "latent", "striped", "general"],
)


def verify_repeats(problem, expected, **changes):
    for result in [problem.attention(scratch=None, **changes) for _ in range(3)]:
        expected.verify(result)


@repeated_on_each_kernel
def test_repeated_calls_follow_lengths_that_change_in_place(kernel, case):
    """Where positions do not matter, a shorter request is one whose last keys are hidden."""
    problem = Problem(case, "cuda")
    first, longer, swapped = (1400, 30, 700, 900), (1400, 30, 701, 900), (30, 1400, 700, 900)
    for lengths in (first, longer, first, swapped, first, (0, 1500, 1, 64), swapped):
        problem.keys.lengths.copy_(problem.index(lengths))
        verify_repeats(problem, Problem(case.but(end_keys=lengths), "cuda"))


@repeated_on_each_kernel
def test_repeated_calls_follow_scalar_arguments(kernel, case):
    problem = Problem(case, "cuda")
    for change in ({}, {"window_left": 99}, {"window_left": 900}, {"causal": True}, {"window_right": 1}, {}):
        verify_repeats(problem, Problem(case.but(**change), "cuda"), **change)
    for max_sms in (7, 8, None):
        verify_repeats(problem, problem, max_sms=max_sms)


@repeated_on_each_kernel
def test_every_repeat_reports_a_faulty_first_request(kernel, case):
    problem = Problem(case, "cuda")
    verify_repeats(problem, problem)
    for entries, message in (
        (problem.keys.lengths, "keys.lengths: .* request 0"),
        (problem.keys.table[0], "request 0"),
    ):
        sound, entries[0] = int(entries[0]), -1
        for _ in range(3):
            result = problem.attention(scratch=None)
            with pytest.raises(ValueError, match=message):
                rapt.check()
            problem.verify(result, faulty=[0])
        entries[0] = sound
        verify_repeats(problem, problem)


BROKEN_CAPTURE = """
import contextlib, torch, rapt
q, out = torch.zeros(2, 4, 2, 64, dtype=torch.bfloat16, device="cuda")
rapt.attention(q, q, q, out=out)
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    with contextlib.suppress(RuntimeError):
        torch.cuda.current_stream().synchronize()
    rapt.attention(q, q, q, out=out)
"""


def test_a_capture_that_something_else_has_broken_is_named():
    """In a process of its own, since torch does not recover from one."""
    run = subprocess.run([sys.executable, "-c", BROKEN_CAPTURE], capture_output=True, text=True, check=False)
    assert "joining the stream's capture: operation failed due to a previous error during capture" in run.stderr
