"""Devices, kernels and seeding. Everything that needs a GPU has the marker `gpu`, so `-m gpu` selects it."""

import pytest
import torch

import rapt

pytest.register_assert_rewrite("cases", "reference", "sparse_cases", "steps", "sweep")
pytest_plugins = ["sweep.plugin"]

from cases import KERNEL_NAMES, MLA_KERNELS, forcing  # noqa: E402
from forced_kernel import insist_on  # noqa: E402

# Collecting an earlier test's graph during a capture would invalidate it. Without torch's cache, so would a tensor.
torch.compiler.config.force_cudagraph_gc = True

HOPPER_FAMILIES = ("prefill", "mixed", "latent")
TOO_SMALL_FOR_STRIPED = ((8, 6), (8, 9), (12, 0), (12, 1))  # a block gets 99 KB of shared memory
TILED_KERNELS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("prefill", "general")]
KERNELS = [pytest.param("decode", marks=pytest.mark.gpu), *TILED_KERNELS]
LATENT_KERNELS = [pytest.param(name, marks=pytest.mark.gpu) for name in MLA_KERNELS]
MIXED_KERNEL, DEFAULT_KERNEL = (pytest.param(name, marks=pytest.mark.gpu) for name in ("mixed", "default"))


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU and a build with CUDA kernels")
    config.addinivalue_line("markers", "large: needs gigabytes of memory")
    config.addinivalue_line("markers", "sanitized: also runs under compute-sanitizer, in tests/sanitize.sh")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        if not rapt._core.cuda_kernels():
            pytest.skip("this build has no CUDA kernels")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def runnable_kernels():
    """Those that this build has and this GPU can run."""
    if not torch.cuda.is_available():
        return ()
    families = {name.split("-")[0] for name in rapt._core.cuda_kernels()}
    if torch.cuda.get_device_capability() != (9, 0):
        families -= set(HOPPER_FAMILIES)
    if torch.cuda.get_device_capability() in TOO_SMALL_FOR_STRIPED:
        families.discard("striped")
    return tuple(name for name in KERNEL_NAMES if name.split("-")[0] in families)


def _require(request, name):
    if name not in request.getfixturevalue("runnable_kernels"):
        pytest.skip(f"this build has no {name.split('-')[0]} kernel for this GPU")


def _forcing(request, value):
    name = None if request.param in ("cpu", "default") else request.param
    if name:
        _require(request, name)
        insist_on(name, request.getfixturevalue("monkeypatch"))
    with forcing(name):
        yield value


@pytest.fixture(params=KERNELS)
def kernel(request):
    """The name of each GPU kernel in turn, which must then serve every call."""
    yield from _forcing(request, request.param)


@pytest.fixture(params=["cpu", *KERNELS])
def backend(request):
    """Like `device`, but the GPU comes once for each `kernel`."""
    yield from _forcing(request, "cpu" if request.param == "cpu" else "cuda")


@pytest.fixture(params=["cpu", *TILED_KERNELS])
def tiled_backend(request):
    """Like `backend`, but without the decode kernels."""
    yield from _forcing(request, "cpu" if request.param == "cpu" else "cuda")


@pytest.fixture(params=LATENT_KERNELS)
def latent_kernel(request):
    """Like `kernel`, for the latent kernel with tiles of at most 64 and 32 heads, and for the striped kernel."""
    yield from _forcing(request, request.param)


@pytest.fixture(params=["cpu", *LATENT_KERNELS])
def latent_backend(request):
    """Like `latent_kernel`, but "cpu" comes first."""
    yield from _forcing(request, request.param)


@pytest.fixture(params=["cpu", MIXED_KERNEL, DEFAULT_KERNEL])
def mixed_backend(request):
    """Like `latent_backend`, for the mixed kernel and for whichever Rapt chooses."""
    yield from _forcing(request, request.param)


@pytest.fixture(params=["cpu", *KERNELS, MIXED_KERNEL, *LATENT_KERNELS])
def every_backend(request):
    """Like `latent_backend`, for every kernel that can be forced."""
    yield from _forcing(request, request.param)


@pytest.fixture
def hopper(request):
    """For tests that expect Rapt to choose among all its kernels."""
    for family in HOPPER_FAMILIES:
        _require(request, family)


@pytest.fixture
def several_threads():
    """For tests of how the CPU divides its work, as `make test` gives a process one thread. The count is restored."""
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def untuned():
    """For tests that load tuning tables."""
    rapt.load_tuning(None)
    yield
    rapt.load_tuning(None)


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
