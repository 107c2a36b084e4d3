"""How compiled code finds a plan: by a number, which stands for one native plan for good.

The number reaches a graph as a dynamic size. So another plan needs no new trace, and yet never replays this one's CUDA
graph, since torch records one for each value of a dynamic size. A plain int would be a constant of the trace wherever a
module or a global holds the plan.

Torch never frees a recording. So once a plan that compiled code ran has died, later plans with its settings are
reusable: each leaves its native plan, and so its number and recordings, to a successor, for which it is updated.
"""

import itertools
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from rapt import _core
from rapt._batch import Keys, Rows

_PLANS: "WeakValueDictionary[int, NumberedPlan]" = WeakValueDictionary()
_SPARES: "dict[str, list[NumberedPlan]]" = {}  # by settings

_numbers = itertools.count(2)  # sizes of 0 and 1 are never dynamic
_ON_CPU = torch.empty(0, device="cpu")


class NumberedPlan:
    def __init__(self, native: _core.Plan, device: torch.device, is_reusable: bool) -> None:
        self.native = native
        self.device = device
        self.is_reusable = is_reusable
        self.is_compiled = False
        self._streams: set[torch.cuda.Stream] = set()
        self._traced_number = 0
        number = next(_numbers)
        _PLANS[number] = self
        self.ticket = _ON_CPU.new_empty((number, 0))
        # What `torch._dynamo.maybe_mark_dynamic` does, without the seconds that importing it takes.
        self.ticket._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]

    def note_use(self) -> None:
        """Precedes each use of a reusable plan. A compiled function calls it before torch begins to record."""
        if self.device.type == "cuda":
            self._streams.add(torch.cuda.current_stream(self.device))
            if torch.cuda.is_current_stream_capturing():
                self.is_reusable = False  # the caller's graph may outlive the plan, and must not follow a successor

    def number_for_trace(self) -> int:
        """For a graph that holds the number as a constant. It is negative, and no other plan or process has it."""
        self.is_reusable = False
        if not self._traced_number:
            self._traced_number = -1 - secrets.randbits(62)
            _PLANS[self._traced_number] = self
        return self._traced_number

    def take_over(self, *arguments: Any) -> bool:
        """Updates a spare plan after all its queued work. False if its recordings cannot serve this batch."""
        if self.device.type == "cuda":
            current = torch.cuda.current_stream(self.device)
            for stream in self._streams - {current}:
                current.wait_stream(stream)
            self._streams = {current}
        try:
            self.native.update(*arguments)
        except ValueError as error:
            if "a graph captured" not in str(error):
                raise
            return False
        return True


class Lease:
    """Holds a native plan for as long as its `rapt.Plan` lives. Takes the arguments of `_core.Plan`."""

    def __init__(
        self,
        queries: Rows,
        keys: Keys,
        options: Mapping[str, object],
        shape: tuple[Any, ...],
        visibility: tuple[bool, int, int, int],
        scratch: Tensor | None,
        max_sms: int | None,
        batch_invariant: bool,
    ) -> None:
        device, batch = shape[-1], (queries, keys, options)
        if device is None:
            device = next(
                (tensor.device for tensor in _tensors_in(*batch[:2], *options.values()) if tensor.is_cuda), "cpu"
            )
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        form = (type(keys), getattr(keys, "page_size", None), options.get("fresh") is None)
        policy = (max_sms, batch_invariant, os.environ.get("RAPT_BATCH_INVARIANT"))
        self._settings = repr((shape, device, gpu, form, visibility, policy, _outline_of(scratch)))
        is_capturing = gpu is not None and torch.cuda.is_current_stream_capturing()
        self._spares = None if is_capturing else _SPARES.get(self._settings)
        plan = (
            None if self._spares is None else _take_spare(self._spares, *batch, (bool(visibility[0]), *visibility[1:]))
        )
        if plan is None:
            is_reusable = self._spares is not None
            # A reusable plan outlives its caller's claim to `scratch`.
            native = _core.Plan(*batch, shape, visibility, None if is_reusable else scratch, max_sms, batch_invariant)
            plan = NumberedPlan(native, torch.device(device), is_reusable)
            if is_reusable:
                plan.note_use()
        self.plan = plan

    def __del__(self) -> None:
        if hasattr(self, "plan") and self.plan.is_compiled:
            if self._spares is None:
                _SPARES.setdefault(self._settings, [])
            elif self.plan.is_reusable:
                self._spares.append(self.plan)


def find_plan(number: int) -> NumberedPlan:
    plan = _PLANS.get(number)
    if plan is None:
        raise RuntimeError("this graph runs a rapt.Plan that no longer exists, or that another process made")
    return plan


def drop_spares() -> None:
    """The plans that follow start anew."""
    _SPARES.clear()


def _outline_of(scratch: object) -> object:
    """A reusable plan ignores scratch. One that a new plan would refuse must therefore have other settings."""
    if not isinstance(scratch, Tensor):
        return type(scratch)
    return scratch.device, scratch.is_contiguous(), scratch.data_ptr() % 16


def _take_spare(spares: list[NumberedPlan], *arguments: Any) -> NumberedPlan | None:
    taken = []  # out of the list, where another thread could find them
    try:
        while spares:
            taken.append(spares.pop())
            if taken[-1].take_over(*arguments):
                return taken.pop()
    except IndexError:  # another thread took the last
        pass
    finally:
        spares += taken
    return None


def _tensors_in(*values: object) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif hasattr(value, "__dataclass_fields__"):
            yield from _tensors_in(*(getattr(value, name, None) for name in value.__dataclass_fields__))
