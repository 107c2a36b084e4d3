"""Models of transformers give the same results through Rapt as through its eager attention."""

import copy
import functools
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rapt

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402
from transformers.generation.continuous_batching import continuous_api  # noqa: E402

import rapt.transformers  # noqa: E402

PRETRAINED = "openai-community/gpt2"
VOCABULARY, WIDTH, LAYERS, WINDOW, TOKENS, NEW_TOKENS = 256, 128, 2, 24, 50, 6
PAGES, PAGE_SIZE = 64, 16
# Of a row of logits. Rapt's own bound is 1e-5, and eager attention and the layers between add as much.
FLOAT32_ERROR = 2e-5

SIZES = dict(vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=LAYERS)
NO_SPECIAL_TOKENS = dict(pad_token_id=0, bos_token_id=None, eos_token_id=None)
DECODERS = {
    "llama": dict(num_attention_heads=8, num_key_value_heads=2, head_dim=128),
    "gemma2": dict(
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=256,
        query_pre_attn_scalar=144,
        sliding_window=WINDOW,
        attn_logit_softcapping=2.0,
        tie_word_embeddings=False,
    ),
    # All experts serve every token, or rounding could send one to another expert and swamp attention's error.
    "gpt_oss": dict(
        num_attention_heads=8,
        num_key_value_heads=1,
        head_dim=64,
        sliding_window=WINDOW,
        num_local_experts=2,
        num_experts_per_tok=2,
        experts_implementation="batched_mm",
    ),
}
# The tokens of each row that are no padding.
PADDINGS = {
    "none": [[(0, TOKENS)]] * 3,
    "left": [[(0, TOKENS)], [(11, TOKENS)], [(TOKENS - 3, TOKENS)]],
    "right": [[(0, TOKENS)], [(0, 37)], [(0, 3)]],
    "gaps": [[(0, TOKENS)], [(2, 30), (41, TOKENS)], [(0, 5), (TOKENS - 1, TOKENS)]],
}

downloads = pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="HF_HUB_OFFLINE is set")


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


def random_model(kind, auto_class=transformers.AutoModelForCausalLM, **settings):
    """Scores have a spread of 1 to 2, so that attention picks keys, and sinks are as large as the best of them."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | NO_SPECIAL_TOKENS | DECODERS.get(kind, {}) | settings)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    for name, weights in model.named_parameters():
        if name.endswith("sinks"):
            weights.uniform_(2, 5)
        elif weights.ndim == 2:
            gain = 1.25 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1
            weights.normal_(std=gain * weights.shape[1] ** -0.5)
        weights.copy_(weights.bfloat16())
    return model


def using(model, implementation, dtype=torch.float32):
    """A copy. Buffers, such as RoPE's frequencies, stay in float32 as they do when a model is loaded."""
    model = copy.deepcopy(model)
    for weights in model.parameters():
        weights.data = weights.data.to(dtype)
    model.set_attn_implementation(implementation)
    return model


class Contest:
    """A model with Rapt, in float32 on the CPU or bfloat16 on the GPU, and the eager models that judge it."""

    def __init__(self, model, device):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self.exact = model.to(device)
        self.rapt = using(model, "rapt", dtype)
        self.rounded = None if device == "cpu" else using(model, "eager", dtype)

    def judge(self, got, compute):
        """`compute` takes an eager model to the rows that `got` should hold."""
        want = compute(self.exact)
        assert got.shape == want.shape
        if self.rounded is None:
            assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() <= FLOAT32_ERROR
        else:
            assert (got.float() - want).norm() <= 2 * (compute(self.rounded).float() - want).norm()

    def judge_both(self, compute):
        self.judge(compute(self.rapt), compute)


@pytest.fixture(params=DECODERS)
def decoder(request, device):
    return Contest(random_model(request.param), device)


def random_tokens(*shape, device="cpu"):
    return torch.randint(1, VOCABULARY, shape).to(device)


def padded_batch(padding, device="cpu"):
    mask = torch.zeros(3, TOKENS, dtype=torch.long)
    for row, spans in enumerate(PADDINGS[padding]):
        for begin, end in spans:
            mask[row, begin:end] = 1
    return random_tokens(3, TOKENS, device=device), mask.to(device)


