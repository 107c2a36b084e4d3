"""These tests run vLLM's own layers, cache set-up and metadata. Without vLLM they skip: see `make test-vllm`."""

from importlib.util import find_spec

import pytest
import torch

pytest.register_assert_rewrite("played_engine", "checked_layers")
if find_spec("vllm"):
    import cpu_platform  # noqa: F401


@pytest.fixture(scope="session")
def only_rank(tmp_path_factory):
    from played_engine import configure, join_ranks

    folder = tmp_path_factory.mktemp("rank")
    join_ranks(configure(folder), folder, 0)


@pytest.fixture
def start(tmp_path, device, only_rank):
    """Makes a `PlayedEngine`. A process has one platform, so where there is a GPU the CPU's tests skip."""
    from cpu_platform import DEVICE
    from played_engine import PlayedEngine

    if device != DEVICE:
        pytest.skip(f"vLLM's platform here is {DEVICE}")
    with torch.inference_mode():
        yield lambda *layers, **settings: PlayedEngine(tmp_path, layers, **settings)
