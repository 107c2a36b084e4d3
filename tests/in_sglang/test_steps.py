"""Prompts, mixed batches and decodes, for each kind of layer and pool."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang")

from played_scheduler import BF16, latent_layer, layer
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalInputs
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.multimodal.modality import Modality
from transformers import Gemma3Config, Gemma4Config

import rapt
from cases import E4M3, E5M2, over
from reference import assert_lse_close, assert_rows_close, assert_same_bits, attend

WINDOWS = (layer(window=40, sinks=True), layer(sinks=True), layer(window=40, sinks=True))
MODELS = {
    "Llama": ((layer(dim=128), layer(dim=128)), {}),
    "gpt-oss": (WINDOWS, {"window_pool": True}),
    "Gemma 2 in one pool": ((layer(window=40, logit_cap=3.0), layer(logit_cap=3.0)), {}),
    "Llama 4": ((layer(use_irope=True), layer()), {"chunk": 48, "window_pool": True}),
    "MiMo": ((layer(dim=192, v_head_dim=128),), {}),
    "Grok": ((layer(temperature=16, logit_cap=30.0),), {}),
    "e4m3 with scales": ((layer(scales=(0.25, 2.0)), layer(window=40)), {"kv_dtype": E4M3, "window_pool": True}),
    "e5m2": ((layer(),), {"kv_dtype": E5M2}),
    "MLA": ((latent_layer(),), {}),
    "MLA with joined queries": ((latent_layer(),), {"joins_queries": True}),
    "MLA over e4m3": ((latent_layer(),), {"kv_dtype": E4M3}),
    "deterministic": (WINDOWS, {"window_pool": True, "enable_deterministic_inference": True}),
}
PAGE_SIZES = pytest.mark.parametrize("page_size", [1, 16])


@PAGE_SIZES
@over(MODELS, "layers, options")
def test_a_life_of_requests(start, layers, options, page_size):
    scheduler = start(*layers, page_size=page_size, **options)
    scheduler.extend({0: 150, 1: 1, 2: 46})
    scheduler.share_prefix(3, source=0, count=128)
    scheduler.extend({3: 20, 0: 35, 4: 7})
    if options.get("window_pool"):
        scheduler.free_behind(48)
    scheduler.extend({1: 90, 0: 1, 2: 1}, ForwardMode.MIXED)
    scheduler.decode(2, 0, 3)
    for numbers in [(0, 1, 2), (4, 3, 2), (1,), (2, 1, 0)]:
        scheduler.decode(*numbers, in_graph=True)
    for counts in [{5: 30, 0: 2}, {1: 1, 2: 31}]:
        scheduler.extend(counts, in_graph=True)


@over({"an encoder": AttentionType.ENCODER_ONLY, "both ways": AttentionType.DECODER_BIDIRECTIONAL}, "kind")
def test_layers_that_are_not_causal(start, kind):
    scheduler = start(layer(attn_type=kind), layer(attn_type=kind, window=9))
    scheduler.extend({0: 70, 1: 3})
    scheduler.extend({0: 20})


@PAGE_SIZES
def test_cross_attention(start, page_size):
    scheduler = start(layer(), layer(is_cross_attention=True), page_size=page_size)
    cross, requests = scheduler.layers[1], scheduler.requests[:2]
    for request, count in zip(requests, (37, 5), strict=True):
        request.encoder_tokens = count
    encoded = [token for request in requests for token in scheduler.grow(request, request.encoder_tokens)]
    new = [scheduler.grow(request, 4) for request in requests]
    batch = scheduler.batch(ForwardMode.EXTEND, requests, new)
    batch.encoder_out_cache_loc = batch.out_cache_loc.new_tensor([token.slot for token in encoded])
    inputs, (_, (_, k, v)) = scheduler.draw(8), scheduler.draw(len(encoded))
    for row, token in enumerate(encoded):
        token.keys[cross] = scheduler.stored(cross, k[row], v[row])
    scheduler.backend.init_forward_metadata(batch)
    with forward_context(ForwardContext(attn_backend=scheduler.backend), forward_batch=batch):
        outputs = [scheduler.layers[0](*inputs[0], batch), cross(inputs[1][0], k, v, batch)]
    scheduler.check(requests, new, inputs, outputs)
    scheduler.extend({0: 3, 1: 2})
    scheduler.decode(1, 0, in_graph=True)


GEMMAS = {
    "Gemma 3": lambda: Gemma3Config(architectures=["Gemma3ForConditionalGeneration"]),
    "Gemma 4": lambda: Gemma4Config(
        text_config={"use_bidirectional_attention": "vision"}, architectures=["Gemma4ForConditionalGeneration"]
    ),
}


@PAGE_SIZES
@over(GEMMAS, "config")
def test_images(start, config, page_size):
    scheduler = start(layer(window=20), layer(), config=config(), window_pool=True, page_size=page_size)
    images = scheduler.requests[0].images = ((3, 50), (70, 99))
    items = [MultimodalDataItem(modality=Modality.IMAGE, offsets=[image]) for image in images]
    inputs = MultimodalInputs([*items, MultimodalDataItem(modality=Modality.AUDIO, offsets=[(52, 58)])])
    scheduler.extend({1: 9, 0: 60}, mm_inputs=[None, inputs])
    scheduler.extend({0: 50, 1: 1}, ForwardMode.MIXED, mm_inputs=[inputs, None])
    scheduler.decode(0, 1)


@pytest.mark.parametrize("form", ["no prefix", "one shot", "chunks"])
def test_mla_over_expanded_keys(start, device, form):
    scheduler = start(latent_layer())
    expanded, requests = RadixAttention(4, 192, 0.1, 4, 0, v_head_dim=128), scheduler.requests[:2]
    prefixes, counts = (0, 0) if form == "no prefix" else (90, 0), (40, 33)
    for request, prefix in zip(requests, prefixes, strict=True):
        scheduler.grow(request, prefix)
    new = [scheduler.grow(request, count) for request, count in zip(requests, counts, strict=True)]
    batch = scheduler.batch(ForwardMode.EXTEND, requests, new)
    q, k, v = (
        [torch.randn(rows, 4, dim, device=device, dtype=BF16) for rows in lengths]
        for lengths, dim in [(counts, 192), *((batch.seq_lens_cpu.tolist(), dim) for dim in (192, 128))]
    )
    want = [attend(*each, causal=True, scale=0.1) for each in zip(q, k, v, strict=True)]

    def run(ranges):
        keys = (torch.cat([rows[part] for rows, part in zip(each, ranges, strict=True)]) for each in (k, v))
        with forward_context(ForwardContext(attn_backend=scheduler.backend), forward_batch=batch):
            return expanded(torch.cat(q), *keys, batch, save_kv_cache=False)

    scheduler.backend.init_forward_metadata(batch)
    batch.set_attn_attend_prefix_cache(False)
    batch.mha_one_shot, batch.mha_return_lse = form == "one shot", form == "chunks"
    out = run([slice(0 if batch.mha_one_shot else prefix, None) for prefix in prefixes])
    if form == "chunks":
        parts = [out]
        batch.set_attn_attend_prefix_cache(True)
        batch.prefix_chunk_cu_seq_lens = batch.extend_seq_lens.new_tensor([[0, 64, 64], [0, 26, 26]])
        batch.prefix_chunk_max_seq_lens = [64, 26]
        for nth, keys in enumerate([slice(0, 64), slice(64, 90)]):
            batch.set_prefix_chunk_idx(nth)
            parts.append(run([keys, slice(0)]))
        out, lse = rapt.merge(parts)
        assert_lse_close(lse, torch.cat([each[1] for each in want]), BF16)
    assert_rows_close(out.view(-1, 4, 128), torch.cat([each[0] for each in want]), BF16)


def test_deterministic_bits_do_not_depend_on_the_batch_or_the_cut(start):
    def last_rows(cuts, others):
        scheduler = start(*WINDOWS, window_pool=True, enable_deterministic_inference=True)
        whole, draw, done = scheduler.draw(300), scheduler.draw, 0
        for count in cuts:

            def with_own_rows(rows, own=slice(done, done + count)):
                layers = zip(whole, draw(rows - (own.stop - own.start)), strict=True)
                return [[torch.cat([x[own], y]) for x, y in zip(*pair, strict=True)] for pair in layers]

            scheduler.draw, done = with_own_rows, done + count
            outputs = scheduler.decode(0, in_graph=True) if count == 1 else scheduler.extend({0: count} | others)
        return torch.stack([out[count - 1] for out in outputs])

    assert_same_bits(last_rows([300], {}), last_rows([77, 222, 1], {1: 50, 2: 3}))


def test_a_prefill_graph_gets_the_output_in_its_own_buffer(start, device):
    scheduler = start(layer())
    buffer = torch.empty(20, 8 * 64, device=device, dtype=BF16)
    (out,) = scheduler.extend({0: 20}, _attn_output=buffer)
    assert out.data_ptr() == buffer.data_ptr()


def test_a_bad_slot_is_raised_before_the_next_replay(start):
    scheduler = start(layer())
    scheduler.extend({0: 20})
    scheduler.decode(0, in_graph=True)
    scheduler.table.req_to_token[scheduler.requests[0].row, 5] = 1 << 20
    scheduler.check = lambda *_: torch.cuda.synchronize()
    with pytest.raises(ValueError, match="page id 1048576"):
        for _ in range(2):
            scheduler.decode(0, in_graph=True)


@over(
    {
        "anchored windows": ({"window_anchor_at_start": True}, "windows that start"),
        "an encoding": ({"pos_encoding_mode": "ALIBI"}, "ALIBI"),
    },
    "options, message",
)
def test_layers_that_are_declined_at_start_up(start, options, message):
    with pytest.raises(NotImplementedError, match=message):
        start(layer(), layer(**options))


def test_an_unknown_argument_is_refused(start):
    scheduler = start(layer())
    batch = scheduler.batch(ForwardMode.EXTEND, scheduler.requests[:1], [scheduler.grow(scheduler.requests[0], 1)])
    scheduler.backend.init_forward_metadata(batch)
    with pytest.raises(NotImplementedError, match="the argument score_mod"):
        scheduler.backend.forward(*scheduler.draw(1)[0], scheduler.layers[0], batch, score_mod=SimpleNamespace())


def test_a_decode_stores_its_keys_and_prefetches_the_projection_after_it(start, monkeypatch):
    scheduler, calls, run = start(layer()), [], rapt.Plan.run
    scheduler.extend({0: 30})
    projection = SimpleNamespace(weight=torch.ones(64, 512, dtype=BF16, device=scheduler.runner.device))
    scheduler.layers.o_proj = projection
    monkeypatch.setattr(rapt.Plan, "run", lambda *given, **options: calls.append(options) or run(*given, **options))
    scheduler.decode(0)
    [options] = calls
    assert options["prefetch"] is projection.weight and len(options["append"].slots) == 1
