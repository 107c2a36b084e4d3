"""Tensors as servers really pass them, and as they pass them by mistake, along every route."""

import pytest
import torch

import doors
import rapt
from cases import Case, Result, as_view
from problems import assert_same_results, cache_tensors, key_indices, replace_cache
from routes import DOORS, KERNELS, ROUTES, along, cases_along, taking

PAIR = Case(q_lengths=(1, 1), key_lengths=(700, 33), causal=True)


@cases_along(KERNELS + DOORS, {"pages of 2": PAIR.but(key_lengths=(2, 1), kv_heads=8, dim=64, page_size=2)})
def test_each_index_tensor_may_be_int64(route, case):
    problem = route.draw(case)
    narrow = route.call(problem)
    problem.verify(narrow)
    for owner, name in [(problem, "queries"), *((problem.keys, name) for name in key_indices(problem))]:
        tensor = getattr(owner, name)
        setattr(owner, name, tensor.long())
        assert_same_results(route.call(problem), narrow)
        setattr(owner, name, tensor)


def fused_with_other_heads(q):
    return torch.cat([q, torch.full_like(q[:, :4], torch.nan)], dim=1)[:, : q.shape[1]]


def halves_of_pages(tensors):
    return torch.stack(tensors, dim=1).unbind(1)


def halves_of_channels(tensors):
    """Stored with the heads before the slots."""
    joined = torch.cat(tensors, dim=-1).transpose(-3, -2).contiguous().transpose(-3, -2)
    return joined.split([tensor.shape[-1] for tensor in tensors], dim=-1)


@cases_along(KERNELS + DOORS, {"decodes": PAIR, "a prompt": PAIR.but(q_lengths=(40,), key_lengths=(300,))})
def test_views_of_fused_tensors_give_the_same_bits(route, case):
    problem = route.draw(case)
    q, cache, contiguous = problem.q, cache_tensors(problem), route.call(problem)
    problem.verify(contiguous)
    for problem.q, fuse in (
        (fused_with_other_heads(q), halves_of_channels),
        (as_view(q, "strided"), halves_of_channels if route.is_mla else halves_of_pages),
    ):
        replace_cache(problem, dict(zip(cache, fuse(list(cache.values())), strict=True)))
        assert_same_results(route.call(problem), contiguous)


@along(taking(PAIR, ROUTES))
def test_more_keys_than_the_pages_hold_are_reported(route):
    problem = route.draw(PAIR)
    indices = key_indices(problem)
    name = next(name for name in ("lengths", "last_page_lengths", "indptr") if name in indices)
    indices[name][-1] += 1000
    with pytest.raises(ValueError, match=r"^(keys\.\w+|k): .*request 1\b"):
        route.call(problem)  # the CPU raises here
        rapt.check()


# These two count their requests by the rows of Q.
@along(route for route in taking(PAIR, ROUTES) if route.door not in (doors.FLASH_MLA, doors.SGLANG_DECODE))
def test_fewer_query_rows_than_planned_are_reported(route):
    problem = route.draw(PAIR.but(q_lengths=(2, 2), padding_rows=0))
    result = problem.new_result()
    problem.q, problem.new_result = problem.q[:3], lambda: Result(*(part[:3] for part in result))
    if "q_tail" in problem.run_options:
        problem.run_options["q_tail"] = problem.run_options["q_tail"][:3]
    with pytest.raises(ValueError, match=r"^q\b.* rows"):
        route.call(problem)
        rapt.check()
    assert all(part[3].isnan().all() for part in result)
