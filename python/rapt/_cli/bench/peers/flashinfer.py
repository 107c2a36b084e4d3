"""FlashInfer's ways to compute attention."""

from typing import Any

import torch
from torch import Tensor

from rapt._cli.bench.case import Case
from rapt._cli.bench.workload import Call, Workload


def _workspace(work: Workload) -> Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=work.device)  # XQA keeps semaphores in it


def _has_usual_heads(case: Case) -> bool:
    return case.dim == case.v_dim and case.dim in (64, 128, 256)


def _is_paged_decode(case: Case) -> bool:
    return case.is_decode and case.page_size > 0 and case.window < 0 and _has_usual_heads(case)


def _is_even_decode(case: Case) -> bool:
    """The decode kernels' own ground, where the others are not tried."""
    return _is_paged_decode(case) and len(set(case.kv_lens)) == 1


def _dtypes(case: Case) -> dict[str, torch.dtype]:
    return {"q_data_type": case.dtype, "kv_data_type": case.kv_dtype}


def plan_decode(wrapper: Any, case: Case, indptr: Tensor, page_ids: Tensor, last_page_lens: Tensor) -> None:
    wrapper.plan(indptr, page_ids, last_page_lens, case.heads, case.kv_heads, case.dim, case.page_size, **_dtypes(case))


def decode(flashinfer: Any, work: Workload) -> Call | None:
    if not _is_paged_decode(work.case):
        return None
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(work), use_tensor_cores=True)
    plan_decode(wrapper, work.case, work.kv_indptr, work.page_ids, work.last_page_lens)
    return lambda layer: wrapper.run(layer.q, (layer.k, layer.v))


def xqa(flashinfer: Any, work: Workload) -> Call | None:
    case = work.case
    if not _is_paged_decode(case) or case.page_size not in (16, 32, 64, 128):
        return None
    batch = (_workspace(work), work.block_table, work.kv_lens, max(case.kv_lens))
    attend = flashinfer.decode.xqa_batch_decode_with_kv_cache
    return lambda layer: attend(layer.q, (layer.k, layer.v), *batch, bmm1_scale=case.dim**-0.5)


def prefill(flashinfer: Any, work: Workload, backend: str) -> Call | None:
    case = work.case
    served = _has_usual_heads(case) or ((case.dim, case.v_dim) == (192, 128) and not case.page_size)
    if not served or _is_even_decode(case) or (case.fp8 and backend == "fa3"):
        return None
    heads = (case.heads, case.kv_heads, case.dim)
    options = {"head_dim_vo": case.v_dim, "causal": case.causal, "window_left": case.window, **_dtypes(case)}
    if not case.page_size:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(work), backend=backend)
        wrapper.plan(work.q_indptr, work.kv_indptr, *heads, **options)
        return lambda layer: wrapper.run(layer.q, layer.k, layer.v)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(work), backend=backend)
    wrapper.plan(work.q_indptr, work.kv_indptr, work.page_ids, work.last_page_lens, *heads, case.page_size, **options)
    return lambda layer: wrapper.run(layer.q, (layer.k, layer.v))


def plan_batch_attention(wrapper: Any, case: Case, *batch: Tensor) -> None:
    shape = (case.heads, case.kv_heads, case.dim, case.v_dim, case.page_size)
    wrapper.plan(*batch, *shape, causal=case.causal, **_dtypes(case))


def batch_attention(flashinfer: Any, work: Workload) -> Call | None:
    case = work.case
    if not case.page_size or case.window >= 0 or case.fp8 or not _has_usual_heads(case) or _is_even_decode(case):
        return None
    wrapper = flashinfer.BatchAttention(device=work.device)
    plan_batch_attention(wrapper, case, work.q_indptr, work.kv_indptr, work.page_ids, work.kv_lens)
    return lambda layer: wrapper.run(layer.q, (layer.k, layer.v))[0]


def mla(flashinfer: Any, work: Workload) -> Call | None:
    case = work.case
    if not case.latent or not case.page_size or case.kv_heads > 1 or case.fp8:
        return None
    parts = [case.v_dim, case.dim - case.v_dim]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(work))
    batch = (work.q_indptr, work.kv_indptr, work.page_ids, work.kv_lens)
    wrapper.plan(*batch, case.heads, *parts, case.page_size, case.is_masked, case.dim**-0.5, **_dtypes(case))
    return lambda layer: wrapper.run(
        *layer.q.split_with_sizes(parts, -1), *layer.k[:, :, 0].split_with_sizes(parts, -1)
    )
