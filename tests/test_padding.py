"""Rows that belong to no request: a result that Rapt allocates shows nothing of what its memory held before."""

import math

import pytest
import torch

import rapt
from cases import Case, Problem, Result, captured, is_poisoned, poisoned, uneven
from reference import bits_of
from routes import KERNELS, PLANS, along, cases_along, on_gpu

BASE = Case(q_lengths=(1, 3, 0, 2), key_lengths=(37, 1300, 9, 0), causal=True)
PADDED = {
    "a tail": BASE.but(padding_rows=300),
    "gaps": BASE.but(q_form="gaps"),
    "uniform": BASE.but(q_form="uniform", q_lengths=(1,) * 4, padding_rows=63),
    "no queries": BASE.but(q_lengths=(0,) * 4, padding_rows=5),
    "many requests with gaps": BASE.but(q_lengths=(1, 0, 2) * 90, key_lengths=uneven(270, 60), q_form="gaps"),
    "prompts beside decodes": BASE.but(q_lengths=(1, 200, 0, 70), key_lengths=(900, 200, 9, 300), q_form="gaps"),
    "offsets on the host": BASE.but(index_place="host", q_form="gaps"),
    "float32 of odd size": BASE.but(dim=17, out_dtype=torch.float32, positive_values=True),
}


def leave_garbage(problem: Problem) -> None:
    """For the allocator to hand out next."""
    for _ in range(4):
        garbage = [problem.new_result() for _ in range(4)]
        del garbage


def call(problem: Problem, plan: rapt.Plan | None = None, **options):
    options |= problem.run_options | {"out_dtype": problem.case.out_dtype}
    if plan:
        return plan.run(problem.q, problem.k, problem.v, **options)
    return rapt.attention(problem.q, problem.k, problem.v, problem.queries, problem.keys, causal=True, **options)


def verify_filled(problem: Problem, result: Result) -> None:
    """Leaves the padding poisoned."""
    is_padding = problem.q.isnan().all(dim=-1).all(dim=-1)
    assert is_padding.any()
    assert not bits_of(result.out)[is_padding].any()
    assert result.lse[is_padding].isneginf().all()
    for part in result:
        bits_of(part)[is_padding] = -1
    problem.verify(result)


@cases_along(KERNELS + PLANS, PADDED)
def test_new_results_are_those_of_rows_without_keys(route, case):
    problem = route.draw(case)
    plan = problem.plan() if route in PLANS else None
    leave_garbage(problem)
    verify_filled(problem, Result(*call(problem, plan, return_lse=True)))


@cases_along(KERNELS + PLANS, PADDED)
def test_given_results_are_filled_on_request(route, case):
    """Here the memory is certain to hold garbage, and it is strided."""
    problem = route.draw(case.but(views="strided"))
    plan, result = problem.plan() if route in PLANS else None, problem.new_result()
    call(problem, plan, **result._asdict(), fill_out_padding=True, fill_lse_padding=True)
    verify_filled(problem, result)


def test_a_given_output_stays_untouched_beside_a_new_lse(device):
    problem = Problem(PADDED["a tail"], device)
    out = problem.new_result().out
    _, lse = call(problem, out=out, return_lse=True, empty_lse=math.inf)
    problem.verify(Result(out, None))
    assert lse[-300:].isposinf().all()


def test_a_given_lse_stays_untouched_beside_a_new_output(device):
    problem = Problem(PADDED["a tail"], device)
    lse = problem.new_result().lse
    assert not bits_of(call(problem, lse=lse))[-300:].any()
    assert is_poisoned(lse[-300:])


@along(on_gpu(PLANS))
def test_a_graph_fills_the_rows_that_a_smaller_batch_leaves(route):
    full = route.draw(BASE.but(q_lengths=(2,) * 4, padding_rows=0))
    plan, results = full.plan(), []
    graph = captured(lambda: results.extend(call(full, plan, return_lse=True)))
    graph.replay()
    out, lse = results
    before = out.clone()
    assert before[2:4].all(dim=-1).any()
    plan.update(rapt.Ragged(full.queries, full.index([2, 0, 0, 0])), full.keys)
    graph.replay()
    assert not bits_of(out)[2:].any() and lse[2:].isneginf().all()
    assert torch.allclose(out[:2], before[:2], rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_the_rows_of_a_request_with_bad_offsets_are_filled():
    problem = Problem(BASE.but(q_lengths=(2,) * 4, key_lengths=(9,) * 4, padding_rows=0), "cuda")
    problem.queries[2] = -1
    result = problem.attention(fill_out_padding=True, fill_lse_padding=True)
    with pytest.raises(ValueError, match=r"queries\.indptr"):
        rapt.check()
    assert not bits_of(result.out)[2:6].any()
    for part in result:
        bits_of(part)[2:6] = -1
    problem.verify(result, dropped=[1, 2])


@pytest.mark.gpu
@pytest.mark.parametrize("offsets, owned", [([4, 6, 0, 2], [0, 1, 4, 5]), ([2, 4, 2, 4], [2, 3])])
def test_requests_out_of_order_keep_their_rows(offsets, owned):
    ones = torch.ones(max(offsets), 1, 64, dtype=torch.bfloat16, device="cuda")
    out, queries = poisoned(ones.shape, ones.dtype, "cuda"), torch.tensor(offsets, device="cuda")
    rapt.attention(ones, ones, ones, queries, rapt.Uniform(3, 1), out=out, fill_out_padding=True)
    with pytest.raises(ValueError, match=r"queries\.indptr"):
        rapt.check()
    assert out.mean(dim=(1, 2)).tolist() == [float(row in owned) for row in range(len(ones))]


@pytest.mark.parametrize("given", ["out", "lse"])
def test_rows_that_a_merge_leaves_out_are_empty(device, given):
    part = Result(torch.ones(64, 2, 8, device=device), torch.ones(64, 2, device=device))
    rows = torch.arange(64, device=device) == 0
    garbage = [poisoned(tensor.shape, tensor.dtype, device) for tensor in part * 4]
    kept = poisoned(getattr(part, given).shape, torch.float32, device)
    del garbage
    out, lse = rapt.merge([part], rows=rows, **{given: kept})
    assert is_poisoned(kept[1:])
    assert (out[0] == 1).all() and torch.allclose(lse[0], part.lse[0])
    assert lse[1:].isneginf().all() if given == "out" else not bits_of(out)[1:].any()
