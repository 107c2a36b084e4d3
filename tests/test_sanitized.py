"""A few small calls that reach every kernel, for sanitize.sh. They are ordinary tests too.

Inputs and references are made on the CPU, so that the tools see hardly any kernel but Rapt's. Results and scratch are
uninitialised, and results have no padding, since copying that back would count as reading it.
"""

from typing import NamedTuple

import pytest
import torch

import rapt
from cases import (
    E4M3,
    KERNEL_NAMES,
    MLA_KERNELS,
    WILD_ID,
    WITHOUT_INVARIANCE,
    Case,
    Problem,
    Result,
    captured,
    over,
    poisoned,
    uneven,
)
from records import FORMATS, Records
from reference import assert_rows_close, assert_same_bits
from rotation import new_rotary, rotated
from sparse_cases import SparseCase, SparseProblem
from steps import Step
from sweep.trial import Served

pytestmark = pytest.mark.gpu

LONG = Case(q_lengths=(1, 20, 0, 2), key_lengths=(900, 1500, 7, 40), kv_heads=1, causal=True, padding_rows=0)
SHORT = LONG.but(key_lengths=(70, 130, 7, 0))
MLA = {"q_lengths": (1, 1, 0, 2), "group": 40, "dim": 576, "v_dim": 512, "v_place": "in k"}
QUEUED = SHORT.but(q_lengths=(130, 1, 0, 70), key_lengths=(130, 200, 7, 90), dim=64)
CROWD = SHORT.but(q_lengths=(1, 0, 0, 0, 0, 0) * 43, key_lengths=uneven(258, 40), dim=64)
AWKWARD = SHORT.but(dim=34, v_dim=27, views="unaligned", rope=rapt.Rope(), dtype=torch.float16)
# Odd sizes leave contiguous rows unaligned, and the last row of every tensor ends its allocation.
NARROW = LONG.but(dim=17, v_dim=3, key_form="ragged", fresh_lengths=(1, 20, 0, 2), positive_values=True)
OPTIONS = LONG.but(kv_scales="request", mask="bits", sinks=torch.float32, key_form="table")
APART = LONG.but(**MLA).but(v_place="apart")
FEW_SMS = 6  # so that short keys are split, and each block has several items
TOO_SMALL_TO_SPLIT = 16


class Call(NamedTuple):
    case: Case
    is_split: bool
    planned: bool
    max_sms: int | None = FEW_SMS
    batch_invariant: bool = False
    traced: bool = False


# Pages of 16 come by TMA where a kernel has it, and pages of 1 by cp.async.
FOR_EVERY_VARIANT = {
    "split, pages of 16": Call(LONG, is_split=True, planned=True),
    "unsplit, pages of 1, fresh keys": Call(
        SHORT.but(page_size=1, fresh_lengths=(1, 20, 0, 2)), is_split=False, planned=False, max_sms=None
    ),
}
FOR_EVERY_FAMILY = {
    "FP8, options, traced": Call(OPTIONS.but(kv_dtype=E4M3), is_split=True, planned=False, traced=True),
}
# Some units are shared, and others folded by one block.
CHUNKS = LONG.but(key_lengths=(1200, 5500, 7, 1100), key_form="ragged", window_left=5300)
IN_CHUNKS = Call(CHUNKS, is_split=True, planned=True, max_sms=3, batch_invariant=True)
FP8_QUERIES = Call(LONG.but(dtype=E4M3, q_scales="query head"), is_split=True, planned=True)
ODD_HEADS = SHORT.but(**MLA).but(group=65, dtype=E4M3, q_scales="query head")
BLOCKS = LONG.but(spans=((), ((1400, 1490), (1495, 1600)), ((0, 3),), ((38, 40),)), attention_chunk=745)
BIAS = LONG.but(distance_bias=torch.bfloat16, distances=203)
WITH_FEW_SMS = tuple(kernel for kernel in KERNEL_NAMES if kernel != "decode-2")
FAMILIES = ("decode", "prefill", "mixed", "latent", "general")


