"""Devices and seeding. Everything that needs a GPU has the marker `gpu`, so `-m gpu` selects it."""

import pytest
import torch

import rapt

pytest.register_assert_rewrite("cases", "reference")

KERNELS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("decode", "decode-wide", "general")]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU and a build with CUDA kernels")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        if not rapt._core.cuda_kernels():
            pytest.skip("this build has no CUDA kernels")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _forcing(kernel, value):
    rapt._core.force_kernel(kernel)
    yield value
    rapt._core.force_kernel(None)


@pytest.fixture(params=KERNELS)
def kernel(request):
    """The name of each GPU kernel in turn, which then serves every call that it can."""
    yield from _forcing(request.param, request.param)


@pytest.fixture(params=["cpu", *KERNELS])
def backend(request):
    """Like `device`, but the GPU comes once for each `kernel`."""
    yield from _forcing(None, "cpu") if request.param == "cpu" else _forcing(request.param, "cuda")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_gpu_fault_left(request):
    """Blames a bad index or a crashed kernel on the test that caused it, not on the next one."""
    yield
    if request.node.get_closest_marker("gpu"):
        torch.cuda.synchronize()
        rapt.check()
