"""What FlashInfer 0.7 and the forks of FlashAttention and FlashMLA add, beyond the keywords that are refused."""

from functools import partial

import pytest
import torch
from flashinfer_calls import DECODE, cache_of, decode, draw, name_of, paged, ragged, verify, workspace

from cases import E4M3, Case, Problem, Result, offsets_of
from rapt.compat import flash_attn, flash_mla, flashinfer
from reference import assert_lse_close, assert_rows_close, assert_same_bits, attend

LOG_2 = 0.6931471805599453


@pytest.mark.parametrize("call", [paged, ragged], ids=name_of)
@pytest.mark.parametrize("is_given", [False, True])
def test_a_natural_lse_with_heads_first(device, call, is_given):
    problem = draw(call, device)
    given = torch.empty(problem.heads, len(problem.q), device=device) if is_given else None
    out, lse = call(problem, return_lse=True, lse=given, lse_base="ln", lse_layout="HN")
    assert lse.is_contiguous() and (lse is given or not is_given)
    verify(problem, (out, lse.T / LOG_2))
    with pytest.raises(ValueError, match="lse_base must be"):
        call(problem, lse_base="e")


@pytest.mark.parametrize("call", [decode, paged, ragged], ids=name_of)
def test_the_constructor_asks_for_batch_invariance(device, call):
    problem = draw(call, device, key_lengths=(5000, 130, 20, 0))
    always = call.plan(call.new(device, batch_invariant=True), problem)
    out = always.run(*call.operands(problem))
    verify(problem, out)
    assert_same_bits(out, call(problem, disable_split_kv=True))
    assert always._shape[-1]


def test_several_decode_queries_that_are_not_causal(device):
    problem = draw(decode, device, q_lengths=(3,) * 4, causal=False)
    verify(problem, decode(problem, q_len_per_req=3, is_causal=False))


def test_decode_with_sinks(device):
    problem = draw(decode, device, sinks=torch.float32, scale=0.2, window_left=9)
    wrapper = decode.plan(
        flashinfer.BatchDecodeWithAttentionSinkWrapper(workspace(device), window_left=9), problem, window_left=9
    )
    assert (wrapper._window_left, wrapper._causal, wrapper._logits_soft_cap) == (9, True, 0.0)
    verify(problem, wrapper.run(problem.q, cache_of(problem), problem.run_options["sinks"], 0.2))


def test_fast_decode_plan_as_sglang_uses_it(device):
    first, later = (
        draw(decode, device, key_lengths=lengths, out_dtype=torch.float32) for lengths in [(1,) * 4, (50, 7, 99, 2)]
    )
    buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in (5, 40, 4)]
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(device), *buffers)
    decode.plan(wrapper, first, o_data_type="float32")
    wrapper.begin_forward = partial(flashinfer.fast_decode_plan, wrapper)
    batch = decode.batch(later)
    for buffer, tensor in zip(buffers, batch, strict=False):
        buffer[: len(tensor)] = tensor
    wrapper.begin_forward(*buffers, *batch[3:], data_type=torch.float16, global_override_indptr_cpu=batch[0].cpu())
    verify(later, wrapper.forward(later.q, cache_of(later)))


XQA = DECODE.but(key_form="table", key_lengths=(37, 130, 20, 40), scale=0.2)


def xqa(problem, **options):
    keys = problem.keys
    arguments = (
        problem.q,
        cache_of(problem),
        workspace(problem.device),
        keys.table,
        keys.lengths.to(torch.uint32),
        130,
    )
    return flashinfer.xqa_batch_decode_with_kv_cache(*arguments, **options)


def test_xqa_over_fp8_with_a_window_and_sinks(device):
    problem = Problem(XQA.but(kv_dtype=E4M3, kv_scales="float", window_left=30, sinks=torch.float32), device)
    options = problem.run_options
    scales = {"bmm1_scale": 0.2 * options["k_scale"], "bmm2_scale": torch.tensor(options["v_scale"], device=device)}
    verify(problem, xqa(problem, **scales, window_left=30, sinks=options["sinks"]))


