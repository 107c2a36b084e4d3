"""The rotary embedding that also quantises and appends."""

import torch
from torch import Tensor

import rapt
from rapt.compat.flashinfer._arguments import checked_layout
from rapt.compat.flashinfer._refusals import missing_names
from rapt.compat.flashinfer.page import slots_for_every_row

__all__ = ["rope_quantize_fp8_append_paged_kv_cache"]
__getattr__ = missing_names(__name__)


def rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    paged_kv_cache: tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    page_size: int = 16,
    kv_layout: str = "NHD",
    q_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns Q's two parts in FP8. The scales multiply.

    A key is stored with its rotary channels first. MLA's has no axis of heads and no `v`, and goes to (ckv, kpe).
    """
    if (v is None) != (k_rope.ndim == 2):
        raise ValueError("v must be None for MLA, whose k_rope has no axis of heads, and a tensor otherwise")
    pairs = q_rope.shape[-1] // 2
    if cos_sin_cache.shape[1:] != q_rope.shape[-1:] or k_rope.shape[-1] != 2 * pairs:
        raise ValueError("q_rope, k_rope and cos_sin_cache must have the same even number of channels")
    if quant_scale_q == 0 or quant_scale_kv == 0:
        raise ValueError("quant_scale_q and quant_scale_kv must not be 0")
    q_nope = q_rope[..., :0] if q_nope is None else q_nope
    k_nope = k_rope[..., :0] if k_nope is None else k_nope
    given = [out.dtype for out in (q_rope_out, q_nope_out) if out is not None]
    dtype = quantize_dtype or (given[0] if given else torch.float8_e4m3fn)
    if any(other != dtype for other in (*given, *(cache.dtype for cache in paged_kv_cache))):
        raise ValueError(f"paged_kv_cache, q_rope_out and q_nope_out must all be in the quantize_dtype {dtype}")
    q_rope_out = q_rope.new_empty(q_rope.shape, dtype=dtype) if q_rope_out is None else q_rope_out
    q_nope_out = q_nope.new_empty(q_nope.shape, dtype=dtype) if q_nope_out is None else q_nope_out
    parts = {"q_nope": (q_nope, q_rope), "k_nope": (k_nope, k_rope), "q_nope_out": (q_nope_out, q_rope)}
    for name, (part, other) in parts.items():  # the second call would refuse them once the first has written
        if part.shape[:-1] != other.shape[:-1] or part.dtype != (dtype if part is q_nope_out else other.dtype):
            raise ValueError(f"{name} must go with the rotary part, but is {list(part.shape)} in {part.dtype}")

    if v is None:
        layout, k_rope, v, k_nope = "NHD", k_rope.unsqueeze(1), k_nope.unsqueeze(1), k_rope[:, None, :0]
        v_cache, k_cache = (cache.unsqueeze(2) for cache in paged_kv_cache)
    else:
        layout, (k_cache, v_cache) = checked_layout(kv_layout), paged_kv_cache
    if k_cache.ndim != 4 or k_cache.shape[layout.index("N") + 1] != page_size:
        raise ValueError(
            f"paged_kv_cache must have pages of page_size {page_size}, not {list(paged_kv_cache[0].shape)}"
        )
    if k_cache.shape[-1] != 2 * pairs + k_nope.shape[-1]:
        raise ValueError(f"paged_kv_cache must have the channels of k_rope and k_nope, not {k_cache.shape[-1]}")
    slots = slots_for_every_row(k_rope, rapt.Positions(batch_indices, positions, kv_indptr, kv_indices))

    def store(
        q: Tensor, k: Tensor, v: Tensor, caches: tuple[Tensor, Tensor], rotary: rapt.Rotary | None, out: Tensor
    ) -> None:
        scale = 1 / quant_scale_kv
        rapt.rotate_and_append(
            q,
            k,
            v,
            *caches,
            slots,
            rotary,
            q_out=out,
            q_scale=1 / quant_scale_q,
            k_scale=scale,
            v_scale=scale,
            kv_layout=layout,
        )

    rotary = rapt.Rotary(cos_sin_cache[:, :pairs], cos_sin_cache[:, pairs:], pos_ids, interleaved=not is_neox)
    store(q_rope, k_rope, v, (k_cache[..., : 2 * pairs], v_cache), rotary, q_rope_out)
    if q_nope.shape[-1] or k_nope.shape[-1]:
        store(q_nope, k_nope, v[..., :0], (k_cache[..., 2 * pairs :], v_cache[..., :0]), None, q_nope_out)
    return q_rope_out, q_nope_out
