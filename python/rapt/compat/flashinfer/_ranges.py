"""Causal prefill in which some stretches of tokens, such as images, see each other both ways."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import rapt
from rapt.compat._refusals import require_shape
from rapt.compat.flashinfer._arguments import DataType, PagedCache, split_cache
from rapt.compat.flashinfer._bits import starts_of
from rapt.compat.flashinfer._copies import Batch, staged
from rapt.compat.flashinfer._refusals import refuse_given
from rapt.compat.flashinfer._score import BASE_2, fold_q_scale
from rapt.compat.flashinfer._wrapper import NOT_PLANNED
from rapt.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper


class BatchPrefillWithCausalBidirectionalRangesWrapper:
    """The ranges come with each `run`, so that plans the batch anew."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        q_data_type: DataType = torch.bfloat16,
        kv_data_type: DataType = torch.bfloat16,
        o_data_type: DataType | None = None,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        v_sf_swizzled: bool = False,
    ) -> None:
        refuse_given(pos_encoding_mode=None if pos_encoding_mode == "NONE" else pos_encoding_mode)
        refuse_given(v_sf_swizzled=v_sf_swizzled or None)
        buffers = (qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf)
        self._paged = _PagedWithSpans(float_workspace_buffer, kv_layout, use_cuda_graph, *buffers)
        self._unless_planned: dict[str, Any] = {
            "head_dim_vo": head_dim_vo,
            "q_data_type": q_data_type,
            "kv_data_type": kv_data_type,
            "o_data_type": o_data_type,
        }

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        **options: Any,
    ) -> None:
        """The later arguments are the paged wrapper's, by keyword, without those that say what a query sees."""
        refuse_given(
            custom_mask=options.get("custom_mask"),
            packed_custom_mask=options.get("packed_custom_mask"),
            seq_lens=options.get("seq_lens"),
            causal=options.get("causal") or None,
            window_left=None if options.get("window_left", -1) == -1 else options["window_left"],
        )
        options["head_dim_vo"] = head_dim_vo
        given = {name: value for name, value in options.items() if value is not None}
        batch = (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        self._paged.plan(*batch, num_qo_heads, num_kv_heads, head_dim_qk, page_size, **self._unless_planned | given)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        bidirectional_ranges: Tensor,
        causal_window_left: int = -1,
        range_window_left: int = -1,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: object = None,
    ) -> Any:
        """Row i of the ranges has the first and last position of the stretch that query i is in, or -1 twice."""
        refuse_given(kv_cache_sf=kv_cache_sf)
        require_shape("bidirectional_ranges", bidirectional_ranges, (len(q), 2))
        options = self._paged.options_with(bidirectional_ranges, max(range_window_left - 1, -1))
        options |= {"k_scale": k_scale, "v_scale": v_scale, "out": out, "lse": lse, "return_lse": return_lse}
        if q_scale is not None:
            fold_q_scale(options, q_scale, q.shape[-1])
        k, v = split_cache(paged_kv_cache)
        return rapt.attention(q, k, v, causal=True, window_left=causal_window_left, lse_factor=BASE_2, **options)


class _PagedWithSpans(BatchPrefillWithPagedKVCacheWrapper):
    def _take(self, batch: Batch) -> Batch:
        taken = super()._take(batch)
        queries, keys, _ = self._batch
        assert isinstance(queries, Tensor) and isinstance(keys, rapt.PageList) and keys.last_page_lengths is not None
        offsets = (queries, keys.indptr, keys.indices, keys.last_page_lengths)
        self._on_device = [staged(tensor, self._device).to(self._device, non_blocking=True) for tensor in offsets]
        return taken

    def options_with(self, ranges: Tensor, window_left: int) -> Any:
        if self._current is None:
            raise RuntimeError(NOT_PLANNED)
        queries, pages, page_ids, last_lengths = self._on_device
        _, _, _, page_size, batch_invariant = self._shape
        lengths = (pages.diff() - 1) * page_size + last_lengths
        return self._options | {
            "queries": queries,
            "keys": rapt.PageList(pages, page_ids, None, page_size, last_lengths),
            "spans": rapt.Spans(*_list_spans(ranges, queries, lengths), window_left),
            "scratch": self._workspace,
            "batch_invariant": batch_invariant,
        }


def _list_spans(ranges: Tensor, queries: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds and their offsets, without waiting for the device.

    A range that lacks its query, or that another query in it does not share, begins at -1, which Rapt reports.
    """
    rows = torch.arange(len(ranges), device=ranges.device)
    request = torch.bucketize(rows, queries[1:-1], right=True)
    positions = rows + (lengths - queries[1:])[request]
    first, last = ranges.unbind(1)
    has_span = (last >= first) & (last >= 0) & (rows >= queries[0]) & (rows < queries[-1])
    follows = pad((ranges.diff(dim=0) == 0).all(1) & (request.diff() == 0), (1, 0))
    is_cut = (~follows & (positions > first) & (rows > queries[request])) | (
        ~follows.roll(-1) & (positions < last) & (rows + 1 < queries[request + 1])
    )
    is_wrong = has_span & (is_cut | (positions < first) | (positions > last))
    is_listed = has_span & (~follows | is_wrong)
    counts = starts_of(is_listed)
    bounds = ranges.new_zeros(len(ranges) + 1, 2)
    bounds[counts[1:] * is_listed] = torch.stack([first.masked_fill(is_wrong, -1), last.clamp(max=1 << 30) + 1], 1)
    return bounds[1:], counts[queries.clamp(0, len(ranges))]
