"""MLA. vLLM's common classes order the batch and do the projections; these attend."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

import rapt
from rapt._serving import Batch, StepPlan
from rapt.vllm._latent_cache import MOST_LATENT_QUERIES, LatentCacheImpl, plan_for
from rapt.vllm._latent_prefill import LatentPrefill


@dataclass
class LatentMetadata(MLACommonMetadata[MLACommonDecodeMetadata]):
    planned: tuple[StepPlan, Batch] | None = None  # the requests that attend to the latent cache itself


class LatentBuilder(MLACommonMetadataBuilder[LatentMetadata]):
    query_len_support: ClassVar = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode: ClassVar = True
    reorder_batch_threshold = MOST_LATENT_QUERIES

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, LatentMetadata)
        if self.dcp_world_size > 1 and vllm_config.speculative_config is not None:
            # vLLM would run drafts as prompts, whose context it sizes by a length that may be too long.
            raise NotImplementedError("Rapt does not serve MLA with speculation under decode context parallelism")
        if envs.VLLM_BATCH_INVARIANT:
            if self.dcp_world_size > 1:
                raise NotImplementedError("Rapt does not serve batch invariance under decode context parallelism")
            # Or the load would decide whether a token meets the latent keys or expanded ones.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self.supports_draft_decode_metadata_update = True
        self._plan = plan_for(layer, kv_cache_spec.block_size, device, causal=True)
        self._prefill = LatentPrefill.for_layer(layer, vllm_config)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: object) -> AttentionCGSupport:
        return AttentionCGSupport.UNIFORM_BATCH  # the host cuts a prompt's context into chunks

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> LatentMetadata:
        metadata: LatentMetadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if (prompts := metadata.prefill) is not None and self._prefill is not None:
            prompts.prefill_backend = self._prefill.clone()
            prompts.prefill_backend.prepare_metadata(prompts)
        if (decodes := metadata.decode) is not None:
            keys = rapt.BlockTable(decodes.block_table, decodes.seq_lens, self.page_size)
            most_queries = min(metadata.max_query_len, self.reorder_batch_threshold) if metadata.causal else None
            options = {"causal": metadata.causal, "max_q_len": most_queries, "max_kv_len": metadata.max_seq_len}
            metadata.planned = self._plan, Batch(metadata.query_start_loc[: metadata.num_decodes + 1], keys, options)
        self.update_draft_decode_metadata(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: LatentMetadata) -> None:
        if metadata.planned:
            self._plan.update(metadata.planned[1])


class LatentImpl(LatentCacheImpl, MLACommonImpl[LatentMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentMetadata,
        layer: MLAAttention,
    ) -> tuple[Tensor, Tensor | None]:
        assert attn_metadata.planned
        return self.attend(attn_metadata.planned, q, kv_c_and_k_pe_cache, layer)
