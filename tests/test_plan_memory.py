"""A plan's memory and the tensors that it keeps live as long as anything may read them, and no longer."""

import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

import rapt
from cases import Case, Problem, captured, over, poisoned
from routes import PLANS, along
from staging import occupy_stream

BASE = Case(q_lengths=(1, 1, 1, 1), key_lengths=(900, 40, 300, 700), causal=True)
MANY = Case(q_lengths=(1,) * 600, key_lengths=(20,) * 600, q_form="uniform", key_form="table", causal=True)


def litter(device, *sizes):
    """Tensors of all ones, which take whatever memory of these sizes has been freed."""
    return [poisoned((size,), torch.uint8, device) for size in sizes for _ in range(8)]


def grow(tensor):
    address, size = tensor.data_ptr(), tensor.nbytes
    tensor.resize_(len(tensor) + 100_000, *tensor.shape[1:])
    assert tensor.data_ptr() != address
    return litter(tensor.device, size)


def replace(tensor):
    size = tensor.nbytes
    tensor.set_(tensor.clone())
    return litter(tensor.device, size)


@over({"resize_": grow, "set_": replace}, "move")
@along(PLANS)
def test_page_ids_and_masks_may_move(route, move):
    problem = route.draw(BASE.but(key_form="table", mask="bool"))
    plan = problem.plan()
    garbage = move(problem.keys.table), move(problem.batch_options["mask"].data)
    problem.verify(problem.run(plan))
    del garbage


@pytest.mark.gpu
def test_scratch_may_move():
    problem = Problem(BASE.but(key_lengths=(9000, 40, 3000, 7000)), "cuda")
    scratch = problem.new_scratch()
    plan = problem.plan(scratch=scratch)
    garbage = grow(scratch)
    problem.verify(problem.run(plan))
    assert all((tensor == 255).all() for tensor in garbage)


@over(
    {
        "fewer": lambda table: table.set_(table[:2].clone()),
        "other strides": lambda table: table.set_(table.t().contiguous().t()),
        "no memory": lambda table: table.untyped_storage().resize_(0),
    },
    "spoil",
)
def test_page_ids_that_no_longer_fit_are_refused(device, spoil):
    problem = Problem(BASE.but(key_form="table"), device)
    problem.keys.table = problem.keys.table.clone()
    plan = problem.plan()
    spoil(problem.keys.table)
    with pytest.raises(ValueError, match=r"^keys: the page ids: has (shrunk or changed|elements but no memory)"):
        problem.run(plan)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_would_not_follow_page_ids_that_have_moved():
    problem = Problem(BASE, "cuda")
    plan, result = problem.plan(), problem.new_result()
    replace(problem.keys.indices)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="call update before capturing"):
        problem.run(plan, result)
    problem.update(plan)
    captured(lambda: problem.run(plan, result)).replay()
    problem.verify(result)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["device", "host"])
@pytest.mark.parametrize("made_there", ["the plan", "only its page ids"])
def test_a_plan_may_be_dropped_while_its_run_is_queued_on_another_stream(place, made_there):
    problem, later = (Problem(BASE.but(index_place=place, key_lengths=n), "cuda") for n in (BASE.key_lengths, (5,) * 4))
    side, result = torch.cuda.Stream(), problem.new_result()
    problem.run(problem.plan())
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        keys = rapt.PageList(problem.keys.indptr, problem.keys.indices.clone(), problem.keys.lengths, 16)
        plan = problem.plan(keys=keys, scratch=None) if made_there == "the plan" else None
    side.synchronize()
    plan = plan or problem.plan(keys=keys, scratch=None)
    busy = occupy_stream(tenths=20)
    problem.run(plan, result)
    del plan, keys
    with torch.cuda.stream(side):
        garbage = litter("cuda", problem.keys.indices.nbytes), later.plan(scratch=None)
    side.synchronize()
    assert not busy.query()
    problem.verify(result)
    del garbage


