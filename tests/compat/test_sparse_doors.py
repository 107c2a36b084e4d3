"""FlashMLA's sparse calls and FlashInfer's block-sparse wrappers, with their own conventions."""

import math

import pytest
import torch

from cases import E4M3, over
from compiling import compiled, fresh_compiler  # noqa: F401
from rapt.compat import flash_mla, flashinfer
from reference import assert_lse_close, assert_rows_close, assert_same_bits, attend
from sparse_cases import MLA, SparseProblem, SparseResult

LISTS = MLA.but(key_form="pool", q_lengths=(6,), key_lengths=(400,), has_statistics=True, has_sinks=True, scale=0.05)
PREFILL = LISTS.but(page_size=1, skips_invalid=True, has_lengths=True)


def verify(problem, out, lse, maxima=None):
    """FlashMLA's LSE is +inf without keys."""
    is_empty = problem.expected.lse.to(lse.device) == -math.inf
    assert is_empty.any() and (lse[is_empty] == math.inf).all()
    problem.verify(SparseResult(out, lse.masked_fill(is_empty, -math.inf), maxima))


def prefill(problem, function=flash_mla.flash_mla_sparse_fwd, **options):
    lists = problem.options["lists"]
    arguments = (
        problem.q,
        problem.k[:, 0],
        lists.indices[:6, None],
        0.05,
        512,
        problem.options["sinks"],
        lists.lengths[:6],
    )
    return function(*arguments, **options)


@pytest.mark.parametrize("dim, heads", [(576, 128), (512, 8)])
def test_sparse_prefill(device, dim, heads):
    problem = SparseProblem(PREFILL.but(dim=dim, group=heads), device)
    out, maxima, lse = prefill(problem)
    verify(problem, out, lse, maxima)


def test_sparse_prefill_in_the_forks(device):
    problem = SparseProblem(PREFILL, device)
    given = problem.new_result().out
    out, maxima, lse = prefill(problem, out=given, use_legacy=True, return_log2_lse=True)
    assert out is given
    verify(problem, out, lse * math.log(2), maxima * math.log(2))
    bare, *statistics = prefill(problem, return_log2_lse=False)
    assert statistics == [None, None]
    assert_same_bits(bare, out)


def test_sparse_prefill_compiles(device):
    problem = SparseProblem(PREFILL, device)
    out, maxima, lse = prefill(problem, compiled(flash_mla.flash_mla_sparse_fwd))
    verify(problem, out, lse, maxima)


def decode(problem, tokens=2, **options):
    def by_request(name):
        lists = problem.options.get(name)
        indices = lists and lists.indices[:6].unflatten(0, (-1, tokens))
        return indices, lists.lengths[:6] if lists and lists.lengths is not None else None

    (indices, lengths), (extra_indices, extra_lengths) = by_request("lists"), by_request("second_lists")
    arguments = {
        "is_fp8_kvcache": True,
        "indices": indices,
        "attn_sink": problem.options["sinks"],
        "topk_length": lengths,
    }
    arguments |= {"extra_k_cache": problem.options.get("second_k"), "extra_indices_in_kvcache": extra_indices}
    arguments |= {"extra_topk_length": extra_lengths, "softmax_scale": 0.05} | options
    metadata, _ = flash_mla.get_mla_metadata()
    return flash_mla.flash_mla_with_kvcache(
        problem.q.unflatten(0, (-1, tokens)), problem.k, None, None, 512, metadata, **arguments
    )


@over(
    {
        "656 bytes": (LISTS.packed("v32"), {}),
        "584 bytes, two caches": (LISTS.packed("v4").but(second_entries=40), {}),
        "528 bytes": (LISTS.packed("v41"), {"enable_batch_invariant": True}),
        "528 bytes, legacy": (LISTS.packed("v41_scales_last"), {"use_legacy": True, "kv_format": None}),
        "528 bytes, no RoPE": (LISTS.packed("v32_no_rope"), {"use_legacy": True, "kv_format": "V32_NO_ROPE"}),
        "a plain cache": (LISTS, {"is_fp8_kvcache": False}),
    },
    "case, options",
)
def test_sparse_decode(device, case, options):
    problem = SparseProblem(case.but(second_page_size=4, seed=2), device)
    problem.k = problem.k.view(E4M3) if case.kv_format == "v32" else problem.k
    out, lse = decode(problem, **options)
    assert (out.shape, lse.shape) == ((3, 2, 16, 512), (3, 16, 2))
    verify(problem, out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1))


def test_a_length_is_of_a_request(device):
    problem = SparseProblem(LISTS.packed("v32"), device)
    indices, lengths = problem.options["lists"].indices, torch.tensor([150, 0, 70], device=device)
    given = problem.new_result().out.unflatten(0, (3, 2))
    cut = decode(problem, topk_length=lengths, out=given)
    assert cut[0] is given
    indices[2:4], indices[4:6, 70:] = -1, -1
    for got, want in zip(cut, decode(problem), strict=True):
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"causal": True}, "causal with indices"),
        ({"heads_per_group": 8}, "heads_per_group"),
        ({"kv_format": "V41_FP4"}, "kv_format='V41_FP4'"),
        ({"topk_length": torch.zeros(6)}, r"topk_length must have the shape \[3\]"),
        ({"extra_topk_length": torch.zeros(3)}, "needs extra_indices_in_kvcache"),
        ({"indices": torch.zeros(6, 1, 9)}, "indices must have the shape"),
        ({"out": torch.zeros(6, 16, 512)}, "out must be contiguous"),
    ],
)
def test_sparse_decode_refuses_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        decode(SparseProblem(LISTS.packed("v32"), "cpu"), **options)


