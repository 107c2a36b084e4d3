"""The FlashMLA door: dense decode, its metadata, and variable-length prefill."""

import inspect
import math

import pytest
import torch

import rapt
from cases import E4M3, WILD_ID, Case, Problem, Result, over, uneven
from rapt.compat import flash_mla
from reference import assert_same_bits

DENSE = Case(
    q_lengths=(1,) * 5,
    key_lengths=(700, 0, 64, 2, 129),
    kv_heads=1,
    group=16,
    dim=576,
    v_dim=512,
    v_place="in k",
    q_form="uniform",
    key_form="table",
    page_size=64,
    padding_rows=0,
)
DRAFTS = DENSE.but(q_lengths=(3,) * 5, causal=True)
VARLEN = Case((33, 0, 70, 5), (33, 9, 200, 0), group=2, dim=192, v_dim=128, key_form="ragged", padding_rows=0)


def arguments_of(problem: Problem) -> dict:
    case = problem.case
    return {
        "q": problem.q.unflatten(0, (len(case.q_lengths), case.q_lengths[0])),
        "k_cache": problem.k,
        "block_table": problem.keys.table,
        "cache_seqlens": problem.keys.lengths,
        "head_dim_v": problem.v_dim,
        "tile_scheduler_metadata": flash_mla.get_mla_metadata()[0],
        "softmax_scale": case.scale,
        "causal": case.causal,
    }


def decode(problem: Problem, **changes):
    return flash_mla.flash_mla_with_kvcache(**arguments_of(problem) | changes)


def as_native(problem: Problem, result) -> Result:
    """Checks the door's shapes and types. Its LSE of an empty row, +inf, changes sign, and so would a wrong -inf."""
    (out, lse), case = result, problem.case
    requests, tokens = len(case.q_lengths), case.q_lengths[0]
    assert (out.shape, out.dtype) == ((requests, tokens, problem.heads, problem.v_dim), case.dtype)
    assert (lse.shape, lse.dtype) == ((requests, problem.heads, tokens), torch.float32)
    return Result(out.flatten(0, 1), torch.where(lse.isinf(), -lse, lse).transpose(1, 2).flatten(0, 1))


def verify(problem: Problem, result) -> None:
    problem.verify(as_native(problem, result))


def varlen(problem: Problem, **changes):
    case = problem.case
    batch = (problem.queries, problem.keys.indptr, max(case.q_lengths), max(case.key_lengths))
    options = {"softmax_scale": case.scale, "causal": case.causal} | changes
    return flash_mla.flash_attn_varlen_func(problem.q, problem.k, problem.v, *batch, **options)


@over(
    {
        "decode": (
            flash_mla.flash_mla_with_kvcache,
            """q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits softmax_scale causal
            is_fp8_kvcache indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length
            enable_batch_invariant fork""",
        ),
        "varlen": (
            flash_mla.flash_attn_varlen_func,
            """q k v cu_seqlens_qo cu_seqlens_kv max_seqlen_qo max_seqlen_kv dropout_p softmax_scale causal
            deterministic is_varlen""",
        ),
    },
    "function, names",
)
def test_parameters_have_their_names(function, names):
    assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
def test_query_tokens(device, tokens, causal):
    problem = Problem(DENSE.but(q_lengths=(tokens,) * 5, causal=causal), device)
    verify(problem, decode(problem))


