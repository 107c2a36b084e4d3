"""What one call leaves for the next, and what else the GPU is doing meanwhile, along every route."""

import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode

import doors
import rapt
from cases import E4M3, Case, Problem, Result, captured, is_poisoned, offsets_of, poisoned, uneven
from problems import Crafted, Tiled, assert_same_results, cache_tensors, key_indices, replace_cache
from rapt.compat import flashinfer
from reference import bits_of
from routes import DOORS, KERNELS, PLANS, ROUTES, Route, along, cases_along, on_gpu, taking
from staging import occupy_stream
from traces import planned_items

BASE = Case(q_lengths=(1, 1), key_lengths=(4096, 7), causal=True)
DRAFTS = BASE.but(q_lengths=(4,) * 8, key_lengths=(900, 4, 33, 16, 2500, 70, 5, 129))
GPU_ROUTES = on_gpu(ROUTES)


@cases_along(ROUTES, {"one request": BASE.but(q_lengths=(1,), key_lengths=(600,))})
def test_options_of_one_call_do_not_reach_the_next(route, case):
    call = route.open()
    for change in ({}, {"scale": 3 * 128**-0.5}, {"mask": "bool"}, {"sinks": torch.float32}, {}):
        if route.fit(case.but(**change)):
            problem = route.draw(case.but(**change))
            problem.verify(call(problem))


@pytest.mark.parametrize("place", ["device", "host"])
@along(on_gpu(taking(BASE, PLANS + DOORS)))
def test_a_second_plan_does_not_overtake_the_first_run(route, place):
    cases = (BASE.but(q_lengths=(1,), key_lengths=(16,)), BASE)
    problems, call = [route.draw(case.but(index_place=place)) for case in cases], route.open()
    call(problems[1])  # CUDA loads a kernel at its first launch, and that synchronises
    call(problems[0])
    occupy_stream()
    for problem, result in zip(problems, [call(problem) for problem in problems], strict=True):
        problem.verify(result)


def some_batch(route: Route) -> Case:
    return next(case for case in (DRAFTS, BASE, BASE.but(q_lengths=(1,), key_lengths=(900,))) if route.fit(case))


@along(GPU_ROUTES)
def test_a_call_queues_on_the_current_stream_and_returns_at_once(route):
    problem, call, side = route.draw(some_batch(route)), route.open(), torch.cuda.Stream()
    q = problem.q.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(2):  # the first call plans, and the second updates
            call(problem)
        problem.q.fill_(torch.nan)
        side.synchronize()
        busy = occupy_stream()
        problem.q.copy_(q)
        result = call(problem)
        assert not busy.query()
    side.synchronize()
    problem.verify(result)


@along(on_gpu(DOORS))
def test_a_door_can_be_captured_with_its_planning(route):
    problem, call, results = route.draw(some_batch(route)), route.open(), []
    call(problem)
    graph = captured(lambda: results.append(call(problem)))
    graph.replay()
    problem.verify(results[0])


