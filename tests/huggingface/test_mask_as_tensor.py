"""A model that computes with its mask finds in it the tensor that eager attention gets."""

import copy

import pytest
import torch
from tiny_models import (
    GEMMA4,
    GQA,
    LAYERS,
    SIZES,
    TOKENS,
    WIDTH,
    WINDOW,
    Contest,
    padded_batch,
    random_model,
    random_tokens,
    randomised,
    transformers,
)

masking_utils = pytest.importorskip("transformers.masking_utils")


def masks(create, tokens, padding, *, cached=0, cache_class=None, dtype=torch.float32, **options):
    """Rapt's mask and eager attention's, for the last `tokens` after `cached` others."""
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=WINDOW if "sliding" in create else None)
    cache, made = None, []
    if cache_class is not None:
        cache = getattr(transformers, cache_class)(
            config=config, **{"max_cache_len": 64} if "Static" in cache_class else {}
        )
        cache.update(*torch.zeros(2, 3, 1, cached, 1), 0)
    is_token = None if padding is None else padded_batch(padding)[1][:, : cached + tokens]
    for config._attn_implementation in ("rapt", "eager"):
        made.append(
            getattr(masking_utils, create)(config, torch.empty(3, tokens, 0, dtype=dtype), is_token, cache, **options)
        )
    if cache is not None:
        cache.update(*torch.zeros(2, 3, 1, tokens, 1), 0)  # as the first layer does, which moves the cache's offset
    return made


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("create", ["create_causal_mask", "create_sliding_window_causal_mask"])
@pytest.mark.parametrize("padding", [None, "left", "right", "gaps"])
@pytest.mark.parametrize("cache_class", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize(("cached", "tokens"), [(3, 9), (9, 41), (9, 1), (49, 1)])
def test_the_entries_of_causal_masks(create, padding, cache_class, cached, tokens):
    got, want = masks(create, tokens, padding, cached=cached, cache_class=cache_class)
    assert_same(got.clone(), want)


@pytest.mark.parametrize(
    ("create", "padding", "options"),
    [
        ("create_bidirectional_mask", "right", {}),
        ("create_bidirectional_sliding_window_mask", "left", {}),
        ("create_sliding_window_causal_mask", None, dict(position_ids=(torch.arange(TOKENS) % 30)[None])),
        ("create_causal_mask", "left", dict(or_mask_function=lambda batch, head, query, key: key < 20)),
    ],
)
def test_the_entries_of_other_masks(create, padding, options):
    got, want = masks(create, TOKENS, padding, dtype=torch.bfloat16, **options)
    assert_same(got.clone(), want)


USES = {
    "slice": lambda mask: mask[:, :, -7:, :].clone(),
    "slice twice": lambda mask: mask[:, :, 3:][:, :, 5:].clone(),
    "slice in the middle": lambda mask: mask[:, :, 3:9].clone(),
    "slice the keys": lambda mask: mask[:, :, :, :9].clone(),
    "slice the batch": lambda mask: mask[1:].clone(),
    "index": lambda mask: mask[:, 0, ..., None],
    "cat": lambda mask: torch.cat([mask, torch.ones(3, 1, TOKENS, 2)], dim=-1),
    "cat with itself": lambda mask: torch.cat([mask, mask], dim=-1).clone(),
    "cat into heads": lambda mask: torch.cat((mask, mask), 1),
    "keyword": lambda mask: torch.add(torch.ones(1), other=mask),
    "pad": lambda mask: torch.nn.functional.pad(mask, (0, 2), value=0.0),
    "arithmetic": lambda mask: torch.ones(1) + mask + (1.0 - mask / 2) * (-mask > 0),
    "compare": lambda mask: (mask == 0) & (mask != 1) & ~(mask < -1),
    "convert": lambda mask: mask.to(torch.float64) + mask.to("cpu", torch.bool) + mask.to(torch.ones(1)).float(),
    "describe": lambda mask: torch.ones(*mask.shape, mask.size(-1), mask.dim(), dtype=mask.dtype, device=mask.device),
}


@pytest.mark.parametrize("padding", ["left", "gaps"])
@pytest.mark.parametrize("use", USES)
def test_uses(use, padding):
    got, want = masks("create_causal_mask", TOKENS, padding, dtype=torch.bfloat16)
    assert_same(USES[use](got), USES[use](want))


def assign(mask):
    mask[:, :, -3:, 5:9] = -torch.inf


@pytest.mark.parametrize(
    "write", [assign, lambda mask: mask[:, :, -3:].masked_fill_(torch.arange(TOKENS) % 2 == 1, -torch.inf)]
)
def test_attention_follows_what_was_written_to_a_mask(write):
    llama, tokens = Contest(random_model("llama"), "cpu"), random_tokens(3, TOKENS)

    def logits(model):
        mask = masking_utils.create_causal_mask(model.config, torch.empty(3, TOKENS, 0), None, None)
        write(mask)
        return model(tokens, attention_mask=mask).logits

    llama.judge_both(logits)


def judge_generation(contest, tokens, mask, **settings):
    """The eager models are fed the tokens that Rapt chose, which rounding could change."""
    settings |= dict(attention_mask=mask, max_new_tokens=3, do_sample=False)
    settings |= dict(output_logits=True, return_dict_in_generate=True, disable_compile=True)
    result = contest.rapt.generate(tokens, **settings)

    def logits(model):
        def chosen(row, past):
            return [int(result.sequences[row, len(past)])]

        return torch.stack(model.generate(tokens, prefix_allowed_tokens_fn=chosen, **settings).logits)

    contest.judge(torch.stack(result.logits), logits)


@pytest.mark.parametrize(("padding", "cache"), [("none", "dynamic"), ("left", "static"), ("gaps", "dynamic")])
def test_gemma4_slices_the_queries(device, padding, cache, calls):
    gemma = Contest(random_model("gemma4_text", **GEMMA4), device)
    judge_generation(gemma, *padded_batch(padding, device), cache_implementation=cache)
    assert [call.mask is not None for call in calls[:4]] == [padding == "gaps"] * 4


def test_a_sliced_mask_compiles_into_one_graph():
    gemma, tokens = Contest(random_model("gemma4_text", **GEMMA4), "cpu"), random_tokens(2, TOKENS)
    torch.compiler.reset()
    got = torch.compile(gemma.rapt, fullgraph=True, backend="eager")(tokens, logits_to_keep=2).logits
    gemma.judge(got, lambda model: model(tokens).logits[:, -2:])


def random_t5gemma2():
    text = SIZES | GQA | dict(head_dim=64, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    config = transformers.T5Gemma2Config(
        encoder=dict(text_config=text, vision_config=vision, mm_tokens_per_image=4), decoder=text, eos_token_id=None
    )
    return randomised(transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager"))


def test_concatenated_masks_compile_into_one_graph():
    gemma, (tokens, mask) = Contest(random_t5gemma2(), "cpu"), padded_batch("right")
    inputs = dict(input_ids=tokens, attention_mask=mask, decoder_input_ids=random_tokens(3, 30), use_cache=False)
    torch.compiler.reset()
    got = torch.compile(gemma.rapt, fullgraph=True, backend="eager")(**inputs).logits
    gemma.judge(got, lambda model: model(**inputs).logits)


@pytest.mark.parametrize(("padding", "cache"), [("none", "dynamic"), ("right", "dynamic"), ("right", "static")])
def test_t5gemma2_concatenates_masks(device, padding, cache, calls):
    judge_generation(Contest(random_t5gemma2(), device), *padded_batch(padding, device), cache_implementation=cache)
    assert len(calls) == (1 + 3) * LAYERS


def test_deepseek_v4_extends_the_mask(calls):
    sizes = dict(num_attention_heads=4, head_dim=64, q_lora_rank=32, o_lora_rank=32, o_groups=2, index_head_dim=32)
    experts = dict(n_routed_experts=2, num_experts_per_tok=2, moe_intermediate_size=32)
    layers = dict(layer_types=["compressed_sparse_attention", "sliding_attention"], sliding_window=WINDOW)
    model, tokens = random_model("deepseek_v4", **sizes, **experts, **layers), random_tokens(2, TOKENS)
    Contest(model, "cpu").judge_both(lambda model: model(tokens).logits)
    assert calls[0].mask.data.numel() > 2 * TOKENS * TOKENS


@pytest.mark.parametrize(
    ("kind", "settings"), [("bloom", {}), ("mpt", dict(n_heads=4)), ("xglm", dict(attention_heads=4, ffn_dim=WIDTH))]
)
def test_models_with_attention_of_their_own(kind, settings):
    eager, (tokens, mask) = random_model(kind, **settings), padded_batch("left")
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(eager.config), attn_implementation="rapt")
    model.load_state_dict(eager.state_dict())
    assert_same(model.eval()(tokens, attention_mask=mask).logits, eager(tokens, attention_mask=mask).logits)


def test_the_audio_encoder_of_gemma4_folds_the_mask_into_blocks():
    """In 5.17 it takes the mask for a bool one, and so is right only under SDPA, its default."""
    config = transformers.Gemma4AudioConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=32
    )
    default = randomised(transformers.Gemma4AudioModel(config))
    model = copy.deepcopy(default)
    model.config._attn_implementation = "rapt"
    features, mask = torch.randn(2, 120, 128), torch.arange(120) < torch.tensor([[120], [70]])
    assert_same(model(features, mask).last_hidden_state, default(features, mask).last_hidden_state)
