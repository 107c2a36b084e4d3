"""However the work is divided, each row gets each of its keys once."""

import pytest
import torch

import rapt
from cases import E4M3, Case, Problem, is_poisoned, over, poisoned, uneven, verify_case
from forced_kernel import refusal
from reference import assert_rows_close, assert_same_bits

pytestmark = pytest.mark.usefixtures("several_threads")

SPLIT = Case(q_lengths=(1, 2, 1, 4), key_lengths=(3000, 0, 17, 1500), dim=64, sinks=torch.float32, causal=True)


def crowd(requests: int, longest: int = 200, **changes) -> Case:
    q_lengths = [(1, 1, 0, 1, 3, 1, 9)[request % 7] for request in range(requests)]
    return Case(q_lengths=q_lengths, key_lengths=uneven(requests, longest), dim=64, causal=True).but(**changes)


# `rapt.attention` plans up to 256 requests inside the kernel.
@over(
    {
        "one long request": Case(q_lengths=(1,), key_lengths=(20_000,), kv_heads=1, dim=64, sinks=torch.float32),
        "long and short requests": SPLIT,
        "long drafts": SPLIT.but(q_lengths=(8, 1, 7, 16), group=8),
        "splits that a mask leaves empty": SPLIT.but(mask="bits", sinks=None),
        "a window in a long request": SPLIT.but(window_left=1100, first_keys=(2100, 0, 3, 0)),
        "long, with fresh keys": SPLIT.but(fresh_lengths=(600, 2, 0, 4), kv_dtype=E4M3, kv_scales="request"),
        "like requests": Case(q_lengths=(1,) * 33, key_lengths=(256,) * 33, q_form="uniform", dim=64),
        "33 requests": crowd(33, longest=1500),
        "256 requests": crowd(256, kv_heads=3),
        "257 requests": crowd(257, key_form="table"),
        "700 requests and a long one": crowd(701, key_lengths=(*uneven(700, 60), 4000), kv_heads=1),
        "thousands without queries": Case(q_lengths=(1, *(0,) * 3000, 2), key_lengths=(90, *(0,) * 3000, 700), dim=64),
    }
)
def test_batches(backend, case):
    verify_case(case, backend)


