"""Tests that download a model skip where the Hugging Face hub is out of reach."""

import pytest

huggingface_hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("huggingface_hub.constants")  # the package does not load it by itself


def why_unreachable(endpoint, seconds):
    """None if it answers at all. A download would retry, and wait for as long as the environment says."""
    if huggingface_hub.is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    try:
        huggingface_hub.get_session().head(endpoint, timeout=seconds, follow_redirects=False)
    except huggingface_hub.utils.httpx.TransportError as error:
        return f"{endpoint} does not answer: {error!r}"
    return None


def skip_without_hub(model):
    if reason := why_unreachable(huggingface_hub.constants.ENDPOINT, seconds=10):
        pytest.skip(f"needs to download {model}, but {reason}")
