"""MLA's prompts, whose keys vLLM expands into ragged heads: the new tokens, and the context a chunk at a time."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, MLACommonPrefillMetadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import rapt


class LatentPrefill(MLAPrefillBackend):
    """Each layer makes the same calls, so the later ones find their plans in the plan cache."""

    @classmethod
    def for_layer(cls, layer: MLAAttention, vllm_config: VllmConfig) -> "LatentPrefill | None":
        """vLLM selects the prompts' back end apart. Rapt takes those too, unless the user has chosen for them."""
        config = vllm_config.attention_config
        if config.mla_prefill_backend is not None or config.use_prefill_query_quantization:
            return None
        dims = (layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim)
        return cls(layer.num_heads, layer.scale, *dims, vllm_config)

    @staticmethod
    def get_name() -> str:
        return "RAPT"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("Rapt has no quantised output")
        rows, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        batch = (q, k, v, rows, rapt.Ragged(rows))
        return self._attend(batch, return_softmax_lse, causal=True, out=out, max_q_len=longest)

    def run_prefill_context_chunk(
        self, chunk: MLACommonPrefillMetadata.ContextChunk, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        batch = (q, k, v, chunk.query_start_loc, rapt.Ragged(chunk.cu_seq_lens))
        return self._attend(batch, True, out=out, max_q_len=chunk.max_query_len)

    def _attend(self, batch: tuple[Any, ...], needs_lse: bool, **options: Any) -> Any:
        """vLLM's LSE is [heads, rows]."""
        if not needs_lse:
            return rapt.attention(*batch, scale=self.scale, **options)
        q = batch[0]
        lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
        return rapt.attention(*batch, scale=self.scale, lse=lse.T, fill_lse_padding=True, **options), lse
