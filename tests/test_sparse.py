"""Lists of keys, through every kernel that takes them."""

import math

import pytest
import torch

import rapt
from cases import E4M3, E5M2, captured, over
from compiling import compiled, fresh_compiler  # noqa: F401
from records import FORMATS
from reference import assert_same_bits
from sparse_cases import MLA, SparseCase, SparseProblem, SparseResult

GROUPED = SparseCase(kv_heads=2)
LISTS = {
    "pages, causal": {"causal": True},
    "a pool, no gaps": {"key_form": "pool", "gaps": 0, "entries": 256, "page_size": 5},
    "lengths": {"has_lengths": True, "key_form": "page list", "index_dtype": torch.int64, "entries": 700, "seed": 1},
    "blocks, a window": {"block_size": 12, "entries": 9, "causal": True, "window_left": 100, "lists_per_head": True},
    "skipped entries": {"skips_invalid": True, "key_form": "ragged", "has_sinks": True, "has_scales": True},
    "a soft cap": {"soft_cap": 5.0, "q_magnitude": 2.0},
    "a negative scale": {"scale": -0.05},
    "no entries": {"entries": 0, "has_sinks": True},
}
MORE_FOR_MLA = {
    "statistics": {"has_statistics": True, "has_sinks": True, "q_magnitude": 2.0, "entries": 600},
    "a second cache": {"second_entries": 77, "has_lengths": True, "has_statistics": True, "key_form": "pool"},
    "a tail": {"has_tail": True, "group": 128},
    "odd heads": {"group": 70, "entries": 330},
}
GROUPED_CACHES = {
    f"{dim} {name}": GROUPED.but(dim=dim, group=group, **types)
    for dim, group in ((128, 16), (256, 8))
    for name, types in {
        "bfloat16": {},
        "float16": {"dtype": torch.float16},
        "e4m3": {"kv_dtype": E4M3},
        "FP8 queries": {"dtype": E4M3},
    }.items()
}
MLA_CACHES = {
    "576": MLA,
    "512": MLA.but(dim=512),
    "e4m3": MLA.but(kv_dtype=E4M3),
    "FP8 queries": MLA.but(dtype=E4M3),
    **{name: MLA.packed(name) for name in FORMATS},
}


def crossed(caches, lists):
    cases = {f"{cache}, {name}": case.but(**more) for cache, case in caches.items() for name, more in lists.items()}
    return {name: case for name, case in cases.items() if case.dim == 576 or not case.has_tail}


def on(*kernels):
    marks = {name: [] if name == "cpu" else [pytest.mark.gpu] for name in kernels}
    return pytest.mark.parametrize("kernel", [pytest.param(name, marks=marks[name]) for name in kernels], indirect=True)


def draw(case, kernel):
    return SparseProblem(case, "cpu" if kernel == "cpu" else "cuda")


def verify_both_ways(problem):
    problem.verify(problem.attention())
    problem.verify(problem.run(problem.plan(max_sms=2)))


@over(crossed(GROUPED_CACHES, LISTS))
@on("cpu", "decode", "general")
def test_grouped_heads(kernel, case):
    verify_both_ways(draw(case, kernel))


@over(crossed(MLA_CACHES, LISTS | MORE_FOR_MLA))
@on("cpu", "latent", "striped", "general")
def test_mla(kernel, case):
    verify_both_ways(draw(case, kernel))


@over({name: case.but(group=64, has_statistics=True) for name, case in MLA_CACHES.items()})
@on("latent-32")
def test_tiles_of_fewer_heads(kernel, case):
    verify_both_ways(draw(case, kernel))


@over(
    {
        "dim 40": GROUPED.but(dim=40, group=3),
        "dim 17": GROUPED.but(dim=17, has_statistics=True),
        "e5m2": GROUPED.but(kv_dtype=E5M2),
        "MLA in float16": MLA.but(dtype=torch.float16, second_entries=20),
        "MLA over e5m2": MLA.but(kv_dtype=E5M2, q_lengths=(300,), key_lengths=(900,), group=2),
        "MLA of 320": MLA.but(dim=320, v_dim=256),
        "dim 512 with its own V": GROUPED.but(dim=512),
        "many requests": GROUPED.but(q_lengths=(1,) * 300, key_lengths=(30,) * 300, entries=20, group=1),
        "more keys than come between checkpoints": MLA.packed("v4").but(
            q_lengths=(1, 1), key_lengths=(99, 70), entries=17_000
        ),
    }
)
def test_whichever_kernel_serves_it(device, case):
    problem = SparseProblem(case, device)
    verify_both_ways(problem)


