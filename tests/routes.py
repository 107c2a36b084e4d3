"""A route is a door and what serves it: the CPU, a forced GPU kernel, or the kernel that Rapt chooses.

The native calls take every kernel. The other doors only translate arguments, so they take the CPU and Rapt's choice.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import pytest

import doors
from cases import Case, Problem, Result
from forced_kernel import refusal


@dataclasses.dataclass(frozen=True)
class Route:
    door: doors.Door
    kernel: str  # or "cpu", or "default"
    is_mla: bool = False  # whether it gives every case the shape of MLA

    def __str__(self) -> str:
        return f"{self.door.name}{' MLA' if self.is_mla else ''} on {self.kernel}"

    @property
    def device(self) -> str:
        return "cpu" if self.kernel == "cpu" else "cuda"

    def _through_door(self, case: Case) -> Case | None:
        if self.is_mla and case.v_place != "in k":
            case = case.but(kv_heads=1, group=case.kv_heads * case.group, dim=576, v_dim=512, v_place="in k")
        return self.door.fit(case)

    def fit(self, case: Case) -> Case | None:
        """The case in the form that this route takes, if it has one."""
        fitted = self._through_door(case)
        return fitted if fitted and not refusal(self.kernel, fitted) else None

    def draw(self, case: Case, kind: Callable[..., Problem] = Problem, **arguments) -> Problem:
        return kind(self._through_door(case), self.device, **arguments)

    def open(self) -> Callable[..., Result]:
        """A call that keeps its plan or wrapper from one problem to the next."""
        return functools.partial(self.door.call, kept={})

    def call(self, problem: Problem) -> Result:
        return self.open()(problem)


def _native(door: doors.Door) -> list[Route]:
    plain = [Route(door, kernel) for kernel in ("cpu", "decode", "prefill", "mixed", "general")]
    return [*plain, *(Route(door, kernel, is_mla=True) for kernel in ("cpu", "latent", "striped"))]


def _on_both_devices(*entries: doors.Door, is_mla: bool = False) -> list[Route]:
    return [Route(door, kernel, is_mla) for door in entries for kernel in ("cpu", "default")]


def on_gpu(routes: Iterable[Route]) -> list[Route]:
    return [route for route in routes if route.device == "cuda"]


def taking(case: Case, routes: Iterable[Route]) -> list[Route]:
    return [route for route in routes if route.fit(case)]


KERNELS = _native(doors.ATTENTION)
GPU_KERNELS = on_gpu(KERNELS)
PLANS = _native(doors.PLAN)
DOORS = [
    *_on_both_devices(doors.SINGLE_PREFILL, doors.SINGLE_DECODE, doors.DECODE, doors.PAGED, doors.RAGGED),
    *_on_both_devices(doors.BATCH_ATTENTION, doors.VARLEN, doors.AITER, doors.SGLANG, doors.SGLANG_DECODE),
    *_on_both_devices(doors.MLA_WRAPPER, doors.FLASH_MLA, doors.SGLANG, doors.SGLANG_DECODE, is_mla=True),
    *_on_both_devices(doors.FLASH_ATTN, doors.FLASH_ATTN_VARLEN, doors.FLASH_ATTN_CACHE),
    *_on_both_devices(doors.FLASH_ATTN_MLA, is_mla=True),
]
ROUTES = KERNELS + PLANS + DOORS


def _parametrised(names: str, rows: Iterable[tuple[str, Route, tuple]]):
    parameters = [
        pytest.param(route.kernel, route, *more, id=name, marks=[pytest.mark.gpu] if route.device == "cuda" else [])
        for name, route, more in rows
    ]
    assert parameters
    parametrise = pytest.mark.parametrize(names, parameters, indirect=["kernel"])
    return lambda test: pytest.mark.usefixtures("kernel")(parametrise(test))


def along(routes: Iterable[Route]):
    """Parametrises a test by `route`, and forces its kernel."""
    return _parametrised("kernel, route", ((str(route), route, ()) for route in routes))


def cases_along(routes: list[Route], table: dict[str, Case]):
    """Like `along`, with each `case` of the table that the route can take."""
    rows = ((f"{name}-{route}", route, (case,)) for name, case in table.items() for route in taking(case, routes))
    return _parametrised("kernel, route, case", rows)
