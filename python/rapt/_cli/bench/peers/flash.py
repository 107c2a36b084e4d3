"""FlashAttention-3 and FlashMLA. Both take equally long requests as a dense batch."""

from typing import Any

import torch
from torch import Tensor

from rapt._cli.bench.case import Case
from rapt._cli.bench.workload import Call, Layer, Workload

_LEAST_SPARSE_HEADS = 64


def _by_request(rows: Tensor, case: Case) -> Tensor:
    return rows.view(len(case.requests), -1, *rows.shape[1:])


def _fa3_serves(case: Case) -> bool:
    dims = (case.dim, case.v_dim)
    return not case.fp8 and dims in ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))


def _fa3_visibility(case: Case) -> dict[str, object]:
    return {"causal": case.is_masked, "window_size": (-1, -1) if case.window < 0 else (case.window, 0)}


def fa3_ragged(fa3: Any, work: Workload) -> Call | None:
    case = work.case
    if case.page_size or not _fa3_serves(case):
        return None
    options = _fa3_visibility(case)
    if len(set(case.requests)) == 1:
        return lambda layer: fa3.flash_attn_func(
            *(_by_request(x, case) for x in (layer.q, layer.k, layer.v)), **options
        )
    batch = (work.q_indptr, work.kv_indptr, max(case.q_lens), max(case.kv_lens))
    return lambda layer: fa3.flash_attn_varlen_func(layer.q, layer.k, layer.v, *batch, **options)


def fa3_paged(fa3: Any, work: Workload, splits: int) -> Call | None:
    case = work.case
    if not case.page_size or not (_fa3_serves(case) or (case.latent and case.kv_dtype.itemsize == 2)):
        return None
    is_dense = len(set(case.q_lens)) == 1
    options = _fa3_visibility(case) | {
        "cache_seqlens": work.kv_lens,
        "cu_seqlens_q": None if is_dense else work.q_indptr,
        "max_seqlen_q": max(case.q_lens),
        "num_splits": splits,
    }
    # For MLA, FA3's Q and K are only the channels after V's. The rest of Q is `qv`, which it multiplies with V.
    start = case.v_dim if case.latent else 0
    schedule = fa3.get_scheduler_metadata(
        batch_size=len(case.requests),
        max_seqlen_k=work.block_table.shape[1] * case.page_size,
        num_heads_q=case.heads,
        num_heads_kv=case.kv_heads,
        headdim=case.dim - start,
        headdim_v=case.v_dim,
        qkv_dtype=case.dtype,
        page_size=case.page_size,
        **options,
    )
    options |= {"page_table": work.block_table, "scheduler_metadata": schedule}

    def call(layer: Layer) -> Any:
        q = _by_request(layer.q, case) if is_dense else layer.q
        qv = q[..., :start] if case.latent else None
        return fa3.flash_attn_with_kvcache(q[..., start:], layer.k[..., start:], layer.v, qv=qv, **options)

    return call


def flash_mla(library: Any, work: Workload) -> Call | None:
    case = work.case
    if not case.latent or case.page_size != 64 or case.fp8 or len(set(case.q_lens)) > 1:
        return None
    return attend_to_latents(library, work)


def attend_to_latents(library: Any, work: Workload) -> Call:
    case = work.case
    # The first call fills the schedule in. That call comes before the timed ones.
    batch = (work.block_table, work.kv_lens, case.v_dim, *library.get_mla_metadata())
    attend = library.flash_mla_with_kvcache
    return lambda layer: attend(_by_request(layer.q, case), layer.k, *batch, causal=case.is_masked)[0]


def sparse_flash_mla(library: Any, work: Workload) -> Call | None:
    """Engines turn the lists into slots, and pad Q to the heads that FlashMLA needs. Neither is timed."""
    case = work.case
    if not work.lists or not case.latent or case.fp8 or len(set(case.q_lens)) > 1:
        return None
    keys = _by_request(work.lists.indices, case).flatten(1).long()
    slots = work.block_table.gather(1, keys // case.page_size) * case.page_size + keys % case.page_size
    slots = slots.int().view_as(work.lists.indices)
    padding = (0, 0, 0, max(_LEAST_SPARSE_HEADS - case.heads, 0))
    padded = [torch.nn.functional.pad(layer.q, padding) for layer in work.layers]
    schedule, _ = library.get_mla_metadata()

    def call(layer: Layer) -> Any:
        q = padded[layer.number]
        if case.is_packed:
            options = {"is_fp8_kvcache": True, "indices": _by_request(slots[:, 0], case)}
            out, _ = library.flash_mla_with_kvcache(
                _by_request(q, case), layer.k, None, None, case.v_dim, schedule, **options
            )
        else:
            out, *_ = library.flash_mla_sparse_fwd(q, layer.k.flatten(0, 1), slots, case.dim**-0.5, case.v_dim)
        return out[..., : case.heads, :]

    return call
