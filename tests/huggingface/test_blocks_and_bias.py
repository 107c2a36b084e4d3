"""Chunks (Llama 4), image spans (Gemma 3 and 4) and a bias by distance (Inkling) need no dense mask."""

import pytest
import torch
from tiny_models import (
    GQA,
    NEW_TOKENS,
    TOKENS,
    WINDOW,
    Contest,
    padded_batch,
    random_model,
    transformers,
)

masking_utils = pytest.importorskip("transformers.masking_utils")

LLAMA4 = GQA | dict(
    head_dim=64, attention_chunk_size=16, no_rope_layers=[1, 0], moe_layers=[], intermediate_size_mlp=128
)
INKLING = GQA | dict(head_dim=64, swa_head_dim=64, swa_num_attention_heads=4, swa_num_key_value_heads=2)
INKLING |= dict(sliding_window_size=WINDOW, rel_extent=20, local_layer_ids=[0], dense_mlp_idx=2)


def model_of(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    return random_model(kind, **{"llama4_text": LLAMA4, "inkling_text": INKLING}[kind])


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(("kind", "option"), [("llama4_text", "attention_chunk"), ("inkling_text", "distance_bias")])
def test_forward(device, kind, option, padding, calls):
    decoder, (tokens, mask) = Contest(model_of(kind), device), padded_batch(padding, device)
    decoder.judge_both(lambda model: model(tokens, attention_mask=mask).logits[mask.bool()])
    assert all(call.mask is None for call in calls)
    assert torch.as_tensor(getattr(calls[0], option)).any()


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama4_text", "inkling_text"])
def test_pieces_of_a_prompt_and_decodes(device, kind, static, calls):
    decoder, (tokens, mask) = Contest(model_of(kind), device), padded_batch("left", device)
    if kind == "inkling_text":  # its convolution lets decoded padding reach the tokens, under eager attention too
        tokens, mask = tokens[:2], mask[:2]
    ends = [9, 31, TOKENS - NEW_TOKENS, *range(TOKENS - NEW_TOKENS + 1, TOKENS + 1)]

    def logits(model):
        config = model.config
        cache = (
            transformers.StaticCache(config, max_cache_len=64) if static else transformers.DynamicCache(config=config)
        )
        pieces = zip([0, *ends], ends, strict=False)
        parts = [model(tokens[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits for a, b in pieces]
        return torch.cat(parts, 1)[mask.bool()]

    decoder.judge_both(logits)
    assert all(call.mask is None or len(call.q) == len(tokens) for call in calls)


def block_ids(device):
    ids = torch.full((3, TOKENS), -1, device=device)
    ids[0, 2:40], ids[0, 40:44], ids[1, 15:45] = 0, 1, 0
    return ids


def within_window(ids):
    """As Gemma 3 and 4 make theirs."""
    overlays = dict(or_mask_function=masking_utils.blockwise_overlay(ids))
    return overlays | dict(and_mask_function=masking_utils.sliding_window_overlay(WINDOW))


SPANS = {
    "causal": (masking_utils.create_causal_mask, lambda ids: dict(block_sequence_ids=ids)),
    "beside a window": (masking_utils.create_sliding_window_causal_mask, lambda ids: dict(block_sequence_ids=ids)),
    "within a window": (masking_utils.create_causal_mask, within_window),
}


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("form", SPANS)
def test_image_spans(device, form, padding, calls):
    llama, (tokens, mask) = Contest(random_model("llama", sliding_window=WINDOW), device), padded_batch(padding, device)
    create, overlays = SPANS[form]

    def mask_of(model):
        embeddings = torch.empty(3, TOKENS, 0, device=device, dtype=model.dtype)
        return create(model.config, embeddings, mask, None, **overlays(block_ids(device)))

    llama.judge_both(lambda model: model(tokens, attention_mask=mask_of(model)).logits[mask.bool()])
    assert all(call.mask is None and len(call.spans.bounds) == 3 for call in calls)
    assert torch.equal(mask_of(llama.rapt).as_tensor() == 0, mask_of(llama.exact) == 0)


def test_a_mask_of_chunks_is_that_of_eager_attention():
    llama, (_, mask) = Contest(model_of("llama4_text"), "cpu"), padded_batch("left")
    ours, theirs = (
        masking_utils.create_chunked_causal_mask(model.config, torch.empty(3, TOKENS, 0), mask, None)
        for model in (llama.rapt, llama.exact)
    )
    assert torch.equal(ours.as_tensor() == 0, theirs == 0)
