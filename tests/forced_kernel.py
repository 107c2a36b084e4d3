"""Holds a test to the GPU kernel that it names. Rapt itself quietly takes another where a forced one cannot serve."""

import contextlib
import contextvars
import functools
from collections.abc import Callable

import pytest

import rapt
from cases import E4M3, E5M2, Case, Problem

_TUNED = ("decode", "prefill", "mixed", "latent", "striped")


def _dims(case: Case) -> tuple[int, int]:
    return case.dim, case.v_dim or case.dim


def _has_unaligned_rows(case: Case) -> bool:
    unit = 16 // (case.kv_dtype or case.dtype).itemsize
    return case.views == "unaligned" or any(dim % unit for dim in (*_dims(case), case.tail_dim))


def _is_fp8(case: Case) -> bool:
    return (case.kv_dtype or case.dtype).itemsize == 1


def _has_unusual_output(case: Case) -> bool:
    return case.result_dtype.itemsize != 2 if case.dtype == E4M3 else case.result_dtype != case.dtype


def _has_unlike_sources(case: Case) -> bool:
    return case.fresh_lengths is not None and bool(case.kv_dtype not in (None, case.dtype) or case.kv_scales)


def _has_few_heads(case: Case) -> bool:
    return case.group <= 32 and (case.group % 2 == 1 or len(set(_dims(case))) > 1)


# What is not served, by which kernels or families, and the cases that have it. See `can_serve` and `possible_launches`.
_LIMITS: list[tuple[str, tuple[str, ...], Callable[[Case], bool]]] = [
    ("RoPE", _TUNED, lambda case: case.rope is not None),
    ("rows that are not aligned to 16 bytes", _TUNED, _has_unaligned_rows),
    ("a bias by distance", ("latent", "striped"), lambda case: case.distance_bias is not None),
    ("these dims", ("decode", "mixed", "prefill"), lambda case: max(_dims(case)) > 256),
    ("these dims", ("latent", "striped"), lambda case: case.dim <= 256 or _dims(case)[1] > 512),
    ("these dims", ("decode-2",), lambda case: max(_dims(case)) > 128),
    ("tails", ("decode", "prefill", "mixed"), lambda case: case.tail_dim > 0),
    ("FP8 queries with V apart", ("latent",), lambda case: case.dtype == E4M3 and case.v_place != "in k"),
    ("an e5m2 cache", ("striped",), lambda case: case.kv_dtype == E5M2),
    ("an FP8 cache with V apart", ("striped",), lambda case: _is_fp8(case) and case.v_place != "in k"),
    ("an FP8 cache above dim 128", ("mixed",), lambda case: _is_fp8(case) and max(_dims(case)) > 128),
    ("fresh keys unlike the cached ones", ("decode", "mixed", "striped"), _has_unlike_sources),
    ("an output of another type", _TUNED[1:], _has_unusual_output),
    ("a Q of no rows", ("prefill", "mixed", "latent"), lambda case: sum(case.q_lengths) + case.padding_rows == 0),
    ("groups of up to 32 heads", ("latent-32",), _has_few_heads),
]


def refusal(kernel: str, case: Case) -> str | None:
    """Why the kernel is known not to serve the case."""
    for what, kernels, applies in _LIMITS:
        if {kernel, kernel.split("-")[0]} & set(kernels) and applies(case):
            return f"the {kernel} kernel does not serve {what}"
    return None


class FellBack(pytest.fail.Exception):
    pass


_may_fall_back = contextvars.ContextVar("may_fall_back", default=False)


@contextlib.contextmanager
def falling_back():
    """For calls that are meant to get another kernel than the forced one."""
    token = _may_fall_back.set(True)
    try:
        yield
    finally:
        _may_fall_back.reset(token)


def insist_on(kernel: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """A call that another kernel serves fails the test, or skips it if it is a `Problem`'s that has a `refusal`."""

    def confirming(call):
        @functools.wraps(call)
        def confirmed(*arguments, **options):
            if _may_fall_back.get():
                return call(*arguments, **options)
            # Unlike `describe`, a survey neither waits for the stream nor adds to it.
            results = []
            launch = rapt._core.survey(lambda: results.append(call(*arguments, **options))).launch
            if not launch.startswith(f"{kernel}:"):
                raise FellBack(f"{kernel} is forced, but the call ran as '{launch}'")
            return results[0]

        return confirmed

    def excusing(call):
        @functools.wraps(call)
        def excused(problem, *arguments, **options):
            try:
                return call(problem, *arguments, **options)
            except FellBack:
                if reason := refusal(kernel, problem.case):
                    pytest.skip(reason)
                raise

        return excused

    monkeypatch.setattr(rapt, "attention", confirming(rapt.attention))
    monkeypatch.setattr(rapt.Plan, "run", confirming(rapt.Plan.run))
    monkeypatch.setattr(Problem, "attention", excusing(Problem.attention))
    monkeypatch.setattr(Problem, "run", excusing(Problem.run))
