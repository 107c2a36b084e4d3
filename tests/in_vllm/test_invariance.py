"""Under `VLLM_BATCH_INVARIANT`, a token's bits do not depend on how vLLM has scheduled it."""

from itertools import accumulate

import pytest
import torch

pytest.importorskip("vllm")

from checked_layers import Grouped, Latent
from played_engine import DEEPSEEK, MOST_TOKENS

from reference import bits_of

TOKENS = 1100
IN_TWO_STEPS = [{"a": 1000}, {"a": 100}]
UNDER_LOAD = [{"c": 300, "b": 7}, {"b": 700, "c": 1}, {"c": 1, "b": 316}, {"b": 1}, {"b": 1, "c": 3}, {"b": 75}]


def outputs_of(engine, request, inputs, steps):
    """Every layer's, for a request whose projected tokens are `inputs`."""
    outputs = []
    for tokens in steps:
        engine.schedule(tokens)
        engine.draw()
        end = dict(zip(tokens, accumulate(tokens.values()), strict=True))[request]
        rows, first = slice(end - tokens[request], end), engine.computed[request]
        for layer in engine.layers:
            layer.projected[rows] = inputs[first : first + tokens[request]]
        results = engine.forward(engine.build(tokens), sum(tokens.values()))
        engine.verify(tokens, results)
        outputs.append(torch.stack(results)[:, rows])
    return bits_of(torch.cat(outputs, dim=1))


@pytest.mark.parametrize("is_invariant", [True, False])
def test_cuts_and_neighbours_matter_only_without_it(start, monkeypatch, is_invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_invariant)))
    engine = start(Grouped(), Grouped(window=200, sinks=True))
    engine.draw()
    inputs = torch.randn_like(engine.layers[0].projected[:1].expand(TOKENS, -1))
    alone, loaded = outputs_of(engine, "a", inputs, IN_TWO_STEPS), outputs_of(engine, "b", inputs, UNDER_LOAD)
    assert torch.equal(alone, loaded) == is_invariant


def test_mla_attends_to_the_latent_cache_alone(start, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engine = start(Latent(heads=2), model=DEEPSEEK)
    tokens = {"a": MOST_TOKENS - 1, "b": 1}
    engine.schedule(tokens)
    [metadata] = engine.build(tokens).values()
    assert metadata.prefill is None
    engine.step(tokens)
