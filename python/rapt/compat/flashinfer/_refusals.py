"""Saying by name what the door does not have."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch

from rapt.compat import _refusals

_FP8_TYPES = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})

refuse = partial(_refusals.refuse, "FlashInfer")
refuse_given = partial(_refusals.refuse_given, "FlashInfer")
screen = partial(_refusals.screen, "FlashInfer")


def missing_names(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of one of the door's modules."""

    def refuse_name(name: str) -> NoReturn:
        raise AttributeError(f"Rapt's FlashInfer door does not have {module.removeprefix('rapt.compat.')}.{name}")

    return refuse_name


def refuse_extra_arguments(args: tuple[object, ...]) -> None:
    if args:
        refuse("*args in run (scales of FP8 queries, JIT variants)")


def refuse_fp8_queries(name: str, dtype: torch.dtype) -> None:
    if dtype in _FP8_TYPES:
        refuse(f"FP8 queries: {name} is {dtype}")