def workspace(device):
    return torch.empty(32 << 20, dtype=torch.uint8, device=device)


def verify_blocks(out, lse, q, k, v, visible, dtype, **score):
    want_out, want_lse = attend(q.cpu(), k.cpu(), v.cpu(), mask=visible, **score)
    assert_rows_close(out.cpu(), want_out, dtype)
    assert_lse_close(lse.cpu() * math.log(2), want_lse, dtype)


@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "packed mask", "FP8"])
def test_block_sparse(device, kind):
    rows, keys, block_rows, block_keys = 70, 96, 16, 8
    is_kept = torch.rand(5, 12) < 0.4
    is_kept[1] = False
    indptr = torch.nn.functional.pad(is_kept.sum(dim=1).cumsum(0), (1, 0)).int()
    blocks = torch.rand(int(indptr[-1]), block_rows, block_keys) < (0.6 if "mask" in kind else 2)
    visible = torch.zeros(5, 12, block_rows, block_keys, dtype=torch.bool)
    visible[is_kept] = blocks
    visible = visible.transpose(1, 2).reshape(-1, keys)[:rows]
    options = {"mask": blocks.to(device)} if kind == "mask" else {}
    if kind == "packed mask":
        parts = [
            part[:, kept.repeat_interleave(block_keys)].flatten()
            for part, kept in zip(visible.split(block_rows), is_kept, strict=True)
        ]
        options["packed_mask"] = flashinfer.packbits(torch.cat(parts), "little").to(device)
    if kind == "causal":  # the last query of a row of blocks sees the last of its keys
        for part in visible.split(block_rows):
            part &= part.cumsum(dim=1) <= part.sum(dim=1, keepdim=True) - torch.arange(len(part)).flip(0)[:, None]
    dtype = E4M3 if kind == "FP8" else torch.float16
    q, k, v = (
        torch.randn(size, heads, 64, device=device).to(dtype) for size, heads in ((rows, 4), (keys, 2), (keys, 2))
    )
    scales = [torch.rand(x.shape[1], device=device) + 0.5 if kind == "FP8" else None for x in (q, k, v)]

    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace(device))
    batch = (indptr.to(device), is_kept.nonzero()[:, 1].int().to(device), rows, keys, block_rows, block_keys)
    wrapper.plan(*batch, 4, 2, 64, causal=kind == "causal", sm_scale=0.2, q_data_type=dtype, **options)
    out, lse = wrapper.run(q, k, v, *scales, return_lse=True)
    real = [x.double() * (1 if scale is None else scale[:, None]) for x, scale in zip((q, k, v), scales, strict=True)]
    verify_blocks(out, lse, *real, visible, dtype, scale=0.2)
    assert_same_bits(wrapper.forward(q, k, v, *scales, sm_scale=0.2), out)
    with pytest.raises(ValueError, match="must have N = 96 rows"):
        wrapper.run(q, k[8:], v[8:])
    with pytest.raises(ValueError, match="does not support block_mask"):
        wrapper.plan(*batch, 4, 2, 64, block_mask=is_kept)


@pytest.mark.parametrize("group", [1, 3])
def test_variable_block_sparse(device, group):
    row_sizes, key_sizes = torch.tensor([[5, 0, 40], [30, 14, 1]]), torch.tensor([[7, 90, 3, 0], [25, 25, 1, 49]])
    is_kept = torch.tensor(
        [[[1, 0, 1, 1], [1, 1, 1, 1], [0, 1, 0, 0]], [[0, 0, 0, 0], [1, 0, 0, 1], [0, 1, 1, 0]]]
    ).bool()
    q, k, v = (
        torch.randn(heads, size, 64, device=device).bfloat16() for heads, size in ((2 * group, 45), (2, 100), (2, 100))
    )
    wrapper = flashinfer.sparse.VariableBlockSparseAttentionWrapper(workspace(device))
    blocks = [part.to(device) for part in (is_kept, row_sizes, key_sizes)]
    wrapper.plan(*blocks, 2 * group, 2, 64, logits_soft_cap=4.0, q_data_type="bfloat16")
    out, lse = wrapper.run(q, k, v, return_lse=True)
    for head in range(2):
        visible = is_kept[head].repeat_interleave(row_sizes[head], dim=0).repeat_interleave(key_sizes[head], dim=1)
        parts = (part.split(len(part) // 2)[head].transpose(0, 1) for part in (out, lse, q, k, v))
        verify_blocks(*parts, visible, torch.bfloat16, soft_cap=4.0)
    assert_same_bits(wrapper.forward(q, k, v), out)
    with pytest.raises(ValueError, match="k must have the planned shape"):
        wrapper.run(q, k[:, 1:], v)
    with pytest.raises(ValueError, match=r"block_col_sz must have .* the same sum"):
        wrapper.plan(blocks[0], blocks[1], blocks[2] * blocks[1][:, :1], 2, 2, 64)
