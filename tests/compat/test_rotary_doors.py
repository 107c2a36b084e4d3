"""FlashAttention's rotary tables, and FlashInfer's fused append."""

import pytest
import torch

import rapt
from cases import E4M3, E5M2, is_poisoned, offsets_of, over, poisoned
from rapt.compat import flash_attn, flashinfer
from reference import assert_rows_close, attend
from rotation import new_rotary, rotated

BF16 = torch.bfloat16


def normal(device, *shape):
    return torch.randn(shape).to(device, BF16)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


@over(
    {
        "causal": ({"causal": True}, {"causal": True}, True),
        "a window": ({"window_size": (5, -1)}, {"window_left": 5}, True),
        "chunks": ({"attention_chunk": 16}, {"attention_chunk": 16}, True),
        "all at the first position": ({}, {}, False),
        "no chunks": ({"attention_chunk": -1}, {}, False),
    },
    "keywords, rule, advances",
)
@pytest.mark.parametrize("starts", [None, [30, 2]])
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_flash_attn_rotates_queries_and_new_keys(device, interleaved, is_ragged, starts, keywords, rule, advances):
    before, queries, new = [9, 20], [2, 3] if is_ragged else [3, 3], [4, 1] if is_ragged else [2, 2]
    q, (k, v) = normal(device, sum(queries), 4, 64), normal(device, 2, sum(new), 2, 64)
    caches, table = normal(device, 2, 2, 32, 2, 64), new_rotary(device, 0, 16, BF16)
    want, given = caches.double(), [x.clone() if is_ragged else x.unflatten(0, (2, -1)).clone() for x in (q, k, v)]
    if is_ragged:
        keywords = keywords | {
            "cu_seqlens_q": ints(device, offsets_of(queries)),
            "cu_seqlens_k_new": ints(device, offsets_of(new)),
        }
    out = flash_attn.flash_attn_with_kvcache(
        given[0],
        *caches,
        *given[1:],
        rotary_cos=table.cos,
        rotary_sin=table.sin,
        rotary_interleaved=interleaved,
        cache_seqlens=ints(device, before),
        rotary_seqlens=starts and ints(device, starts),
        **keywords,
    )
    requests = zip(out.flatten(0, -3).split(queries), q.split(queries), k.split(new), v.split(new), strict=True)
    for request, (got, own_q, own_k, own_v) in enumerate(requests):
        start, end = (starts or before)[request], before[request] + len(own_k)
        q_at, k_at = start + torch.arange(len(own_q)) * advances, start + torch.arange(len(own_k))
        want[0, request, before[request] : end] = rotated(own_k, rapt.Rotary(table.cos, table.sin, k_at, interleaved))
        want[1, request, before[request] : end] = own_v
        own_q = rotated(own_q, rapt.Rotary(table.cos, table.sin, q_at, interleaved))
        assert_rows_close(got, attend(own_q, *want[:, request, :end], **rule)[0], BF16)
    assert_rows_close(caches.flatten(0, 2), want.flatten(0, 2), BF16)
    assert torch.equal(given[0].flatten(0, -3), q) and torch.equal(given[1].flatten(0, -3), k)


@over(
    {
        "no new keys": ({"k": None, "v": None}, "need new keys"),
        "no sines": ({"rotary_sin": None}, "together"),
        "too wide": ({"rotary_cos": torch.ones(9, 33), "rotary_sin": torch.ones(9, 33)}, "33 pairs"),
        "past the table": ({"rotary_seqlens": ints("cpu", [9])}, "position 9"),
        "starts": ({"rotary_seqlens": ints("cpu", [1, 1])}, "rotary_seqlens"),
    },
    "change, message",
)
def test_flash_attn_refuses_bad_tables_and_leaves_the_cache(change, message):
    x, caches = normal("cpu", 1, 1, 1, 64), poisoned((2, 1, 4, 1, 64), BF16, "cpu")
    arguments = {"k": x, "v": x, "cache_seqlens": 0, "rotary_cos": torch.ones(9, 8), "rotary_sin": torch.ones(9, 8)}
    with pytest.raises(ValueError, match=message):
        flash_attn.flash_attn_with_kvcache(x, *caches, **arguments | change)
    assert is_poisoned(caches)


