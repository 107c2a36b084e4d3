"""Saying by name what the door does not have."""

from collections.abc import Callable
from typing import NoReturn

import torch

_FP8_TYPES = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})


def missing_names(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of one of the door's modules."""

    def refuse_name(name: str) -> NoReturn:
        raise AttributeError(f"Rapt's FlashInfer door does not have {module.removeprefix('rapt.compat.')}.{name}")

    return refuse_name


def refuse(**arguments: object) -> None:
    """Raises for the first argument that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"Rapt's FlashInfer door does not support {name}: leave it at its default")


def refuse_extra_arguments(args: tuple[object, ...]) -> None:
    if args:
        raise ValueError("Rapt's FlashInfer door does not support *args in run (scales of FP8 queries, JIT variants)")


def refuse_fp8_queries(name: str, dtype: torch.dtype) -> None:
    if dtype in _FP8_TYPES:
        raise ValueError(f"Rapt's FlashInfer door does not support FP8 queries: {name} is {dtype}")
