"""Saying by name what a door does not have, and what a caller has put in the wrong place."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import NoReturn

from torch import Tensor

HINT = ...  # in a table for `screen`: no value of this keyword changes the result


def refuse(door: str, what: str) -> NoReturn:
    raise ValueError(f"Rapt's {door} door does not support {what}")


def refuse_given(door: str, **arguments: object) -> None:
    """Raises for the first argument that is not None."""
    for name, value in arguments.items():
        if value is not None:
            refuse(door, f"{name}: leave it at its default")


def screen(door: str, options: Mapping[str, object], off_values: Mapping[str, object]) -> None:
    """Raises for the first option that is unknown, or is neither a hint, None nor off."""
    for name, value in options.items():
        if name not in off_values:
            raise TypeError(f"Rapt's {door} door got an unexpected keyword argument {name!r}")
        off = off_values[name]
        if value is not None and off is not HINT and (isinstance(value, Tensor) or value != off):
            refuse_given(door, **{name: value})


def refuse_misplaced(name: str, expected: str, value: object) -> NoReturn:
    """Releases and forks of one call differ in their positional order, which shows in the values that arrive."""
    got = "a tensor" if isinstance(value, Tensor) else repr(value)
    raise TypeError(f"{name} must be {expected}, not {got}: if the order is another version's, use keywords")


def require_flags(**flags: object) -> None:
    """Any number would pass for true or false."""
    for name, value in flags.items():
        if not isinstance(value, bool) and isinstance(value, (Number, Tensor)):
            refuse_misplaced(name, "a bool", value)


def require_numbers(**numbers: object) -> None:
    """A flag would pass for 0 or 1."""
    for name, value in numbers.items():
        if isinstance(value, bool):
            refuse_misplaced(name, "a number", value)


def require_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must have the shape [{', '.join(axes)}], not {list(tensor.shape)}")


def require_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")
