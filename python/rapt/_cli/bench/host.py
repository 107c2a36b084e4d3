"""The host's time per call, which bounds a server's step rate when it runs without CUDA graphs."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch

import rapt
from rapt._cli.bench import native
from rapt._cli.bench.case import Case
from rapt._cli.bench.peers.flashinfer import plan_batch_attention, plan_decode
from rapt._cli.bench.workload import Workload
from rapt.compat import flashinfer

YARDSTICK = "Tensor.add_"

_ROUNDS = 101
_BURST = 20  # calls between synchronisations: too few to fill the launch queue, so none waits for the GPU

NamedCalls = Iterator[tuple[str, Callable[[], object]]]


def measure(device: torch.device) -> dict[str, float]:
    """Median seconds per call. The calls take turns, so that a change in the machine's load falls on all alike."""
    calls = dict(named_calls(device))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            call()  # wakes the GPU and warms the CPU's caches
            start = time.perf_counter()
            for _ in range(_BURST):
                call()
            samples[name].append((time.perf_counter() - start) / _BURST)
            torch.cuda.synchronize()
    rapt.check()
    return {name: median(seconds) for name, seconds in samples.items()}


def named_calls(device: torch.device) -> NamedCalls:
    x, y = torch.zeros(2, 1024, device=device)
    yield YARDSTICK, partial(x.add_, y)
    one, many = (Workload(Case("", batch * [(1, 256)], 32, 4, page_size=16), device) for batch in (1, 128))
    mixed = Workload(Case("", 122 * [(1, 64)] + 8 * [(17, 1024)], 28, 4, page_size=1), device)
    yield from _runs(one)
    for place, index_device in {"GPU": device, "CPU": torch.device("cpu")}.items():
        for work in (one, many, mixed):
            for name, call in _plans(work, index_device):
                yield f"{name}, batch {len(work.case.requests)}, indices on {place}", call


def _decode_wrapper(device: torch.device) -> flashinfer.BatchDecodeWithPagedKVCacheWrapper:
    return flashinfer.BatchDecodeWithPagedKVCacheWrapper(torch.empty(128 << 20, dtype=torch.uint8, device=device))


def _runs(work: Workload) -> NamedCalls:
    _, q, k, v = work.layers[0]
    out = torch.empty_like(q)
    plan = native.plan(work, native.keys(work))
    yield "Plan.run, out=", partial(plan.run, q, k, v, out=out)
    wrapper = _decode_wrapper(work.device)
    plan_decode(wrapper, work.case, work.kv_indptr, work.page_ids, work.last_page_lens)
    yield "flashinfer decode run, out=", partial(wrapper.run, q, (k, v), out=out)


def _plans(work: Workload, index_device: torch.device) -> NamedCalls:
    case = work.case
    tensors = (work.q_indptr, work.kv_indptr, work.page_ids, work.kv_lens, work.last_page_lens)
    q_indptr, indptr, page_ids, lengths, last_page_lens = (tensor.to(index_device) for tensor in tensors)
    if case.is_decode:
        plan = native.plan(work, native.keys(work))
        yield "Plan.update", lambda: plan.update(q_indptr, rapt.PageList(indptr, page_ids, lengths, case.page_size))
        decode = _decode_wrapper(work.device)
        yield "flashinfer decode plan", partial(plan_decode, decode, case, indptr, page_ids, last_page_lens)
    else:
        mixed = flashinfer.BatchAttention(device=work.device)
        batch = (q_indptr, indptr, work.page_ids, lengths)  # it takes page ids on its own device only
        yield "BatchAttention.plan", partial(plan_batch_attention, mixed, case, *batch)
