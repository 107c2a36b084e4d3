"""MLA. vLLM's common classes order the batch and do the projections; these attend."""

from dataclasses import dataclass
from typing import Any, ClassVar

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
from rapt.vllm._latent_prefill import LatentPrefill
from rapt.vllm._steps import FP8_TYPES, Batch, StepPlan, takes_fp8_queries


@dataclass
class LatentMetadata(MLACommonMetadata[MLACommonDecodeMetadata]):
    planned: tuple[StepPlan, Batch] | None = None  # the requests that attend to the latent cache itself


class LatentBuilder(MLACommonMetadataBuilder[LatentMetadata]):
    query_len_support: ClassVar = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode: ClassVar = True
    # Up to about here, a request's wider products cost less than expanding its cached keys.
    reorder_batch_threshold = 128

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
        self._plan = StepPlan(
            kv_cache_spec.block_size,
            device,
            num_q_heads=self.num_heads * self.dcp_world_size,
            num_kv_heads=1,
            head_dim=layer.head_size,
            v_head_dim=layer.kv_lora_rank,
            dtype=torch.float8_e4m3fn if layer.impl.supports_quant_query_input else layer.act_dtype,
            kv_dtype=FP8_TYPES.get(layer.kv_cache_dtype),
            causal=True,
        )
        # vLLM selects the prompts' back end apart. Rapt takes those too, unless the user has chosen for them.
        config = vllm_config.attention_config
        is_chosen = config.mla_prefill_backend is not None or config.use_prefill_query_quantization
        dims = (layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim)
        self._prefill = None if is_chosen else LatentPrefill(layer.num_heads, layer.scale, *dims, vllm_config)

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


class LatentImpl(MLACommonImpl[LatentMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.supports_quant_query_input = takes_fp8_queries(self.kv_cache_dtype)

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        cache, scales = self._open(kv_cache, k_scale)
        latents, tails = cache.split_with_sizes((self.kv_lora_rank, self.qk_rope_head_dim), dim=-1)
        k_pe = k_pe.view(len(k_pe), 1, self.qk_rope_head_dim)
        rapt.append(kv_c_normed[:, None], k_pe, latents, tails, slot_mapping.flatten(), **scales)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentMetadata,
        layer: MLAAttention,
    ) -> tuple[Tensor, Tensor | None]:
        assert attn_metadata.planned
        plan, batch = attn_metadata.planned
        k, options = self._open(kv_c_and_k_pe_cache, layer._k_scale)
        v = k[..., : self.kv_lora_rank]
        q, q_tail = q if isinstance(q, tuple) else (q, None)
        if q.shape[-1] < self.head_size:
            k, options = v, options | {"q_tail": q_tail, "k_tail": k[..., self.kv_lora_rank :]}
        if self.supports_quant_query_input:
            out = q.new_empty(*q.shape[:2], self.kv_lora_rank, dtype=layer.act_dtype)
            options |= {"q_scale": layer._q_scale, "out": out}
        if self.need_to_return_lse_for_decode:
            out, lse = plan.run(batch, q, k, v, scale=self.scale, return_lse=True, **options)
            return out, lse
        return plan.run(batch, q, k, v, scale=self.scale, **options), None

    def _open(self, kv_cache: Tensor, scale: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The cache as [pages, slots, one head, channels], and its scales."""
        cache = kv_cache.unsqueeze(2)
        if fp8 := FP8_TYPES.get(self.kv_cache_dtype):
            return cache.view(fp8), {"k_scale": scale, "v_scale": scale}
        return cache, {}
