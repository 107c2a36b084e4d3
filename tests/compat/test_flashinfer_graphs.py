"""Graph mode. The CPU has no graphs, so there a replay is another call."""

import contextlib

import pytest
import torch
from flashinfer_calls import decode, draw, mixed, name_of, one_level, paged, ragged, verify, workspace
from torch.multiprocessing.reductions import StorageWeakRef

from cases import poisoned
from rapt.compat import flashinfer

REQUESTS, PAGE_IDS, MASK_BYTES = 4, 200, 2000
each_wrapper = pytest.mark.parametrize("call", [decode, paged, ragged], ids=name_of)
each_prefill = pytest.mark.parametrize("call", [paged, ragged], ids=name_of)


def garbage(size, device):
    return poisoned((size,), torch.int32, device)


def index_buffers(call, device):
    qo, indptr, ids, last = (garbage(size, device) for size in (REQUESTS + 1, REQUESTS + 1, PAGE_IDS, REQUESTS))
    if call is ragged:
        return {"qo_indptr_buf": qo, "kv_indptr_buf": indptr}
    pages = {"paged_kv_indptr": indptr, "paged_kv_indices": ids, "paged_kv_last_page_len": last}
    if call is decode:
        return {f"{name}_buffer": buffer for name, buffer in pages.items()}
    buffers = {f"{name}_buf": buffer for name, buffer in ({"qo_indptr": qo} | pages).items()}
    return {f"{name}_arr": [buffer] for name, buffer in buffers.items()} if call is one_level else buffers


def mask_buffers(device, size=MASK_BYTES):
    return {"custom_mask_buf": workspace(device, size), "mask_indptr_buf": garbage(REQUESTS + 1, device)}


def graph_wrapper(call, device, **more):
    return call.new(device, use_cuda_graph=True, **index_buffers(call, device), **more)


def later_problems(call, device, **changes):
    """Longer and shorter keys than at first, and no more query rows."""
    for seed, (q_lengths, key_lengths) in enumerate([((1, 25, 0, 3), (900, 33, 7, 64)), ((1, 1, 1, 1), (1, 0, 16, 2))]):
        q_lengths = call.case.q_lengths if call is decode else q_lengths
        yield draw(call, device, q_lengths=q_lengths, key_lengths=key_lengths, seed=seed + 1, **changes)


class Graph:
    """Holds `function` on tensors of its own, with room for the keys of any later problem."""

    def __init__(self, function, problem):
        is_ragged = problem.k.dim() == 3
        self._q = problem.q.clone()
        self._k, self._v = (
            poisoned((2000 if is_ragged else PAGE_IDS, *problem.k.shape[1:]), problem.k.dtype, problem.device)
            for _ in range(2)
        )
        cache = (self._k, self._v)
        self._call = lambda rows: function(self._q[:rows], *(cache if is_ragged else [cache]))
        self._load(problem)
        self._call(len(self._q))
        if problem.device == "cuda":
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._result = self._call(len(self._q))

    def _load(self, problem):
        for held, tensor in ((self._q, problem.q), (self._k, problem.k), (self._v, problem.v)):
            held.fill_(torch.nan)[: len(tensor)] = tensor

    def replay(self, problem):
        self._load(problem)
        rows = len(problem.q)
        if problem.device == "cpu":
            return self._call(rows)
        self._graph.replay()
        is_pair = isinstance(self._result, tuple)
        return tuple(part[:rows] for part in self._result) if is_pair else self._result[:rows]


@pytest.mark.parametrize("call", [decode, paged, ragged, one_level], ids=name_of)
@pytest.mark.parametrize("index_place", ["device", "host"])
def test_a_graph_follows_later_plans(call, index_place, device):
    options = {} if call is decode else {"causal": True}
    first = draw(call, device, index_place=index_place, **options)
    wrapper = call.plan(graph_wrapper(call, device), first, **options)
    assert wrapper.is_cuda_graph_enabled
    graph = Graph(wrapper.run if call is one_level else wrapper.run_return_lse, first)
    for problem in (*later_problems(call, device, index_place=index_place, **options), first):
        call.plan(wrapper, problem, **options)
        verify(problem, graph.replay(problem))


