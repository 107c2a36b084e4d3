"""Prefill: any number of queries per request."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rapt import Mask, PageList, Ragged
from rapt._attention import RunOptions
from rapt.compat.flashinfer import _keywords
from rapt.compat.flashinfer._arguments import DataType, PagedCache, as_dtype, asks_for_invariance, split_cache
from rapt.compat.flashinfer._graph_buffers import GraphBuffers
from rapt.compat.flashinfer._masks import batch_mask, single_mask, store_mask
from rapt.compat.flashinfer._refusals import missing_names, refuse_given, screen
from rapt.compat.flashinfer._score import Score
from rapt.compat.flashinfer._single import attend
from rapt.compat.flashinfer._wrapper import ForwardWrapper, rows_on_host

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]
__getattr__ = missing_names(__name__)


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: DataType | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: object = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> Any:
    """Attention of one request's queries, [rows, heads, dim], the last of them at the position of the last key."""
    refuse_given(kv_cache_sf=kv_cache_sf)
    return attend(
        q,
        k,
        v,
        Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta),
        kv_layout=kv_layout,
        window_left=window_left,
        k_scale=k_scale,
        v_scale=v_scale,
        return_lse=return_lse,
        head_scales=(scale_q, scale_k, scale_v),
        causal=causal,
        mask=single_mask(custom_mask, packed_custom_mask, q.shape[0], k.shape[1 if kv_layout == "HND" else 0]),
        out_dtype=None if o_dtype is None else as_dtype("o_dtype", o_dtype),
    )


single_prefill_with_kv_cache_return_lse = partial(single_prefill_with_kv_cache, return_lse=True)


class _PrefillWrapper(ForwardWrapper):
    """What paged and ragged prefill share: ragged queries and masks, and their rules in graph mode."""

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        custom_mask_buf: Tensor | None,
        mask_indptr_buf: Tensor | None,
        most_rows: int | None,
        batch_invariant: bool,
        **index_buffers: Tensor | None,
    ) -> None:
        super().__init__(workspace, kv_layout, GraphBuffers(**index_buffers) if use_cuda_graph else None)
        self._custom_mask_buf = custom_mask_buf
        self._mask_indptr_buf = mask_indptr_buf
        self._most_rows = most_rows
        self._is_always_invariant = batch_invariant
        self._has_planned = False

    def _take_rows(self, non_blocking: bool, qo_indptr: Tensor, *key_indices: Tensor) -> int | None:
        """Fills the buffers of graph mode, and returns the number of query rows if the host knows it."""
        rows = rows_on_host(qo_indptr)
        if self._buffers is not None:
            if rows is not None and self._most_rows is not None and rows > self._most_rows:
                raise ValueError(
                    f"qo_indptr has {rows} rows, but use_cuda_graph=True allows {self._most_rows}: "
                    "max_total_num_rows, or else those of the first plan"
                )
            self._buffers.fill(non_blocking, qo_indptr, *key_indices)
            if self._most_rows is None and not self._has_planned:
                self._most_rows = rows
            self._has_planned = True
        return rows

    def _take_mask(
        self,
        non_blocking: bool,
        custom_mask: Tensor | None,
        packed_custom_mask: Tensor | None,
        qo_indptr: Tensor,
        keys: PageList | Ragged,
    ) -> Mask | None:
        """The mask to plan with. In graph mode that is whatever the mask buffers hold, if there are any."""
        mask = batch_mask(custom_mask, packed_custom_mask, qo_indptr, keys)
        if self._buffers is None or (mask is None and self._custom_mask_buf is None):
            return mask
        data, starts = self._custom_mask_buf, self._mask_indptr_buf
        if data is None or starts is None or starts.shape != qo_indptr.shape:
            raise ValueError("a mask with use_cuda_graph=True needs custom_mask_buf and mask_indptr_buf [requests + 1]")
        if mask is not None:
            store_mask(mask, data, starts, non_blocking)
        return Mask(data, starts, packed=True)

    def _run_with_lse_as(
        self,
        base: str,
        layout: str,
        operands: tuple[Any, ...],
        lse: Tensor | None,
        return_lse: bool,
        overrides: RunOptions,
        head_scales: tuple[object, ...],
    ) -> Any:
        """`operands` are the arguments of `_run` before `lse`."""
        if base == "ln":
            overrides["lse_factor"] = 1.0
        elif base != "log2":
            raise ValueError(f"lse_base must be 'log2' or 'ln', not {base!r}")
        if layout not in ("NH", "HN"):
            raise ValueError(f"lse_layout must be 'NH' or 'HN', not {layout!r}")
        if layout == "NH" or (lse is None and not return_lse):
            return self._run(*operands, lse, return_lse, overrides, head_scales)  # type: ignore[call-arg]
        if lse is None:
            q = operands[0]
            lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
            overrides["fill_lse_padding"] = True
        out = self._run(*operands, lse.T, False, overrides, head_scales)  # type: ignore[call-arg]
        return (out, lse) if return_lse else out


