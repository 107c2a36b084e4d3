"""Timing a call."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rapt._cli.bench.model import l2_bytes
from rapt.compat.flashinfer._refusals import missing_names

__all__ = ["bench_gpu_time"]
__getattr__ = missing_names(__name__)

_Step = Callable[[], object]
_Aggregate = Callable[[Sequence[float]], float]
_ESTIMATE_CALLS = 5


def bench_gpu_time(
    fn: Callable[..., object],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    l2_flush: bool | None = None,
    l2_flush_size_mb: int | None = None,
    l2_flush_device: str | None = None,
    sleep_after_run: bool = False,
    enable_cupti: bool = False,
    use_cuda_graph: bool = False,
    num_iters_within_graph: int = 10,
    input_args: Sequence[Any] = (),
    input_kwargs: Mapping[str, Any] | None = None,
    cold_l2_cache: bool = True,
    aggregate_op: _Aggregate = max,
) -> list[float]:
    """Milliseconds for each timed call of `fn`: between CUDA events, or by the host's clock where there is no GPU."""
    if l2_flush is not None or l2_flush_size_mb is not None or l2_flush_device is not None:
        message = "use cold_l2_cache in place of l2_flush; l2_flush_size_mb and l2_flush_device have no effect"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
    if enable_cupti:
        warnings.warn("enable_cupti: Rapt times with CUDA events instead", stacklevel=2)
    has_gpu = torch.cuda.is_available()
    if use_cuda_graph and not has_gpu:
        raise ValueError("use_cuda_graph=True needs a GPU")
    cold = has_gpu and (cold_l2_cache if l2_flush is None else l2_flush)
    inputs = (tuple(input_args), dict(input_kwargs or {}))

    def call() -> object:
        return fn(*inputs[0], **inputs[1])

    call()
    step: _Step = call
    calls_per_step = 1
    if use_cuda_graph:
        if cold and not _gpu_bytes(inputs):
            warnings.warn(
                "cold_l2_cache: input_args and input_kwargs hold no GPU tensor, so L2 stays warm", stacklevel=2
            )
            cold = False
        step, calls_per_step = _capture(fn, inputs, num_iters_within_graph, cold), num_iters_within_graph
    flush: _Step = torch.empty(_flush_bytes(), dtype=torch.uint8, device="cuda").zero_ if cold else lambda: None
    sample = _sample_by_events if has_gpu else _sample_by_host_clock

    def flushed_steps() -> None:
        for _ in range(_ESTIMATE_CALLS):
            flush()
            step()

    # All ranks need the same counts, or collectives in `fn` would hang.
    estimate = _across_ranks(sample(flushed_steps, lambda: None, 1), aggregate_op)[0] / _ESTIMATE_CALLS

    def prepare() -> None:
        if sleep_after_run:
            time.sleep(min(5 * estimate / 1e3, 1))  # the card idles five times as long as it works, to stay cool
        flush()

    sample(step, prepare, max(1, int(dry_run_time_ms / estimate)) if dry_run_iters is None else dry_run_iters)
    times = sample(step, prepare, max(1, int(repeat_time_ms / estimate)) if repeat_iters is None else repeat_iters)
    return [milliseconds / calls_per_step for milliseconds in _across_ranks(times, aggregate_op)]


def _sample_by_events(step: _Step, prepare: _Step, count: int) -> list[float]:
    event: Callable[..., Any] = torch.cuda.Event
    pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(count)]
    for start, end in pairs:
        prepare()
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairs]


def _sample_by_host_clock(step: _Step, prepare: _Step, count: int) -> list[float]:
    times = []
    for _ in range(count):
        prepare()
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _capture(fn: Callable[..., object], inputs: Any, calls: int, cold: bool) -> _Step:
    """The replay of a graph of `calls` calls. If `cold`, they take turns on copies of the inputs to outgrow L2."""
    extra_copies = min(calls - 1, _flush_bytes() // _gpu_bytes(inputs)) if cold else 0
    copies = [inputs, *(tree_map_only(Tensor, Tensor.clone, inputs) for _ in range(extra_copies))]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for turn in range(calls):
            args, kwargs = copies[turn % len(copies)]
            fn(*args, **kwargs)

    def replay(_kept_alive: object = copies) -> None:
        graph.replay()

    replay()  # the first one uploads the graph
    return replay


def _flush_bytes() -> int:
    return 2 * l2_bytes()


def _gpu_bytes(inputs: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.is_cuda)


def _across_ranks(values: list[float], aggregate: _Aggregate) -> list[float]:
    if not (dist.is_available() and dist.is_initialized()):
        return values
    gathered = [values] * dist.get_world_size()
    dist.all_gather_object(gathered, values)
    return [aggregate(of_ranks) for of_ranks in zip(*gathered, strict=True)]