@each_wrapper
def test_plan_copies_into_the_buffers_and_lets_go_of_its_arguments(call, device):
    problem, buffers = draw(call, device), index_buffers(call, device)
    wrapper = call.plan(call.new(device, use_cuda_graph=True, **buffers), problem)
    for buffer, given in zip(buffers.values(), call.batch(problem), strict=False):
        assert torch.equal(buffer[: len(given)], given)
        given.fill_(-1)
    verify(problem, wrapper.run(*call.operands(problem)))


def test_the_decode_wrapper_made_for_graphs(device):
    problem = draw(decode, device, layout="HND")
    buffers = index_buffers(decode, device).values()
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(device), *buffers, "HND", True)
    assert wrapper.is_cuda_graph_enabled and wrapper.use_tensor_cores
    verify(problem, decode.plan(wrapper, problem).run(*decode.operands(problem)))


@each_prefill
@pytest.mark.parametrize(("mask", "name"), [("bool", "custom_mask"), ("bits", "packed_custom_mask")])
@pytest.mark.parametrize("index_place", ["device", "host"])
def test_a_graph_follows_later_masks(call, mask, name, index_place, device):
    changes = {"mask": mask, "index_place": index_place}
    wrapper, graph = graph_wrapper(call, device, **mask_buffers(device)), None
    for problem in (draw(call, device, **changes), *later_problems(call, device, **changes)):
        data = problem.batch_options["mask"].data
        call.plan(wrapper, problem, **{name: data})
        data.zero_()
        graph = graph or Graph(wrapper.run, problem)
        verify(problem, graph.replay(problem))


@each_prefill
def test_the_mask_buffers_hold_the_packed_mask_and_always_apply(call, device):
    problem = draw(call, device, mask="bool")
    starts = draw(call, device, mask="bits").batch_options["mask"].offsets
    buffers = mask_buffers(device, int(starts[-1]))  # not a byte to spare, since the last request has no keys
    wrapper = call.plan(graph_wrapper(call, device, **buffers), problem, custom_mask=problem.batch_options["mask"].data)
    assert torch.equal(buffers["mask_indptr_buf"][:-1], starts)
    verify(problem, call.plan(wrapper, problem, causal=True).run(*call.operands(problem)))
    buffers["custom_mask_buf"].fill_(255)
    unmasked = draw(call, device)  # has no NaN in the keys that the mask hid
    verify(unmasked, wrapper.run(*call.operands(unmasked)))


@each_prefill
def test_forward_with_its_own_visibility_follows_later_plans(call, device):
    first = draw(call, device, causal=True)
    wrapper = call.plan(graph_wrapper(call, device), first)
    graph = Graph(lambda *operands: wrapper.forward(*operands, causal=True), first)
    for problem in later_problems(call, device, causal=True):
        call.plan(wrapper, problem)
        verify(problem, graph.replay(problem))


@each_wrapper
def test_forward_plans_from_the_buffers_and_not_from_the_arguments(call, device):
    problem = draw(call, device, window_left=5)
    wrapper = call.plan(graph_wrapper(call, device), problem)
    for given in call.batch(problem):
        if isinstance(given, torch.Tensor):
            given.fill_(1)
    verify(problem, wrapper.forward(*call.operands(problem), window_left=5))


@each_wrapper
def test_an_eager_run_follows_lengths_written_to_the_buffers(call, device):
    buffers = index_buffers(call, device)
    wrapper = call.plan(call.new(device, use_cuda_graph=True, **buffers), draw(call, device, index_place="host"))
    for problem in later_problems(call, device):
        for buffer, given in zip(buffers.values(), call.batch(problem), strict=False):
            buffer[: len(given)] = given
        verify(problem, wrapper.run(*call.operands(problem)))


@each_wrapper
def test_graph_mode_in_inference_mode(call, device):
    with torch.inference_mode():
        problem = draw(call, device)
        verify(problem, call.plan(graph_wrapper(call, device), problem).run(*call.operands(problem)))


