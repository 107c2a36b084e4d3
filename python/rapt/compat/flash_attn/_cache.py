"""FlashAttention's caches as block tables, and writing to them. No value on the GPU is read here."""

from typing import NamedTuple

import torch
from torch import Tensor

import rapt
from rapt.compat._refusals import require_axes, require_shape
from rapt.compat.flash_attn._keywords import is_fp8


def can_merge_rows(tensor: Tensor) -> bool:
    """Whether the first two axes become one without a copy."""
    return min(tensor.shape[:2]) <= 1 or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)


def block_table_of(
    cache: Tensor, requests: int, lengths: Tensor | int | None, table: Tensor | None, rows: Tensor | None = None
) -> rapt.BlockTable:
    """Without `table`, each row of the cache is one long page. `rows` picks a row of either for each request."""
    if rows is not None:
        require_axes("cache_batch_idx", rows, "requests")
    if table is None:
        table = (torch.arange(requests, dtype=torch.int32, device=cache.device) if rows is None else rows)[:, None]
    else:
        require_axes("page_table", table, "requests", "pages")
        if rows is not None:
            # Indexing out of range would end the CUDA context, whereas Rapt reports a page id of -1.
            rows = rows.to(table.device)
            inside = rows.clamp(0, len(table) - 1)
            table = table[inside].where((inside == rows)[:, None], -1)
    if not isinstance(lengths, Tensor):
        length = table.shape[1] * cache.shape[1] if lengths is None else lengths
        lengths = torch.full((requests,), length, dtype=torch.int32, device=cache.device)
    return rapt.BlockTable(table, lengths, cache.shape[1])


class Tokens(NamedTuple):
    """Where the rows of a ragged tensor stand."""

    offsets: Tensor
    owners: Tensor  # for padding too, some request
    places: Tensor  # among the owner's rows
    is_padding: Tensor

    @staticmethod
    def of(tensor: Tensor, offsets: Tensor | None) -> "Tokens":
        """Without `offsets`, its first axes are [requests, tokens]. There is at least one request."""
        device = tensor.device
        offsets = (
            torch.arange(len(tensor) + 1, device=device) * tensor.shape[1] if offsets is None else offsets.to(device)
        )
        rows = torch.arange(tensor.shape[:-2].numel(), dtype=offsets.dtype, device=device)
        found = torch.searchsorted(offsets.contiguous(), rows, right=True) - 1
        owners = found.clamp(0, len(offsets) - 2)
        return Tokens(offsets, owners, rows - offsets[owners], owners != found)


def check_new_keys(k: Tensor, v: Tensor, offsets: Tensor | None, keys: rapt.BlockTable, requests: int) -> None:
    if keys.lengths.shape != (requests,) or len(keys.table) != requests:
        raise ValueError(f"cache_seqlens, and page_table or cache_batch_idx, must have {requests} rows, as q does")
    if offsets is None:
        require_axes("k", k, "requests", "tokens", "heads", "dim")
        if len(k) != requests or v.shape[:2] != k.shape[:2]:
            raise ValueError(f"k and v must both have {requests} requests, not {list(k.shape)} and {list(v.shape)}")
    else:
        require_shape("cu_seqlens_k_new", offsets, (requests + 1,))
        require_axes("k", k, "rows", "heads", "dim")


def places_after(keys: rapt.BlockTable, tokens: Tokens) -> tuple[rapt.Positions, rapt.BlockTable]:
    """Where new rows go to follow each request's keys, and the keys that include them."""
    device = tokens.owners.device
    lengths, table = keys.lengths.to(device), keys.table.to(device)
    places = rapt.Positions(
        tokens.owners.masked_fill(tokens.is_padding, -1),
        tokens.places + lengths[tokens.owners],
        torch.arange(len(table) + 1, device=device) * table.shape[1],
        table.flatten(),
    )
    return places, rapt.BlockTable(table, lengths + tokens.offsets.diff(), keys.page_size)


def append_descaled(
    new: tuple[Tensor, Tensor],
    tokens: Tokens,
    caches: tuple[Tensor, Tensor],
    descales: tuple[Tensor | None, Tensor | None],
    places: rapt.Positions,
) -> None:
    """Rapt stores under no scale per request, so the descales are applied here."""
    k = _as_stored(new[0], caches[0], descales[0], tokens)
    v = _as_stored(new[1], caches[1], descales[1], tokens)
    rapt.append(k, v, *caches, places)


def _as_stored(rows: Tensor, cache: Tensor, descale: Tensor | None, tokens: Tokens) -> Tensor:
    if is_fp8(rows) or descale is None:
        return rows
    limit = torch.finfo(cache.dtype).max
    stored = rows.float() / descale.expand(len(tokens.offsets) - 1, rows.shape[1])[tokens.owners, :, None]
    # Rounded once, to FP8. Widening that again is exact, and lets K and V share a type if only one has a descale.
    return stored.clamp(-limit, limit).to(cache.dtype).to(rows.dtype)