class BatchPrefillWithPagedKVCacheWrapper(_PrefillWrapper):
    """Prefill over a paged cache, on the workspace's device."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
        jit_kwargs: object = None,
        *,
        max_total_num_rows: int | None = None,
        batch_invariant: bool = False,
        **options: object,
    ) -> None:
        screen(options, _keywords.PREFILL_WRAPPER)
        refuse_given(jit_args=jit_args, jit_kwargs=jit_kwargs)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            custom_mask_buf,
            mask_indptr_buf,
            max_total_num_rows,
            batch_invariant,
            qo_indptr_buf=qo_indptr_buf,
            paged_kv_indptr_buf=paged_kv_indptr_buf,
            paged_kv_indices_buf=paged_kv_indices_buf,
            paged_kv_last_page_len_buf=paged_kv_last_page_len_buf,
        )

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
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        **options: object,
    ) -> None:
        self._current = None  # until all has gone well
        screen(options, _keywords.PAGED_PLAN)
        refuse_given(
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len or None,
            max_item_len_ptr=max_item_len_ptr,
            seq_lens_q=seq_lens_q,
            block_tables=block_tables,
            max_token_per_sequence=max_token_per_sequence,
            max_sequence_kv=max_sequence_kv,
        )
        keys = self._page_list(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, seq_lens, page_size)
        self._plan(
            qo_indptr,
            self._take_rows(non_blocking, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len),
            keys,
            self._take_mask(non_blocking, custom_mask, packed_custom_mask, qo_indptr, keys),
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            (q_data_type, kv_data_type, o_data_type),
            (causal, window_left),
            Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta),
            batch_invariant=asks_for_invariance(fixed_split_size, disable_split_kv),
        )

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: object,
        q_scale: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: object = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
    ) -> Any:
        if kv_cache_sf is not None or skip_softmax_threshold_scale_factor or use_fp16_softmax or uses_spcompress:
            refuse_given(
                kv_cache_sf=kv_cache_sf,
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
                use_fp16_softmax=use_fp16_softmax or None,
                uses_spcompress=uses_spcompress or None,
            )
        if window_left is not None:
            self._require_planned_window(window_left)
        operands = (q, *split_cache(paged_kv_cache), q_scale, k_scale, v_scale, out)
        overrides: RunOptions = {} if sinks is None else {"sinks": sinks}
        return self._run_with_lse_as(lse_base, lse_layout, operands, lse, return_lse, overrides, args)

    def _forward(
        self,
        return_lse: bool,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        score = Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta)
        self._overwrite_options((causal, window_left), score)
        return self._run(q, *split_cache(paged_kv_cache), k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan


class BatchPrefillWithRaggedKVCacheWrapper(_PrefillWrapper):
    """Prefill over keys that lie back to back, on the workspace's device."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
        jit_kwargs: object = None,
        *,
        batch_invariant: bool = False,
        **options: object,
    ) -> None:
        screen(options, _keywords.PREFILL_WRAPPER)
        refuse_given(jit_args=jit_args, jit_kwargs=jit_kwargs)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            custom_mask_buf,
            mask_indptr_buf,
            None,
            batch_invariant,
            qo_indptr_buf=qo_indptr_buf,
            kv_indptr_buf=kv_indptr_buf,
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        **options: object,
    ) -> None:
        self._current = None  # until all has gone well
        screen(options, _keywords.RAGGED_PLAN)
        refuse_given(
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len or None,
            max_item_len_ptr=max_item_len_ptr,
            seq_lens=seq_lens,
            seq_lens_q=seq_lens_q,
            max_token_per_sequence=max_token_per_sequence,
            max_sequence_kv=max_sequence_kv,
            v_indptr=v_indptr,
            o_indptr=o_indptr,
        )
        keys = Ragged(kv_indptr)
        self._plan(
            qo_indptr,
            self._take_rows(non_blocking, qo_indptr, kv_indptr),
            keys,
            self._take_mask(non_blocking, custom_mask, packed_custom_mask, qo_indptr, keys),
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            (q_data_type, kv_data_type, o_data_type),
            (causal, window_left),
            Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta),
            batch_invariant=asks_for_invariance(fixed_split_size, disable_split_kv),
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: object,
        q_scale: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: object = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
    ) -> Any:
        if o_scale is not None or kv_cache_sf is not None:
            refuse_given(o_scale=o_scale, kv_cache_sf=kv_cache_sf)
        operands = (q, k, v, q_scale, k_scale, v_scale, out)
        return self._run_with_lse_as(lse_base, lse_layout, operands, lse, return_lse, {}, args)

    def _forward(
        self,
        return_lse: bool,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        score = Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta)
        self._overwrite_options((causal, window_left), score)
        return self._run(q, k, v, return_lse=return_lse)

    begin_forward = plan
