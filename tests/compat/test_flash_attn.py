"""The FlashAttention door against the float64 reference, called as upstream, vLLM and SGLang call it."""

import math
import sys

import pytest
import torch

import rapt
from cases import E4M3, E5M2, Case, Problem, Result, captured, offsets_of, over, poisoned
from rapt._cli.bench.peers import _all_peers
from rapt._cli.doors import DoorImporter
from rapt.compat import flash_attn
from reference import assert_lse_close, assert_rows_close, assert_same_bits, attend, bits_of

BF16 = torch.bfloat16
PAGED = Case(key_form="table", causal=True, padding_rows=0)
RAGGED = PAGED.but(key_form="ragged")
SERVED = {
    "plain": PAGED,
    "scores": PAGED.but(window_left=20, scale=0.2, soft_cap=3.0, sinks=BF16, page_size=1, dtype=torch.float16),
    "both windows": PAGED.but(causal=False, window_left=9, window_right=1, views="strided"),
    "fp8": PAGED.but(kv_dtype=E4M3, kv_scales="request"),
    "chunks": PAGED.but(attention_chunk=32),
    "a bias": PAGED.but(distance_bias=BF16, distances=128),
    "no keys": PAGED.but(key_lengths=(37, 2, 0, 64)),
}


def normal(device, *shape):
    return torch.randn(shape).to(device, BF16)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def shared_options(problem):
    case, options = problem.case, problem.run_options
    return {
        "softmax_scale": case.scale,
        "causal": case.causal,
        "window_size": (case.window_left, case.window_right),
        "attention_chunk": case.attention_chunk or None,
        "rel_bias": options.get("distance_bias"),
        "softcap": case.soft_cap or 0.0,
        "k_descale": options.get("k_scale"),
        "v_descale": options.get("v_scale"),
        "return_softmax_lse": True,
    }


def assert_request(out, lse, q, k, v, **options):
    want_out, want_lse = attend(q, k, v, **options)
    assert_rows_close(out, want_out, BF16)
    assert_lse_close(lse.t(), want_lse, BF16)


@over(SERVED)
def test_vllm_call(device, case):
    problem = Problem(case, device)
    given, keys = problem.new_result().out, problem.keys
    out, lse = flash_attn.flash_attn_varlen_func(
        q=problem.q,
        k=problem.k,
        v=problem.v,
        out=given,
        cu_seqlens_q=problem.queries,
        max_seqlen_q=3,
        seqused_k=keys.lengths,
        max_seqlen_k=130,
        block_table=keys.table,
        scheduler_metadata=flash_attn.get_scheduler_metadata(4, 3, 130, 8, 2, 128, keys.lengths, page_size=16),
        s_aux=problem.run_options.get("sinks"),
        **{"alibi_slopes": None, "dropout_p": 0.0, "fa_version": 3, "cp_world_size": 1, "cp_rank": 0},
        **dict.fromkeys(["dynamic_causal", "mask_mod", "aux_tensors", "output_scale", "block_sparse_tensors"]),
        **dict.fromkeys(["aux_tensor_leading_dims", "gather_kv_indices", "gather_kv_valid_length"]),
        **shared_options(problem),
    )
    assert out is given and lse.is_contiguous()
    problem.verify(Result(out, lse.t()))


@over(SERVED | {"left padding": PAGED.but(first_keys=(5, 70, 0, 17))})
def test_sglang_call(device, case):
    problem = Problem(case, device)
    out, lse, *_ = flash_attn.flash_attn_with_kvcache(
        problem.q,
        problem.k,
        problem.v,
        page_table=problem.keys.table,
        cache_seqlens=problem.keys.lengths,
        cache_leftpad=problem.batch_options.get("first_keys"),
        cu_seqlens_q=problem.queries,
        cu_seqlens_k_new=ints(device, offsets_of(case.key_lengths)),
        max_seqlen_q=3,
        sinks=problem.run_options.get("sinks"),
        **{"ver": 3, "only_qv": False, "max_seqlen_k": 130, "rel_bias_presheared": False},
        **dict.fromkeys(["score_mod", "mask_mod", "sfq", "sfk", "sfv", "rel_bias_prep_cache"]),
        scheduler_metadata=flash_attn.get_scheduler_metadata(
            4, 3, 130, num_heads=8, num_heads_k=2, headdim=128, cache_seqlens=problem.keys.lengths
        ),
        **shared_options(problem),
    )
    problem.verify(Result(out, lse.t()))


