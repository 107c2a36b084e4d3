"""Element types, and values at the edges of their ranges."""

import math

import pytest
import torch

import rapt
from cases import E4M3, E5M2, Case, verify_case
from reference import assert_lse_close, assert_rows_close

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("kv_dtype", [None, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_input_types(backend, dtype, kv_dtype, dim):
    case = Case(key_lengths=(37, 600, 1, 64), kv_scales="float", causal=True)
    verify_case(case.but(dtype=dtype, kv_dtype=kv_dtype, dim=dim), backend)


@pytest.mark.parametrize("kv_dtype", [None, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dim", [17, 128])
def test_float32_on_the_cpu(dim, kv_dtype):
    verify_case(Case(q_lengths=(1, 70, 1, 2), dtype=torch.float32, kv_dtype=kv_dtype, dim=dim, causal=True), "cpu")


@pytest.mark.parametrize("out_dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_output_types(backend, dtype, out_dtype):
    verify_case(Case(key_lengths=(37, 900, 1, 0), dtype=dtype, out_dtype=out_dtype), backend)


@pytest.mark.parametrize("kv_dtype", [None, E4M3, E5M2], ids=str)
@pytest.mark.parametrize(
    "dtype, exponent", [(torch.bfloat16, 80), (torch.bfloat16, -80), (torch.float16, 13), (torch.float16, -16)], ids=str
)
def test_huge_and_tiny_queries(backend, dtype, exponent, kv_dtype):
    magnitudes = [factor * 2.0**exponent for factor in (1, 0, 0.125, 2**-30, 1.5)]
    scale = 2.0**-exponent / math.sqrt(128)
    verify_case(Case(dtype=dtype, kv_dtype=kv_dtype, q_magnitudes=magnitudes, scale=scale), backend)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_logits_far_apart(backend, dtype):
    verify_case(Case(key_lengths=(37, 1500, 20, 64), dtype=dtype, scale=3.0), backend)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_logits_far_from_zero(backend, dtype, sign):
    ones = torch.ones(2, 4, 128, dtype=dtype, device=backend)
    out, lse = rapt.attention(64 * ones[:1], sign * 64 * ones, ones, return_lse=True)
    assert_rows_close(out, ones[:1], dtype)
    assert_lse_close(lse, torch.full((1, 4), sign * 64 * 64 * math.sqrt(128) + math.log(2)), dtype)


@pytest.mark.parametrize("window", [500, 600])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rows_whose_logits_lie_at_other_levels(backend, dtype, dim, window):
    """A kernel may start a row from its first key's logit, or from 0 where a window hides that key. Here neighbouring
    rows lie on either side of the levels at which it must give that up, and some move far away later."""
    levels = torch.tensor([-90, -24, -17, -14, -6, 0, 6, 10, 14, 24, 90]).repeat(3)
    jumps = torch.tensor([0, 40, -40]).repeat_interleave(11)
    q, k, v = torch.randn(33, 1, dim) / dim**0.5, torch.randn(600, 1, dim), torch.randn(600, 1, dim)
    q[:, 0, 0], q[:, 0, 1], k[:, 0, 0], k[:, 0, 1] = levels, jumps, torch.arange(600) > 0, torch.arange(600) >= 300
    q, k, v = (tensor.to(backend, dtype) for tensor in (q, k, v))
    out, lse = rapt.attention(q, k, v, scale=1.0, window_left=window, return_lse=True)
    is_hidden = torch.arange(600) < torch.arange(567, 600)[:, None, None] - window
    logits = (q.double() @ k[:, 0].double().T).masked_fill(is_hidden.to(backend), -math.inf)
    assert_rows_close(out, logits.softmax(-1) @ v[:, 0].double(), dtype)
    assert_lse_close(lse, logits.logsumexp(-1), dtype)


@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_fp8_code(backend, dtype, kv_dtype):
    """Each request has one key, full of one code. The output shows how V was widened, and the LSE how K was."""
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(kv_dtype).float()
    codes, values = codes[values.isfinite()], values[values.isfinite()][:, None]
    cache = codes[:, None, None].repeat(1, 1, 64).to(backend).view(kv_dtype)
    q = torch.ones(cache.shape, dtype=dtype, device=backend)
    rows = rapt.Uniform(len(codes), 1)
    k_scale = (1 / values.abs().clamp(min=2**-16)).to(backend)
    out, lse = rapt.attention(q, cache, cache, rows, rows, scale=1 / 64, k_scale=k_scale, return_lse=True)
    assert_rows_close(out, values[..., None].expand(out.shape), dtype)
    assert_lse_close(lse, values.sign(), dtype)


@pytest.mark.parametrize("dtype, kv_dtype", [(torch.float16, torch.float16), (torch.bfloat16, E4M3)], ids=str)
def test_error_does_not_grow_with_the_keys(backend, dtype, kv_dtype):
    pages = 8192
    page = (torch.rand(1, 16, 1, 64, device=backend) + 0.5).to(kv_dtype)
    table = torch.zeros(1, pages, dtype=torch.int32, device=backend)
    keys = rapt.BlockTable(table, torch.tensor([16 * pages], device=backend), 16)
    q = torch.zeros(1, 1, 64, dtype=dtype, device=backend)
    out, lse = rapt.attention(q, page, page, rapt.Uniform(1, 1), keys, return_lse=True)
    assert_rows_close(out, page.double().mean(dim=1), dtype)
    assert_lse_close(lse, torch.tensor([[math.log(16 * pages)]]), dtype)
