"""Layers whose keys are not the decoder's own."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from checked_layers import Grouped
from played_engine import make_layers
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import CrossAttention, EncoderOnlyAttention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec


@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_an_encoder_sees_both_ways_and_has_no_cache(start, device, window, cache):
    engine = start(Grouped(), kv_cache_dtype=cache)
    layer = Grouped(window=window, kind=EncoderOnlyAttention)
    make_layers(engine.config, [layer], prefix="encoder")
    name, spec = layer.module.layer_name, AttentionSpec(block_size=16, num_kv_heads=2, head_size=64, dtype=torch.uint8)
    builder = layer.module.get_attn_backend().get_builder_cls()(spec, [name], engine.config, torch.device(device))
    engine.schedule({"a": 70, "b": 1, "c": 30})
    offsets = engine.offsets[:5]
    step = CommonAttentionMetadata(
        offsets, offsets.cpu(), engine.lengths[:4], 4, 101, 70, 70, engine.tables[0, :4, :1], engine.slots[0, :101]
    )
    layer.draw(104)
    with set_forward_context({name: builder.build(0, step)}, engine.config, slot_mapping={name: step.slot_mapping}):
        output = layer.call(104)
    for rows in (slice(0, 70), slice(70, 71), slice(71, 101)):
        layer.verify_against(*(part[rows] for part in layer.inputs), output[rows], causal=False)


def test_cross_attention_stores_the_encoders_keys_once(start, device):
    layer = Grouped(kind=CrossAttention)
    engine = start(layer)
    encoded = torch.tensor([50, 21], dtype=torch.int32)
    lengths = {"encoder_seq_lens": encoded.to(device), "encoder_seq_lens_cpu": encoded.numpy()}
    extras = SimpleNamespace(get_extra_common_attn_kwargs=lambda *_: dict(lengths), get_extra_attn_kwargs=lambda *_: {})
    engine.draw()
    k, v = (part[:71].clone() for part in layer.inputs[1:])
    for tokens, new_keys in (({"a": 3, "b": 60}, (k, v)), ({"a": 1, "b": 1}, (None, None))):
        engine.schedule(tokens)
        engine.tables[0, :2, :4] = torch.tensor([[9, 3, 5, 1], [7, 2, 0, 0]])
        engine.draw()
        q = layer.inputs[0][: sum(tokens.values())]
        metadata = engine.build(tokens, model_specific_attn_metadata=extras)
        with set_forward_context(metadata, engine.config, slot_mapping={}):
            output = layer.module(q, *new_keys).view_as(q)
        for rows, keys in ((slice(tokens["a"]), slice(50)), (slice(tokens["a"], None), slice(50, 71))):
            layer.verify_against(q[rows], k[keys], v[keys], output[rows], causal=False)
        engine.computed |= tokens
