"""Merging partial results."""

import math

import pytest
import torch

import rapt
from cases import Case, Problem, Result, as_view, is_poisoned, over, poisoned
from rapt.compat import flash_mla
from reference import assert_lse_close, assert_rows_close

ROWS, HEADS = 7, 3


def draw_stack(device, parts=3, dim=64, dtype=torch.bfloat16) -> Result:
    lse = 3 * torch.randn(ROWS, parts, HEADS, device=device)
    return Result(torch.randn(*lse.shape, dim, device=device).to(dtype), lse)


def pairs_of(stack: Result) -> list[Result]:
    return [Result(*pair) for pair in zip(stack.out.unbind(1), stack.lse.unbind(1), strict=True)]


def assert_merged(result, stack: Result) -> None:
    lse = stack.lse.double()
    terms = lse.softmax(dim=1)[..., None] * stack.out.double()
    want = terms.masked_fill(lse.isneginf()[..., None], 0).sum(dim=1)
    assert_rows_close(result[0], want, result[0].dtype)
    assert_lse_close(result[1], lse.logsumexp(dim=1), torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("parts, dim", [(1, 64), (2, 128), (3, 17), (16, 512)])
def test_pairs(device, parts, dim, dtype):
    stack = draw_stack(device, parts, dim, dtype)
    result = rapt.merge(pairs_of(stack))
    assert result[0].dtype == dtype
    assert_merged(result, stack)


@pytest.mark.parametrize("parts", [0, 1, 40])
def test_a_stack(device, parts):
    stack = draw_stack(device, parts)
    assert_merged(rapt.merge([stack]), stack)


@pytest.mark.parametrize("views", ["strided", "unaligned"])
def test_a_stack_beside_a_pair_into_views_of_another_type(device, views):
    stack = draw_stack(device, parts=5)
    out = as_view(poisoned((ROWS, HEADS, 64), torch.float32, device), views)
    lse = poisoned((HEADS, ROWS), torch.float32, device).t()
    result = rapt.merge([(as_view(stack.out[:, 1:], views), stack.lse[:, 1:]), pairs_of(stack)[0]], out=out, lse=lse)
    assert result[0] is out and result[1] is lse
    assert_merged(result, stack)


@pytest.mark.parametrize("target", [0, 2])
def test_in_place(device, target):
    stack = draw_stack(device, dim=512)
    pairs = pairs_of(Result(stack.out.clone(), stack.lse.clone()))
    rapt.merge(pairs, **pairs[target]._asdict())
    assert_merged(pairs[target], stack)


def test_masked_rows_stay_untouched(device):
    stack, wanted = draw_stack(device), torch.arange(ROWS, device=device) % 3 == 0
    out, lse = (poisoned(part.shape, part.dtype, device) for part in pairs_of(stack)[0])
    rapt.merge([stack], out=out, lse=lse, rows=wanted.repeat_interleave(2)[::2])
    assert_merged((out[wanted], lse[wanted]), Result(stack.out[wanted], stack.lse[wanted]))
    assert is_poisoned(out[~wanted]) and is_poisoned(lse[~wanted])


@pytest.mark.parametrize("empty_lse", [-math.inf, math.inf])
def test_empty_parts_count_for_nothing_whatever_they_hold(device, empty_lse):
    stack = draw_stack(device)
    stack.lse[0] = stack.lse[1, 0] = stack.lse[2, 1:] = -math.inf
    stack.out[stack.lse.isneginf()] = math.nan
    assert_merged(rapt.merge(pairs_of(Result(stack.out, stack.lse.nan_to_num(neginf=empty_lse)))), stack)


def test_an_empty_result_of_flash_mla_merges(device):
    q, cache = (torch.zeros(1, 1, 1, 576, dtype=torch.bfloat16, device=device) for _ in range(2))
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    out, lse = flash_mla.flash_mla_with_kvcache(q, cache, table, table[0], 512, *flash_mla.get_mla_metadata())
    merged, _ = rapt.merge([(out[0], lse[0]), (torch.full_like(out[0], 3), torch.zeros_like(lse[0]))])
    assert (merged == 3).all()


def test_nan_in_a_part_stays_visible(device):
    stack = draw_stack(device)
    stack.lse[0, 1] = math.nan
    out, lse = rapt.merge([stack])
    assert out[0].isnan().all() and lse[0].isnan().all()
    assert_merged((out[1:], lse[1:]), Result(stack.out[1:], stack.lse[1:]))


@pytest.mark.parametrize("shift", [-3000, 3000])
def test_lse_far_from_zero(device, shift):
    stack = draw_stack(device)
    stack.lse.add_(shift)
    assert_merged(rapt.merge([stack]), stack)


def test_no_rows(device):
    stack = draw_stack(device)
    out, lse = rapt.merge([(stack.out[:0], stack.lse[:0])])
    assert (out.shape, lse.shape) == ((0, HEADS, 64), (0, HEADS))


@pytest.mark.parametrize("factor", [1.0, math.log2(math.e)], ids=["base e", "base 2"])
def test_prefix_and_suffix_merge_into_the_whole(device, factor):
    problem = Problem(Case(padding_rows=0, out_dtype=torch.float32), device)
    cuts = problem.index([20, 130, 0, 63])
    suffix = problem.attention(first_keys=cuts, lse_factor=factor)
    problem.keys.lengths = cuts
    out, lse = rapt.merge([problem.attention(lse_factor=factor), suffix], lse_factor=factor)
    problem.verify(Result(out, lse / factor))


@over(
    {
        "none": (lambda out, lse: {"partials": []}, ValueError, "partials"),
        "too many": (lambda out, lse: {"partials": [(out, lse)] * 17}, ValueError, "partials"),
        "sizes differ": (lambda out, lse: {"partials": [(out, lse), (out[1:], lse[1:])]}, ValueError, "partials"),
        "types differ": (lambda out, lse: {"partials": [(out, lse), (out.half(), lse)]}, TypeError, "partials"),
        "shape of an LSE": (lambda out, lse: {"partials": [(out, lse[:, 1:])]}, ValueError, "partials"),
        "type of an LSE": (lambda out, lse: {"partials": [(out, lse.half())]}, TypeError, "partials"),
        "shape of out": (lambda out, lse: {"out": out[..., 1:]}, ValueError, "out"),
        "shape of lse": (lambda out, lse: {"lse": lse[1:]}, ValueError, "lse"),
        "size of rows": (lambda out, lse: {"rows": lse[1:, 0] > 0}, ValueError, "rows"),
        "type of rows": (lambda out, lse: {"rows": lse[:, 0]}, TypeError, "rows"),
        "factor of 0": (lambda out, lse: {"lse_factor": 0.0}, ValueError, "lse_factor"),
    },
    "spoil, error, name",
)
def test_bad_arguments(device, spoil, error, name):
    pairs = pairs_of(draw_stack(device))
    with pytest.raises(error, match=rf"\b{name}\b"):
        rapt.merge(**{"partials": pairs} | spoil(*pairs[0]))
