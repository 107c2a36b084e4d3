"""MLA over the keys that the model's indexer picks. Its lists are read as they are, through the block table."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute
from vllm.v1.kv_cache_interface import AttentionSpec

import rapt
from rapt._serving import Batch, StepPlan
from rapt.vllm._latent_cache import MOST_LATENT_QUERIES, LatentCacheImpl, plan_for
from rapt.vllm._latent_prefill import LatentPrefill


@dataclass(kw_only=True)
class SparseMetadata(SparseMLACommonMetadata):
    planned: tuple[StepPlan, Batch] | None = None  # the requests that attend to their lists


class SparseBuilder(SparseMLACommonMetadataBuilder[SparseMetadata]):
    metadata_cls = SparseMetadata
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    _prefill_backend: Any

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MOST_LATENT_QUERIES, supports_spec_as_decode=True)
        self.supports_draft_decode_metadata_update = True
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        widest = max(layer.impl.topk_indices_buffer.shape[1] for layer in layers)
        self._plan = plan_for(layers[0], kv_cache_spec.block_size, device, listed_keys=widest)
        if self._prefill_backend is not None:
            self._prefill_backend = LatentPrefill.for_layer(layers[0], vllm_config) or self._prefill_backend

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SparseMetadata:
        metadata: SparseMetadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        # Prompts that are too short for the indexer to leave a key out may meet expanded keys instead.
        expands = metadata.prefill is not None and metadata.prefill.route is not SparseMLAPrefillRoute.SPARSE_MQA
        if requests := metadata.num_decodes if expands else metadata.num_reqs:
            keys = rapt.BlockTable(metadata.block_table[:requests], metadata.seq_lens[:requests], metadata.block_size)
            options = {"max_q_len": metadata.decode_max_query_len if expands else metadata.max_query_len}
            metadata.planned = self._plan, Batch(metadata.query_start_loc[: requests + 1], keys, options)
        self.update_draft_decode_metadata(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: SparseMetadata) -> None:
        if metadata.planned:
            self._plan.update(metadata.planned[1])


class SparseImpl(LatentCacheImpl, SparseMLACommonImpl[SparseMetadata]):
    def __init__(self, sinks: Tensor | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._sinks = sinks
        # Expanded keys have no sinks, are another sum than the lists', and vLLM unpacks them from one format only.
        self.supports_dense_mha_prefill = (
            sinks is None and not envs.VLLM_BATCH_INVARIANT and self.kv_format != "v32_no_rope"
        )

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: SparseMetadata,
        layer: MLAAttention,
    ) -> tuple[Tensor, Tensor | None]:
        assert attn_metadata.planned
        # A step that only warms up or captures may find entries of an earlier one, which had more keys.
        lists = rapt.KeyLists(self.topk_indices_buffer, skip_invalid=True)
        return self.attend(attn_metadata.planned, q, kv_c_and_k_pe_cache, layer, lists=lists, sinks=self._sinks)