CALLS = [
    *((kernel, name, call) for name, call in FOR_EVERY_VARIANT.items() for kernel in WITH_FEW_SMS),
    *(("decode-2", name, call._replace(max_sms=None)) for name, call in FOR_EVERY_VARIANT.items()),
    *((kernel, name, call) for name, call in FOR_EVERY_FAMILY.items() for kernel in FAMILIES),
    *((kernel, "batch-invariant chunks", IN_CHUNKS) for kernel in FAMILIES if kernel not in WITHOUT_INVARIANCE),
    *((kernel, "FP8 queries", FP8_QUERIES) for kernel in FAMILIES),
    *((kernel, "spans, attention chunks", Call(BLOCKS, is_split=True, planned=False)) for kernel in FAMILIES),
    *((kernel, "a bias", Call(BIAS, is_split=True, planned=True)) for kernel in ("decode", "prefill", "general")),
    *(
        (kernel, f"dims {dim}/{v_dim}", Call(LONG.but(dim=dim, v_dim=v_dim), is_split=True, planned=True))
        for kernel in ("decode", "prefill")
        for dim, v_dim in ((72, 72), (96, 96), (192, 128))
    ),
    ("latent", "V apart in pages of 1", Call(APART.but(page_size=1), is_split=True, planned=True)),
    ("latent", "FP8 with V apart", Call(APART.but(kv_dtype=E4M3), is_split=True, planned=True)),
    ("latent", "a narrower last tile of heads", Call(ODD_HEADS, is_split=False, planned=True)),
    ("prefill", "FP8 in pages of 1", Call(SHORT.but(kv_dtype=E4M3, dim=64, page_size=1), is_split=False, planned=True)),
    ("prefill", "FP8 at dim 256", Call(LONG.but(kv_dtype=E4M3, dim=256), is_split=True, planned=True)),
    ("latent", "FP8 in pages of 1", Call(SHORT.but(kv_dtype=E4M3, page_size=1), is_split=False, planned=True)),
    ("latent", "FP8 in chunks", IN_CHUNKS._replace(case=CHUNKS.but(kv_dtype=E4M3))),
    ("prefill", "tiles from the queue", Call(QUEUED, is_split=False, planned=True, max_sms=2)),
    ("decode", "planner kernel", Call(CROWD, is_split=False, planned=False)),
    *((kernel, "V apart", Call(APART, is_split=True, planned=False)) for kernel in ("latent", "striped")),
    ("striped", "FP8 queries", FP8_QUERIES),
    ("striped", "FP8 in pages of 1", Call(SHORT.but(kv_dtype=E4M3, page_size=1), is_split=False, planned=True)),
    ("striped", "options, traced", Call(OPTIONS, is_split=True, planned=False, traced=True)),
    ("general", "unaligned, RoPE", Call(AWKWARD, is_split=False, planned=False)),
    ("general", "narrow rows", Call(NARROW, is_split=True, planned=False)),
]
every_call = pytest.mark.parametrize(
    "kernel, call",
    [pytest.param(kernel, call, id=f"{kernel}, {name}") for kernel, name, call in CALLS],
    indirect=["kernel"],
)


def draw(case: Case, kernel: str) -> tuple[Problem, Problem]:
    """The problem that verifies, and its copy for the calls."""
    problem = Problem(case.but(**MLA) if kernel in MLA_KERNELS and case.dim != MLA["dim"] else case, "cpu")
    return problem, problem.copied_to("cuda")


def unwritten_result(problem: Problem) -> Result:
    """Initcheck does not see tensor stores, so the output starts as NaN, which shows a row that is left out as well."""
    rows, like = problem.q.shape[:2], problem.q
    return Result(
        like.new_full((*rows, problem.v_dim), torch.nan, dtype=problem.case.result_dtype),
        like.new_empty(rows, dtype=torch.float32),
    )


def fetched(result: Result) -> Result:
    return Result(*(part.cpu() for part in result))


