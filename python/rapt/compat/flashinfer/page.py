"""Writing keys and values into a paged cache."""

import torch
from torch import Tensor
from torch.nn.functional import pad

import rapt
from rapt.compat._indices import signed
from rapt.compat._refusals import require_shape
from rapt.compat.flashinfer._arguments import PagedCache, checked_layout, split_cache
from rapt.compat.flashinfer._refusals import missing_names

__all__ = ["append_paged_kv_cache", "append_paged_mla_kv_cache", "get_batch_indices_positions", "get_seq_lens"]
__getattr__ = missing_names(__name__)


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    return (kv_indptr.diff() - 1).clamp(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The request and key index of each new token, which `seq_lens` already counts. Surplus tokens get (-1, 0)."""
    ends = append_indptr[1:].contiguous()
    require_shape("seq_lens", seq_lens, ends.shape)
    token = torch.arange(nnz, dtype=ends.dtype, device=ends.device)
    request = torch.searchsorted(ends, token, right=True)
    position = pad(signed(seq_lens) - ends, (0, 1))[request] + token
    is_surplus = request == len(ends)
    return (
        _deliver("batch_indices", batch_indices, request.masked_fill(is_surplus, -1)),
        _deliver("positions", positions, position.masked_fill(is_surplus, 0)),
    )


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Row t becomes key `positions[t]` of request `batch_indices[t]`. Batch index -1 skips the row."""
    slots = slots_for_every_row(append_key, rapt.Positions(batch_indices, positions, kv_indptr, kv_indices))
    rapt.append(append_key, append_value, *split_cache(paged_kv_cache), slots, kv_layout=checked_layout(kv_layout))


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """As `append_paged_kv_cache`, for tensors without an axis of heads."""
    ckv, kpe, ckv_pages, kpe_pages = (x.unsqueeze(-2) for x in (append_ckv, append_kpe, ckv_cache, kpe_cache))
    slots = slots_for_every_row(ckv, rapt.Positions(batch_indices, positions, kv_indptr, kv_indices))
    rapt.append(ckv, kpe, ckv_pages, kpe_pages, slots)


def slots_for_every_row(rows: Tensor, slots: rapt.Positions) -> rapt.Positions:
    """`rapt.append` would take the other rows for padding."""
    require_shape("positions", slots.positions, rows.shape[:1])
    return slots


def _deliver(name: str, target: Tensor | None, values: Tensor) -> Tensor:
    if target is None:
        return values.int()
    require_shape(name, target, values.shape)
    return target.copy_(values)
