"""`--attention-backend RAPT`, from the cache update to the output."""

import pytest
import torch

pytest.importorskip("vllm")

from checked_layers import Grouped
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import ChunkedLocalAttention
from vllm.v1.kv_cache_interface import KVCacheLayout

import rapt


def serve(engine):
    engine.step({"a": 70, "b": 5})
    engine.step({"b": 1, "a": 200, "c": 33}, requests=5, rows=256)
    engine.step({"a": 1, "b": 1, "c": 1}, requests=4, rows=4)
    engine.step({"c": 4, "a": 4})
    engine.take_back("c", 3)
    engine.step({"c": 2, "a": 1})


MODELS = {
    "Llama": lambda: [Grouped(dim=128), Grouped(dim=128)],
    "gpt-oss": lambda: [Grouped(window=32, sinks=True), Grouped(sinks=True)],
    "Gemma 2": lambda: [Grouped(4, dim=256, window=50, soft_cap=1.5), Grouped(4, dim=256, soft_cap=1.5)],
    "Bloom": lambda: [Grouped(4, 4, 80, alibi=True)],
    "MiMo": lambda: [Grouped(dim=192, v_dim=128, window=20, sinks=True), Grouped(dim=192, v_dim=128)],
    "Phi-3": lambda: [Grouped(4, 4, 96)],
    "Llama 4": lambda: [
        Grouped(10, dim=128, kind=ChunkedLocalAttention, attention_chunk_size=64),
        Grouped(10, dim=128),
    ],
    "shared keys": lambda: [Grouped(), Grouped(window=40), Grouped(4, shares=0), Grouped(window=40, shares=1)],
}


@pytest.mark.parametrize("model", MODELS)
def test_prompts_in_chunks_decodes_and_drafts(start, model):
    serve(start(*MODELS[model]()))


IMAGE_MODELS = {
    "Gemma 3": lambda: [Grouped(4, dim=256, window=20), Grouped(4, dim=256)],
    "Gemma 4": lambda: [
        Grouped(4, dim=256, window=20, mm_prefix_clamp_sliding_window=True),
        Grouped(8, 1, 512, use_mm_prefix=False),
    ],
}


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("model", IMAGE_MODELS)
def test_images_see_themselves_both_ways(start, model, cache):
    engine = start(*IMAGE_MODELS[model](), kv_cache_dtype=cache)
    engine.spans.update(a=[(3, 40), (41, 60), (100, 227)], c=[(0, 32)])
    serve(engine)


def test_float16_and_large_pages(start):
    serve(start(Grouped(), dtype="float16", block_size=64))


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_every_layout_of_the_cache(start, layout):
    serve(start(Grouped(), Grouped(), layout=layout))


def test_one_group_may_mix_windows(start):
    engine = start(Grouped(window=20), Grouped(), Grouped(window=20), disable_hybrid_kv_cache_manager=True)
    assert [len(groups) for groups in engine.groups] == [1]
    serve(engine)


def test_pages_behind_a_window_are_not_read(start):
    engine = start(Grouped(window=20), Grouped())
    serve(engine)
    assert sorted(engine.tables[:, 1, 10].tolist())[0] == 0 < engine.tables[:, 1, 17].min()


@pytest.mark.parametrize("cache", ["fp8", "fp8_e5m2"])
@pytest.mark.parametrize("scales", [None, (0.03, 0.5), ([0.004, 2.0], [0.7, 0.02])], ids=["none", "tensor", "head"])
def test_fp8_caches(start, cache, scales):
    serve(start(Grouped(scales=scales), kv_cache_dtype=cache))


@pytest.mark.parametrize("keeps_queries", [False, True])
def test_vllms_setting_decides_whether_queries_are_quantised(start, keeps_queries):
    layer = Grouped(scales=(0.03, 0.5))
    serve(start(layer, kv_cache_dtype="fp8", attention_config={"disable_flashinfer_q_quantization": keeps_queries}))
    assert (layer.module.query_quant is None) == keeps_queries


def test_a_cached_prefix(start):
    engine = start(Grouped())
    engine.step({"a": 100})
    engine.share_prefix("b", "a", 64)
    engine.step({"a": 1, "b": 50})


def test_causality_may_change_by_step_and_by_request(start, device):
    engine = start(Grouped(), Grouped(window=10))
    engine.step({"a": 40, "b": 3}, causal=False)
    engine.step({"a": 30, "b": 30})
    engine.step({"a": 30, "b": 30, "c": 4}, causal=torch.tensor([1, 0, 0], dtype=torch.int32, device=device))
    engine.step({"a": 3, "b": 3})


def test_padding_rows_are_zero(start):
    [output] = start(Grouped()).step({"a": 5}, requests=3, rows=8)
    assert not output[5:].any()


def test_measuring_memory_needs_no_metadata(start):
    engine = start(Grouped())
    engine.draw()
    assert not engine.forward(None, 8)[0].any()


def test_metadata_stays_right_after_another_has_been_built(start):
    engine = start(Grouped())
    engine.schedule({"a": 9, "b": 20})
    engine.draw()
    first = engine.build({"a": 9, "b": 20})
    engine.build({"a": 9})
    engine.verify({"a": 9, "b": 20}, engine.forward(first, 29))


def test_drafts_update_their_metadata_in_place(start):
    engine, tokens = start(Grouped(), Grouped(window=20)), {"a": 1, "b": 1}
    engine.step({"a": 30, "b": 15})
    engine.schedule(tokens)
    metadata = engine.build(tokens)
    for _ in range(3):
        engine.schedule(tokens)
        engine.draw()
        for [group] in engine.groups:
            assert group.supports_draft_decode_metadata_update
            group.update_draft_decode_metadata(metadata)
        engine.verify(tokens, engine.forward(metadata, 2))


def test_a_lost_page_is_noticed(start):
    engine = start(Grouped())
    engine.step({"a": 300, "b": 300})
    engine.pages[0]["a"][7] = engine.pages[0]["b"][7]
    with pytest.raises(AssertionError, match="output rows"):
        engine.step({"a": 1})


@pytest.mark.parametrize("offloaded_gb", [0, 1])
def test_a_layer_prefetches_the_projection_after_it(start, monkeypatch, offloaded_gb):
    layer, hints, run = Grouped(), [], rapt.Plan.run
    engine = start(layer, cpu_offload_gb=offloaded_gb)
    with set_current_vllm_config(engine.config):
        holder = torch.nn.ModuleDict({"attn": layer.module, "o_proj": torch.nn.Linear(512, 64, dtype=layer.dtype)})
    weights = holder.o_proj.to(engine.slots.device).weight
    monkeypatch.setattr(
        rapt.Plan, "run", lambda *given, **options: hints.append(options.get("prefetch")) or run(*given, **options)
    )
    serve(engine)
    assert [hint is (None if offloaded_gb else weights) for hint in hints] == [True] * 5