def resources_of(call: Call) -> dict:
    scratch = None if call.is_split else torch.empty(TOO_SMALL_TO_SPLIT, dtype=torch.uint8, device="cuda")
    return {"scratch": scratch, "max_sms": call.max_sms, "batch_invariant": call.batch_invariant}


@every_call
def test_a_call_reaches_what_it_is_meant_to(kernel, call):
    """Not for the tools: `describe` copies a plan back, padding included."""
    _, twin = draw(call.case, kernel)
    served = Served.of(twin.describe(twin.plan(**resources_of(call))))
    assert served == (kernel, call.is_split)


@pytest.mark.sanitized
@every_call
def test_attention(kernel, call):
    problem, twin = draw(call.case, kernel)
    result, resources = unwritten_result(twin), resources_of(call)
    trace = torch.zeros(1024, dtype=torch.int64).cuda() if call.traced else None
    if call.planned:
        twin.run(twin.plan(**resources), result, trace=trace)
    else:
        twin.attention(result, trace=trace, **resources)
    problem.verify(fetched(result))
    assert trace is None or trace.cpu()[1:].any()


@pytest.mark.sanitized
@pytest.mark.parametrize("kernel", [*FAMILIES, "striped"], indirect=True)
def test_bad_page_ids(kernel):
    problem, twin = draw(SHORT, kernel)
    problem.keys.indices[0], problem.keys.indices[problem.keys.indptr[1] + 2] = len(problem.k), WILD_ID
    twin.keys.indices.copy_(problem.keys.indices)
    result = twin.attention(unwritten_result(twin), scratch=None, max_sms=FEW_SMS)
    with pytest.raises(ValueError, match=r"keys: request [01] has page id"):
        rapt.check()
    problem.verify(fetched(result), faulty=[0, 1])


@pytest.mark.sanitized
@pytest.mark.parametrize("kernel", ["decode", "prefill", "general"], indirect=True)
def test_sinks_that_fill_their_allocation(kernel):
    """A tile has more rows than there are heads, and the spare ones must not read a sink."""
    case = SHORT.but(q_lengths=(1,) * 4, kv_heads=2, group=5, kv_dtype=E4M3, sinks=torch.float32)
    problem, twin = draw(case, kernel)
    sinks = problem.run_options["sinks"].contiguous().cuda()
    assert sinks.untyped_storage().nbytes() == 40
    problem.verify(fetched(twin.attention(unwritten_result(twin), sinks=sinks, scratch=None, max_sms=FEW_SMS)))


@pytest.mark.sanitized
def test_a_graph_of_unsplit_decodes_over_scratch_of_all_ones():
    problem, twin = draw(SHORT.but(q_lengths=(1, 1), key_lengths=(16, 9), kv_heads=2, group=8), "default")
    plan, result = twin.plan(scratch=poisoned((8 << 20,), torch.uint8, "cpu").cuda()), unwritten_result(twin)
    twin.run(plan, unwritten_result(twin))  # loads the kernel

    def step():
        twin.update(plan)
        twin.run(plan, result)

    graph = captured(step)
    graph.replay()
    graph.replay()
    problem.verify(fetched(result))


LISTS = SparseCase(q_lengths=(1, 3), key_lengths=(90, 50), entries=200, has_lengths=True, causal=True, has_sinks=True)
MLA_LISTS = LISTS.but(dim=576, v_dim=512, second_entries=20, has_statistics=True)
MLA_LISTED_CALLS = {
    "bfloat16": MLA_LISTS,
    "FP8": MLA_LISTS.but(kv_dtype=E4M3),
    **{name: MLA_LISTS.packed(name) for name in FORMATS},
}
LISTED_CALLS = {
    "decode": {"bfloat16": LISTS.but(group=16, block_size=4, entries=50), "FP8": LISTS.but(dim=256, kv_dtype=E4M3)},
    "latent": MLA_LISTED_CALLS,
    "striped": MLA_LISTED_CALLS,
    "general": {"grouped": LISTS.but(dim=40), "v4": MLA_LISTS.packed("v4")},
}


