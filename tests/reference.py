"""What "right" means: comparisons with the float64 oracle."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rapt._reference import TOLERANCES, attend, row_errors

__all__ = ["assert_lse_close", "assert_rows_close", "assert_same_bits", "attend", "bits_of"]

Locate = Callable[[int], str]  # says where a row comes from


def _assert_within(errors: Tensor, limit: float, what: str, got: Tensor, want: Tensor, locate: Locate | None) -> None:
    wrong = errors > limit
    if not wrong.any():
        return
    worst = tuple(int(index) for index in torch.unravel_index(errors.argmax().cpu(), errors.shape))
    raise AssertionError(
        f"{what}: {int(wrong.sum())} of {wrong.numel()} are off by more than {limit:g}, the worst by "
        f"{float(errors[worst]):.3g} at (row, head) = {worst}\n"
        f"got  {got[worst].flatten()[:4].tolist()}\nwant {want[worst].flatten()[:4].tolist()}\n"
        f"{locate(worst[0]) if locate else ''}"
    )


def assert_rows_close(got: Tensor, want: Tensor, dtype: torch.dtype, locate: Locate | None = None) -> None:
    """Each (row, head) is within the tolerance for `dtype` in relative L2 error."""
    _assert_within(row_errors(got, want), TOLERANCES[dtype], "output rows", got, want, locate)


def assert_lse_close(got: Tensor, want: Tensor, dtype: torch.dtype, locate: Locate | None = None) -> None:
    """An LSE's absolute error is the relative error of its sum, so it has the same tolerance. -inf must be exact."""
    assert got.shape == want.shape
    want = want.double()
    got = got.to(want)
    # A large LSE is only as exact as the float32 that holds it.
    errors = (got - want).abs() - TOLERANCES[torch.float32] * want.abs()
    errors = torch.where(got == want, 0, errors.nan_to_num(nan=math.inf, posinf=math.inf))
    _assert_within(errors, TOLERANCES[dtype], "LSE values", got, want, locate)


def bits_of(tensor: Tensor) -> Tensor:
    """A view as integers, for which torch has all the operations that it lacks for FP8."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def assert_same_bits(got: Tensor, want: Tensor) -> None:
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    differs = (bits_of(got) != bits_of(want).to(got.device)).nonzero()
    assert len(differs) == 0, f"{len(differs)} of {got.numel()} elements differ, the first at {differs[0].tolist()}"
