"""Plans under mode="reduce-overhead". Torch records a CUDA graph for each plan number, which the CPU can show too."""

import copy
import functools
import gc
import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rapt
from cases import Case, Problem, Result, captured, over
from compat import flashinfer_calls
from compiling import (
    SAME_SHAPES,
    SMALL,
    attend_with,
    compiled,
    graphed,
    one_trace,
    recordings,
    run_in_new_process,
    run_plan,
    run_with,
)
from compiling import fresh_compiler as fresh_compiler
from problems import assert_same_results


class NumberLog:
    """A backend that notes the dynamic sizes of each call, for each of which inductor would record a graph."""

    def __init__(self):
        self.calls = []

    def __call__(self, graph, examples):
        def run(*inputs):
            self.calls.append(tuple(value for value in inputs if isinstance(value, int)))
            return graph(*inputs)

        return run


def step_with(function, plan, problem, calls=3):
    """Torch warms up in the first call, records in the second and replays in the third."""
    for _ in range(calls):
        torch.compiler.cudagraph_mark_step_begin()
        problem.verify(run_with(function, plan, problem))


def make_plans_reusable(function, problem, **changes):
    step_with(function, problem.plan(**changes), problem)


@one_trace()
def test_a_plan_for_each_step_needs_few_numbers():
    log, problems = NumberLog(), [Problem(case, "cpu") for case in SAME_SHAPES]
    function = compiled(run_plan, log)
    for problem in problems * 4:
        plan = problem.plan(scratch=torch.empty(64, dtype=torch.uint8))  # while the last one lives
        problem.verify(problem.run(plan))
        step_with(function, plan, problem, calls=1)
    assert len(set(log.calls)) == 4  # two before a plan has died, and two that take turns


def test_plans_that_live_together_stay_apart():
    function, problems = compiled(run_plan, "eager"), [Problem(case, "cpu") for case in SAME_SHAPES]
    for _ in range(3):
        plans = [problem.plan() for problem in problems]
        plans[0] = copy.copy(plans[0])
        plans.append(problems[1].plan())
        for plan, problem in zip(plans, problems, strict=False):
            step_with(function, plan, problem, calls=1)
        del plan, plans


OTHER_SETTINGS = {
    "causal": {"causal": False},
    "window": {"window_left": 3},
    "heads": {"group": 2},
    "page size": {"page_size": 8},
    "form": {"key_form": "ragged"},
    "type": {"dtype": torch.float16},
}


@over(OTHER_SETTINGS, "changes")
def test_a_plan_with_other_settings_takes_over_none(changes):
    function, first, other = compiled(run_plan, "eager"), Problem(SMALL, "cpu"), Problem(SMALL.but(**changes), "cpu")
    for problem in (first, first, other):
        step_with(function, problem.plan(), problem, calls=1)


@pytest.mark.usefixtures("untuned")
def test_a_plan_takes_over_none_from_before_a_tuning_table():
    log, problem = NumberLog(), Problem(SMALL, "cpu")
    function = compiled(run_plan, log)
    make_plans_reusable(function, problem)
    dead, alive = problem.plan(), problem.plan()
    step_with(function, dead, problem)
    step_with(function, alive, problem)
    del dead
    rapt.load_tuning(None)
    del alive
    for _ in range(2):
        step_with(function, problem.plan(), problem)
    assert len(set(log.calls)) == 5


def test_a_refused_batch_loses_no_spare_plan():
    log, problem = NumberLog(), Problem(SMALL, "cpu")
    function = compiled(run_plan, log)
    make_plans_reusable(function, problem)
    step_with(function, problem.plan(), problem)
    with pytest.raises(ValueError, match=r"^queries"):
        problem.plan(queries=problem.queries.flip(0))
    step_with(function, problem.plan(), problem)
    assert len(set(log.calls)) == 2


