"""Mixed batches of prefill and decode, and attention with sinks."""

from typing import Any

import torch
from torch import Tensor

from rapt import PageList
from rapt.compat._indices import leading, signed
from rapt.compat.flashinfer._arguments import DataType, PagedCache, split_cache
from rapt.compat.flashinfer._ranges import BatchPrefillWithCausalBidirectionalRangesWrapper
from rapt.compat.flashinfer._refusals import missing_names, refuse_given
from rapt.compat.flashinfer._score import Score
from rapt.compat.flashinfer._wrapper import ForwardWrapper, Wrapper, rows_on_host
from rapt.compat.flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
from rapt.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

__all__ = [
    "BatchAttention",
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchDecodeWithAttentionSinkWrapper",
    "BatchPrefillWithCausalBidirectionalRangesWrapper",
]
__getattr__ = missing_names(__name__)


class BatchAttention(Wrapper):
    """Prefill and decode over a paged cache in one call, with a workspace of its own."""

    def __init__(self, kv_layout: str = "NHD", device: torch.device | str = "cuda") -> None:
        super().__init__(torch.device(device), None, kv_layout, None)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: DataType = torch.bfloat16,
        kv_data_type: DataType = torch.bfloat16,
        use_profiler: bool = False,
    ) -> None:
        self._use_profiler = use_profiler
        self._plan(
            qo_indptr,
            rows_on_host(qo_indptr),
            PageList(leading(kv_indptr, qo_indptr.shape[0]), kv_indices, signed(kv_len_arr), page_size),
            None,
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            (q_data_type, kv_data_type, None),
            (causal, -1),
            Score("NONE", sm_scale, logits_soft_cap),
        )

    def run(
        self,
        q: Tensor,
        kv_cache: PagedCache,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: Tensor | None = None,
        kv_cache_sf: object = None,
    ) -> Any:
        """Returns (output, base-2 LSE). A cap given here replaces the value of the planned one."""
        if kv_cache_sf is not None:
            refuse_given(kv_cache_sf=kv_cache_sf)
        overrides = self._profiler_options(profiler_buffer)
        if logits_soft_cap and logits_soft_cap > 0:
            if "soft_cap" not in self._options:
                raise ValueError("logits_soft_cap in run needs a logits_soft_cap in plan")
            overrides["soft_cap"] = logits_soft_cap
        k, v = split_cache(kv_cache)
        return self._run(q, k, v, None, k_scale, v_scale, out, lse, True, overrides)


class _WithSinks(ForwardWrapper):
    """`run` takes sinks and a scale.

    The constructor's types and sizes only tell FlashInfer what to compile: those given to `plan` count.
    """

    _declared_encoding = "NONE"
    _declares_window: bool

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        sinks: Tensor | None = None,
        sm_scale: float | None = None,
        **options: Any,
    ) -> Any:
        """`sm_scale` replaces the planned one for this call. The options are those of the plain wrapper."""
        if self._current is not None:
            if self._declares_window and self._visibility[1] < 0:
                raise ValueError("window_left was given to the constructor, so plan needs it too")
            if self._declared_encoding not in ("NONE", self._planned_score.pos_encoding_mode):
                raise ValueError("pos_encoding_mode was given to the constructor, so plan needs the same")
        planned = self._options
        if sm_scale is not None:
            self._options = planned | {"scale": sm_scale}
        try:
            return super().run(q, paged_kv_cache, sinks=sinks, **options)
        finally:
            self._options = planned


class BatchAttentionWithAttentionSinkWrapper(_WithSinks, BatchPrefillWithPagedKVCacheWrapper):  # type: ignore[misc]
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
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: DataType = torch.bfloat16,
        kv_data_type: DataType = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            qo_indptr_buf,
            paged_kv_indptr_buf,
            paged_kv_indices_buf,
            paged_kv_last_page_len_buf,
            custom_mask_buf,
            mask_indptr_buf,
        )
        self._declared_encoding = pos_encoding_mode
        self._declares_window = window_left >= 0


class BatchDecodeWithAttentionSinkWrapper(_WithSinks, BatchDecodeWithPagedKVCacheWrapper):  # type: ignore[misc]
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        backend: str = "auto",
        q_data_type: DataType = torch.bfloat16,
        kv_data_type: DataType = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
        **options: Any,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_tensor_cores=True, **options)
        self._declares_window = window_left >= 0