# Pages of 4. Row 2 is skipped.
PLACES = ([4, 0, 2], [0, 2, 3], [0, 0, -1, 1], [3, 4, 0, 1])
STORED_ROWS, SLOTS = [0, 1, 3], [19, 0, 9]


def assert_quantised(got, want):
    """Each element is the nearest code to a value that was rounded to bfloat16."""
    limits = torch.finfo(got.dtype)
    torch.testing.assert_close(
        got.double(), want, rtol=limits.eps / 2 + 2**-7, atol=limits.smallest_normal * limits.eps
    )


def assert_stored(cache, want):
    slots = cache.flatten(0, 1).float()
    assert_quantised(slots[SLOTS].to(cache.dtype), want[STORED_ROWS])
    assert slots[[slot for slot in range(len(slots)) if slot not in SLOTS]].isnan().all()


def fused_append(q, k, v, rotary, caches, **keywords):
    """`q` and `k` have their 32 rotary channels first."""
    q_nope, k_nope = (x[..., 32:] if x.shape[-1] > 32 else None for x in (q, k))
    table, places = torch.cat([rotary.cos, rotary.sin], dim=1), [ints(q.device, values) for values in PLACES]
    keywords = {
        "is_neox": not rotary.interleaved,
        "quant_scale_q": 3.0,
        "quant_scale_kv": 0.7,
        "page_size": 4,
    } | keywords
    return flashinfer.rope.rope_quantize_fp8_append_paged_kv_cache(
        q[..., :32], k[..., :32], q_nope, k_nope, v, table, rotary.positions, caches, *places, **keywords
    )


@pytest.mark.parametrize("dim, dtype, layout, interleaved", [(32, E4M3, "NHD", False), (128, E5M2, "HND", True)])
def test_flashinfer_rotates_quantises_and_appends(device, dim, dtype, layout, interleaved):
    q, (k, v) = normal(device, 4, 6, dim), normal(device, 2, 4, 2, dim)
    rotary, caches = new_rotary(device, 4, 16, interleaved=interleaved), poisoned((2, 5, 4, 2, dim), dtype, device)
    given = tuple(caches if layout == "NHD" else caches.transpose(2, 3))
    parts = fused_append(q, k, v, rotary, given, quantize_dtype=dtype, kv_layout=layout)
    for part, want in zip(parts, (rotated(q, rotary) * 3).split([32, dim - 32], dim=-1), strict=True):
        assert_quantised(part, want)
    assert_stored(caches[0], rotated(k, rotary) * 0.7)
    assert_stored(caches[1], v.double() * 0.7)


def test_flashinfer_appends_latents(device):
    q, k, rotary = normal(device, 4, 16, 544), normal(device, 4, 544), new_rotary(device, 4, 16)
    out, (kpe, ckv) = poisoned(q.shape, E4M3, device), poisoned((5, 4, 544), E4M3, device).split([32, 512], dim=-1)
    fused_append(q, k, None, rotary, (ckv, kpe), q_rope_out=out[..., :32], q_nope_out=out[..., 32:])
    assert_quantised(out, rotated(q, rotary) * 3)
    want = rotated(k[:, None], rotary)[:, 0] * 0.7
    assert_stored(kpe, want[:, :32])
    assert_stored(ckv, want[:, 32:])


@pytest.mark.parametrize(
    "change", [{"page_size": 16}, {"quantize_dtype": E5M2}, {"quant_scale_kv": 0}, {"kv_layout": "DHN"}], ids=str
)
def test_flashinfer_refuses_by_name_and_leaves_the_cache(change):
    x, caches = normal("cpu", 4, 2, 64), poisoned((2, 5, 4, 2, 64), E4M3, "cpu")
    with pytest.raises((ValueError, KeyError), match=next(iter(change))):
        fused_append(x, x, x, new_rotary("cpu", 4, 16), tuple(caches), **change)
    assert is_poisoned(caches)
