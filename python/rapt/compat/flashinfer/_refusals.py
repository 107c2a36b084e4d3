"""Saying by name what the door does not have."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from rapt.compat import _refusals

refuse = partial(_refusals.refuse, "FlashInfer")
refuse_given = partial(_refusals.refuse_given, "FlashInfer")
screen = partial(_refusals.screen, "FlashInfer")


def missing_names(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of one of the door's modules."""

    def refuse_name(name: str) -> NoReturn:
        raise AttributeError(f"Rapt's FlashInfer door does not have {module.removeprefix('rapt.compat.')}.{name}")

    return refuse_name