def test_xqa_needs_the_most_drafts_beside_their_offsets():
    problem = Problem(XQA.but(q_lengths=(3, 18, 0, 9)), "cpu")
    with pytest.raises(ValueError, match="q_cu_seq_lens needs q_len_per_req"):
        xqa(problem, q_cu_seq_lens=problem.queries)


@pytest.mark.parametrize("counts", [(18,) * 4, (3, 18, 0, 9)], ids=["uniform", "ragged"])
def test_xqa_with_trees_of_drafts(device, counts):
    problem = Problem(XQA.but(q_lengths=counts), device)
    trees = [(torch.rand(count, count) < 0.5).tril() | torch.eye(count, dtype=torch.bool) for count in counts]
    words = torch.cat([(tree.int() << torch.arange(len(tree))).sum(dim=1) for tree in trees]).int()
    mask, is_ragged = words[:, None].view(torch.uint16).to(device), len(set(counts)) > 1
    layout = {"mask": mask, "q_cu_seq_lens": problem.queries} if is_ragged else {"mask": mask.view(4, 18, 2)}
    out = xqa(problem, bmm1_scale=0.2, q_len_per_req=18, **layout)
    assert out.dim() == (3 if is_ragged else 4)
    starts = offsets_of(counts)
    for request, (tree, length) in enumerate(zip(trees, XQA.key_lengths, strict=True)):
        pages, rows = problem.keys.table[request, : -(-length // 16)], slice(starts[request], starts[request + 1])
        k, v = (cache[pages].flatten(0, 1)[:length] for cache in (problem.k, problem.v))
        visible = torch.cat([tree.new_ones(len(tree), length - len(tree)), tree], dim=1)
        want, _ = attend(problem.q[rows], k, v, mask=visible, scale=0.2)
        assert_rows_close(out.flatten(0, -3)[rows], want, XQA.dtype)


@pytest.mark.parametrize("out_dtype", [None, torch.bfloat16])
def test_flash_attn_combine(device, out_dtype):
    outs, lses = torch.randn(20, 2, 5, 3, 64, device=device), torch.randn(20, 2, 3, 5, device=device).transpose(2, 3)
    outs[7], lses[7] = torch.nan, -torch.inf
    out, lse = flash_attn.flash_attn_combine(outs, lses, out_dtype=out_dtype)
    want = (outs.double().nan_to_num() * lses.double().softmax(dim=0)[..., None]).sum(dim=0)
    assert out.dtype == (out_dtype or torch.float32)
    assert_rows_close(out.flatten(0, 1), want.flatten(0, 1), out.dtype)
    assert_lse_close(lse.flatten(0, 1), lses.double().logsumexp(dim=0).flatten(0, 1), torch.float32)
    with pytest.raises(ValueError, match="lse_partial must have the shape"):
        flash_attn.flash_attn_combine(outs, lses.transpose(2, 3))


def test_sglangs_dense_fp8_mla(device):
    case = Case((1, 1), (700, 70), kv_heads=1, group=16, dim=576, v_dim=512, v_place="in k", key_form="table")
    problem = Problem(case.but(page_size=64, padding_rows=0, dtype=E4M3), device)
    keys, one = problem.keys, torch.ones(1, device=device)
    schedule, splits = flash_mla.get_mla_decoding_metadata(
        keys.lengths, 16, 1, 16, is_fp8_kvcache=True, use_legacy=True
    )
    metadata = flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=schedule, num_splits=splits)
    scales = {"descale_q": one / 4, "descale_k": one * 4, "is_fp8_kvcache": True, "use_legacy": True}
    out, lse = flash_mla.flash_mla_with_kvcache(
        problem.q[:, None], problem.k, keys.table, keys.lengths, 512, metadata, **scales
    )
    problem.verify(Result(out[:, 0] / 4, lse[..., 0]))
