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


@pytest.mark.parametrize(
    "keeps_queries, rope, dtype", [(True, 64, "bfloat16"), (False, 64, "bfloat16"), (False, 0, "float16")]
)
def test_an_fp8_cache(start, keeps_queries, rope, dtype):
    layer, setting = Latent(rope=rope, scale=0.02), {"disable_flashinfer_q_quantization": keeps_queries}
    serve(start(layer, model=DEEPSEEK, dtype=dtype, kv_cache_dtype="fp8", attention_config=setting))
    assert layer.module.impl.supports_quant_query_input != keeps_queries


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