@pytest.mark.gpu
@pytest.mark.parametrize("graph_mode", [False, True])
def test_pinned_tensors_may_be_overwritten_as_soon_as_plan_returns(graph_mode):
    problem = draw(paged, "cuda", index_place="host", mask="bool")
    mask = problem.batch_options["mask"].data.cpu().pin_memory()
    given = [tensor.pin_memory() for tensor in paged.batch(problem)[:4]]
    wrapper = graph_wrapper(paged, "cuda", **mask_buffers("cuda")) if graph_mode else paged.new("cuda")
    for _ in range(2):  # the first loads kernels, which waits for the GPU
        torch.cuda._sleep(200_000_000)
        wrapper.plan(*given, *paged.batch(problem)[4:], custom_mask=mask)
    for tensor in (*given, mask):
        tensor.fill_(1)
    verify(problem, wrapper.run(*paged.operands(problem)))


def reset_workspace(wrapper, device):
    """Returns a weak reference to the new one."""
    new, small = workspace(device), workspace(device, 16)
    is_cascade = isinstance(wrapper, flashinfer.MultiLevelCascadeAttentionWrapper)
    wrapper.reset_workspace_buffer(new, [small] if is_cascade else small)
    return StorageWeakRef(new.untyped_storage())


@pytest.mark.parametrize("call", [decode, paged, ragged, one_level], ids=name_of)
def test_a_workspace_that_no_graph_holds_is_let_go(call, device):
    problem, wrapper, workspaces = draw(call, device), graph_wrapper(call, device), []
    for _ in range(5):
        workspaces.append(reset_workspace(wrapper, device))
        verify(problem, call.plan(wrapper, problem).run(*call.operands(problem)))
    assert [reference.expired() for reference in workspaces] == [True] * 4 + [False]


@pytest.mark.parametrize("graph_mode", [False, True])
def test_plan_may_break_a_compiled_function(graph_mode):
    wrapper = graph_wrapper(decode, "cpu") if graph_mode else decode.new("cpu")

    @torch.compile(backend="eager")
    def step(batch, operands):
        wrapper.plan(*batch)
        return wrapper.run(*operands)

    for problem in later_problems(decode, "cpu"):
        verify(problem, step(decode.batch(problem), decode.operands(problem)))
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("graph_mode", [False, True])
def test_a_captured_plan_outlives_any_number_of_others(graph_mode):
    problem, wrapper = draw(decode, "cuda"), graph_wrapper(decode, "cuda") if graph_mode else decode.new("cuda")
    used = reset_workspace(wrapper, "cuda")
    graph = Graph(decode.plan(wrapper, problem).run, problem)
    for window_left in range(40):
        decode.plan(wrapper, problem, window_left=window_left)
    reset_workspace(wrapper, "cuda")
    decode.plan(wrapper, problem)
    assert not used.expired()
    verify(problem, graph.replay(problem))


@pytest.mark.gpu
def test_a_graph_outlives_other_windows_and_a_new_workspace():
    first = draw(decode, "cuda", window_left=8)
    wrapper = decode.plan(graph_wrapper(decode, "cuda"), first, window_left=8)
    graph = Graph(wrapper.run, first)
    for problem in later_problems(decode, "cuda", window_left=8):
        decode.plan(wrapper, problem)
        verify(problem, graph.replay(problem))
        wrapper.reset_workspace_buffer(workspace("cuda"), workspace("cuda", 16))


@pytest.mark.gpu
@pytest.mark.parametrize("call", [decode, paged, ragged, mixed], ids=name_of)
def test_run_can_be_captured_without_graph_mode(call):
    problem = draw(call, "cuda")
    verify(problem, Graph(call.planned(problem).run, problem).replay(problem))


@contextlib.contextmanager
def synchronising_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("graph_mode", [False, True])
@pytest.mark.parametrize(("mask", "name"), [("bool", "custom_mask"), ("bits", "packed_custom_mask")])
def test_planning_a_mask_does_not_wait_for_the_gpu(graph_mode, mask, name):
    problem = draw(paged, "cuda", mask=mask)
    problem.queries = problem.queries.cpu()
    wrapper = graph_wrapper(paged, "cuda", **mask_buffers("cuda")) if graph_mode else paged.new("cuda")
    options = {name: problem.batch_options["mask"].data}
    paged.plan(wrapper, problem, **options)
    with synchronising_forbidden():
        out = paged.plan(wrapper, problem, **options).run(*paged.operands(problem))
    verify(problem, out)


