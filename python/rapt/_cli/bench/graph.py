"""Calls in a CUDA graph, timed on the GPU."""

import time

import torch

from rapt._cli.bench.workload import Call, Layer

_HEAD_START_CYCLES = 100_000
_SETTLING_BYTES_PER_SECOND = 100e9  # a generous allowance for the driver's work on freed memory


class Graph:
    """The call on each of the layers, captured and warmed up. `out` is the first layer's output."""

    def __init__(self, call: Call, layers: list[Layer]) -> None:
        self._call = call  # owns memory that the graph points to
        call(layers[0])  # compiles, allocates and schedules whatever a library leaves to its first call
        _release_cached_memory()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for layer in reversed(layers):
                self.out = call(layer)
        self.replay()

    def replay(self) -> float:
        """Returns the seconds that it took."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)  # the host queues the graph meanwhile, so its launch is not timed
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


def _release_cached_memory() -> None:
    """Capturing does so too. But for a while after gigabytes are freed, memory-bound kernels run 15% slower."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / _SETTLING_BYTES_PER_SECOND)