@pytest.mark.sanitized
@pytest.mark.parametrize(
    "kernel, case",
    [
        pytest.param(kernel, case, id=f"{kernel}, {name}")
        for kernel, cases in LISTED_CALLS.items()
        for name, case in cases.items()
    ],
    indirect=["kernel"],
)
def test_lists(kernel, case):
    problem = SparseProblem(case, "cuda")
    problem.verify(problem.attention(max_sms=3))


@pytest.mark.sanitized
@pytest.mark.parametrize("name", FORMATS)
def test_append_packed(name):
    k = torch.randn(4, FORMATS[name].dim).bfloat16()
    want = Records.quantised(name, k).laid_out(name, 2).contiguous()
    cache = torch.full_like(want, 255).cuda()
    rapt.append(k[:, None].cuda(), None, cache, None, torch.arange(4).cuda(), kv_format=name)
    assert_same_bits(cache.cpu(), want)


@pytest.mark.sanitized
@over({"copied": (torch.bfloat16, 128), "quantised, odd size": (E4M3, 17)}, "dtype, dim")
def test_append(dtype, dim):
    rows, slots = torch.randn(2, 5, 3, dim).bfloat16(), torch.tensor([3, -1, 0, 2, 1])
    cache = torch.empty(2, 2, 2, 3, dim, dtype=dtype, device="cuda")
    rapt.append(*rows.cuda(), *cache, slots.cuda())
    assert_same_bits(cache.cpu().flatten(1, 2), rows[:, [2, 4, 3, 0]].to(dtype))


@pytest.mark.sanitized
@pytest.mark.parametrize("cache_type", [torch.bfloat16, E4M3], ids=str)
@pytest.mark.parametrize("max_sms", [None, 8], ids=["idle blocks", "several items"])
def test_a_decode_that_stores_and_prefetches(max_sms, cache_type):
    step = Step("cuda", old=(300, 15, 0, 40), new=(1,) * 4, types=(torch.bfloat16, cache_type))
    plan, weights = step.plan(max_sms=max_sms), torch.ones(2_000_000, device="cuda")  # some come early
    assert "storing the new rows" in plan.describe(step.q, *step.caches, append=step.append)
    step.verify(lambda *tensors, **options: plan.run(*tensors, prefetch=weights, **options))


@pytest.mark.sanitized
@pytest.mark.parametrize("dim, pairs", [(128, 64), (96, 16), (17, 5)])
def test_rotate_and_append(dim, pairs):
    q, k, v = (torch.randn(5, heads, dim).bfloat16() for heads in (9, 3, 3))
    rotary, weight = new_rotary("cpu", 5, pairs), torch.randn(dim).bfloat16()
    cache = torch.empty(2, 2, 2, 3, dim, dtype=torch.bfloat16, device="cuda")
    on_gpu = rapt.Rotary(rotary.cos.cuda(), rotary.sin.cuda(), rotary.positions.cuda())
    rows, slots = (q.cuda(), k.cuda(), v.cuda()), torch.arange(4).cuda()
    out = rapt.rotate_and_append(*rows, *cache, slots, on_gpu, q_norm=rapt.Norm(weight.cuda()))
    wants = (rotated(q, rotary, rapt.Norm(weight)), rotated(k, rotary)[:4], v[:4].double())
    for got, want in zip((out.cpu(), *cache.cpu().flatten(1, 2)), wants, strict=True):
        assert_rows_close(got, want, torch.bfloat16)


@pytest.mark.sanitized
@pytest.mark.parametrize("dim", [128, 17])
def test_merge(dim):
    out, lse = torch.randn(5, 3, 2, dim).bfloat16(), torch.randn(5, 3, 2)
    merged, _ = rapt.merge([(out.cuda(), lse.cuda())])
    assert_rows_close(merged.cpu(), (lse.double().softmax(dim=1)[..., None] * out).sum(dim=1), torch.bfloat16)