@pytest.mark.gpu
def test_a_plan_may_grow_in_a_capture_whose_pool_another_graph_shares():
    problem = Problem(MANY, "cuda")
    few = rapt.BlockTable(problem.keys.table[:4], problem.keys.lengths[:4], 16)
    plan, result = problem.plan(queries=rapt.Uniform(4, 1), keys=few), problem.new_result()
    layers, planning = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(layers):
        activation = torch.zeros(900_000, dtype=torch.uint8, device="cuda")
        problem.run(plan, result)
        del activation
    with torch.cuda.graph(planning, pool=layers.pool()):
        problem.update(plan)
    planning.replay()
    layers.replay()
    problem.verify(result)


@pytest.mark.gpu
@pytest.mark.parametrize("is_made_in_capture", [False, True])
def test_a_graph_keeps_its_plan_alive_and_then_lets_go(is_made_in_capture):
    problem = Problem(BASE, "cuda")
    keys = rapt.PageList(problem.keys.indptr, problem.keys.indices.clone(), problem.keys.lengths, 16)
    result, page_ids, size = problem.new_result(), weakref.ref(keys.indices), keys.indices.nbytes
    plan = None if is_made_in_capture else problem.plan(keys=keys, scratch=None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan = plan or problem.plan(keys=keys, scratch=None)
        problem.run(plan, result)
    assert plan.is_captured
    del plan, keys
    gc.collect()
    garbage = litter("cuda", size, *(1 << shift for shift in range(9, 24)))
    graph.replay()
    problem.verify(result)
    assert page_ids() is not None

    del graph, garbage
    deadline = time.monotonic() + 5  # CUDA ends a graph's shares in a thread of its own
    while page_ids() is not None and time.monotonic() < deadline:
        rapt.check()
    assert page_ids() is None


@pytest.mark.gpu
def test_a_plan_may_die_during_another_threads_capture():
    problem = Problem(BASE, "cuda")
    plans, result = [problem.plan(scratch=None)], problem.new_result()

    def drop_and_attend():
        thread = threading.Thread(target=plans.clear)
        thread.start()
        thread.join()
        problem.attention(result, scratch=None)

    captured(drop_and_attend).replay()
    problem.verify(result)


@pytest.mark.gpu
@pytest.mark.parametrize("page_ids", [1 << 12, 1 << 15, 1 << 20, 1 << 22])
def test_index_tensors_on_the_host_are_taken_without_waiting(page_ids):
    """Each update's bytes must be taken by the time that it returns, though none has been copied yet."""
    k, v = torch.zeros(3, 1, 64, device="cuda").bfloat16(), torch.arange(3.0, device="cuda").bfloat16()
    q, v = k[:1].expand(64, 1, 64), v[:, None, None].repeat(1, 1, 64)
    starts, ones = torch.arange(65, dtype=torch.int32) * (page_ids // 64), torch.ones(64, dtype=torch.int32)
    queries, keys = rapt.Uniform(64, 1), rapt.PageList(starts, torch.zeros(page_ids, dtype=torch.int32), ones)
    plan = rapt.Plan(queries, keys, num_q_heads=1, num_kv_heads=1, head_dim=64, dtype=k.dtype, device="cuda")
    outs = [plan.run(q, k, v) for _ in range(3)]
    busy = occupy_stream(tenths=20)
    for page, out in enumerate(outs):
        keys.indices[starts[:-1]] = page
        plan.update(queries, keys)
        plan.run(q, k, v, out=out)
    assert not busy.query()
    assert all((out == page).all() for page, out in enumerate(outs))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_on_another_gpu_leaves_the_first_alone():
    code = """
import torch, rapt
q, k = torch.ones(1, 1, 64, device="cuda:1").bfloat16(), torch.ones(9000, 1, 64, device="cuda:1").bfloat16()
assert (rapt.attention(q, k, k) == 1).all()
rapt.check()
assert torch.cuda.current_device() == 0 and not torch._C._cuda_hasPrimaryContext(0)
assert torch.cuda.memory_reserved(0) == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