EACH_LOADER = pytest.mark.parametrize(
    "kernel, case",
    [
        pytest.param(kernel, case, id=f"{kernel} {name}", marks=[] if kernel == "cpu" else [pytest.mark.gpu])
        for kernels, cases in [
            (("cpu", "decode", "general"), {"grouped": GROUPED.but(kv_heads=1)}),
            (
                ("cpu", "latent", "striped", "general"),
                {name: MLA_CACHES[name] for name in ("576", "e4m3", "v32", "v4")},
            ),
        ]
        for kernel in kernels
        for name, case in cases.items()
    ],
    indirect=["kernel"],
)


def expect_fault(problem, message, faulty_rows):
    if problem.device == "cpu":
        with pytest.raises(ValueError, match=message):
            problem.attention()
        return
    result = problem.attention()
    with pytest.raises(ValueError, match=message):
        rapt.check()
    problem.verify(result, faulty_rows)


@pytest.mark.parametrize("key_form, entry", [("pool", 10_000), ("pool", -2), ("table", 170), ("table", 1 << 32)])
@EACH_LOADER
def test_an_entry_out_of_range_is_reported(kernel, case, key_form, entry):
    problem = draw(case.but(key_form=key_form, index_dtype=torch.int64 if entry > 1 << 31 else torch.int32), kernel)
    problem.options["lists"].indices[4, 77] = entry
    expect_fault(problem, f"lists.indices: request 1 has entry {entry},", [4])


@EACH_LOADER
def test_only_a_picked_key_needs_a_good_page(kernel, case):
    problem = draw(case.but(key_lengths=(300, 170, 9, 16)), kernel)
    problem.keys.table[2, 0] = problem.keys.table[3, 0] = -7
    expect_fault(problem, "keys: request 3 has page id -7", [6, 7])


def test_an_entry_outside_the_second_cache_is_reported(device):
    problem = SparseProblem(MLA.packed("v4").but(second_entries=10), device)
    problem.options["second_lists"].indices[0, 9] = 74
    expect_fault(problem, "second_lists.indices: request 0 has entry 74,", [0])


@EACH_LOADER
def test_a_row_has_the_same_bits_in_any_batch(kernel, case):
    if kernel == "striped":
        pytest.skip("the striped kernel does not serve batch invariance")
    problem = draw(case.but(key_form="pool", entries=1100, q_lengths=(9,), key_lengths=(700,)), kernel)
    together = problem.attention(batch_invariant=True, max_sms=2)
    problem.verify(together)
    lists = problem.options["lists"]
    options = problem.options | {"lists": rapt.KeyLists(lists.indices[4:5]), "batch_invariant": True}
    assert_same_bits(
        rapt.attention(problem.q[4:5], problem.k, problem.v, keys=rapt.Pool(), **options), together.out[4:5]
    )


@pytest.mark.gpu
@over({"grouped": GROUPED, "packed": MLA.packed("v32")})
def test_a_graph_reads_the_lists_of_the_moment(case):
    first, second = (SparseProblem(case.but(key_form="pool", seed=seed), "cuda") for seed in (0, 6))
    plan, result = first.plan(), first.new_result()
    first.run(plan)
    graph = captured(lambda: first.run(plan, result))
    for old, new in [(first.q, second.q), (first.k, second.k), (first.v, second.v)]:
        if old is not None:
            old.copy_(new)
    first.options["lists"].indices.copy_(second.options["lists"].indices)
    graph.replay()
    second.verify(result)


def test_a_plan_takes_narrower_lists_and_other_batches(device):
    first, second = (
        SparseProblem(GROUPED, device),
        SparseProblem(GROUPED.but(q_lengths=(3, 0, 1, 9), entries=33), device),
    )
    plan = first.plan()
    plan.update(second.queries, second.keys)
    second.verify(second.run(plan))


def test_an_infinite_sink_leaves_the_statistics_alone(device):
    problem = SparseProblem(MLA.but(has_statistics=True), device)
    result = problem.attention(sinks=torch.full((16,), math.inf, device=device))
    assert (result.out == 0).all()
    problem.verify(result._replace(out=problem.expected.out))


