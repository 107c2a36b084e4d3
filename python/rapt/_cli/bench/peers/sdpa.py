"""Torch's scaled_dot_product_attention: on the CPU after gathering the pages, and on the GPU through cuDNN."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rapt._cli.bench.workload import Call, Layer, Workload


def gathered(_: Any, work: Workload, fold: bool, batch: bool) -> Call | None:
    """With `batch`, equal neighbours share a call; without, a request's gathered keys may still be in the CPU's cache.

    With `fold`, the heads of a group become the query rows of their KV head, so that its keys are read once.
    """
    case = work.case
    counts = [len(list(equal)) for _, equal in groupby(case.requests)] if batch else [1] * len(case.requests)
    if case.window >= 0 or (fold and case.heads == case.kv_heads) or (batch and max(counts) == 1):
        return None
    if fold and min(case.q_lens) > 1:
        return None
    calls = [_equal_requests(work, sum(counts[:n]), count, fold) for n, count in enumerate(counts)]
    if len(calls) == 1:
        return calls[0]
    return lambda layer: torch.cat([call(layer).reshape(-1, case.heads, case.v_dim) for call in calls])


def cudnn(_: Any, work: Workload) -> Call | None:
    case = work.case
    if case.page_size or case.fp8 or case.window >= 0 or len(set(case.requests)) > 1:
        return None
    attend = _equal_requests(work, 0, len(case.requests), fold=False)

    def call(layer: Layer) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return attend(layer)

    return call


def _equal_requests(work: Workload, first: int, count: int, fold: bool) -> Call:
    case = work.case
    start, (queries, keys) = sum(case.q_lens[:first]), case.requests[first]
    is_causal = case.causal and 1 < queries == keys
    mask = None
    if case.causal and 1 < queries < keys:  # `is_causal` would align the queries with the first keys
        mask = torch.ones(queries, keys, dtype=torch.bool, device=work.device).tril(keys - queries)

    def call(layer: Layer) -> Tensor:
        q = layer.q[start : start + count * queries]
        k = work.gather(layer.k, first, count).to(case.dtype).transpose(1, 2)
        v = k[..., : case.v_dim] if case.latent else work.gather(layer.v, first, count).to(case.dtype).transpose(1, 2)
        if fold and queries == 1:
            return scaled_dot_product_attention(q.view(count, case.kv_heads, -1, case.dim), k, v)
        q = q.view(count, queries, case.heads, case.dim).transpose(1, 2)
        return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True).transpose(1, 2)

    return call