def packed(problem: Problem) -> torch.Tensor:
    """Moves Q, the cache and its indices into one tensor, which has the shape of a cache for `rapt.append`."""
    cache, indices = cache_tensors(problem), key_indices(problem)
    tensors = [problem.q, problem.run_options.get("q_tail", problem.q[:0]), *cache.values(), *indices.values()]
    offsets = offsets_of([-(-tensor.nbytes // 512) * 512 for tensor in tensors])
    memory = poisoned((offsets[-1],), torch.uint8, problem.device)
    views = (
        memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for offset, tensor in zip(offsets, tensors, strict=False)
    )
    problem.q, q_tail = next(views), next(views)
    problem.run_options |= {"q_tail": q_tail} if len(q_tail) else {}
    replace_cache(problem, {name: next(views) for name in cache})
    for name in indices:
        setattr(problem.keys, name, next(views))
    return memory.view(torch.bfloat16).view(-1, 2, 1, 128)


@along(on_gpu(taking(BASE, DOORS)))
def test_the_kernel_before_a_door_may_write_its_inputs(route):
    def negate(name, values, _):
        return name.startswith("fresh") or values.neg_()

    swapped = BASE.but(key_lengths=BASE.key_lengths[::-1])
    fixed, problems = route.draw(BASE), [route.draw(BASE), route.draw(swapped, Crafted, craft=negate)]
    memory, images = packed(fixed), [packed(problem) for problem in problems]
    slots, call, results = torch.arange(len(memory), device=route.device), route.open(), []
    call(fixed)
    buffers = [fixed.new_result() for _ in images]  # kept, as the graph writes an LSE that a door may not return
    fixed.new_result = buffers.copy().pop  # filling one would be a kernel in between

    def both_steps():
        for image in images:
            rapt.append(*image.unbind(1), memory, None, slots)
            results.append(call(fixed))

    graph = captured(both_steps)
    graph.replay()
    for problem, result in zip(problems, results, strict=True):
        problem.verify(result)
    first = torch.cat([result.out for result in results])
    differs = torch.zeros_like(first, dtype=torch.bool)
    for _ in range(500):
        graph.replay()
        differs |= bits_of(torch.cat([result.out for result in results])) != bits_of(first)
    assert not differs.any()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@along(GPU_ROUTES)
def test_tensors_on_a_gpu_that_is_not_current(route):
    problem = Problem(route.fit(some_batch(route)), "cuda:1")
    with torch.cuda.device(0):
        problem.verify(route.call(problem))
        assert torch.cuda.current_device() == 0
        problem.k = problem.k.to("cuda:0")
        with pytest.raises(ValueError, match=r"^k\b"):
            route.call(problem)


class GarbageInNewTensors(TorchFunctionMode):
    """A plan takes its memory from `torch.empty`."""

    tensors = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.empty:
            bits_of(result).fill_(-1)
            self.tensors += 1
        return result


@cases_along(on_gpu(PLANS), {"unsplit": BASE.but(key_lengths=(30, 7), group=8), "split": BASE.but(group=8)})
def test_a_plan_in_memory_that_held_garbage(route, case):
    """Most blocks have no work, and must find that in the plan."""
    problem = route.draw(case)
    with GarbageInNewTensors() as garbage:
        plan = problem.plan(scratch=None)
    assert garbage.tensors > 0
    result = problem.new_result()
    captured(lambda: problem.run(plan, result)).replay()
    problem.verify(result)


@along(Route(doors.DECODE, kernel) for kernel in ("cpu", "default", "decode", "prefill", "general"))
def test_a_large_batch_in_graph_mode_stays_within_a_small_workspace(route):
    case = Case((1,) * 8, (3072, 1, 300, 17, 64, 900, 5, 129), kv_heads=4, group=16, dim=256, kv_dtype=E4M3)
    problem = route.draw(case.but(causal=True), Tiled, times=66)
    pages = (problem.keys.indptr, problem.keys.indices, problem.keys.last_page_lengths)
    memory = poisoned((64 << 20,), torch.uint8, route.device)
    for size in (4096, 2 << 20):
        buffers = (poisoned(tensor.shape, tensor.dtype, route.device) for tensor in pages)
        wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(memory[:size], *buffers)
        wrapper.plan(*pages, 64, 4, 256, 16, q_data_type=case.dtype, kv_data_type=E4M3)
        out = problem.new_result().out
        run = functools.partial(wrapper.run, problem.q, (problem.k, problem.v), out=out)
        replay = captured(run).replay if route.device == "cuda" else run
        replay()
        problem.verify(Result(out, None))
        assert is_poisoned(memory[size:])


@along(on_gpu(PLANS))
def test_a_thousand_runs_over_split_keys_give_the_same_bits(route):
    case = BASE.but(q_lengths=(1,) * 256, key_lengths=(*uneven(252, 100), 20_000, 1500, 3000, 700), kv_heads=8)
    problem = route.draw(case)
    plan, result = problem.plan(), problem.new_result()
    assert planned_items(problem.describe(plan))["reduction"] > 0
    first = problem.run(plan)
    problem.verify(first)
    differences = [torch.zeros_like(part, dtype=torch.bool) for part in first]
    for _ in range(1000):
        for differs, got, want in zip(differences, problem.run(plan, result), first, strict=True):
            differs |= bits_of(got) != bits_of(want)
    assert not any(differs.any() for differs in differences)


@cases_along(KERNELS, {"split decode": BASE, "mixed": BASE.but(q_lengths=(1, 70, 2), key_lengths=(3000, 500, 9))})
def test_every_kernel_finishes_on_few_sms(route, case):
    problem = route.draw(case)
    for max_sms in (2 if route.kernel == "mixed" else 1, 8, 131):  # each of its programs needs an SM
        problem.verify(problem.attention(max_sms=max_sms))
        problem.verify(problem.run(problem.plan(max_sms=max_sms)))


@along(on_gpu(PLANS))
def test_every_kernel_finishes_while_another_stream_fills_the_gpu(route):
    problem = route.draw(BASE.but(q_lengths=(1, 70, 2), key_lengths=(9000, 500, 9)))
    plan, matrix, side = problem.plan(), problem.q.new_ones(4096, 4096), torch.cuda.Stream()
    alone, product = problem.run(plan), matrix @ matrix
    problem.verify(alone)
    with torch.cuda.stream(side):
        for _ in range(100):
            torch.matmul(matrix, matrix, out=product)
    results = [problem.run(plan) for _ in range(5)]
    torch.cuda.synchronize()
    for result in results:
        assert_same_results(result, alone)
