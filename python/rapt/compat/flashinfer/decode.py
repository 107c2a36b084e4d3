"""Decode: one query, or a few, per request."""

from typing import Any

from torch import Tensor

from rapt import Uniform
from rapt.compat.flashinfer import _keywords
from rapt.compat.flashinfer._arguments import DataType, PagedCache, asks_for_invariance, split_cache
from rapt.compat.flashinfer._graph_buffers import GraphBuffers
from rapt.compat.flashinfer._refusals import missing_names, refuse_given, screen
from rapt.compat.flashinfer._score import Score
from rapt.compat.flashinfer._single import attend
from rapt.compat.flashinfer._wrapper import ForwardWrapper
from rapt.compat.flashinfer._xqa import xqa_batch_decode_with_kv_cache

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
    "xqa_batch_decode_with_kv_cache",
]
__getattr__ = missing_names(__name__)


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of one query, [heads, dim], at the position of the last key."""
    result = attend(
        q[None],
        k,
        v,
        Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta),
        kv_layout=kv_layout,
        window_left=window_left,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        return_lse=return_lse,
    )
    return (result[0][0], result[1][0]) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(ForwardWrapper):
    """Decode over a paged cache, on the workspace's device."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
        *,
        batch_invariant: bool = False,
        **options: object,
    ) -> None:
        screen(options, _keywords.DECODE_WRAPPER)
        refuse_given(jit_args=jit_args)
        buffers = None
        if use_cuda_graph:
            buffers = GraphBuffers(
                paged_kv_indptr_buffer=paged_kv_indptr_buffer,
                paged_kv_indices_buffer=paged_kv_indices_buffer,
                paged_kv_last_page_len_buffer=paged_kv_last_page_len_buffer,
            )
        super().__init__(float_workspace_buffer, kv_layout, buffers)
        self._is_always_invariant = batch_invariant
        self._use_tensor_cores = use_tensor_cores
        self._lasting: dict[str, Any] = {}  # what `fast_decode_plan` takes over from the last plan
        self._q_len: int | None = None

    @property
    def use_tensor_cores(self) -> bool:
        return self._use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DataType | None = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        data_type: DataType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        **options: object,
    ) -> None:
        self._current = None  # until all has gone well
        if options:
            screen(options, _keywords.DECODE_PLAN)
        if block_tables is not None or window_right:
            refuse_given(block_tables=block_tables, window_right=window_right or None)
        if self._buffers is not None:
            if self._q_len not in (None, q_len_per_req):
                raise ValueError(f"q_len_per_req must stay {self._q_len} with use_cuda_graph=True, not {q_len_per_req}")
            self._buffers.fill(non_blocking, indptr, indices, last_page_len)
        requests = last_page_len.numel()
        q_type, kv_type = q_data_type or data_type or "float16", kv_data_type or data_type
        self._plan(
            Uniform(requests, q_len_per_req),
            requests * q_len_per_req,
            self._page_list(indptr, indices, last_page_len, seq_lens, page_size),
            None,
            (num_qo_heads, num_kv_heads, head_dim, None),
            (q_type, kv_type, o_data_type),
            (is_causal is not False or q_len_per_req == 1, window_left),  # a lone query sees the same keys either way
            Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta),
            batch_invariant=asks_for_invariance(fixed_split_size, disable_split_kv),
        )
        self._q_len = q_len_per_req
        self._lasting = {
            "q_data_type": q_type,
            "kv_data_type": kv_type,
            "o_data_type": o_data_type,
            "is_causal": is_causal,
        }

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
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: object = None,
    ) -> Any:
        if skip_softmax_threshold_scale_factor or kv_cache_sf is not None:
            refuse_given(
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None, kv_cache_sf=kv_cache_sf
            )
        if window_left is not None:
            self._require_planned_window(window_left)
        if q_len_per_req is not None and q_len_per_req != self._q_len:
            raise ValueError(f"q_len_per_req must be None or the planned {self._q_len}, not {q_len_per_req}")
        k, v = split_cache(paged_kv_cache)
        return self._run(
            q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, None if sinks is None else {"sinks": sinks}, args
        )

    def _forward(
        self,
        return_lse: bool,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        score = Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta)
        self._overwrite_options((self._causal, window_left), score)
        return self._run(q, *split_cache(paged_kv_cache), q_scale, k_scale, v_scale, return_lse=return_lse)

    begin_forward = plan


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        super().__init__(
            workspace_buffer, kv_layout, True, use_tensor_cores, indptr_buffer, indices_buffer, last_page_len_buffer
        )


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: DataType | None = None,
    kv_data_type: DataType | None = None,
    data_type: DataType | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """`plan`, which needs no copy on the host. As in FlashInfer, the types and causality of the last one stay."""
    types = {"q_data_type": q_data_type, "kv_data_type": kv_data_type, "data_type": data_type}
    # Not `self.plan`, which a server may have replaced by this function.
    BatchDecodeWithPagedKVCacheWrapper.plan(
        self,
        indptr,
        indices,
        last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim,
        page_size,
        pos_encoding_mode,
        window_left,
        logits_soft_cap,
        sm_scale=sm_scale,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
        non_blocking=non_blocking,
        fixed_split_size=fixed_split_size,
        disable_split_kv=disable_split_kv,
        q_len_per_req=q_len_per_req,
        **(self._lasting or types),
    )
