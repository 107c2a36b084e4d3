"""Latent attention (MLA): one KV head, whose keys come in two tensors and whose values are the first of them."""

from typing import Any

import torch
from torch import Tensor

from rapt import PageList
from rapt.compat._indices import leading, signed
from rapt.compat.flashinfer import _keywords
from rapt.compat.flashinfer._arguments import DataType
from rapt.compat.flashinfer._graph_buffers import GraphBuffers
from rapt.compat.flashinfer._refusals import missing_names, refuse, refuse_given, screen
from rapt.compat.flashinfer._score import Score
from rapt.compat.flashinfer._wrapper import WorkspaceWrapper, rows_on_host

__all__ = ["BatchMLAPagedAttentionWrapper"]
__getattr__ = missing_names(__name__)


class BatchMLAPagedAttentionWrapper(WorkspaceWrapper):
    """Decode and prefill over a paged latent cache, on the workspace's device.

    The constructor's four index tensors are the buffers of graph mode.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        **options: object,
    ) -> None:
        screen(options, _keywords.MLA_WRAPPER)
        buffers = None
        if use_cuda_graph:
            buffers = GraphBuffers(
                qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_indices=kv_indices, kv_len_arr=kv_len_arr
            )
        super().__init__(float_workspace_buffer, "NHD", buffers)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: DataType,
        kv_data_type: DataType,
        use_profiler: bool = False,
        **options: object,
    ) -> None:
        if options:
            screen(options, _keywords.MLA_PLAN | {"output_dtype": q_data_type})
        kv_len_arr = signed(kv_len_arr)
        self._use_profiler = use_profiler
        if self._buffers is not None:
            self._buffers.fill(True, qo_indptr, kv_indptr, kv_indices, kv_len_arr)
            kv_indices = self._buffers.page_ids
        self._plan(
            qo_indptr,
            rows_on_host(qo_indptr),
            PageList(leading(kv_indptr, qo_indptr.shape[0]), kv_indices, kv_len_arr, page_size),
            None,
            (num_heads, 1, head_dim_ckv + head_dim_kpe, head_dim_ckv),
            (q_data_type, kv_data_type, None),
            (causal, -1),
            Score("NONE", sm_scale),
        )

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        **options: object,
    ) -> Any:
        """Returns the output, or (output, LSE). The LSE is in base 2 unless `return_lse_base_on_e`."""
        if options:
            screen(options, _keywords.MLA_RUN)
        if o_scale is not None or not (kv_len is page_table is ckv_scale_arr is None):
            refuse_given(kv_len=kv_len, page_table=page_table, o_scale=o_scale, ckv_scale_arr=ckv_scale_arr)
        k_scale = None
        if ckv_cache.itemsize == 1:
            if not ckv_scale or kpe_scale is None:
                raise ValueError(
                    f"an FP8 cache needs a nonzero ckv_scale and a kpe_scale, not {ckv_scale} and {kpe_scale}"
                )
            ckv_scale = float(ckv_scale)
            q_nope, q_pe, k_scale = _for_one_scale(q_nope, q_pe, ckv_scale, float(kpe_scale))
        elif ckv_scale is not None or kpe_scale is not None:
            name = "kpe_scale" if ckv_scale is None else "ckv_scale"
            raise ValueError(f"{name} needs an FP8 cache, but ckv_cache is {ckv_cache.dtype}")
        overrides = self._profiler_options(profiler_buffer)
        if q_pe.shape[-1]:
            overrides["q_tail"], overrides["k_tail"] = q_pe, kpe_cache.unsqueeze(-2)
        if return_lse_base_on_e:
            overrides["lse_factor"] = 1.0
        ckv = ckv_cache.unsqueeze(-2)
        return self._run(q_nope, ckv, ckv, None, k_scale, ckv_scale, out, lse, return_lse, overrides)


def _for_one_scale(q_nope: Tensor, q_pe: Tensor, ckv_scale: float, kpe_scale: float) -> tuple[Tensor, Tensor, float]:
    """Rapt has one scale for all channels of a key, which comes last, so a part of Q makes up the difference."""
    if kpe_scale == ckv_scale or not q_pe.shape[-1]:
        return q_nope, q_pe, ckv_scale
    if q_pe.itemsize == 1:  # which cannot take a second rounding
        refuse(f"FP8 queries with unequal scales: ckv_scale is {ckv_scale} and kpe_scale {kpe_scale}")
    if q_pe.dtype is torch.float16 and abs(kpe_scale) > abs(ckv_scale):  # a larger q_pe could overflow
        return q_nope * (ckv_scale / kpe_scale), q_pe, kpe_scale
    return q_nope, q_pe * (kpe_scale / ckv_scale), ckv_scale
