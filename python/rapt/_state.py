"""What surrounds attention: writing keys into a cache, and merging partial results."""

from collections.abc import Sequence

from torch import Tensor

from rapt import _core
from rapt._batch import Positions
from rapt._tracing import is_traced


def append(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor | Positions,
    *,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    kv_layout: str = "NHD",
    kv_format: str | None = None,
) -> None:
    """Writes `k` and `v`, [rows, KV heads, dim] each, into caches shaped as for `Plan.run`.

    Row t goes to slot `slots[t]`, which is page * page size + slot in the page; -1 skips it. Rows past the last
    slot are padding. Values are divided by the scale, which may have an element per KV head, and saturated for FP8.
    With equal types and no scale the bits are copied. All tensors share a device.

    With `kv_format`, `k_cache` is packed, finds its own scales, and has no `v_cache`. `v` is then None, or the channels
    that follow `k`'s, such as MLA's rotary ones.
    """
    if kv_format is not None:
        has_scale = any(isinstance(scale, Tensor) or scale != 1 for scale in (k_scale, v_scale))
        if v_cache is not None or has_scale or kv_layout != "NHD":
            raise ValueError("v_cache, k_scale, v_scale and kv_layout: expected none, since there is a kv_format")
        if is_traced():
            from rapt import _compile

            return _compile.append_packed(k, v, k_cache, slots, kv_format)
        return _core.append_packed(k, v, k_cache, slots, kv_format)
    if is_traced():
        from rapt import _compile

        return _compile.append(k, v, k_cache, v_cache, slots, k_scale, v_scale, kv_layout)
    _core.append(k, v, k_cache, v_cache, slots, k_scale, v_scale, kv_layout)


def merge(
    partials: Sequence[tuple[Tensor, Tensor]],
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    lse_factor: float = 1.0,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Combines up to 16 (output, LSE) pairs, each over some of the keys, into the pair over all of them.

    A pair is ([rows, heads, dim], [rows, heads]), or a stack ([rows, parts, heads, dim], [rows, parts, heads]).
    `out` and `lse` may be one of the pairs. Where the bool tensor `rows` is False, they stay untouched.
    """
    if is_traced():
        from rapt import _compile

        return _compile.merge(partials, out, lse, lse_factor, rows)
    return _core.merge(partials, out, lse, lse_factor, rows)
