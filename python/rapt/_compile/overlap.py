"""How tensors in one storage lie to each other."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Place(NamedTuple):
    start: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    def extent(self, below: int | None = None) -> int:
        """The bytes from the first element to the end of the last; only along axes with a step below `below`."""
        return self.item_size + sum((size - 1) * step for size, step in self.axes() if below is None or step < below)

    def axes(self) -> list[tuple[int, int]]:
        """(size, step in bytes)."""
        return [
            (size, stride * self.item_size) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1
        ]


def place_of(tensor: Tensor, origin: int = 0) -> Place:
    return Place(tensor.data_ptr() - origin, tensor.shape, tensor.stride(), tensor.element_size())


def may_overlap(a: Place, b: Place) -> bool:
    """False for tensors that lie one after the other, or that interleave as K and V do in one cache."""
    if 0 in a.shape or 0 in b.shape or a.start + a.extent() <= b.start or b.start + b.extent() <= a.start:
        return False
    steps = {step for _, step in a.axes() + b.axes() if step}
    for period in steps:
        if all(step < period or step % period == 0 for step in steps):
            distance = (b.start - a.start) % period
            if a.extent(period) <= distance and distance + b.extent(period) <= period:
                return False
    return True


@functools.lru_cache(maxsize=256)
def overlaps_written(places: Sequence[Place], written: Sequence[bool]) -> bool:
    return any(
        (written[i] or written[j]) and may_overlap(places[i], places[j]) for i in range(len(places)) for j in range(i)
    )


def is_leading_slice(part: Tensor, whole: Tensor) -> bool:
    """Whether `part` is `whole[:a, :b, ...]`."""
    if part.data_ptr() != whole.data_ptr() or part.dtype != whole.dtype or part.ndim != whole.ndim:
        return False
    axes = zip(part.shape, whole.shape, part.stride(), whole.stride(), strict=True)
    return all(size <= limit and (size <= 1 or stride == step) for size, limit, stride, step in axes)


def begins_with(whole: Tensor, part: Tensor) -> bool:
    """Whether `part` starts where `whole` does, and has no element outside it."""
    if whole.is_contiguous() and part.data_ptr() == whole.data_ptr() and part.dtype == whole.dtype:
        return place_of(part).extent() <= whole.nbytes
    return is_leading_slice(part, whole)
