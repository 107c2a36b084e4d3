"""Merging results over parts of the keys, and attention over shared prefixes. All LSEs are in base 2."""

from collections.abc import Sequence

from torch import Tensor

import rapt
from rapt.compat.flashinfer._arguments import DataType, PagedCache
from rapt.compat.flashinfer._refusals import missing_names, refuse
from rapt.compat.flashinfer._score import BASE_2
from rapt.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

__all__ = ["MultiLevelCascadeAttentionWrapper", "merge_state", "merge_state_in_place", "merge_states"]
__getattr__ = missing_names(__name__)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    return rapt.merge([(v_a, s_a), (v_b, s_b)], lse_factor=BASE_2)


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Rows whose `mask` is False stay as they are."""
    rapt.merge([(v, s), (v_other, s_other)], out=v, lse=s, lse_factor=BASE_2, rows=mask)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges along axis 1 of `v`, [rows, parts, heads, dim], and `s`, [rows, parts, heads]."""
    return rapt.merge([(v, s)], lse_factor=BASE_2)


class MultiLevelCascadeAttentionWrapper:
    """One paged prefill per level of sharing, the most widely shared first, and a merge."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        if num_levels < 1:
            raise ValueError(f"num_levels must be at least 1, not {num_levels}")
        buffers = (
            [(None, None, None, None)] * num_levels
            if not use_cuda_graph
            else _by_level(
                num_levels,
                qo_indptr_buf_arr=qo_indptr_buf_arr,
                paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
                paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
                paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
            )
        )
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout, use_cuda_graph, *level_buffers)
            for level_buffers in buffers
        ]

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._levels[0].is_cuda_graph_enabled

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]) -> None:
        for level, int_workspace_buffer in zip(self._levels, int_workspace_buffers, strict=True):
            level.reset_workspace_buffer(float_workspace_buffer, int_workspace_buffer)

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> None:
        """`causal` applies to the last level: the keys of the others precede every query."""
        if len(self._levels) > 1 and (window_left >= 0 or pos_encoding_mode in ("ROPE_LLAMA", "ALIBI")):
            name = "window_left" if window_left >= 0 else "pos_encoding_mode"
            refuse(f"{name} over several levels, since a level does not know its positions in the joined sequence")
        batches = _by_level(
            len(self._levels),
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        for level, batch in zip(self._levels, batches, strict=True):
            level.plan(
                *batch,
                num_qo_heads,
                num_kv_heads,
                head_dim,
                page_size,
                causal=causal and level is self._levels[-1],
                pos_encoding_mode=pos_encoding_mode,
                sm_scale=sm_scale,
                window_left=window_left,
                logits_soft_cap=logits_soft_cap,
                rope_scale=rope_scale,
                rope_theta=rope_theta,
                q_data_type=q_data_type,
                kv_data_type=kv_data_type,
            )

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        partials = [level.run(q, paged_kv_cache, return_lse=True) for level in self._levels]
        out, lse = partials[0]
        return rapt.merge(partials, out=out, lse=lse, lse_factor=BASE_2)[0]

    begin_forward = plan
    forward = run

    def end_forward(self) -> None:
        """Does nothing."""


def _by_level(levels: int, **arrays: Sequence[Tensor] | None) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Turns four lists with a tensor per level into four tensors per level."""
    checked = []
    for name, array in arrays.items():
        if array is None or len(array) != levels:
            raise ValueError(f"{name} must have a tensor for each of the {levels} levels, not {len(array or ())}")
        checked.append(array)
    return list(zip(*checked, strict=True))