def test_upstream_order_with_rows_in_use(device):
    problem = Problem(RAGGED.but(q_form="gaps", key_form="gaps", scale=0.05, dim=192, v_dim=128), device)
    queries, keys, out = problem.queries, problem.keys, problem.new_result().out
    batch = (queries.indptr, keys.indptr, 3, 130, queries.lengths, keys.lengths)
    assert flash_attn.flash_attn_varlen_func(problem.q, problem.k, problem.v, *batch, 0.05, True, out=out) is out
    problem.verify(Result(out, None))


@over({"a tensor": torch.tensor, "tensors": lambda pair: tuple(torch.tensor(pair))}, "as_given")
def test_a_window_in_tensors(device, as_given):
    problem = Problem(RAGGED.but(causal=False, window_left=9, window_right=1), device)
    tensors = (problem.q, problem.k, problem.v, problem.queries, problem.keys.indptr)
    problem.verify(Result(flash_attn.flash_attn_varlen_func(*tensors, window_size=as_given([9, 1])), None))


def test_rotary_seqlens_alone_has_no_effect(device):
    q, (k, v) = normal(device, 1, 2, 4, 64), normal(device, 2, 1, 30, 2, 64)
    out, lse = flash_attn.flash_attn_with_kvcache(q, k, v, rotary_seqlens=ints(device, [7]), return_softmax_lse=True)
    assert_request(out[0], lse[0], q[0], k[0], v[0])


@pytest.mark.parametrize("heads_first", [False, True])
def test_uniform_batch(device, heads_first):
    tensors = [normal(device, 3, tokens, heads, 64) for tokens, heads in ((5, 4), (40, 2), (40, 2), (5, 4))]
    q, k, v, given = (x.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else x for x in tensors)
    out, lse = flash_attn.flash_attn_func(q, k, v, 0.1, True, window_size=(7, 3), return_attn_probs=True, out=given)
    assert out is given
    for request in zip(out, lse, q, k, v, strict=True):
        assert_request(*request, scale=0.1, causal=True, window_left=7)


@pytest.mark.parametrize(("name", "scale"), [("qv", 576**-0.5), ("q_v", 64**-0.5)])
def test_latent_keys_and_their_default_scale(device, name, scale):
    q, cache = normal(device, 2, 1, 16, 576) / 4, normal(device, 2, 64, 1, 576)
    out, lse = flash_attn.flash_attn_with_kvcache(
        q[..., 512:], cache[..., 512:], cache[..., :512], return_softmax_lse=True, **{name: q[..., :512]}
    )
    for request in zip(out, lse, q, cache, cache[..., :512], strict=True):
        assert_request(*request, scale=scale)


@pytest.mark.parametrize("dtype", [BF16, E5M2])
def test_descales_apply_to_fp8_caches_only(device, dtype):
    q, (k, v) = normal(device, 1, 2, 4, 64), normal(device, 2, 1, 30, 2, 64).to(dtype)
    factors = (torch.tensor(factor, device=device).expand(1, 2) for factor in (0.5, 1.5, 3.0))
    out, lse = flash_attn.flash_attn_func(q, k, v, None, False, None, *factors, return_softmax_lse=True)
    k_factor, v_factor = (1, 1) if dtype == BF16 else (0.75, 3)
    assert_request(out[0], lse[0], q[0], k[0].double() * k_factor, v[0].double() * v_factor)


