"""`--attention-backend RAPT_MLA`, from the cache update to the output."""

import pytest

pytest.importorskip("vllm")

from checked_layers import Latent
from played_engine import DEEPSEEK


def serve(engine):
    """vLLM puts the short requests of a step first."""
    engine.step({"b": 5, "a": 150})
    engine.step({"b": 1, "a": 1}, requests=4, rows=4)
    engine.step({"a": 3, "b": 40, "c": 130})


@pytest.mark.parametrize("rope", [64, 0])
def test_prompts_decodes_and_drafts(start, rope):
    serve(start(Latent(rope=rope), Latent(rope=rope), model=DEEPSEEK))


def test_an_fp8_cache(start):
    serve(start(Latent(scale=0.02), model=DEEPSEEK, kv_cache_dtype="fp8"))


def test_a_context_in_chunks(start):
    engine = start(Latent(heads=2), model=DEEPSEEK)
    engine.step({"a": 500, "b": 20})
    [[group]] = engine.groups
    group.get_metadata_builder().chunked_prefill_workspace_size = 192
    tokens = {"a": 129, "c": 130, "b": 140}
    engine.schedule(tokens)
    [metadata] = engine.build(tokens).values()
    assert len(metadata.prefill.chunked_context.chunks) > 2
    assert metadata.prefill.prefill_backend.get_name() == "RAPT"
    engine.step(tokens)


def test_drafts_that_see_each_other(start):
    engine = start(Latent(non_causal_multi_token_decode=True), model=DEEPSEEK)
    engine.step({"a": 20, "b": 9})
    engine.step({"a": 4, "b": 4}, causal=False)
    engine.step({"a": 4, "b": 4})