@pytest.mark.parametrize("kv_dtype, page_size", [(None, 1), (None, 16), (E4M3, 16)], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_batches_that_keep_every_block_busy(kernel, dim, kv_dtype, page_size):
    verify_case(crowd(40, longest=8000, kv_heads=8, dim=dim, kv_dtype=kv_dtype, page_size=page_size), "cuda")


def test_more_requests_than_a_grid_has_rows(backend):
    """With one key to a request, the output is that key's value."""
    count = 2**16 + 1
    values = torch.randn(97, 1, 64, device=backend).bfloat16()
    offsets = torch.arange(count + 1, device=backend)
    keys = rapt.PageList(offsets, offsets[:-1] % 97)
    out = rapt.attention(values[:1].repeat(count, 1, 1), values, values, offsets, keys)
    assert_rows_close(out, values[keys.indices], torch.bfloat16)


@pytest.mark.parametrize("size", [0, 16, 20_000, 300_000])
@over(
    {
        "few requests": SPLIT,
        "300 requests": SPLIT.but(q_lengths=(1, 2, *(0,) * 298), key_lengths=(3000, 900, *(0,) * 298)),
    }
)
def test_little_scratch_is_enough_and_never_exceeded(backend, case, size):
    problem = Problem(case, backend)
    memory = poisoned((size + (1 << 20),), torch.uint8, backend)
    problem.verify(problem.attention(scratch=memory[:size]))
    problem.verify(problem.run(problem.plan(scratch=memory[:size])))
    assert is_poisoned(memory[size:])


def test_scratch_need_not_begin_a_cache_line(backend):
    problem = Problem(SPLIT, backend)
    memory = poisoned((40 << 20,), torch.uint8, backend)
    problem.verify(problem.attention(scratch=memory[112:]))
    assert is_poisoned(memory[:112])


def test_scratch_is_allocated_unless_given(backend):
    problem = Problem(SPLIT, backend)
    problem.verify(problem.attention(scratch=None))
    problem.verify(problem.run(problem.plan(scratch=None)))


def test_plans_may_share_scratch(backend):
    problems = [Problem(SPLIT, backend), Problem(SPLIT.but(dim=128, group=7), backend)]
    scratch = problems[0].new_scratch()
    plans = [problem.plan(scratch=scratch) for problem in problems]
    for problem, plan in zip(problems, plans, strict=True):
        problem.verify(problem.run(plan))


@pytest.mark.parametrize("planned", [False, True], ids=["one call", "plan"])
def test_the_same_inputs_give_the_same_bits(backend, planned):
    problem = Problem(crowd(24, longest=2000), backend)
    plan = problem.plan()
    first, *repeats = (problem.run(plan) if planned else problem.attention() for _ in range(12))
    problem.verify(first)
    for out, lse in repeats:
        assert_same_bits(out, first.out)
        assert_same_bits(lse, first.lse)


def test_a_call_on_nan_leaves_nothing_behind(backend):
    problem = Problem(SPLIT, backend)
    plan, nan = problem.plan(), poisoned(problem.k.shape, problem.k.dtype, backend)
    assert problem.run(plan, k=nan, v=nan).out[0].isnan().all()
    problem.verify(problem.run(plan))


@pytest.mark.parametrize("form, place", [("page list", "device"), ("table", "device"), ("last page", "host")])
def test_update_moves_on_to_any_batch(backend, form, place):
    batches = [((1, 1), (5, 40)), ((1, 1), (1200, 41)), ((1, 70, 2), (9, 70, 0)), ((), ()), ((2,), (33,))]
    batches.insert(3, ((1, 0, 0) * 100, uneven(300, 40)))
    plan = None
    for q_lengths, key_lengths in batches:
        problem = Problem(Case(q_lengths, key_lengths, key_form=form, index_place=place, dim=64, causal=True), backend)
        plan = plan or problem.plan()
        problem.update(plan)
        problem.verify(problem.run(plan))


def test_update_replaces_the_options_of_the_batch(backend):
    plan = Problem(Case(causal=True), backend).plan()
    for change in ({"mask": "bits"}, {"first_keys": (5, 99, 0, 1)}, {"end_keys": (5, 99, 0, 1)}, {}):
        problem = Problem(Case(causal=True, **change), backend)
        problem.update(plan)
        problem.verify(problem.run(plan))


def test_update_changes_the_visibility_that_it_is_given(backend):
    case = Case(causal=True)
    plan = Problem(case, backend).plan()
    for change in ({"window_left": 9}, {}, {"causal": False}, {"window_right": 1}, {"window_left": -1}):
        case = case.but(**change)
        problem = Problem(case, backend)
        with pytest.raises(ValueError, match=r"^queries"):
            plan.update(problem.queries[None], problem.keys, causal=not case.causal, window_left=0)
        plan.update(problem.queries, problem.keys, **change)
        problem.verify(problem.run(plan))


def test_a_plan_copies_lengths_and_offsets_but_not_page_ids(backend):
    problem = Problem(Case(), backend)
    plan = problem.plan()
    for copied in (problem.queries, problem.keys.indptr, problem.keys.lengths):
        copied.fill_(-1)
    problem.keys.indices.copy_(len(problem.k) - 1 - problem.keys.indices)
    problem.verify(problem.run(plan, k=problem.k.flip(0), v=problem.v.flip(0)))


def test_a_plan_keeps_its_tensors_alive(backend):
    case = Case(mask="bytes")
    plan, problem = Problem(case, backend).plan(), Problem(case, backend)
    litter = [poisoned((size,), torch.uint8, backend) for size in range(16, 1024, 8)]
    problem.verify(problem.run(plan))
    assert all(map(is_poisoned, litter))


def test_a_plan_lives_where_its_batch_is(device):
    problem = Problem(Case(), device)
    problem.verify(problem.run(problem.plan(device=None)))


# Each has few rows. With it come the kernels that can serve it, the usual choice first.
ANY, TILED, GENERAL = ("decode", "prefill", "general"), ("prefill", "general"), ("general",)
SERVED_BY = {
    "64": (Case(dim=64), ANY),
    "128, FP8": (Case(kv_dtype=E4M3, kv_scales="request", views="strided"), ANY),
    "256, options": (Case(dim=256, mask="bits", soft_cap=5.0, alibi_slopes=torch.float32, window_left=9), ANY),
    "float32 output": (Case(out_dtype=torch.float32), ("decode", "general")),
    "a multiple of 8": (Case(dim=72), ANY),
    "V of another size": (Case(v_dim=64), ANY),
    "fresh keys": (Case(fresh_lengths=(1, 3, 1, 2)), ANY),
    "fresh keys after FP8": (Case(fresh_lengths=(1, 3, 1, 2), kv_dtype=E4M3), TILED),
    "fresh keys with scales of their own": (Case(fresh_lengths=(1, 3, 1, 2), kv_scales="float"), TILED),
    "odd size": (Case(dim=68), GENERAL),
    "too many channels": (Case(dim=520), GENERAL),
    "unaligned": (Case(views="unaligned"), GENERAL),
    "tails": (Case(tail_dim=64), GENERAL),
    "rope": (Case(rope=rapt.Rope()), GENERAL),
}


@over(SERVED_BY, "case, able")
def test_a_forced_kernel_serves_what_it_can(hopper, kernel, case, able):
    served = Problem(case, "cuda").kernel()
    assert served == kernel if kernel in able else served.removesuffix("-64") in able


@over(SERVED_BY, "case, able")
def test_the_other_tests_know_what_each_kernel_serves(case, able):
    assert tuple(kernel for kernel in ANY if not refusal(kernel, case)) == able


@pytest.mark.gpu
@over(SERVED_BY, "case, able")
def test_few_rows_go_to_decode_if_it_can_serve_them(hopper, case, able):
    assert Problem(case, "cuda").kernel().startswith(able[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tokens, group, out_dtype, name",
    [(8, 4, None, "decode"), (33, 1, None, "prefill"), (3, 11, None, "prefill"), (65, 1, torch.float32, "general")],
)
def test_decode_gives_way_above_32_packed_rows(hopper, tokens, group, out_dtype, name):
    case = Case(q_lengths=(tokens,) * 4, group=group, out_dtype=out_dtype, padding_rows=0)
    assert Problem(case, "cuda").kernel().startswith(name)
