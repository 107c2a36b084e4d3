"""A case with the way to call it. Numbers and references are made on the CPU, so they are the same on any machine."""

import dataclasses
import re
from typing import NamedTuple

import torch
from torch import Tensor

from cases import Case, Problem, Result, forcing, is_poisoned, poisoned, without_defaults
from reference import assert_same_bits, bits_of

GUARD = 1 << 14  # elements on either side


class Served(NamedTuple):
    kernel: str
    is_split: bool

    @classmethod
    def of(cls, description: str) -> "Served":
        return cls(re.match(r"[\w-]+", description)[0], " 0 reduction items" not in description)


class Guarded:
    """Poisoned results and scratch, each in the middle of more poison."""

    def __init__(self, problem: Problem, device: str, scratch_bytes: int | None) -> None:
        self.result = Result(*(self._surrounded(part, device) for part in problem.new_result()))
        self._room = None if scratch_bytes is None else poisoned((scratch_bytes + 2 * GUARD,), torch.uint8, device)
        self.scratch = None if scratch_bytes is None else self._room[GUARD:-GUARD]

    @staticmethod
    def _surrounded(like: Tensor, device: str) -> Tensor:
        room = poisoned((like.untyped_storage().nbytes() // like.element_size() + 2 * GUARD,), like.dtype, device)
        return room.as_strided(like.shape, like.stride(), GUARD + like.storage_offset())

    def fetch(self) -> Result:
        """The results on the CPU, if nothing around or between their rows was written."""
        parts = []
        for name, part in self.result._asdict().items():
            room = part.new_empty(0).set_(part.untyped_storage()).to("cpu", copy=True)
            inside = room.as_strided(part.shape, part.stride(), part.storage_offset())
            parts.append(inside.clone())
            bits_of(inside).fill_(-1)
            assert is_poisoned(room), f"wrote beside {name}"
        if self._room is not None:
            assert is_poisoned(torch.cat([self._room[:GUARD], self._room[-GUARD:]]).cpu()), "wrote beside scratch"
        return Result(*parts)


@dataclasses.dataclass(frozen=True, repr=False)
class Trial:
    case: Case
    kernel: str | None = None  # to be forced
    scratch_bytes: int | None = None
    max_sms: int | None = None
    max_q_len: int | None = None
    batch_invariant: bool = False

    def __repr__(self) -> str:
        return without_defaults(self)

    def call(self, problem: Problem, result: Result, scratch: Tensor | None, planned: bool):
        """Returns the plan, if there is one."""
        options = {name: getattr(self, name) for name in ("max_sms", "max_q_len", "batch_invariant")}
        with forcing(self.kernel):
            if not planned:
                problem.attention(result, scratch=scratch, **options)
                return None
            plan = problem.plan(scratch=scratch, **options)
            problem.run(plan, result)
            return plan

    def verify(self, device: str) -> Served:
        """Runs in one call and through a plan, and says what served the plan."""
        problem = Problem(self.case, "cpu")
        twin, results = problem.copied_to(device), []
        for planned in (False, True):
            memory = Guarded(problem, device, self.scratch_bytes)
            plan = self.call(twin, memory.result, memory.scratch, planned)
            results.append(memory.fetch())
            problem.verify(results[-1])
        if self.batch_invariant:
            for alone, with_plan in zip(*results, strict=True):
                assert_same_bits(alone, with_plan)
        with forcing(self.kernel):
            return Served.of(twin.describe(plan))
