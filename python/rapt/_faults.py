"""Bad indices that only a GPU could see, for a server that must neither wait for them nor be stopped by them."""

from typing import NamedTuple

import torch

from rapt import _core


class Fault(NamedTuple):
    message: str
    device: torch.device
    request: int | None  # its place in the batch of the call that met it
    row: int | None  # of `append` or `rotate`


def take_fault() -> Fault | None:
    """A fault that a kernel has met so far, which is then forgotten. It never waits."""
    if (fault := _core.take_fault()) is None:
        return None
    message, gpu, request, row = fault
    return Fault(message, torch.device("cuda", gpu), request, row)


def defer_faults(is_on: bool = True) -> None:
    """While on, calls leave faults to `take_fault` and `check`, in every thread."""
    _core.defer_faults(bool(is_on))
