"""The native calls as torch traces them: results are allocated in the graph, and then written.

Only a trace imports this package, since it needs torch's compiler, which is slow to import.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt._attention import default_out_dtype
from rapt._compile.flatten import Written
from rapt._compile.operators import call
from rapt._plan_numbers import NumberedPlan
from rapt._tracing import builds_graph

_PACKED_V_DIM = 512
_PLAN_OUTSIDE = (
    "rapt.Plan and Plan.update keep memory and page ids beyond the call, which a graph would reuse: "
    "plan outside the compiled function, or use rapt.attention"
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    batch: tuple[object, object],
    options: Mapping[str, Any],
    visibility: tuple[bool, int, int, int],
    scratch: Tensor | None,
    *resources: object,
) -> Any:
    options, result = _with_result(q, k, v, options)
    call("attention", q, *_caches(options, k, v), *batch, options, visibility, Written(scratch), *resources)
    return result


def run(plan: NumberedPlan, q: Tensor, k: Tensor, v: Tensor | None, options: Mapping[str, Any]) -> Any:
    options, result = _with_result(q, k, v, options)
    call(
        "run",
        plan.ticket.shape[0] if is_dynamo_compiling() else plan.number_for_trace(),
        q,
        *_caches(options, k, v),
        options,
    )
    return result


def append(k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor | None, *more: object) -> None:
    call("append", k, v, Written(k_cache), Written(v_cache), *more)


def append_packed(k: Tensor, k_tail: Tensor | None, k_cache: Tensor, *more: object) -> None:
    call("append_packed", k, k_tail, Written(k_cache), *more)


def rotate(out: Tensor, *read: object) -> None:
    call("rotate", Written(out), *read)


def rotate_and_append(written: Sequence[Tensor | None], read: Sequence[object]) -> None:
    call("rotate_and_append", *map(Written, written), *read)


def merge(
    partials: Sequence[tuple[Tensor, Tensor]],
    out: Tensor | None,
    lse: Tensor | None,
    lse_factor: float,
    rows: Tensor | None,
) -> tuple[Tensor, Tensor]:
    first = partials[0][0]
    shape = (first.shape[0], *first.shape[-2:])
    if out is None:
        out = first.new_empty(shape) if rows is None else first.new_zeros(shape)
    if lse is None:
        lse = first.new_empty(shape[:2], dtype=torch.float32)
        if rows is not None:
            lse.fill_(-math.inf)
    call("merge", partials, Written(out), Written(lse), lse_factor, rows)
    return out, lse


def _plan_unless_traced(step: Callable[..., Any], *arguments: object) -> Any:
    if builds_graph():
        raise RuntimeError(_PLAN_OUTSIDE)
    return step(*arguments)


plan_eagerly: Callable[..., Any] = torch.compiler.disable(_plan_unless_traced, reason=_PLAN_OUTSIDE)


def _caches(options: Mapping[str, Any], *tensors: Tensor | None) -> list[object]:
    return [tensor if options.get("append") is None else Written(tensor) for tensor in tensors]


def _with_result(q: Tensor, k: Tensor, v: Tensor | None, options: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """The options with all that the call writes, and what it returns."""
    out, lse, return_lse = options.get("out"), options.get("lse"), options.get("return_lse")
    options = dict(options)
    if out is None:
        options["fill_out_padding"] = True
        dtype = options.get("out_dtype") or default_out_dtype(q.dtype)
        v_dim = (k if v is None else v).shape[-1] if options.get("kv_format") is None else _PACKED_V_DIM
        out = q.new_empty((*q.shape[:2], v_dim), dtype=dtype)
    if lse is None and return_lse:
        options["fill_lse_padding"] = True
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    written = {"out": Written(out), "lse": Written(lse)}
    written |= {name: Written(options.get(name)) for name in ("trace", "max_logits")}
    if isinstance(weights := options.get("prefetch"), Tensor):
        options["prefetch"] = weights.detach()  # no result depends on them
    if "k_tail" in options:
        [options["k_tail"]] = _caches(options, options["k_tail"])
    return {**options, **written}, (out, lse) if return_lse else out
