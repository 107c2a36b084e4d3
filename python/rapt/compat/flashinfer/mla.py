"""Latent attention (MLA): one KV head, whose keys come in two tensors and whose values are the first of them."""

from typing import Any

import torch
from torch import Tensor

from rapt import PageList
from rapt.compat._indices import leading, signed
from rapt.compat.flashinfer import _keywords
from rapt.compat.flashinfer._arguments import DataType
from rapt.compat.flashinfer._graph_buffers import GraphBuffers
from rapt.compat.flashinfer._mla_metadata import MLAPlanMetadata, as_page_list
from rapt.compat.flashinfer._refusals import missing_names, refuse, refuse_given, screen
from rapt.compat.flashinfer._score import Score
from rapt.compat.flashinfer._wrapper import NOT_PLANNED, WorkspaceWrapper, rows_on_host

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]
__getattr__ = missing_names(__name__)

Parts = Tensor | tuple[Tensor, Tensor]  # the latent and the positional channels, in one tensor or two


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
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: DataType | None = None,
        kv_data_type: DataType | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        output_dtype: DataType | None = None,
        **options: object,
    ) -> None:
        self._current = None  # until all has gone well
        if options:
            screen(options, _keywords.MLA_PLAN)
        if num_heads is None or head_dim_ckv is None or head_dim_kpe is None or page_size is None:
            raise TypeError("plan needs num_heads, head_dim_ckv, head_dim_kpe and page_size")
        if causal is None or q_data_type is None or kv_data_type is None:
            raise TypeError("plan needs causal, q_data_type and kv_data_type")
        fields = (qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens)
        if metadata is not None and any(field is not None for field in fields):
            raise ValueError("plan takes metadata or its fields, but not both")
        qo_indptr, kv_indptr, kv_indices, kv_len_arr = as_page_list(metadata or MLAPlanMetadata(*fields))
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
            (q_data_type, kv_data_type, output_dtype),
            (causal, -1),
            Score("NONE", sm_scale),
        )

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Parts | None = None,
        kv_cache: Parts | None = None,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: float | Tensor | None = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: float | Tensor | None = None,
        bmm2_scale: float | Tensor | None = None,
    ) -> Any:
        """Returns the output, or (output, LSE). The LSE is in base 2 unless `return_lse_base_on_e`."""
        if (
            o_scale is not None
            or skip_softmax_threshold_scale_factor
            or not (kv_len is page_table is ckv_scale_arr is None)
        ):
            refuse_given(
                kv_len=kv_len,
                page_table=page_table,
                o_scale=o_scale,
                ckv_scale_arr=ckv_scale_arr,
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
            )
        q_nope, q_pe = self._two_parts("query", query, q_nope, q_pe)
        ckv_cache, kpe_cache = self._two_parts("kv_cache", kv_cache, ckv_cache, kpe_cache)
        overrides = self._profiler_options(profiler_buffer)
        k_scale: float | Tensor | None = None
        v_scale: float | Tensor | None = None
        if bmm1_scale is not None or bmm2_scale is not None:
            if bmm1_scale is None or bmm2_scale is None or not (q_scale is ckv_scale is kpe_scale is None):
                raise ValueError("bmm1_scale and bmm2_scale come together, and in place of all other scales")
            overrides["scale"], k_scale, v_scale = 1.0, bmm1_scale, bmm2_scale
        elif ckv_cache.itemsize == 1:
            if not ckv_scale or kpe_scale is None:
                raise ValueError(
                    f"an FP8 cache needs a nonzero ckv_scale and a kpe_scale, not {ckv_scale} and {kpe_scale}"
                )
            v_scale = float(ckv_scale)
            q_nope, q_pe, k_scale = _for_one_scale(q_nope, q_pe, v_scale, float(kpe_scale))
        elif ckv_scale is not None or kpe_scale is not None:
            name = "kpe_scale" if ckv_scale is None else "ckv_scale"
            raise ValueError(f"{name} needs an FP8 cache, but ckv_cache is {ckv_cache.dtype}")
        if q_scale is not None:
            overrides["q_scale"] = q_scale if isinstance(q_scale, Tensor) and not q_scale.is_cpu else float(q_scale)
        if sinks is not None:
            overrides["sinks"] = sinks
        if q_pe.shape[-1]:
            overrides["q_tail"], overrides["k_tail"] = q_pe, kpe_cache.unsqueeze(-2)
        if return_lse_base_on_e:
            overrides["lse_factor"] = 1.0
        ckv = ckv_cache.unsqueeze(-2)
        return self._run(q_nope, ckv, ckv, None, k_scale, v_scale, out, lse, return_lse, overrides)

    def _two_parts(
        self, name: str, whole: Parts | None, latent: Tensor | None, positional: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if whole is None and latent is not None and positional is not None:
            return latent, positional
        if whole is None or latent is not None or positional is not None:
            raise ValueError(f"run needs either {name} or its two parts")
        if not isinstance(whole, Tensor):
            return whole
        if self._current is None:
            raise RuntimeError(NOT_PLANNED)
        latent_dim = self._shape[0][3]
        return whole[..., :latent_dim], whole[..., latent_dim:]


def _for_one_scale(q_nope: Tensor, q_pe: Tensor, ckv_scale: float, kpe_scale: float) -> tuple[Tensor, Tensor, float]:
    """Rapt has one scale for all channels of a key, which comes last, so a part of Q makes up the difference."""
    if kpe_scale == ckv_scale or not q_pe.shape[-1]:
        return q_nope, q_pe, ckv_scale
    if q_pe.itemsize == 1:  # which cannot take a second rounding
        refuse(f"FP8 queries with unequal scales: ckv_scale is {ckv_scale} and kpe_scale {kpe_scale}")
    if q_pe.dtype is torch.float16 and abs(kpe_scale) > abs(ckv_scale):  # a larger q_pe could overflow
        return q_nope * (ckv_scale / kpe_scale), q_pe, kpe_scale
    return q_nope, q_pe * (kpe_scale / ckv_scale), ckv_scale
