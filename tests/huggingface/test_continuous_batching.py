"""Continuous batching gives the results of eager attention, or is refused with the cause."""

import re

import pytest
import torch
from tiny_models import (
    DECODERS,
    GEMMA4,
    GQA,
    LAYERS,
    PAGE_SIZE,
    PAGES,
    SIZES,
    WIDTH,
    WINDOW,
    Contest,
    generate_batch,
    padded_batch,
    random_model,
    random_tokens,
    randomised,
    run_batch,
    transformers,
    using,
)

import rapt

continuous_api = pytest.importorskip("transformers.generation.continuous_batching.continuous_api")
paged_cache = pytest.importorskip("transformers.generation.continuous_batching.cache")
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
LATENTS = dict(
    num_attention_heads=4,
    num_key_value_heads=4,
    kv_lora_rank=32,
    q_lora_rank=32,
    qk_rope_head_dim=16,
    qk_nope_head_dim=16,
    v_head_dim=32,
    first_k_dense_replace=LAYERS,
)


@pytest.fixture(params=DECODERS)
def decoder(request, device):
    return Contest(random_model(request.param), device)


def judge_continuous_batching(decoder, device, calls, **settings):
    prompts = [random_tokens(length).tolist() for length in (5, 70, WINDOW - 3, 33, 1)]
    prompts.append(prompts[1][:40])  # may share its pages
    results = generate_batch(decoder.rapt, prompts, 12, **settings)

    def log_probabilities(model):
        rows = []
        for result in results:
            tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
            logits = model(tokens[:, :-1]).logits[0, -12:].float()
            rows.append(logits.log_softmax(-1).gather(1, tokens[0, -12:, None])[:, 0])
        return torch.stack(rows)

    decoder.judge(torch.tensor([result.logprobs for result in results], device=device), log_probabilities)
    paged = [call for call in calls if isinstance(call.keys, rapt.PageList)]
    assert paged and all(len(call.k) >= PAGES * PAGE_SIZE for call in paged), "the cache was gathered"
    assert all(call.mask is None for call in calls)


def test_continuous_batching(decoder, device, calls, monkeypatch):
    # With FlashAttention at hand, transformers would rather use that.
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: True)
    judge_continuous_batching(decoder, device, calls)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_continuous_batching_in_cuda_graphs(kind, calls):
    settings = dict(use_cuda_graph=True, q_padding_interval_size=16, kv_padding_interval_size=256)
    judge_continuous_batching(Contest(random_model(kind), "cuda"), "cuda", calls, **settings)


def test_continuous_batching_of_other_implementations_is_left_alone(calls):
    model, prompts = random_model("llama"), [random_tokens(40).tolist()]
    want = model.generate(torch.tensor(prompts), max_new_tokens=4, do_sample=False)[0, -4:].tolist()
    assert generate_batch(using(model, "paged|eager"), prompts, 4)[0].generated_tokens == want
    assert not calls


@pytest.mark.filterwarnings("error:a function that calls Rapt runs uncompiled")
def test_a_compiled_step():
    model, prompts = random_model("llama", num_hidden_layers=2), [random_tokens(9).tolist()]
    want = model.generate(torch.tensor(prompts), max_new_tokens=2, do_sample=False)[0, -2:].tolist()
    config = transformers.CompileConfig(backend="eager", mode=None, dynamic=False)
    settings = dict(
        varlen_compile_config=config, q_padding_interval_size=32, kv_padding_interval_size=PAGES * PAGE_SIZE
    )
    torch.compiler.reset()
    assert generate_batch(using(model, "rapt"), prompts, 2, **settings)[0].generated_tokens == want


@pytest.mark.skipif(VERSION >= (5, 19), reason="transformers has no paged cache for layers that share keys")
def test_layers_that_share_keys(calls):
    judge_continuous_batching(Contest(random_model("gemma4_text", **GEMMA4), "cpu"), "cpu", calls)


@pytest.mark.skipif(VERSION >= (5, 19), reason="transformers cannot size this model's paged cache")
def test_idle_layers_of_cross_attention(calls):
    config = transformers.MllamaTextConfig(
        **SIZES | GQA | dict(num_hidden_layers=3, pad_token_id=0, bos_token_id=1, eos_token_id=2),
        cross_attention_layers=[1],
    )
    model = randomised(using(transformers.MllamaForCausalLM(config), "eager"))
    judge_continuous_batching(Contest(model, "cpu"), "cpu", calls)


@pytest.mark.skipif(not hasattr(paged_cache, "MLACacheAllocator"), reason="transformers has no paged cache for latents")
def test_a_cache_of_latents():
    model, prompts = random_model("deepseek_v3", **LATENTS), [random_tokens(length).tolist() for length in (5, 40)]
    want = [model.generate(torch.tensor([each]), max_new_tokens=4)[0, -4:].tolist() for each in prompts]
    assert [result.generated_tokens for result in generate_batch(using(model, "rapt"), prompts, 4)] == want


def refusal(model):
    """The message, which is raised if the model's description gives it away, and otherwise is each result's error."""
    try:
        results = run_batch(model, [random_tokens(length).tolist() for length in (5, 9)], 2)
    except ValueError as error:
        return str(error)
    assert len(results) == 2 and results[0].error == results[1].error
    return str(results[0].error)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("stablelm", GQA, "the batch's keywords"),
        ("nemotron", GQA, "the batch's keywords"),
        ("diffllama", GQA, "layer 0 (calls attention twice|changes its keys or values)"),
        ("jetmoe", dict(num_key_value_heads=2, kv_channels=32), "layer 0 (has keys and values of|changes its keys)"),
        ("doge", GQA, "makes a mask of its own|attention_mask for each head"),
        pytest.param(
            "recurrent_gemma",
            GQA | dict(block_types=["recurrent", "attention"]),
            "recurrent state",
            marks=pytest.mark.skipif(VERSION >= (5, 19), reason="transformers refuses it itself"),
        ),
        ("bart", dict(decoder_layers=LAYERS, decoder_ffn_dim=WIDTH), "takes no position_ids"),
    ],
)
def test_models_that_it_would_get_wrong_are_refused(kind, settings, cause):
    assert re.search(f"does not support .*({cause})", refusal(using(random_model(kind, **settings), "rapt")))


def test_a_layer_that_bypasses_the_attention_interface_is_refused():
    model = using(random_model("llama"), "rapt")
    attention = model.model.layers[1].self_attn
    forward = attention.forward
    # The forward pass that sizes the cache is left alone.
    attention.forward = lambda hidden_states, **keywords: (
        (hidden_states, None) if "read_index" in keywords else forward(hidden_states, **keywords)
    )
    assert "layer 1 does not pass the batch's keywords" in refusal(model)


def test_a_padded_forward_pass_beside_a_manager_keeps_its_padding_or_is_refused():
    llama, (tokens, mask) = Contest(random_model("llama"), "cpu"), padded_batch("left")
    config = transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=32)
    llama.rapt.init_continuous_batching(transformers.GenerationConfig(eos_token_id=-1), config)
    if VERSION < (5, 19):
        with pytest.raises(ValueError, match="stop the manager"):
            llama.rapt(tokens, attention_mask=mask)
    else:
        llama.judge_both(lambda model: model(tokens, attention_mask=mask).logits[mask.bool()])
