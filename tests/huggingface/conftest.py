"""Fixtures for the tests of the Hugging Face integration."""

from types import SimpleNamespace

import pytest
import torch

import rapt

pytest.register_assert_rewrite("tiny_models")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of `rapt.attention`."""
    recorded, attention = [], rapt.attention

    def record(q, k, v, queries, keys, **options):
        recorded.append(SimpleNamespace(**{"mask": None, **options}, q=q, k=k, v=v, queries=queries, keys=keys))
        return attention(q, k, v, queries, keys, **options)

    monkeypatch.setattr(rapt, "attention", record)
    return recorded