@pytest.mark.parametrize("rows", [None, [3, 0]])
def test_append_to_rows_of_a_cache(device, rows):
    q, new, caches = normal(device, 2, 3, 4, 64), normal(device, 2, 2, 3, 2, 64), normal(device, 2, 4, 50, 2, 64)
    want, picked = caches.clone(), rows and ints(device, rows)
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=20, cache_batch_idx=picked, causal=True, return_softmax_lse=True
    )
    for request, row in enumerate(rows or [0, 1]):
        want[:, row, 20:23] = new[:, request]
        assert_request(out[request], lse[request], q[request], *want[:, row, :23], causal=True)
    assert_same_bits(caches, want)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_ragged_append_to_pages(device, dtype):
    tables, picked, before, counts = [[5, 1], [0, 4], [2, -7]], [2, 0, 1], [3, 16, 14], [2, 0, 5]
    offsets, lengths = offsets_of(counts), ints(device, before)
    q, new = normal(device, 7, 4, 64), normal(device, 2, 9, 2, 64)  # the last two rows are padding
    caches = normal(device, 2, 6, 16, 2, 64).to(dtype)
    descales = 2.0 ** torch.arange(-6, 6, device=device).remainder(5).view(2, 3, 2) / 8
    factors, want = descales if dtype == E4M3 else torch.ones_like(descales), caches.float()
    out, lse = flash_attn.flash_attn_with_kvcache(
        q,
        *caches,
        *new,
        cache_seqlens=lengths,
        cache_batch_idx=ints(device, picked),
        page_table=ints(device, tables),
        cu_seqlens_q=ints(device, offsets),
        cu_seqlens_k_new=ints(device, offsets),
        k_descale=descales[0],
        v_descale=descales[1],
        causal=True,
        return_softmax_lse=True,
    )
    for request in (0, 2):
        rows, factor = slice(*offsets[request : request + 2]), factors[:, request, None, :, None]
        slots = [tables[picked[request]][key // 16] * 16 + key % 16 for key in range(before[request] + counts[request])]
        want.flatten(1, 2)[:, slots[before[request] :]] = (new[:, rows] / factor).to(dtype).float()
        assert_request(out[rows], lse[:, rows], q[rows], *want.flatten(1, 2)[:, slots] * factor, causal=True)
    assert torch.equal(caches.float(), want)
    assert lengths.tolist() == before


def test_append_never_spills_into_the_next_request():
    q, caches = normal("cpu", 2, 1, 1, 64), poisoned((2, 2, 8, 1, 64), BF16, "cpu")
    with pytest.raises(ValueError, match="request 0 has 9"):
        flash_attn.flash_attn_with_kvcache(q, *caches, q, q, cache_seqlens=ints("cpu", [8, 3]))
    assert (bits_of(caches) == -1).all()


@pytest.mark.gpu
def test_a_captured_append_follows_the_lengths():
    q, new, caches = normal("cuda", 2, 1, 4, 64), normal("cuda", 2, 2, 1, 2, 64), normal("cuda", 2, 2, 64, 2, 64)
    lengths, out = ints("cuda", [3, 9]), torch.empty_like(q)

    def step():
        flash_attn.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lengths, out=out)

    step()
    graph, want = captured(step), caches.clone()
    lengths += 30
    graph.replay()
    for request, length in enumerate([33, 39]):
        want[:, request, length] = new[:, request, 0]
        assert_rows_close(out[request], attend(q[request], *want[:, request, : length + 1])[0], BF16)
    assert_same_bits(caches, want)


@pytest.mark.gpu
def test_sm_margin_leaves_sms_free(monkeypatch):
    q, calls, count = normal("cuda", 1, 4, 2, 64), [], torch.cuda.get_device_properties(0).multi_processor_count
    monkeypatch.setattr(rapt, "attention", lambda q, *args, max_sms, **options: calls.append(max_sms) or q)
    for margin in (0, 8):
        flash_attn.flash_attn_func(q, q, q, sm_margin=margin)
    assert calls == [None, count - 8]
    with pytest.raises(ValueError, match="sm_margin"):
        flash_attn.flash_attn_func(q, q, q, sm_margin=count)


def test_lse_is_plus_infinity_if_k_has_no_rows():
    q = normal("cpu", 2, 3, 2, 64)
    out, lse = flash_attn.flash_attn_func(q, q[:, :0], q[:, :0], return_attn_probs=True)
    assert not out.any() and (lse == math.inf).all()


ONE = torch.ones(1, 1, 1, 64, dtype=BF16)


@pytest.mark.parametrize(
    "change",
    [
        {"q": ONE.to(E4M3)},
        {"q": ONE[0]},
        {"v": None},
        {"dropout_p": 0.1},
        {"cp_world_size": 2},
        {"cp_rank": 1},
        {"cu_seqlens_k_new": ints("cpu", [0, 1, 1])},
        *({name: ONE.clone().requires_grad_()} for name in ("q", "k", "v", "qv", "s_aux", "k_descale")),
        *({name: ONE} for name in ("rotary_cos", "rotary_sin", "alibi_slopes", "cp_tot_seqused_k")),
        *({name: ONE} for name in ("dynamic_causal", "output_scale", "rel_bias", "gather_kv_indices")),
        {"mask_mod": print},
        {"only_qv": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_refusals_name_the_argument_and_leave_the_cache(change):
    cache = torch.zeros(1, 4, 1, 64, dtype=BF16)
    arguments = {"q": ONE, "k_cache": cache, "v_cache": cache, "k": ONE, "v": ONE, "cache_seqlens": 0}
    with pytest.raises(ValueError, match=rf"\b{next(iter(change))}\b"):
        flash_attn.flash_attn_with_kvcache(**arguments | change)
    assert not cache.any()


def test_mistaken_calls_are_explained():
    rows, offsets = ONE[0], ints("cpu", [0, 1])
    with pytest.raises(TypeError, match="'sink'"):
        flash_attn.flash_attn_func(ONE, ONE, ONE, sink=None)
    with pytest.raises(ValueError, match="sinks and s_aux"):
        flash_attn.flash_attn_func(ONE, ONE, ONE, sinks=ONE, s_aux=ONE)
    with pytest.raises(ValueError, match="out must have"):
        flash_attn.flash_attn_func(ONE, ONE, ONE, out=rows)
    with pytest.raises(TypeError, match="vLLM's by keyword"):
        flash_attn.flash_attn_varlen_func(rows, rows, rows, 1, offsets, 1, offsets)
    with pytest.raises(ValueError, match="either cu_seqlens_k, or block_table"):
        flash_attn.flash_attn_varlen_func(rows, ONE, ONE, offsets, offsets, block_table=offsets[None])


VARLEN = (ONE[0], ONE[0], ONE[0], ints("cpu", [0, 1]), ints("cpu", [0, 1]), 1, 1, None, None)
CACHE = (ONE, ONE, ONE, *[None] * 17, False, (-1, -1), 0, 0.0, True, None, 0, None)


@over(
    {
        "SGLang's varlen": (flash_attn.flash_attn_varlen_func, (*VARLEN, None, 0.125), "causal"),
        "SGLang's varlen without a scale": (flash_attn.flash_attn_varlen_func, (*VARLEN, None, None, True), "qv"),
        "SGLang's only_qv": (flash_attn.flash_attn_with_kvcache, (*CACHE, True), "sm_margin"),
        "FlashAttention-2's dropout": (flash_attn.flash_attn_func, (ONE, ONE, ONE, 0.0, 0.125), "causal"),
        "before attention_chunk": (
            flash_attn.flash_attn_func,
            (ONE, ONE, ONE, None, False, None, None, None, None, (-1, -1), 0.0, 1),
            "attention_chunk",
        ),
    },
    "function, arguments, name",
)
def test_the_order_of_another_version_is_refused(function, arguments, name):
    with pytest.raises(TypeError, match=f"^{name} must be .* use keywords"):
        function(*arguments)


def test_parameters_are_served_without_grad_mode():
    q = torch.nn.Parameter(ONE)
    with torch.no_grad():
        assert_same_bits(flash_attn.flash_attn_func(q, q, q), ONE)


def test_rapt_run_gives_the_door_to_programs_but_not_to_the_bench(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [DoorImporter(), *sys.meta_path])
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)  # so that the entry is restored afterwards
    del sys.modules["flash_attn_interface"]
    for _ in range(2):  # before and after the first import
        assert next(peer.module for peer in _all_peers("cuda") if peer.name == "fa3") == "fa3_fwd_interface"
        assert __import__("flash_attn_interface") is flash_attn