def test_a_successor_does_not_inherit_an_updated_visibility():
    log, problem = NumberLog(), Problem(SMALL, "cpu")
    function = compiled(run_plan, log)
    make_plans_reusable(function, problem)
    plan = problem.plan()
    step_with(function, plan, problem)
    plan.update(problem.queries, problem.keys, causal=not SMALL.causal, window_left=1)
    del plan
    step_with(function, problem.plan(), problem)
    assert len(set(log.calls)) == 2


def test_bad_scratch_is_refused_where_plans_are_reusable():
    problem, scratch = Problem(SMALL, "cpu"), torch.empty(1 << 20, dtype=torch.uint8)
    make_plans_reusable(compiled(run_plan, "eager"), problem, scratch=scratch)
    for bad in (scratch[1:], scratch[::2]):
        with pytest.raises(ValueError, match=r"^scratch"):
            problem.plan(scratch=bad)


def test_a_plan_that_make_fx_traced_has_no_successor():
    function, problem = compiled(run_plan, "eager"), Problem(SMALL, "cpu")
    make_plans_reusable(function, problem)
    plan = problem.plan()
    step_with(function, plan, problem)
    graph = make_fx(functools.partial(run_plan, plan))(problem.q, problem.k, problem.v)
    del plan
    gc.collect()
    with pytest.raises(RuntimeError, match="no longer exists"):
        graph(problem.q, problem.k, problem.v)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["device", "host"])
@one_trace()
def test_a_graph_follows_updates_of_its_own_plan_only(place):
    function, problems = graphed(run_plan), [Problem(case.but(index_place=place), "cuda") for case in SAME_SHAPES]
    plans = [problem.plan(scratch=None) for problem in problems]
    for count, (plan, first) in enumerate(zip(plans, problems, strict=True), start=1):
        for problem in (first, *problems, first):
            problem.update(plan)
            step_with(function, plan, problem, calls=1)
        assert recordings() == count
    for plan, problem in zip(plans, problems, strict=True):
        step_with(function, plan, problem, calls=1)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["device", "host"])
@one_trace()
def test_a_plan_for_each_step_leaves_few_graphs(place):
    function, problems = graphed(run_plan), [Problem(case.but(index_place=place), "cuda") for case in SAME_SHAPES]
    for problem in problems * 4:
        plan = problem.plan()
        step_with(function, plan, problem)
    assert recordings() == 4


@pytest.mark.gpu
def test_a_plan_that_has_run_eagerly_leaves_nothing_in_the_pool_of_the_recordings():
    problem = Problem(SAME_SHAPES[0], "cuda")
    plan = problem.plan(scratch=None)
    problem.verify(problem.run(plan))
    step_with(graphed(run_plan), plan, problem)
    assert recordings() == 1


@pytest.mark.gpu
def test_the_callers_own_graph_follows_no_successor():
    function, (first, second, _) = graphed(run_plan), [Problem(case, "cuda") for case in SAME_SHAPES]
    make_plans_reusable(function, first, scratch=None)
    plan, result = first.plan(scratch=None), first.new_result()
    step_with(function, plan, first)
    graph = captured(functools.partial(first.run, plan, result))
    del plan
    step_with(function, second.plan(scratch=None), second)
    result.out.zero_()
    graph.replay()
    first.verify(result)


@pytest.mark.gpu
def test_a_successor_waits_for_a_replay_on_another_stream():
    function, (first, second, _) = graphed(run_plan), [Problem(case, "cuda") for case in SAME_SHAPES]
    make_plans_reusable(function, first, scratch=None)
    plan, stream = first.plan(scratch=None), torch.cuda.Stream()
    step_with(function, plan, first)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        torch.compiler.cudagraph_mark_step_begin()
        result = Result(*(part.clone() for part in run_with(function, plan, first)))
    del plan
    successor = second.plan(scratch=None)
    torch.cuda.synchronize()
    first.verify(result)
    step_with(function, successor, second)
    assert recordings() == 2


