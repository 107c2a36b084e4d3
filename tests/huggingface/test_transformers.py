"""Models of transformers give the same results through Rapt as through its eager attention."""

import pytest
import torch
from tiny_models import (
    DECODERS,
    LAYERS,
    NEW_TOKENS,
    PADDINGS,
    TOKENS,
    WIDTH,
    WINDOW,
    Contest,
    padded_batch,
    random_model,
    random_tokens,
    transformers,
    using,
)

import rapt

masking_utils = pytest.importorskip("transformers.masking_utils")


@pytest.fixture(params=DECODERS)
def decoder(request, device):
    return Contest(random_model(request.param), device)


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
        (masking_utils.create_causal_mask, dict(or_mask_function=lambda batch, head, query, key: key < 20)),
        (
            masking_utils.create_causal_mask,
            dict(and_mask_function=lambda batch, head, query, key: key % 3 == query % 3),
        ),
        (masking_utils.create_causal_mask, dict(block_sequence_ids=torch.arange(TOKENS).expand(3, -1) // 8 % 3)),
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
        (dict(position_bias=torch.zeros(1, 8, 4, 4), is_causal=False, attention_mask=None), "position_bias"),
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
