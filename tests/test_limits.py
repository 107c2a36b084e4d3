"""The limits of docs/limits.md: what servers bring lies below them, and what lies beyond is refused by name."""

import ctypes
import gc
import itertools
import time

import pytest
import torch

import rapt
from cases import MLA_KERNELS, Case, over
from problems import Stretched, Tiled
from routes import DOORS, KERNELS, PLANS, ROUTES, along, taking

# A prime number of requests, so that no index which wraps at a power of two finds the right one.
SHORT = Case((1,) * 61, [request % 4 for request in range(61)], kv_heads=1, group=1, dim=64, page_size=2, causal=True)
LONG = Case((1,), (1,), kv_heads=1, group=2, dim=64, page_size=256, causal=True)


def with_few_channels(route, case: Case) -> Case:
    dim = 8 if route.device == "cpu" else 64
    if route.kernel in MLA_KERNELS:
        return case.but(dim=264, v_dim=dim, v_place="in k")
    return case.but(dim=dim, v_dim=dim, v_place="in k" if route.is_mla else "apart")


@along(taking(SHORT, ROUTES))
def test_2_20_requests(route):
    problem = route.draw(with_few_channels(route, SHORT), Tiled, times=2**20 // len(SHORT.q_lengths) + 1)
    problem.verify(route.call(problem))
    del problem
    torch.cuda.empty_cache()


@along(route for route in ROUTES if route.fit(LONG).key_form != "ragged")
def test_2_24_keys_in_a_request(route):
    case = with_few_channels(route, LONG) if route.device == "cpu" else LONG
    problem = route.draw(case, Stretched, key_count=2**24)
    problem.verify(route.call(problem))


@along(KERNELS + PLANS)
def test_a_window_at_the_end_of_the_longest_request(route):
    problem = route.draw(LONG.but(q_lengths=(40,), window_left=1000, page_size=2048), Stretched, key_count=2**28)
    problem.verify(route.call(problem))


@along(KERNELS + [route for route in DOORS if not route.is_mla])
def test_the_most_heads(route):
    case = LONG.but(key_lengths=(20,), kv_heads=64, group=64, page_size=16)
    problem = route.draw(case)
    problem.verify(route.call(problem))


def zeros(device, *shape, dtype=torch.bfloat16):
    """Takes no memory but for its last axis."""
    return torch.zeros(shape[-1], dtype=dtype, device=device).expand(shape)


def long_keys(device, requests: int, length: int) -> rapt.BlockTable:
    table = torch.zeros(1, 1, dtype=torch.int32, device=device).expand(requests, 257)
    return rapt.BlockTable(table, torch.full((requests,), length, device=device), 2**20)


def over_long_pages(device, length: int) -> dict:
    pages = zeros(device, 1, 2**20, 1, 8)
    return {"k": pages, "v": pages, "keys": long_keys(device, 1, length)}


def fresh_keys(device, requests: int, length: int) -> dict:
    rows = zeros(device, requests * length, 1, 8)
    return {"fresh": rapt.Uniform(requests, length), "fresh_k": rows, "fresh_v": rows}


def empty_requests(count: int) -> dict:
    return {"queries": rapt.Uniform(count, 0), "keys": rapt.Uniform(count, 0)}


def all_of(device, *shape: int) -> dict:
    return dict.fromkeys("qkv", zeros(device, *shape))


# Each gives arguments that go just beyond a limit, and the message, which names both the argument and the limit.
BEYOND = {
    "requests": (lambda device: empty_requests(2**24), rf"^queries\b.*{2**24 - 1}"),
    "requests in an indptr": (
        lambda device: {"queries": zeros(device, 1, dtype=torch.int32).expand(2**24 + 1)},
        rf"^queries\b.*{2**24 - 1}",
    ),
    "uniform keys": (lambda device: {"keys": rapt.Uniform(1, 2**28 + 1)}, rf"^keys\b.*{2**28}"),
    "paged keys": (lambda device: over_long_pages(device, 2**28 + 1), rf"^keys\.lengths\b.*{2**28}"),
    "cached and fresh keys together": (
        lambda device: over_long_pages(device, 2**28) | fresh_keys(device, 1, 1),
        rf"^keys\.lengths\b.*{2**28}",
    ),
    "page size": (
        lambda device: {
            "keys": rapt.BlockTable(long_keys(device, 1, 1).table, long_keys(device, 1, 1).lengths, 2**28 + 1)
        },
        rf"^keys\.page_size\b.*{2**28}",
    ),
    "queries of a request": (lambda device: {"queries": rapt.Uniform(1, 2**28 + 1)}, rf"^queries\b.*{2**28}"),
    "rows of Q": (
        lambda device: dict.fromkeys(("q", "out"), zeros(device, 2**30 + 1, 1, 8)),
        rf"^q\b.*{2**30}",
    ),
    "fresh rows": (lambda device: empty_requests(5) | fresh_keys(device, 5, 2**28), rf"^fresh\b.*{2**30}"),
    "heads": (lambda device: all_of(device, 1, 4097, 8), r"^num_q_heads\b.*4096"),
    "channels": (lambda device: all_of(device, 1, 1, 577), r"^head_dim\b.*576"),
    "channels of V": (lambda device: {"v": zeros(device, 1, 1, 577)}, r"^v_head_dim\b.*576"),
}


@over(BEYOND, "beyond, message")
def test_input_beyond_a_limit_is_refused(device, beyond, message):
    arguments = all_of(device, 1, 1, 8) | {"queries": rapt.Uniform(1, 1), "keys": rapt.Uniform(1, 1)}
    with pytest.raises(ValueError, match=message):
        rapt.attention(**arguments | beyond(device))
        if "lengths" in message:  # only the GPU sees those; all else must be refused by the call
            rapt.check()


def test_too_many_partials_are_refused(device):
    pair = zeros(device, 1, 1, 8), zeros(device, 1, 1, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"^partials\b.*16"):
        rapt.merge([pair] * 17)


FEW, MANY = 2**12, 2**18


def batch_of(device, requests: int, length: int = 1000) -> tuple[torch.Tensor, rapt.BlockTable]:
    """Decodes and prompts in turn."""
    steps = torch.arange(requests + 1, device=device)
    return steps // 2 * 41 + steps % 2, long_keys(device, requests, length)


def plan_for(batch, **options) -> rapt.Plan:
    shape = {"num_q_heads": 32, "num_kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16}
    return rapt.Plan(*batch, **shape, causal=True, **options)


def planning_times(batch, **options):
    plan = plan_for(batch, **options)
    while True:
        rapt.check()  # waits for the GPU
        start = time.perf_counter()
        plan.update(*batch)
        rapt.check()
        yield time.perf_counter() - start


def is_ever_below(bound: float, times) -> bool:
    deadline = time.monotonic() + 20
    return any(seconds < bound for seconds in itertools.takewhile(lambda _: time.monotonic() < deadline, times))


both_modes = pytest.mark.parametrize("batch_invariant", [False, True], ids=["default", "batch-invariant"])


@both_modes
def test_planning_time_follows_the_requests_and_not_their_keys(device, batch_invariant):
    """Other work only ever adds time, so one quick try is proof. Quadratic growth would be six times over the bound."""
    few, many, long = (
        planning_times(batch_of(device, *size), batch_invariant=batch_invariant)
        for size in ((FEW,), (MANY,), (FEW, 2**24))
    )
    base = min(next(few) for _ in range(5))
    assert is_ever_below(10 * MANY / FEW * base, many)
    assert is_ever_below(10 * base, long)


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("counts", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("unused", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("free", ctypes.c_size_t * 2),
    )


def bytes_in_use(device) -> int:
    if device == "cuda":
        return torch.cuda.memory_stats()["requested_bytes.all.current"]
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo2.restype = _HeapStatistics
    heap = mallinfo2()
    return heap.mapped + heap.in_use


@both_modes
def test_plan_memory_follows_the_requests_and_not_their_keys(device, batch_invariant):
    def bytes_of_plan(*size):
        batch = batch_of(device, *size)
        gc.collect()
        before = bytes_in_use(device)
        plan = plan_for(batch, batch_invariant=batch_invariant)
        taken = bytes_in_use(device) - before
        del plan
        return taken

    few, many, long = bytes_of_plan(FEW), bytes_of_plan(MANY), bytes_of_plan(MANY, 2**24)
    assert 8 < (many - few) / (MANY - FEW) < 7 * 96  # each of seven lists has 80 bytes for a request, and its costs
    assert long < 1.01 * many
