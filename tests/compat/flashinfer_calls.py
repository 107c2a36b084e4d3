"""Drives each of the FlashInfer door's attention calls with a problem from `cases`."""

import dataclasses
import inspect
import math
from collections.abc import Callable

import torch

from cases import Case, Problem, poisoned
from rapt.compat import flashinfer
from reference import assert_lse_close, assert_rows_close

# Six query heads, so that ALiBi has slopes of both series. The last request has no keys.
PAGED = Case(
    q_lengths=(9, 1, 20, 2),
    key_lengths=(37, 130, 20, 0),
    group=3,
    dim=64,
    dtype=torch.float16,
    key_form="last page",
    padding_rows=0,
)
RAGGED = PAGED.but(key_form="ragged")
DECODE = PAGED.but(q_lengths=(1, 1, 1, 1), causal=True)


def workspace(device, size=1 << 20):
    return poisoned((size,), torch.uint8, device)


def cache_of(problem):
    return problem.k if problem.v is None else (problem.k, problem.v)


def verify(problem, result, **changes):
    """Checks an output or (output, base-2 LSE) against the reference, with any `changes` to the case."""
    want_out, want_lse = (Problem(problem.case.but(**changes), problem.device) if changes else problem).expected
    out, lse = result if isinstance(result, tuple) else (result, None)
    assert out.dtype == (problem.case.out_dtype or problem.case.dtype)
    assert_rows_close(out, want_out, problem.case.dtype)
    if lse is not None:
        assert lse.dtype == torch.float32
        assert_lse_close(lse * math.log(2), want_lse, problem.case.dtype)


def _parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "args", "options"}


def _pages(problem):
    return problem.keys.indptr, problem.keys.indices, problem.keys.last_page_lengths


def _heads(problem):
    return problem.heads, problem.case.kv_heads, problem.case.dim


def _paged_batch(problem):
    return problem.queries, *_pages(problem), *_heads(problem), problem.case.page_size


def _mixed_batch(problem):
    keys = problem.keys
    return problem.queries, keys.indptr, keys.indices, keys.lengths, *_heads(problem), problem.v_dim, keys.page_size


def _one_level_batch(problem):
    return *([tensor] for tensor in (problem.queries, *_pages(problem))), *_heads(problem), problem.case.page_size


@dataclasses.dataclass(frozen=True)
class Single:
    name: str
    case: Case
    function: Callable
    is_decode: bool = False

    @property
    def parameters(self):
        return _parameters(self.function)

    def __call__(self, problem, **options):
        result = self.function(problem.q[0] if self.is_decode else problem.q, problem.k, problem.v, **options)
        if not self.is_decode:
            return result
        return tuple(part[None] for part in result) if isinstance(result, tuple) else result[None]


@dataclasses.dataclass(frozen=True)
class Batch:
    name: str
    case: Case
    wrapper: type
    batch: Callable  # the arguments of `plan` that have no default
    leading: tuple = ()  # the constructor's arguments before the workspace
    defaults: dict = dataclasses.field(default_factory=dict)

    @property
    def parameters(self):
        return {"kv_layout"} | _parameters(self.wrapper.plan) | _parameters(self.wrapper.run)

    def new(self, device, **options):
        if self.wrapper is flashinfer.BatchAttention:
            return self.wrapper(device=device, **options)
        return self.wrapper(*self.leading, workspace(device), **options)

    def plan(self, wrapper, problem, **options):
        wrapper.plan(*self.batch(problem), **self.defaults | options)
        return wrapper

    def planned(self, problem, **options):
        return self.plan(self.new(problem.device), problem, **options)

    def operands(self, problem):
        return (problem.q, problem.k, problem.v) if self.case.key_form == "ragged" else (problem.q, cache_of(problem))

    def __call__(self, problem, **options):
        """An option goes to the first of the constructor, `plan` and `run` that takes it."""
        wrapper = self.new(problem.device, **{"kv_layout": options.pop("kv_layout")} if "kv_layout" in options else {})
        self.plan(wrapper, problem, **{name: options.pop(name) for name in _parameters(wrapper.plan) & set(options)})
        return wrapper.run(*self.operands(problem), **options)


single_prefill = Single(
    "single_prefill", RAGGED.but(q_lengths=(21,), key_lengths=(77,)), flashinfer.single_prefill_with_kv_cache
)
single_decode = Single(
    "single_decode", RAGGED.but(q_lengths=(1,), key_lengths=(77,)), flashinfer.single_decode_with_kv_cache, True
)
decode = Batch(
    "decode",
    DECODE,
    flashinfer.BatchDecodeWithPagedKVCacheWrapper,
    lambda problem: (*_pages(problem), *_heads(problem), problem.case.page_size),
)
paged = Batch("paged", PAGED, flashinfer.BatchPrefillWithPagedKVCacheWrapper, _paged_batch)
ragged = Batch(
    "ragged",
    RAGGED,
    flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
    lambda problem: (problem.queries, problem.keys.indptr, *_heads(problem)),
)
mixed = Batch(
    "mixed",
    PAGED.but(key_form="page list"),
    flashinfer.BatchAttention,
    _mixed_batch,
    defaults={"q_data_type": "float16", "kv_data_type": "float16"},
)
sink = Batch("sink", PAGED, flashinfer.BatchAttentionWithAttentionSinkWrapper, _paged_batch)
one_level = Batch("one_level", PAGED, flashinfer.MultiLevelCascadeAttentionWrapper, _one_level_batch, leading=(1,))

CALLS = (single_prefill, single_decode, decode, paged, ragged, mixed, sink, one_level)


def name_of(parameter):
    """A test id."""
    return getattr(parameter, "name", None)


def draw(call, device, **changes):
    return Problem(call.case.but(**changes), device)