@pytest.mark.parametrize("call", [decode, paged, ragged, one_level], ids=name_of)
def test_each_buffer_is_required(call):
    buffers = index_buffers(call, "cpu")
    for name in buffers:
        with pytest.raises(ValueError, match=name):
            call.new("cpu", use_cuda_graph=True, **buffers | {name: None})


@each_wrapper
def test_the_batch_size_is_that_of_the_buffers(call, device):
    with pytest.raises(ValueError, match=r"indptr_buf\w* has the shape \[5\]"):
        call.plan(graph_wrapper(call, device), draw(call, device, q_lengths=(1, 1), key_lengths=(5, 5)))


@pytest.mark.parametrize("call", [decode, paged], ids=name_of)
def test_page_ids_must_fit_their_buffer(call, device):
    with pytest.raises(ValueError, match="paged_kv_indices_buf"):
        call.plan(graph_wrapper(call, device), draw(call, device, key_lengths=(PAGE_IDS, 1, 1, 1), page_size=1))


@each_prefill
def test_rows_must_not_exceed_the_first_plans(call, device):
    wrapper = graph_wrapper(call, device)
    for rows in (5, 2, 5):
        call.plan(wrapper, draw(call, device, q_lengths=(rows, 1, 1, 1), index_place="host"))
    with pytest.raises(ValueError, match="qo_indptr has 9 rows"):
        call.plan(wrapper, draw(call, device, q_lengths=(6, 1, 1, 1), index_place="host"))


def test_max_total_num_rows_replaces_the_first_plans_limit():
    wrapper = graph_wrapper(paged, "cpu", max_total_num_rows=9)
    for rows in (2, 6):
        problem = draw(paged, "cpu", q_lengths=(rows, 1, 1, 1))
        verify(problem, paged.plan(wrapper, problem).run(*paged.operands(problem)))
    with pytest.raises(ValueError, match="qo_indptr has 10 rows"):
        paged.plan(wrapper, draw(paged, "cpu", q_lengths=(7, 1, 1, 1)))


def test_a_refused_mask_leaves_no_plan_over_the_new_page_ids():
    wrapper = paged.plan(graph_wrapper(paged, "cpu"), draw(paged, "cpu"))
    problem = draw(paged, "cpu", mask="bool", seed=1)
    with pytest.raises(ValueError, match="custom_mask_buf"):
        paged.plan(wrapper, problem, custom_mask=problem.batch_options["mask"].data)
    with pytest.raises(RuntimeError, match="call plan first"):
        wrapper.run(*paged.operands(problem))


def test_queries_per_decode_request_must_not_change(device):
    problem = draw(decode, device)
    wrapper = decode.plan(graph_wrapper(decode, device), problem)
    with pytest.raises(ValueError, match="q_len_per_req"):
        decode.plan(wrapper, problem, q_len_per_req=2)


@each_prefill
def test_a_mask_needs_buffers_that_it_fits(call, device):
    problem = draw(call, device, mask="bool")
    for buffers in ({}, mask_buffers(device, size=8)):
        with pytest.raises(ValueError, match="custom_mask_buf"):
            call.plan(graph_wrapper(call, device, **buffers), problem, custom_mask=problem.batch_options["mask"].data)


@pytest.mark.parametrize(("mask", "name"), [("bool", "custom_mask"), ("bits", "packed_custom_mask")])
def test_the_buffer_does_not_hide_a_short_mask(mask, name):
    problem = draw(paged, "cpu", mask=mask)
    wrapper = graph_wrapper(paged, "cpu", **mask_buffers("cpu"))
    with pytest.raises(ValueError, match="mask"):
        paged.plan(wrapper, problem, **{name: problem.batch_options["mask"].data[:-1]}).run(*paged.operands(problem))