def generate_batch(model, prompts, new_tokens, **settings):
    """Steps are smaller than the longest prompts, so those come in chunks, beside the others' decodes."""
    page_size = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    settings = {page_size: PAGE_SIZE, "num_blocks": PAGES, "max_batch_tokens": 32, "return_logprobs": True} | settings
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings),
        progress_bar=False,
    ).values()
    assert [result.error for result in results] == [None] * len(prompts)
    assert [result.prompt_ids for result in results] == prompts
    return list(results)


@pytest.fixture(scope="module")
def pretrained():
    """The model with Rapt, a batch padded on the left, and the tokens that eager attention adds to it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        PRETRAINED, dtype=torch.float32, attn_implementation="rapt"
    )
    texts = [
        "The capital of France is",
        "def fibonacci(n):",
        "A lighthouse keeper rowed to the mainland every spring to buy oil, rope, flour and a year's supply of books, "
        "but this year, when he reached the harbour, he found that",
    ]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    model.set_attn_implementation("eager")
    tokens = model.generate(**batch, max_new_tokens=12, do_sample=False)[:, -12:].tolist()
    model.set_attn_implementation("rapt")
    return model, batch, tokens


@downloads
def test_pretrained_model_generates_the_same_tokens_for_a_padded_batch(pretrained, calls):
    model, batch, want = pretrained
    assert model.generate(**batch, max_new_tokens=12, do_sample=False)[:, -12:].tolist() == want
    assert len(calls) == 12 * model.config.num_hidden_layers


@downloads
def test_pretrained_model_generates_the_same_tokens_under_continuous_batching(pretrained, calls):
    model, batch, want = pretrained
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)]
    assert [result.generated_tokens for result in generate_batch(model, prompts, 12)] == want
    assert sum(isinstance(call.keys, rapt.PageList) for call in calls) >= 11 * model.config.num_hidden_layers
    assert model.config._attn_implementation == "rapt"


@downloads
@pytest.mark.parametrize(
    ("chat_template", "text"), [(None, " 6, 7,"), ("{{ messages[0].content }} 6, 7,", " 8, 9,")], ids=["plain", "chat"]
)
def test_example_prints_text_and_speed(chat_template, text, monkeypatch, capsys, calls):
    load_tokenizer = functools.partial(transformers.AutoTokenizer.from_pretrained, chat_template=chat_template)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load_tokenizer)
    monkeypatch.setattr(sys, "argv", ["generate.py", "1, 2, 3, 4, 5,", "--model", PRETRAINED, "--tokens", "4"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.splitlines()[0] == text and "tokens/s" in printed and calls


@pytest.mark.parametrize("padding", PADDINGS)
def test_forward(decoder, device, padding, calls):
    tokens, mask = padded_batch(padding, device)
    decoder.judge_both(lambda model: model(tokens, attention_mask=mask).logits[mask.bool()])
    assert [call.mask is not None for call in calls] == [padding == "gaps"] * LAYERS


@pytest.mark.parametrize(
    ("kind", "option", "wrong"),
    [
        ("llama", "first_keys", None),
        ("gemma2", "soft_cap", None),
        ("gemma2", "scale", None),
        ("gemma2", "window_left", WINDOW),
        ("gpt_oss", "sinks", None),
        ("gpt_oss", "window_left", WINDOW),
    ],
)
def test_the_random_models_show_a_lost_option_even_in_bfloat16(kind, option, wrong, monkeypatch):
    attention = rapt.attention

    def spoil(*arguments, **options):
        return attention(
            *arguments, **options | ({} if option == "window_left" and options[option] < 0 else {option: wrong})
        )

    model, (tokens, mask) = random_model(kind), padded_batch("left")
    monkeypatch.setattr(rapt, "attention", spoil)
    want, rounded, spoilt = (
        each(tokens, attention_mask=mask).logits[mask.bool()]
        for each in (model, using(model, "eager", torch.bfloat16), using(model, "rapt"))
    )
    assert (spoilt - want).norm() > 2 * (rounded - want).norm()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("padding", "prompt"), [("none", TOKENS), ("none", WINDOW - 3), ("left", TOKENS), ("gaps", TOKENS)]
)
def test_generate(decoder, device, cache, padding, prompt, calls):
    tokens, mask = (each[:, :prompt] for each in padded_batch(padding, device))
    result = decoder.rapt.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.nn.functional.pad(mask, (0, NEW_TOKENS - 1), value=1)
    inputs = dict(input_ids=result.sequences[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0))
    decoder.judge(torch.stack(result.logits, dim=1), lambda model: model(**inputs).logits[:, -NEW_TOKENS:])
    assert len(calls) == NEW_TOKENS * LAYERS


@pytest.mark.parametrize("static", [False, True])
def test_chunks_attend_to_the_cache_in_place(decoder, device, static, calls):
    tokens, mask = padded_batch("left", device)
    config = decoder.rapt.config
    cache = transformers.StaticCache(config, max_cache_len=64) if static else transformers.DynamicCache(config=config)
    logits = [
        decoder.rapt(tokens[:, begin:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for begin, end in [(0, 9), (9, 20), (20, 31), (31, TOKENS)]
    ]
    decoder.judge(
        torch.cat(logits, 1)[mask.bool()], lambda model: model(tokens, attention_mask=mask).logits[mask.bool()]
    )
    assert all(call.mask is None for call in calls)
    assert calls[-1].k.data_ptr() == cache.layers[-1].keys.data_ptr()


@pytest.mark.parametrize("padding", ["none", "left"])
def test_generate_compiles_into_one_graph(padding):
    model, (tokens, mask) = random_model("gemma2"), padded_batch(padding)
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    def logits(model, **settings):
        settings |= dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
        return torch.stack(model.generate(tokens, attention_mask=mask, **settings).logits)

    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    gemma = Contest(model, "cpu")
    gemma.judge(logits(gemma.rapt, cache_implementation="static", compile_config=config), logits)
    assert graphs and all("rapt" in graph for graph in graphs)


@pytest.mark.gpu
def test_a_padded_decode_step_does_not_synchronise():
    model = using(random_model("gemma2").cuda(), "rapt", torch.bfloat16)
    tokens, mask = padded_batch("left", "cuda")
    cache = model(tokens[:, :-1], attention_mask=mask[:, :-1]).past_key_values
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(tokens[:, -1:], attention_mask=mask, past_key_values=cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")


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


# GPT-OSS does not look for packed sequences in its position ids, whatever its attention.
@pytest.mark.parametrize(
    ("kind", "marked_by"), [("llama", "position_ids"), ("gemma2", "position_ids"), ("gpt_oss", "cu_seq_lens")]
)
def test_packed_sequences(kind, device, marked_by, calls):
    decoder = Contest(random_model(kind), device)
    rows = [(30, 1, 19), (8, 42)]
    tokens = random_tokens(2, TOKENS, device=device)
    positions = torch.tensor([[i for length in row for i in range(length)] for row in rows], device=device)
    starts = torch.tensor([0, 30, 31, 50, 58, 100], dtype=torch.int32, device=device)
    marks = dict(use_cache=False) if marked_by == "position_ids" else dict(cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    sequences = tokens.flatten().split([*rows[0], *rows[1]])
    decoder.judge(
        decoder.rapt(tokens, position_ids=positions, **marks).logits.flatten(0, 1),
        lambda model: torch.cat([model(sequence[None]).logits[0] for sequence in sequences]),
    )
    assert [call.mask for call in calls] == [None] * LAYERS


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize(
    ("kind", "settings"), [("bert", {}), ("modernbert", dict(local_attention=16, cls_token_id=1, sep_token_id=2))]
)
def test_encoders(kind, settings, device, padding, calls):
    encoder = Contest(random_model(kind, transformers.AutoModel, num_attention_heads=2, **settings), device)
    tokens, mask = padded_batch(padding, device)
    encoder.judge_both(lambda model: model(tokens, attention_mask=mask).last_hidden_state[mask.bool()])
    assert [call.mask for call in calls] == [None] * LAYERS


@pytest.mark.parametrize("padding", ["none", "right"])
def test_cross_attention(device, padding, calls):
    sizes = dict(encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=WIDTH, decoder_ffn_dim=WIDTH)
    bart = Contest(random_model("bart", transformers.AutoModelForSeq2SeqLM, decoder_layers=LAYERS, **sizes), device)
    (source, mask), target = padded_batch(padding, device), random_tokens(3, 8, device=device)
    inputs = dict(input_ids=source, attention_mask=None if padding == "none" else mask)
    start = bart.rapt(**inputs, decoder_input_ids=target[:, :-1])
    step = bart.rapt(**inputs, decoder_input_ids=target[:, -1:], past_key_values=start.past_key_values)
    bart.judge(
        torch.cat([start.logits, step.logits], 1), lambda model: model(**inputs, decoder_input_ids=target).logits
    )
    assert len(calls) == 2 * 3 * LAYERS


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_four_axes(decoder, device, additive):
    tokens = random_tokens(2, TOKENS, device=device)
    visible = ((torch.rand(1, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)).to(device)

    def bias(model):
        return torch.where(visible, 0.0, -torch.inf).to(model.dtype)

    got = decoder.rapt(tokens, attention_mask=bias(decoder.rapt) if additive else visible).logits
    decoder.judge(got, lambda model: model(tokens, attention_mask=bias(model)).logits)


@pytest.mark.parametrize(
    ("create", "overlay"),
    [
        (masking_utils.create_chunked_causal_mask, {}),
        (masking_utils.create_causal_mask, dict(or_mask_function=lambda batch, head, query, key: key < 20)),
        (
            masking_utils.create_causal_mask,
            dict(and_mask_function=lambda batch, head, query, key: key % 3 == query % 3),
        ),
        (masking_utils.create_causal_mask, dict(block_sequence_ids=torch.arange(TOKENS).expand(3, -1) // 8)),
    ],
)
def test_other_patterns_are_honoured(create, overlay):
    llama, (tokens, mask) = Contest(random_model("llama", attention_chunk_size=16), "cpu"), padded_batch("left")

    def logits(model):
        made = create(model.config, torch.empty(3, TOKENS, 0), mask, None, **overlay)
        return model(tokens, attention_mask=made).logits[mask.bool()]

    llama.judge_both(logits)


def test_a_mask_moves_to_the_device_of_its_layer(device):
    gemma, (tokens, mask) = Contest(random_model("gemma2"), device), padded_batch("right")

    def logits(model):
        made = masking_utils.create_causal_mask(model.config, torch.empty(3, TOKENS, 0, dtype=model.dtype), mask, None)
        masks = dict.fromkeys(model.config.layer_types, made.to(device, non_blocking=True))
        return model(tokens.to(device), attention_mask=masks).logits

    gemma.judge_both(logits)


def test_autocast(device, calls):
    model, tokens = random_model("llama").to(device), random_tokens(2, TOKENS, device=device)
    want = model(tokens).logits
    with torch.autocast(device, torch.bfloat16):
        got, rounded = using(model, "rapt")(tokens).logits, model(tokens).logits
    assert (got - want).norm() <= 2 * (rounded - want).norm()
    assert [call.q.dtype for call in calls] == [torch.bfloat16] * LAYERS


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (dict(output_attentions=True), "output_attentions"),
        (dict(head_mask=torch.ones(8)), "head_mask"),
        (dict(position_bias=torch.zeros(1, 8, 4, 4)), "position_bias"),
        (dict(a_future_option=3), "a_future_option"),
        (dict(attention_mask=torch.ones(1, 8, 4, 4, dtype=torch.bool)), "attention_mask for each head"),
        (dict(attention_mask=torch.ones(1, 1, 4, 5, dtype=torch.bool)), r"broadcast to \(1, 1, 4, 4\)"),
        (dict(attention_mask=torch.ones(1, 1, 4, 4, dtype=torch.long)), "attention_mask of torch.int64"),
        (dict(attention_mask=torch.full((1, 1, 4, 4), -0.5)), "adds a bias"),
        (dict(attention_mask=torch.ones(1, 4, 4)), "attention_mask of 3 axes"),
        (dict(cu_seq_lens_q=torch.tensor([0, 4])), "both are tensors"),
        (
            dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 4]))
            | dict(attention_mask=torch.tensor([[0, 1, 1, 1]])),
            "together with padding",
        ),
    ],
)
def test_refused_inputs(inputs, message):
    with pytest.raises(ValueError, match=message):
        using(random_model("llama"), "rapt")(random_tokens(1, 4), **inputs)


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(vocab_size=VOCABULARY)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="rapt").eval()
    with pytest.raises(ValueError, match="outside transformers' attention interface"):
        model(random_tokens(1, 4))


def test_training_is_refused():
    model, tokens = using(random_model("llama", attention_dropout=0.1), "rapt"), random_tokens(1, 4)
    with torch.enable_grad(), pytest.raises(ValueError, match=r"gradients.*torch\.no_grad"):
        model(tokens)
    with pytest.raises(ValueError, match=r"dropout.*model\.eval"):
        model.train()(tokens)


@pytest.mark.gpu
def test_float32_on_the_gpu_is_refused():
    with pytest.raises(ValueError, match="float32 on the GPU"):
        using(random_model("llama").cuda(), "rapt")(random_tokens(1, 4, device="cuda"))