@over(
    {
        "one head": DRAFTS.but(group=1),
        "64 heads": DENSE.but(group=64),
        "128 heads": DRAFTS.but(group=128),
        "two KV heads": DRAFTS.but(kv_heads=2, group=5),
        "float16": DRAFTS.but(dtype=torch.float16),
        "softmax_scale": DRAFTS.but(scale=192**-0.5),
        "pages of 1": DRAFTS.but(page_size=1),
        "pages of 48": DRAFTS.but(page_size=48),
        "512 channels": DRAFTS.but(dim=512),
        "a narrower V": DRAFTS.but(v_dim=256),
        "a plain e4m3 cache": DRAFTS.but(kv_dtype=E4M3),
        "strided": DRAFTS.but(views="strided", index_place="strided", index_dtype=torch.int64),
        "one request between empty ones": DENSE.but(q_lengths=(1,) * 3, key_lengths=(0, 17, 0)),
        "300 requests": DENSE.but(q_lengths=(1,) * 300, key_lengths=uneven(300, 150), group=2, page_size=16),
    }
)
def test_shapes_and_types(device, case):
    problem = Problem(case, device)
    verify(problem, decode(problem))


def test_no_pages_at_all(device):
    problem = Problem(DENSE.but(q_lengths=(1,) * 16, key_lengths=(0,) * 16), device)
    verify(problem, decode(problem, k_cache=problem.k[:0], block_table=problem.keys.table[:, :0]))


def test_no_requests(device):
    problem = Problem(DRAFTS, device)
    arguments = arguments_of(problem)
    out, lse = decode(problem, **{name: arguments[name][:0] for name in ("q", "block_table", "cache_seqlens")})
    assert (out.shape, lse.shape) == ((0, 3, 16, 512), (0, 16, 3))


@over({"heads first": (0, 2), "heads before tokens": (1, 2), "tokens first": (0, 1)}, "first, second")
@over({"one token": DENSE, "three tokens": DRAFTS})
def test_a_transposed_q_gives_the_same_bits(device, case, first, second):
    problem = Problem(case, device)
    q = arguments_of(problem)["q"].transpose(first, second).contiguous().transpose(first, second)
    result = decode(problem, q=q)
    verify(problem, result)
    for got, want in zip(result, decode(problem), strict=True):
        assert_same_bits(got, want)


def test_the_old_form_of_the_metadata_call(device):
    problem = Problem(DRAFTS, device)
    tensors = arguments_of(problem)["q"], problem.k, problem.keys.table, problem.keys.lengths
    metadata, num_splits = flash_mla.get_mla_metadata(problem.keys.lengths, 48, 1, num_heads_q=16, topk=None)
    assert isinstance(metadata, flash_mla.FlashMLASchedMeta) and num_splits is None
    verify(problem, flash_mla.flash_mla_with_kvcache(*tensors, 512, metadata, num_splits, causal=True))


def test_one_metadata_object_serves_any_batch(device):
    metadata, _ = flash_mla.get_mla_metadata()
    for case in (DENSE, DRAFTS.but(group=5, page_size=16), DENSE.but(q_lengths=(2,), key_lengths=(90,))):
        problem = Problem(case, device)
        verify(problem, decode(problem, tile_scheduler_metadata=metadata))


@pytest.mark.parametrize(
    "device, in_graph",
    [("cpu", False), *(pytest.param("cuda", in_graph, marks=pytest.mark.gpu) for in_graph in (False, True))],
)
def test_metadata_may_be_reused_after_the_lengths_changed(device, in_graph):
    lengths = [(5, 1, 64, 0, 30), (0, 2500, 65, 900, 3), (6, 2, 0, 1, 31)]
    problems = [Problem(DRAFTS.but(key_lengths=step, seed=seed), device) for seed, step in enumerate(lengths)]
    fixed = arguments_of(Problem(problems[1].case, device))

    def load(problem):
        arguments = arguments_of(problem)
        for name, garbage in {"q": math.nan, "k_cache": math.nan, "block_table": WILD_ID, "cache_seqlens": -1}.items():
            fixed[name].fill_(garbage)[tuple(map(slice, arguments[name].shape))] = arguments[name]

    load(problems[0])
    flash_mla.flash_mla_with_kvcache(**fixed)
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = flash_mla.flash_mla_with_kvcache(**fixed)
    for problem in (*problems[1:], problems[0]):
        load(problem)
        if in_graph:
            graph.replay()
        verify(problem, result if in_graph else flash_mla.flash_mla_with_kvcache(**fixed))


