"""FlashInfer's wrapper for causal prompts with bidirectional ranges, called as vLLM calls it."""

import math

import pytest
import torch

import rapt
from cases import Case, Problem, Result, captured, over
from rapt.compat import flashinfer

# Across a chunk's first query, touching, past the last key, and the same range in two requests side by side.
SPANS = (((10, 30), (30, 41), (50, 90)), ((50, 90),), (), ((0, 9),))
PROMPT = Case(q_lengths=(40, 5, 1, 12), key_lengths=(60, 55, 33, 12), spans=SPANS, causal=True)
PROMPT = PROMPT.but(key_form="last page", padding_rows=0)


def ranges_of(case, device):
    rows = [
        next(([begin, end - 1] for begin, end in spans if begin <= position < end), [-1, -1])
        for spans, queries, keys in zip(case.spans, case.q_lengths, case.key_lengths, strict=True)
        for position in range(keys - queries, keys)
    ]
    return torch.tensor(rows, dtype=torch.int32, device=device)


def planned(problem, *buffers, **options):
    case, keys = problem.case, problem.keys
    wrapper = flashinfer.BatchPrefillWithCausalBidirectionalRangesWrapper(
        torch.empty(1 << 24, dtype=torch.uint8, device=problem.device), "NHD", bool(buffers), *buffers
    )
    batch = (problem.queries.cpu(), keys.indptr.cpu(), keys.indices, keys.last_page_lengths.cpu())
    usual = {"causal": False, "window_left": -1, "sm_scale": case.scale}
    wrapper.plan(*batch, problem.heads, case.kv_heads, case.dim, case.page_size, **usual | options)
    return wrapper


@over(
    {
        "no window": (PROMPT.but(scale=0.05), (-1, -1)),
        "beside a window": (PROMPT.but(window_left=4), (4, 0)),
        "within a window": (PROMPT.but(window_left=4, span_window_left=4), (4, 5)),
        "within a wider one": (PROMPT.but(window_left=2, span_window_left=7), (2, 8)),
    },
    "case, windows",
)
def test_against_the_reference(device, case, windows):
    problem = Problem(case, device)
    cache = (problem.k, problem.v)
    out, lse = planned(problem).run(problem.q, cache, ranges_of(case, device), *windows, return_lse=True)
    problem.verify(Result(out, lse * math.log(2)))


@pytest.mark.gpu
def test_a_graph_follows_the_ranges():
    problem, ranges = Problem(PROMPT, "cuda"), ranges_of(PROMPT, "cuda")
    keys, out, stale = problem.keys, problem.new_result().out, torch.full_like(ranges, -1)
    buffers = map(torch.empty_like, (problem.queries, keys.indptr, keys.indices, keys.last_page_lengths))
    wrapper = planned(problem, *buffers)
    wrapper.run(problem.q, (problem.k, problem.v), stale, out=out)
    graph = captured(lambda: wrapper.run(problem.q, (problem.k, problem.v), stale, out=out))
    stale.copy_(ranges)
    graph.replay()
    problem.verify(Result(out, None))


@over(
    {
        "a range without its query": (25, [0, 3]),
        "a query that leaves its range": (15, [-1, -1]),
        "a first query that does": (0, [-1, -1]),
        "a last one": (39, [-1, -1]),
        "a query with another end": (15, [30, 39]),
    },
    "row, wrong",
)
def test_ranges_that_are_no_spans_are_reported(device, row, wrong):
    problem, ranges = Problem(PROMPT, device), ranges_of(PROMPT, device)
    ranges[row] = torch.tensor(wrong)
    with pytest.raises(ValueError, match=r"spans\.bounds: .* request 0 "):
        planned(problem).run(problem.q, (problem.k, problem.v), ranges)
        rapt.check()


@pytest.mark.parametrize("option", [{"causal": True}, {"window_left": 3}, {"custom_mask": torch.ones(1)}], ids=str)
def test_plan_refuses_what_the_ranges_decide(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        planned(Problem(PROMPT, "cpu"), **option)
