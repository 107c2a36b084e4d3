"""The other libraries' calls with FP8 queries."""

import pytest
import torch

from cases import E4M3
from rapt.compat import flash_attn, flash_mla, flashinfer
from reference import assert_rows_close, attend


def draw(device, *shape):
    return torch.randn(shape, device=device).to(E4M3)


def scales(device, *shape):
    return torch.rand(shape, device=device) + 0.3


def assert_request(out, q, k, v, q_scale, k_scale, v_scale, **options):
    """The scales are per head, or one number."""
    pairs = [(q, q_scale), (k, k_scale), (v, v_scale)]
    real = (x.double() * torch.as_tensor(scale).to(x.device).reshape(-1, 1) for x, scale in pairs)
    assert_rows_close(out, attend(*real, **options)[0], E4M3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("call", ["dense", "varlen", "cache"])
def test_flash_attn(device, call):
    q, (k, v) = draw(device, 3, 50, 4, 64), draw(device, 2, 3, 90, 2, 64)
    descales = scales(device, 3, 3, 2)
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True), causal=True)
    if call == "varlen":
        offsets = torch.arange(4, dtype=torch.int32, device=device)
        rows = (x.flatten(0, 1) for x in (q, k, v))
        out = flash_attn.flash_attn_varlen_func(*rows, 50 * offsets, 90 * offsets, 50, 90, **options).view(q.shape)
    else:
        function = flash_attn.flash_attn_func if call == "dense" else flash_attn.flash_attn_with_kvcache
        out = function(q, k, v, **options)
    assert out.dtype == torch.bfloat16
    for n, (q_scale, k_scale, v_scale) in enumerate(descales.unbind(1)):
        assert_request(out[n], q[n], k[n], v[n], q_scale.repeat_interleave(2), k_scale, v_scale, causal=True)


def test_flashinfer_single_prefill(device):
    q, (k, v) = draw(device, 50, 4, 128), draw(device, 2, 90, 2, 128)
    factors = scales(device, 4), *scales(device, 2, 2)
    out = flashinfer.single_prefill_with_kv_cache(q, k, v, *factors, o_dtype=torch.float16, causal=True)
    assert out.dtype == torch.float16
    assert_request(out, q, k, v, *factors, causal=True)


@pytest.mark.parametrize("kind", ["ragged", "paged", "decode"])
def test_flashinfer_wrappers(device, kind):
    q, (k, v) = draw(device, 1 if kind == "decode" else 50, 4, 128), draw(device, 2, 96, 2, 128)
    q_scale, (k_scale, v_scale) = scales(device, 4), scales(device, 2, 2)
    workspace = torch.empty(1 << 24, dtype=torch.uint8, device=device)
    queries, rows, *pages = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, len(q)], [0, 96], [0, 6], range(6), [16])
    )
    types = {"q_data_type": E4M3, "kv_data_type": E4M3, "o_data_type": torch.bfloat16}
    cache = [(k.view(6, 16, 2, 128), v.view(6, 16, 2, 128))]
    if kind == "ragged":
        wrapper, cache = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace), (k, v)
        wrapper.plan(queries, rows, 4, 2, 128, **types)
    elif kind == "paged":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(queries, *pages, 4, 2, 128, 16, **types)
    else:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace)
        wrapper.plan(*pages, 4, 2, 128, 16, **types)
    assert_request(wrapper.run(q, *cache, q_scale=0.5, k_scale=1.5, v_scale=3.0), q, k, v, 0.5, 1.5, 3.0)
    out = wrapper.run(q, *cache, q_scale, k_scale, v_scale, v_scale=2.0)
    assert_request(out, q, k, v, q_scale, k_scale, 2 * v_scale)
    with pytest.raises(ValueError, match=r"\*args"):
        wrapper.run(q, *cache, q_scale, k_scale, v_scale, v_scale)


def test_flashinfer_refuses_an_fp8_output():
    wrapper, q = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(torch.empty(1 << 20).byte()), draw("cpu", 5, 2, 64)
    wrapper.plan(torch.tensor([0, 5]), torch.tensor([0, 5]), 2, 2, 64, q_data_type=E4M3, o_data_type=E4M3)
    with pytest.raises(ValueError, match="out: expected dtype"):
        wrapper.run(q, q, q)


def test_flash_mla(device):
    q, cache = draw(device, 2, 2, 16, 576), draw(device, 4, 64, 1, 576)
    table = torch.arange(4, dtype=torch.int32, device=device).view(2, 2)
    lengths, descales = torch.tensor([100, 7], dtype=torch.int32, device=device), scales(device, 2, 1)
    metadata = flash_mla.get_mla_metadata_dense_fp8(lengths, 32, 1)
    out, lse = flash_mla.flash_mla_with_kvcache_fp8(q, cache, table, lengths, 512, *metadata, 0.05, True, *descales)
    assert (out.dtype, lse.shape) == (torch.bfloat16, (2, 16, 2))
    for n, k in enumerate(cache.view(2, 128, 1, 576)):
        k = k[: lengths[n]]
        assert_request(out[n], q[n], k, k[..., :512], descales[0], descales[1], descales[1], causal=True, scale=0.05)
    with pytest.raises(TypeError, match="q must be"):
        flash_mla.flash_mla_with_kvcache_fp8(q.bfloat16(), cache, table, lengths, 512, *metadata)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_flash_mlas_call_without_descales_refuses_them(batch_invariant):
    q, cache, table = draw("cpu", 1, 1, 16, 576), draw("cpu", 1, 64, 1, 576), torch.tensor([[0]])
    with pytest.raises(TypeError, match=r"^q: .*float8_e4m3fn"):
        flash_mla.flash_mla_with_kvcache(
            q, cache, table, torch.tensor([9]), 512, None, enable_batch_invariant=batch_invariant
        )


def test_flashinfer_mla(device):
    q, cache = draw(device, 1, 16, 576), draw(device, 1, 64, 576)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(torch.empty(1 << 24, dtype=torch.uint8, device=device))
    batch = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 1], [0, 1], [0], [64]))
    wrapper.plan(*batch, 16, 512, 64, 64, False, 0.05, E4M3, E4M3)
    operands = (*q.split([512, 64], dim=-1), *cache.split([512, 64], dim=-1))
    k = cache[0, :, None]
    assert_request(wrapper.run(*operands, ckv_scale=0.5, kpe_scale=0.5), q, k, k[..., :512], 1, 0.5, 0.5, scale=0.05)
    with pytest.raises(ValueError, match="unequal scales"):
        wrapper.run(*operands, ckv_scale=0.5, kpe_scale=1.7)