def test_a_length_beyond_the_table_is_reported(device):
    problem = Problem(DENSE, device)
    with pytest.raises(ValueError, match=r"lengths: .* request 0"):
        decode(problem, block_table=problem.keys.table[:, :10])
        rapt.check()


@pytest.mark.parametrize(
    "name",
    [
        "num_splits",
        "is_fp8_kvcache",
        "attn_sink",
        "extra_k_cache",
        "extra_indices_in_kvcache",
        "topk_length",
        "extra_topk_length",
        "kv_format",
        "descale_q",
        "descale_k",
        "heads_per_group",
        "out",
    ],
)
def test_a_dense_call_refuses_sparse_and_fork_arguments_by_name(name):
    with pytest.raises(ValueError, match=f"does not support {name}:"):
        decode(Problem(DENSE, "cpu"), **{name: name == "is_fp8_kvcache" or torch.zeros(5)})


def test_the_forks_keywords_may_be_off(device):
    problem = Problem(DENSE, device)
    off = dict.fromkeys(["kv_format", "descale_q", "descale_k", "out"])
    verify(problem, decode(problem, **off, use_legacy=True, heads_per_group=0, enable_batch_invariant=False))
    with pytest.raises(TypeError, match="'use_legasy'"):
        decode(problem, use_legasy=True)


@pytest.mark.parametrize(
    "name, spoil",
    [
        ("q", lambda q: q[:, 0]),
        ("k_cache", lambda cache: cache[:, :, 0]),
        ("head_dim_v", lambda _: 577),
        ("head_dim_v", lambda _: -64),
    ],
)
def test_bad_shapes_are_refused_by_name(name, spoil):
    problem = Problem(DENSE, "cpu")
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        decode(problem, **{name: spoil(arguments_of(problem)[name])})


def test_a_name_that_the_door_lacks():
    with pytest.raises(AttributeError, match=r"does not have flash_mla\.flash_attn_varlen_qkvpacked_func"):
        _ = flash_mla.flash_attn_varlen_qkvpacked_func


@over(
    {
        "192/128": VARLEN,
        "causal": VARLEN.but(causal=True),
        "softmax_scale": VARLEN.but(scale=0.2, dim=128),
        "64, float16, strided": VARLEN.but(dim=64, v_dim=64, dtype=torch.float16, views="strided", causal=True),
    }
)
def test_varlen(device, case):
    problem = Problem(case, device)
    out, lse = varlen(problem)
    problem.verify(Result(out, lse))
    assert (out.dtype, lse.dtype) == (case.dtype, torch.float32)
    assert lse.t().is_contiguous()


def test_varlen_takes_hints_and_maxima_in_tensors(device):
    problem = Problem(VARLEN, device)
    offsets = (problem.queries, problem.keys.indptr)
    batch = (*offsets, *(indptr.diff().max() for indptr in offsets))
    hints = {"deterministic": True, "is_varlen": False}
    problem.verify(Result(*flash_mla.flash_attn_varlen_func(problem.q, problem.k, problem.v, *batch, **hints)))


def test_varlen_refuses_dropout_and_a_dense_batch():
    problem = Problem(VARLEN, "cpu")
    with pytest.raises(ValueError, match="does not support dropout_p"):
        varlen(problem, dropout_p=0.1)
    problem.q = problem.q[None]
    with pytest.raises(ValueError, match=r"^q must"):
        varlen(problem)


def test_varlen_refuses_flash_attentions_order():
    problem = Problem(VARLEN, "cpu")
    batch = (problem.queries, problem.keys.indptr, 70, 200, None, None)  # and no `seqused_q` or `seqused_k`
    with pytest.raises(TypeError, match=r"^causal must be a bool, not 0\.2"):
        flash_mla.flash_attn_varlen_func(problem.q, problem.k, problem.v, *batch, 0.2, False)
