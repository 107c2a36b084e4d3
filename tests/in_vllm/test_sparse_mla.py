"""`--attention-backend RAPT_MLA_SPARSE`, from the cache update to the output. Lists have 200 entries."""

import pytest

pytest.importorskip("vllm")

from checked_layers import Sparse
from played_engine import SPARSE_DEEPSEEK


def serve(engine):
    engine.step({"b": 5, "a": 330})
    engine.step({"b": 1, "a": 1}, requests=4, rows=4)
    engine.step({"a": 3, "b": 40, "c": 230})


@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_ds_mla"])
@pytest.mark.parametrize("rope", [64, 0])
def test_prompts_decodes_and_drafts(start, rope, cache):
    serve(start(*(Sparse(rope=rope, scale=0.02) for _ in range(2)), model=SPARSE_DEEPSEEK, kv_cache_dtype=cache))


@pytest.mark.parametrize("sinks", [False, True])
def test_a_short_prompt_meets_expanded_keys_unless_there_are_sinks(start, sinks):
    engine = start(Sparse(sinks=sinks), model=SPARSE_DEEPSEEK)
    engine.step({"a": 300, "b": 20})
    tokens = {"a": 1, "b": 140}
    engine.schedule(tokens)
    [metadata] = engine.build(tokens).values()
    assert (metadata.prefill and metadata.prefill.prefill_backend.get_name()) == (None if sinks else "RAPT")
    engine.step(tokens)
