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


def time_call(call: Call, work: Workload) -> tuple[float, Tensor]:
    """The median time, and the output for the first layer."""
    out = call(work.layers[0])  # compiles, allocates and schedules whatever the library leaves to its first call
    return _time_graph(call, work) if work.device.type == "cuda" else (_time_on_cpu(call, work), out)


def _sample(seconds: Callable[[], float], budget: float) -> list[float]:
    samples = [seconds() for _ in range(_MIN_SAMPLES)]
    while len(samples) < _MAX_SAMPLES and sum(samples) < budget:
        samples.append(seconds())
    return samples


def _time_on_cpu(call: Call, work: Workload) -> float:
    layers = cycle(reversed(work.layers))

    def one_call() -> float:
        layer, start = next(layers), time.perf_counter()
        call(layer)
        return time.perf_counter() - start

    return median(_sample(one_call, _CPU_BUDGET_SECONDS))


def _time_graph(call: Call, work: Workload) -> tuple[float, Tensor]:
    layers = work.layers * math.ceil(_MIN_CALLS_IN_GRAPH / len(work.layers))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in reversed(layers):  # so that `out` is the first layer's
            out = call(layer)

    def one_replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)  # the host queues the graph meanwhile, so its launch is not timed
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    one_replay()
    samples = _sample(one_replay, _GPU_BUDGET_SECONDS)
    out.fill_(math.nan)  # a replay that writes nothing must not pass on an earlier one's output
    one_replay()
    time.sleep(_COOLING_RATIO * min(sum(samples), _GPU_BUDGET_SECONDS))
    return median(samples) / len(layers), out.clone()
