"""A call's arguments as the flat lists that a torch operator can take, and back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from rapt import _batch

_RECORDS: dict[str, Any] = {name: record for name, record in vars(_batch).items() if is_dataclass(record)}
_DTYPES = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
_CONSTANTS = {str(value): value for value in (None, False, True, *_DTYPES)}
_SEPARATOR = ","


@dataclass
class Written:
    """Marks an argument that the call writes."""

    value: object


class Flattened:
    """`forms` names each value in prefix order. Tensors and numbers are in the other lists."""

    def __init__(self) -> None:
        self.forms: list[str] = []
        self.read: list[Tensor] = []
        self.written: list[Tensor] = []
        self.integers: list[int | torch.SymInt] = []
        self.floats: list[float] = []

    def add(self, value: Any, is_written: bool = False) -> None:
        if isinstance(value, Written):
            self.add(value.value, is_written=True)
        elif isinstance(value, Tensor):
            self.forms.append("written" if is_written else "read")
            (self.written if is_written else self.read).append(value)
        elif value is None or isinstance(value, (bool, torch.dtype)):
            self.forms.append(str(value))
        elif isinstance(value, (int, torch.SymInt)):
            self.forms.append("integer")
            self.integers.append(value)
        elif isinstance(value, (float, torch.SymFloat)):
            self.forms.append("float")
            self.floats.append(guard_scalar(value))  # or inductor may keep this value for calls with others
        elif isinstance(value, str):
            self.forms += ["text", value.replace(_SEPARATOR, " ")]
        elif isinstance(value, dict):
            self.forms.append("dict")
            self.add(list(value.items()))
        elif isinstance(value, (tuple, list)):
            self.forms += ["tuple", str(len(value))]
            for item in value:
                self.add(item)
        else:
            self._add_record(value)

    def joined_forms(self) -> str:
        """`torch.jit.trace` takes no list of strings."""
        return _SEPARATOR.join(self.forms)

    def _add_record(self, value: object) -> None:
        for name, record in _RECORDS.items():
            if isinstance(value, record):
                self.forms.append(name)
                return self.add([getattr(value, field) for field in record.__match_args__])
        raise TypeError(f"a traced call of Rapt cannot take a {type(value).__name__}")


def rebuild(
    forms: str, read: Iterable[Tensor], written: Iterable[Tensor], integers: list[int], floats: list[float]
) -> Any:
    """The arguments that `Flattened` took apart."""
    remaining = iter(forms.split(_SEPARATOR))
    leaves: dict[str, Iterator[object]] = {
        "read": iter(read),
        "written": iter(written),
        "integer": iter(integers),
        "float": iter(floats),
        "text": remaining,
    }
    return _next_value(remaining, leaves)


def _next_value(forms: Iterator[str], leaves: dict[str, Iterator[object]]) -> Any:
    form = next(forms)
    if form in leaves:
        return next(leaves[form])
    if form in _CONSTANTS:
        return _CONSTANTS[form]
    if form == "tuple":
        return tuple([_next_value(forms, leaves) for _ in range(int(next(forms)))])
    items = _next_value(forms, leaves)
    return dict(items) if form == "dict" else _RECORDS[form](*items)
