"""Offsets and counts that do not fit 32 bits or a grid. Of the gigabytes, only the bytes in use are touched."""

import fcntl

import pytest
import torch

import doors
import rapt
from cases import Case, Result
from problems import Stretched, assert_same_results, cache_tensors, key_indices, replace_cache
from rapt.compat import flashinfer
from reference import assert_rows_close
from routes import DOORS, GPU_KERNELS, KERNELS, Route, along, cases_along, on_gpu, taking

BASE = Case(q_lengths=(1, 1), key_lengths=(2500, 33), causal=True, padding_rows=0)
SPAN = 9 * 2**29  # elements, the last ninth of which lie beyond 2^32


@pytest.fixture
def gigabytes(tmp_path_factory):
    """Test processes that share a machine take turns, and none keeps the memory."""
    with open(tmp_path_factory.getbasetemp().parent / "gigabytes.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def large(test):
    return pytest.mark.large(pytest.mark.usefixtures("gigabytes")(test))


def side_by_side(tensors, first=0, stride=None):
    """Copies in one block of memory, where entry i of each lies in record `first + i` of `stride` elements."""
    sizes, count = [tensor[0].numel() for tensor in tensors], len(tensors[0])
    records = tensors[0].new_empty(first + count, stride or sum(sizes))
    views = records[:, : sum(sizes)].split(sizes, dim=1)
    views = [view.unflatten(1, tensor.shape[1:]) for view, tensor in zip(views, tensors, strict=True)]
    for view, tensor in zip(views, tensors, strict=True):
        view[first:] = tensor
    return views


def stride_to_span(count: int) -> int:
    return SPAN // count // 64 * 64


@large
@pytest.mark.parametrize("page_size, boundary", [(32, 2**32), (480, 2**31)], ids=["32 at 2^32", "480 at 2^31"])
@along(taking(BASE, KERNELS + DOORS))
def test_high_page_ids(route, page_size, boundary):
    """The pages lie on both sides of the element `boundary`."""
    problem = route.draw(BASE.but(page_size=page_size))
    low, cache = route.call(problem), cache_tensors(problem)
    first = boundary // sum(tensor[0].numel() for tensor in cache.values()) - len(problem.k) // 2
    replace_cache(problem, dict(zip(cache, side_by_side(list(cache.values()), first), strict=True)))
    indices = key_indices(problem)
    ids = indices[next(name for name in ("table", "indices", "indptr") if name in indices)]
    ids += first * (ids.abs() < len(problem.k))  # the wild ones stay
    high = route.call(problem)
    problem.verify(high)
    if problem.case.key_form != "ragged":  # there the number of rows takes part in the choice of kernel
        assert_same_results(high, low)


@large
@cases_along(KERNELS + DOORS, {"one request": BASE.but(q_lengths=(1,), key_lengths=(500,))})
def test_a_padded_page_stride(route, case):
    problem = route.draw(case)
    cache = cache_tensors(problem)
    padded = side_by_side(list(cache.values()), stride=stride_to_span(len(problem.k)))
    replace_cache(problem, dict(zip(cache, padded, strict=True)))
    problem.verify(route.call(problem))


@large
@cases_along(KERNELS + DOORS, {"decodes": BASE.but(q_lengths=(1,) * 20, key_lengths=(70,) * 20)})
def test_rows_of_q_and_the_output_far_apart(route, case):
    problem = route.draw(case)
    out, lse = problem.new_result()
    problem.q, out = side_by_side([problem.q, out], stride=stride_to_span(len(out)))
    problem.new_result = lambda: Result(out, lse)
    problem.verify(route.call(problem))


@large
@along([Route(doors.ATTENTION, "prefill")])
def test_rows_far_apart_whose_last_channels_a_kernel_fills_with_zeros(route):
    """A tensor copy that lies wholly outside its tensor still needs the map's own address to be valid."""
    problem = route.draw(BASE.but(q_lengths=(7, 13), key_lengths=(7, 13), key_form="ragged", dim=136, v_dim=136))
    rows = min(len(problem.q), len(problem.k))
    out, lse = problem.new_result()
    tensors = [tensor[:rows] for tensor in (problem.q, problem.k, problem.v, out)]
    problem.q, problem.k, problem.v, out = side_by_side(tensors, stride=stride_to_span(rows))
    problem.new_result = lambda: Result(out, lse)
    problem.verify(route.call(problem))


@large
@along(GPU_KERNELS)
def test_more_than_2_31_elements_of_output(route):
    requests = 257 if route.is_mla else 1025
    case = Case((128,), (150,), kv_heads=8, group=16, key_form="table", causal=True, padding_rows=0)
    problem, of_zeros = route.draw(case), route.draw(case.but(q_magnitudes=(0.0,)))
    q = problem.q.new_zeros(requests, *problem.q.shape)
    q[-1] = problem.q
    keys = rapt.BlockTable(problem.keys.table.expand(requests, -1), problem.keys.lengths.expand(requests), 16)
    out = q.new_full((requests * 128, 128, problem.v_dim), torch.nan)
    assert out.numel() > 2**31
    arguments = (q.flatten(0, 1), problem.k, problem.v, rapt.Uniform(requests, 128), keys)
    _, lse = rapt.attention(*arguments, causal=True, out=out, return_lse=True)
    problem.verify(Result(out[-128:], lse[-128:]))
    for extreme in (torch.amin, torch.amax):
        of_zeros.verify(Result(*(extreme(part[:-128].unflatten(0, (-1, 128)), 0) for part in (out, lse))))


def identity_bits(size: int, device: str) -> torch.Tensor:
    bits, rows = torch.zeros(size, size // 8, dtype=torch.uint8, device=device), torch.arange(size, device=device)
    bits[rows, rows // 8] = (2 ** (rows % 8)).to(torch.uint8)
    return bits.flatten()


@large
@along([*KERNELS, Route(doors.RAGGED, "default")])
def test_a_mask_of_more_than_2_32_entries(route):
    """Under an identity mask the output is V. The second request's mask starts beyond entry 2^32."""
    lengths = (65_600, 8)
    problem = route.draw(Case(lengths, lengths, kv_heads=1, group=1, dim=64, key_form="ragged", padding_rows=0))
    bits = torch.cat([identity_bits(length, route.device) for length in lengths])
    if route.door is doors.RAGGED:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(bits.new_empty(1 << 20))
        wrapper.plan(problem.queries, problem.keys.indptr, 1, 1, 64, packed_custom_mask=bits, q_data_type="bfloat16")
        out = wrapper.run(problem.q, problem.k, problem.v)
    else:
        window = 3 if route.device == "cpu" else -1  # which would take minutes over all pairs
        mask = rapt.Mask(bits, problem.index([0, lengths[0] ** 2 // 8]), packed=True)
        out = problem.attention(mask=mask, window_left=window, window_right=window).out
    assert_rows_close(out, problem.v, problem.case.dtype)


@large
@cases_along(
    [route for route in KERNELS + DOORS if route.door in (doors.ATTENTION, doors.AITER, doors.SGLANG)],
    {"bytes": BASE.but(q_lengths=(9, 40), mask="bytes", index_dtype=torch.int64)},
)
def test_a_mask_that_starts_beyond_byte_2_32(route, case):
    problem = route.draw(case)
    mask, first = problem.batch_options["mask"], 2**32 - 1000
    far = mask.data.new_empty(first + len(mask.data))
    far[first:] = mask.data
    mask.data, mask.offsets = far, mask.offsets + first
    problem.verify(route.call(problem))


CHUNK = Case((2048,), (1,), kv_heads=1, group=8, dim=64, causal=True, page_size=256, sampled_queries=24)


@along(route for route in on_gpu(taking(CHUNK, KERNELS + DOORS)) if route.fit(CHUNK).key_form != "ragged")
def test_more_than_2_32_pairs_of_query_and_key(route):
    problem = route.draw(CHUNK, Stretched, key_count=2**22)
    problem.verify(route.call(problem))


TALL = Case((2**16 + 1,), (40,), kv_heads=1, group=1, dim=64, sampled_queries=50)


@along(taking(TALL, KERNELS + DOORS))
def test_more_queries_in_a_request_than_a_grid_has_rows(route):
    is_extend = route.fit(TALL).fresh_lengths is not None  # then each query brings a key
    case = TALL.but(causal=True, window_left=40) if is_extend else TALL
    if route.is_mla:
        case = case.but(dim=264, v_dim=256, v_place="in k")
    problem = route.draw(case)
    problem.verify(route.call(problem))
