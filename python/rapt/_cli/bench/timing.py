"""Seconds per call, with inputs that no cache holds."""

import math
import time
from collections.abc import Callable
from itertools import cycle
from statistics import median

import torch
from torch import Tensor

from rapt._cli.bench.workload import Call, Workload

_MIN_SAMPLES, _MAX_SAMPLES = 3, 15
_MIN_CALLS_IN_GRAPH = 4
_CPU_BUDGET_SECONDS = 1.0
_GPU_BUDGET_SECONDS = 0.03  # short bursts, which end before the card lowers its clock
_COOLING_RATIO = 3  # rest per second of GPU work, so that one library does not inherit another's heat
_HEAD_START_CYCLES = 100_000
_SETTLING_BYTES_PER_SECOND = 100e9  # a generous allowance for the driver's work on freed memory


def time_call(call: Call, work: Workload, most_samples: int = _MAX_SAMPLES) -> tuple[float, Tensor]:
    """The median time, and the output for the first layer."""
    out = call(work.layers[0])  # compiles, allocates and schedules whatever the library leaves to its first call
    if work.device.type != "cuda":
        return median(_sample(_eager_sampler(call, work), _CPU_BUDGET_SECONDS, most_samples)), out
    graph = _Graph(call, work)
    samples = _sample(graph.replay, _GPU_BUDGET_SECONDS, most_samples)
    graph.out.fill_(math.nan)  # a replay that writes nothing must not pass on an earlier one's output
    graph.replay()
    time.sleep(_COOLING_RATIO * min(sum(samples), _GPU_BUDGET_SECONDS))
    return median(samples) / graph.calls, graph.out.clone()


def sampler(call: Call, work: Workload) -> Callable[[], float]:
    """Takes one sample at a time, of seconds per call."""
    call(work.layers[0])
    if work.device.type != "cuda":
        return _eager_sampler(call, work)
    graph = _Graph(call, work)
    return lambda: graph.replay() / graph.calls


def _sample(seconds: Callable[[], float], budget: float, most_samples: int) -> list[float]:
    samples = [seconds() for _ in range(_MIN_SAMPLES)]
    while len(samples) < most_samples and sum(samples) < budget:
        samples.append(seconds())
    return samples


def _eager_sampler(call: Call, work: Workload) -> Callable[[], float]:
    layers = cycle(reversed(work.layers))

    def one_call() -> float:
        layer, start = next(layers), time.perf_counter()
        call(layer)
        return time.perf_counter() - start

    return one_call


def _release_cached_memory() -> None:
    """Capturing does so too. But for a while after gigabytes are freed, memory-bound kernels run 15% slower."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / _SETTLING_BYTES_PER_SECOND)


class _Graph:
    """The call on every layer, captured and warmed up."""

    def __init__(self, call: Call, work: Workload) -> None:
        layers = work.layers * math.ceil(_MIN_CALLS_IN_GRAPH / len(work.layers))
        self.calls = len(layers)
        self._call = call  # owns memory that the graph points to
        _release_cached_memory()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for layer in reversed(layers):  # so that `out` is the first layer's
                self.out = call(layer)
        self.replay()

    def replay(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)  # the host queues the graph meanwhile, so its launch is not timed
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
