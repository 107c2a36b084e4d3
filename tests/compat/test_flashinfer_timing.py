"""`bench_gpu_time` and the JIT warm-up."""

import gc
import statistics
import time

import pytest
import torch
import torch.distributed as dist

from rapt.compat import flashinfer
from rapt.compat.flashinfer.testing.utils import bench_gpu_time

FEW = {"dry_run_iters": 2, "repeat_iters": 3}
UNTIMED_CALLS = 1 + 5


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def clock(no_gpu, monkeypatch):
    """The seconds that have been slept. No other time passes."""
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(slept))
    return slept


def test_counts_and_inputs():
    calls = []
    times = flashinfer.testing.bench_gpu_time(
        lambda *args, **kwargs: calls.append((args, kwargs)), input_args=(1, 2), input_kwargs={"x": 3}, **FEW
    )
    assert calls == [((1, 2), {"x": 3})] * (UNTIMED_CALLS + 2 + 3)
    assert isinstance(times, list) and [type(sample) for sample in times] == [float] * 3


def test_budgets_set_the_counts(clock):
    times = bench_gpu_time(lambda: time.sleep(0.002), dry_run_time_ms=9, repeat_time_ms=21)
    assert times == pytest.approx([2] * 10)
    assert len(clock) == UNTIMED_CALLS + 4 + 10
    assert len(bench_gpu_time(lambda: time.sleep(1))) == 1


def test_pauses_are_not_timed(clock):
    assert bench_gpu_time(lambda: time.sleep(0.002), sleep_after_run=True, **FEW) == pytest.approx([2] * 3)
    assert len(clock) == UNTIMED_CALLS + 2 * (2 + 3)


def test_ranks_are_aggregated(clock, monkeypatch):
    def gather_with_a_slower_rank(gathered, own):
        gathered[:] = own, [3 * value for value in own]

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "all_gather_object", gather_with_a_slower_rank)
    assert bench_gpu_time(lambda: time.sleep(0.002), repeat_time_ms=13) == pytest.approx([6] * 2)
    assert bench_gpu_time(lambda: time.sleep(0.002), aggregate_op=sum, **FEW) == pytest.approx([8] * 3)


@pytest.mark.parametrize("name", ["l2_flush", "l2_flush_size_mb", "l2_flush_device", "enable_cupti"])
def test_arguments_that_warn(name, no_gpu):
    with pytest.warns(Warning, match=name):
        bench_gpu_time(lambda: None, **FEW, **{name: True})


def test_a_graph_needs_a_gpu(no_gpu):
    with pytest.raises(ValueError, match="use_cuda_graph"):
        bench_gpu_time(lambda: None, use_cuda_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_times_are_the_gpus_and_per_call(use_cuda_graph):
    two_million_cycles = {"fn": lambda: torch.cuda._sleep(2_000_000), "cold_l2_cache": False}
    times = bench_gpu_time(**two_million_cycles, use_cuda_graph=use_cuda_graph, num_iters_within_graph=20, **FEW)
    assert 0.5 < statistics.median(times) < 8


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:use cold_l2_cache")
@pytest.mark.parametrize(
    ("options", "cold"), [({}, True), ({"cold_l2_cache": False}, False), ({"l2_flush": False}, False)]
)
def test_l2_is_flushed_by_default(options, cold):
    gc.collect()
    before, during = torch.cuda.memory_allocated(), []
    bench_gpu_time(lambda: during.append(torch.cuda.memory_allocated()), **FEW, **options)
    assert (during[-1] - before >= torch.cuda.get_device_properties(0).L2_cache_size) == cold


@pytest.mark.gpu
def test_a_graph_rotates_copies_of_its_inputs():
    addresses, x = set(), torch.zeros(1024, device="cuda")
    options = {"use_cuda_graph": True, "num_iters_within_graph": 4, **FEW}
    bench_gpu_time(lambda x: addresses.add(x.add_(1).data_ptr()), input_args=(x,), **options)
    assert len(addresses) == 4
    with pytest.warns(UserWarning, match="L2 stays warm"):
        bench_gpu_time(lambda: x.add_(1), **options)


def test_there_is_nothing_to_compile():
    assert flashinfer.jit.build_jit_specs([], verbose=False, skip_prebuilt=True) is None
