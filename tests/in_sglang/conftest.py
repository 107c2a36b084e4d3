"""These tests run SGLang's own classes. Without SGLang they skip: see `make test-sglang`."""

from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch

pytest.register_assert_rewrite("played_scheduler")
if find_spec("sglang"):
    import without_gpu  # noqa: F401


@pytest.fixture
def platform(device):
    """A process has one, so where there is a GPU the CPU's tests skip."""
    from sglang.srt.plugins import load_plugins
    from without_gpu import DEVICE

    if device == "cpu" and DEVICE != "cpu":
        pytest.skip(f"SGLang's platform here is {DEVICE}")
    load_plugins()


@pytest.fixture
def start(platform):
    """Makes a `PlayedScheduler`."""
    from played_scheduler import PlayedScheduler

    with ExitStack() as settings, torch.no_grad():
        yield lambda *layers, **options: PlayedScheduler(settings, layers, **options)
