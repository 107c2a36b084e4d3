"""Latent attention (MLA): one KV head, whose keys come in two tensors and whose values are the first of them."""

from typing import Any

from torch import Tensor

from rapt import PageList
from rapt.compat.flashinfer._arguments import DataType
from rapt.compat.flashinfer._graph_buffers import GraphBuffers
from rapt.compat.flashinfer._refusals import missing_names, refuse_given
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
    ) -> None:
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
    ) -> None:
        self._use_profiler = use_profiler
        if self._buffers is not None:
            self._buffers.fill(True, qo_indptr, kv_indptr, kv_indices, kv_len_arr)
            kv_indices = self._buffers.page_ids
        self._plan(
            qo_indptr,
            rows_on_host(qo_indptr),
            PageList(kv_indptr, kv_indices, kv_len_arr, page_size),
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
    ) -> Any:
        """Returns the output, or (output, LSE). The LSE is in base 2 unless `return_lse_base_on_e`."""
        if o_scale is not None or not (kv_len is page_table is ckv_scale_arr is None):
            refuse_given(kv_len=kv_len, page_table=page_table, o_scale=o_scale, ckv_scale_arr=ckv_scale_arr)
        if ckv_cache.itemsize == 1:
            q_pe = _with_tail_scale(q_pe, ckv_scale, kpe_scale)
        elif ckv_scale is not None or kpe_scale is not None:
            name = "kpe_scale" if ckv_scale is None else "ckv_scale"
            raise ValueError(f"{name} needs an FP8 cache, but ckv_cache is {ckv_cache.dtype}")
        options = self._profiler_options(profiler_buffer)
        if q_pe.shape[-1]:
            options["q_tail"], options["k_tail"] = q_pe, kpe_cache.unsqueeze(-2)
        if return_lse_base_on_e:
            options["lse_factor"] = 1.0
        ckv = ckv_cache.unsqueeze(-2)
        return self._run(q_nope, ckv, ckv, None, ckv_scale, ckv_scale, out, lse, return_lse, options)


def _with_tail_scale(q_pe: Tensor, ckv_scale: float | None, kpe_scale: float | None) -> Tensor:
    """Rapt has one scale for all channels of a key, so `q_pe` makes up the difference."""
    if not ckv_scale or kpe_scale is None:
        raise ValueError(f"an FP8 cache needs a nonzero ckv_scale and a kpe_scale, not {ckv_scale} and {kpe_scale}")
    return q_pe if kpe_scale == ckv_scale else q_pe * (kpe_scale / ckv_scale)
