"""Seconds per call: what it adds to a model's layer, or its share of calls that follow each other."""

import math
import time
from collections.abc import Callable
from itertools import cycle, islice
from statistics import quantiles

import torch
from torch import Tensor

from rapt._cli.bench.case import Case
from rapt._cli.bench.graph import Graph
from rapt._cli.bench.model import Model, l2_bytes
from rapt._cli.bench.workload import Call, Workload

Sampler = Callable[[], float]  # takes one sample of seconds per call

_MIN_SAMPLES, _MAX_SAMPLES = 3, 15
_MIN_CALLS_BACK_TO_BACK = 4
_LAYERS_OF_SHORT_CALLS, _LAYERS_OF_LONG_CALLS = 16, 3  # many to average the products' jitter out, few for a short burst
_LONG_BYTES, _LONG_FLOPS = 300e6, 50e9  # either takes an H100 some 100 us
_CPU_BUDGET_SECONDS = 1.0
_GPU_BUDGET_SECONDS = 0.03  # short bursts, which end before the card lowers its clock
_COOLING_RATIO = 3  # rest per second of GPU work, so that one library does not inherit another's heat


def typical(samples: list[float]) -> float | None:
    """The median. A sample in a model is a difference: if the lower quartile is not positive, they tell no time."""
    lower, middle, _ = quantiles(samples, method="inclusive")
    return middle if lower > 0 else None


class Method:
    """How all the calls of a run are timed."""

    def __init__(self, device: torch.device, model: Model | None) -> None:
        self.device = device
        self.name = "in a model" if model else "back to back"
        self._model = model

    def timer(self, case: Case) -> "Timer":
        """Makes the case's inputs."""
        if self._model:
            is_long = case.bytes >= _LONG_BYTES or case.flops >= _LONG_FLOPS
            calls = _LAYERS_OF_LONG_CALLS if is_long else _LAYERS_OF_SHORT_CALLS
            return ModelTimer(Workload(case, self.device, most_layers=calls), calls, self._model)
        work = Workload(case, self.device)
        if self.device.type == "cuda":
            return GraphTimer(work, len(work.layers) * math.ceil(_MIN_CALLS_BACK_TO_BACK / len(work.layers)))
        return EagerTimer(work)


def choose_method(device: torch.device, is_back_to_back: bool) -> Method:
    return Method(device, Model(device, l2_bytes()) if device.type == "cuda" and not is_back_to_back else None)


class EagerTimer:
    """On the CPU."""

    def __init__(self, work: Workload) -> None:
        self.work = work

    def time(self, call: Call, most_samples: int = _MAX_SAMPLES) -> tuple[float | None, Tensor]:
        """The typical time, and the output for the first layer."""
        out = call(self.work.layers[0])
        return typical(_sample(self._sampler(call), _CPU_BUDGET_SECONDS, most_samples)), out

    def sampler(self, call: Call) -> Sampler:
        call(self.work.layers[0])
        return self._sampler(call)

    def _sampler(self, call: Call) -> Sampler:
        layers = cycle(reversed(self.work.layers))

        def one_call() -> float:
            layer, start = next(layers), time.perf_counter()
            call(layer)
            return time.perf_counter() - start

        return one_call


class GraphTimer:
    """Calls back to back, in a CUDA graph."""

    def __init__(self, work: Workload, calls: int) -> None:
        self.work = work
        self._layers = list(islice(cycle(work.layers), calls))

    def time(self, call: Call, most_samples: int = _MAX_SAMPLES) -> tuple[float | None, Tensor]:
        """The typical time, and a replay's output for the first layer."""
        graph, calls = self._capture(call), len(self._layers)
        samples = _sample(lambda: self._seconds_per_call(graph), _GPU_BUDGET_SECONDS / calls, most_samples)
        graph.out.fill_(math.nan)  # a replay that writes nothing must not pass on an earlier one's output
        graph.replay()
        time.sleep(_COOLING_RATIO * min(max(sum(samples) * calls, 0), _GPU_BUDGET_SECONDS))
        return typical(samples), graph.out.clone()

    def sampler(self, call: Call) -> Sampler:
        graph = self._capture(call)
        return lambda: self._seconds_per_call(graph)

    def _capture(self, call: Call) -> Graph:
        return Graph(call, self._layers)

    def _seconds_per_call(self, graph: Graph) -> float:
        return graph.replay() / len(self._layers)


class ModelTimer(GraphTimer):
    """A graph of whole layers, less the same graph without the call."""

    def __init__(self, work: Workload, calls: int, model: Model) -> None:
        super().__init__(work, calls)
        self._model = model
        self._bare = self._capture(lambda layer: layer.q)

    def _capture(self, call: Call) -> Graph:
        return super()._capture(self._model.around(call))

    def _seconds_per_call(self, graph: Graph) -> float:
        """The two are replayed side by side, so that a drifting clock cancels."""
        return (graph.replay() - self._bare.replay()) / len(self._layers)


Timer = EagerTimer | GraphTimer


def _sample(seconds: Sampler, budget: float, most_samples: int) -> list[float]:
    samples = [seconds() for _ in range(_MIN_SAMPLES)]
    while len(samples) < most_samples and sum(samples) < budget:
        samples.append(seconds())
    return samples