def verify_growing_page_list(make_function, device, is_written):
    """Page p holds the value p. At each step the request has one more page, and other ids."""
    k = torch.zeros(16, 16, 1, 64, dtype=torch.bfloat16, device=device)
    q, v = k[0, :1].clone(), k + torch.arange(16, device=device).view(16, 1, 1, 1)
    buffer = torch.zeros(8, dtype=torch.int32, device=device)
    torch._dynamo.mark_static_address(buffer)

    def batch(pages):
        indptr = torch.tensor([0, pages], dtype=torch.int32, device=device)
        return rapt.Uniform(1, 1), rapt.PageList(indptr, buffer[:pages], page_size=16)

    def step(ids):
        if is_written:
            buffer.copy_(ids)
        return plan.run(q, k, v)

    plan = rapt.Plan(*batch(1), num_q_heads=1, num_kv_heads=1, head_dim=64, dtype=q.dtype)
    function = make_function(step)
    for pages in range(1, 9):
        ids = torch.arange(pages, pages + 8, dtype=torch.int32, device=device)
        plan.update(*batch(pages))
        if not is_written:
            buffer.copy_(ids)
        torch.compiler.cudagraph_mark_step_begin()
        assert function(ids).float().unique().tolist() == [pages + (pages - 1) / 2]


@pytest.mark.parametrize("is_written", [False, True])
@one_trace()
def test_a_growing_page_list_is_no_dynamic_size(is_written):
    log = NumberLog()
    verify_growing_page_list(lambda step: compiled(step, log), "cpu", is_written)
    assert len(set(log.calls)) == 1


@pytest.mark.parametrize("is_written", [False, True])
@one_trace()
def test_a_growing_page_list_needs_one_graph(device, is_written):
    verify_growing_page_list(graphed, device, is_written)
    if device == "cuda":
        assert recordings() == 1


@one_trace()
def test_a_graph_writes_the_layer_that_it_is_given(device):
    cache = torch.zeros(3, 2, 2, 16, 1, 64, dtype=torch.bfloat16, device=device)
    layers, slots = [layer.unbind(1) for layer in cache], torch.tensor([17], device=device)
    for side in itertools.chain(*layers):
        torch._dynamo.mark_static_address(side)
    function, want = graphed(rapt.append), cache.clone()
    for step, layer in enumerate([0, 1, 2] * 3, start=1):
        k = torch.full((1, 1, 64), step, dtype=cache.dtype, device=device)
        torch.compiler.cudagraph_mark_step_begin()
        function(k, -k, *layers[layer], slots)
        want[layer, 1, :, 1] = torch.cat([k, -k])
        assert torch.equal(cache, want)
    if device == "cuda":
        assert recordings() == 3


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["device", "host"])
def test_a_graph_reads_new_index_tensors(place):
    function = graphed(rapt.attention)
    for case in SAME_SHAPES * 2:
        problem = Problem(case.but(index_place=place), "cuda")
        torch.compiler.cudagraph_mark_step_begin()
        problem.verify(attend_with(function, problem))
    if place == "device":
        assert recordings() == 1


@pytest.mark.gpu
def test_a_graph_follows_a_wrappers_plans():
    call = flashinfer_calls.decode
    wrapper = call.new("cuda")
    function = graphed(wrapper.run)
    for case in SAME_SHAPES * 2:
        problem = flashinfer_calls.draw(call, "cuda", q_lengths=(1, 1), key_lengths=case.key_lengths, seed=case.seed)
        call.plan(wrapper, problem)
        torch.compiler.cudagraph_mark_step_begin()
        flashinfer_calls.verify(problem, function(*call.operands(problem)))
    assert recordings() == 1


def first_calls_of_a_process():
    problem = Problem(Case((16,), (16,), causal=True, padding_rows=0), "cuda")
    results = []
    for function in (graphed(rapt.attention), compiled(rapt.attention, "inductor")):
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            results.append(Result(*(part.clone() for part in attend_with(function, problem))))
    assert recordings() == 1
    eager = attend_with(rapt.attention, problem)
    problem.verify(eager)
    for result in results:
        assert_same_results(result, eager)
    rapt.check()


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_in_a_graphs_memory_pool():
    run_in_new_process("import test_compile_graphs; test_compile_graphs.first_calls_of_a_process()")