@pytest.mark.parametrize("planned", [False, True])
@over({"grouped": GROUPED.but(has_lengths=True), "packed": MLA.packed("v4").but(key_form="pool", second_entries=9)})
def test_it_compiles(device, case, planned):
    problem = SparseProblem(case.but(has_statistics=True), device)
    plan = problem.plan()

    def attend(q, k, v, options):
        maxima = q.new_empty(q.shape[:2], dtype=torch.float32)
        options = options | {"return_lse": True, "max_logits": maxima}
        if planned:
            return *plan.run(q, k, v, **options), maxima + 0
        return *rapt.attention(q, k, v, problem.queries, problem.keys, **options), maxima + 0

    problem.verify(SparseResult(*compiled(attend)(problem.q, problem.k, problem.v, problem.options)))


def lists_with(problem, **changes):
    lists = problem.options["lists"]
    return {"lists": rapt.KeyLists(**{"indices": lists.indices, "lengths": lists.lengths} | changes)}


PACKED = MLA.packed("v32")
POOL = GROUPED.but(key_form="pool")
REFUSALS = {
    "lists: expected a rapt.KeyLists": (GROUPED, lambda p: {"lists": p.options["lists"].indices}),
    "lists.indices: expected at least 8 rows": (
        GROUPED,
        lambda p: lists_with(p, indices=p.options["lists"].indices[:7]),
    ),
    r"lists.indices: expected shape \[rows, entries\]": (GROUPED, lambda p: lists_with(p, indices=p.queries)),
    r"lists.indices: expected shape \[rows, KV heads": (
        GROUPED,
        lambda p: lists_with(p, indices=p.queries.new_zeros(8, 3, 4)),
    ),
    "lists.indices: expected dtype": (GROUPED, lambda p: lists_with(p, indices=p.q[:, 0])),
    "lists.lengths: expected at least 8 rows": (GROUPED, lambda p: lists_with(p, lengths=p.queries)),
    "lists.block_size": (GROUPED, lambda p: lists_with(p, block_size=0)),
    "room for at most 268435456": (GROUPED, lambda p: lists_with(p, block_size=1 << 27)),
    "a Pool needs lists": (POOL, lambda p: {"lists": None}),
    "a Pool's have no positions": (POOL, lambda p: {"causal": True}),
    "max_logits and lse_without_sinks: expected none": (GROUPED, lambda p: {"lists": None, "lse_without_sinks": True}),
    "rope and temperature_length: expected none": (GROUPED, lambda p: {"rope": rapt.Rope()}),
    "fresh and mask: expected none": (
        GROUPED.but(q_lengths=(1,), key_lengths=(9,)),
        lambda p: {"mask": rapt.Mask(p.q.new_ones(9, dtype=torch.bool))},
    ),
    "second_k and second_lists": (MLA, lambda p: {"second_k": p.k}),
    "second_k: expected none, unless v": (GROUPED, lambda p: {"second_k": p.k, "second_lists": p.options["lists"]}),
    "kv_format: expected 'v32'": (PACKED, lambda p: {"kv_format": "v5"}),
    "kv_format: expected none": (PACKED, lambda p: {"lists": None}),
    r"k: expected shape \[pages, slots, 1, bytes": (PACKED, lambda p: {"kv_format": "v4"}),
    "q: expected bfloat16": (PACKED.but(dtype=torch.float16), lambda p: {}),
    "with head_dim 512": (MLA.packed("v41").but(dim=576), lambda p: {}),
    "shares memory with max_logits": (GROUPED, lambda p: dict.fromkeys(["lse", "max_logits"], p.new_result().lse)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_refused(device, message):
    case, spoil = REFUSALS[message]
    problem = SparseProblem(case, device)
    with pytest.raises((ValueError, TypeError), match=message):
        problem.attention(**spoil(problem))


def test_a_plan_and_its_runs_must_agree(device):
    problem, packed = SparseProblem(GROUPED, device), SparseProblem(PACKED, device)
    for plan, changes, message in [
        (problem.plan(listed_keys=149), {}, "at most listed_keys = 149 keys, got 150"),
        (problem.plan(listed_keys=None), {}, "the plan has no listed_keys"),
        (problem.plan(), {"lists": None}, "the plan has listed_keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            problem.run(plan, **changes)
    with pytest.raises(ValueError, match="kv_format: expected one if and only if"):
        packed.run(packed.plan(), kv_format=None)
    with pytest.raises(ValueError, match="multiples of 16"):
        packed.k = packed.k.new_zeros(len(packed.k), 16, 1, 660)[..., 4:]
        packed.attention()
