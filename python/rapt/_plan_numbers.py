"""How compiled code finds a plan: by a number that no other plan ever has.

The number reaches a graph as a dynamic size. So another plan needs no new trace, and yet never replays this one's CUDA
graph, since torch records one for each value of a dynamic size. A plain int would be a constant of the trace wherever a
module or a global holds the plan.
"""

import itertools
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import Tensor

if TYPE_CHECKING:
    from rapt._attention import Plan

PLANS: "WeakValueDictionary[int, Plan]" = WeakValueDictionary()

_numbers = itertools.count(2)  # sizes of 0 and 1 are never dynamic
_ON_CPU = torch.empty(0, device="cpu")


def enrol(plan: "Plan") -> Tensor:
    """Returns a tensor without elements, whose first size is the plan's number."""
    number = next(_numbers)
    PLANS[number] = plan
    ticket = _ON_CPU.new_empty((number, 0))
    # What `torch._dynamo.maybe_mark_dynamic` does, without the seconds that importing it takes.
    ticket._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
    return ticket
