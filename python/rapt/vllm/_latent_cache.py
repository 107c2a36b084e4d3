"""vLLM's latent cache, which dense and sparse MLA write and attend to alike."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import MLAAttentionImpl

import rapt
from rapt._serving import Batch, StepPlan
from rapt.vllm._settings import FP8_TYPES, step_plan, takes_fp8_queries

_RECORDS = {576: ("v32", 656), 512: ("v32_no_rope", 528)}  # of fp8_ds_mla, by the channels: a format and its bytes

# Up to about here, a request's wider products cost less than expanding its cached keys.
MOST_LATENT_QUERIES = 128


def plan_for(layer: MLAAttention, page_size: int, device: torch.device, **options: Any) -> StepPlan:
    return step_plan(
        page_size,
        device,
        num_q_heads=layer.num_heads * layer.impl.dcp_world_size,
        num_kv_heads=1,
        head_dim=layer.head_size,
        v_head_dim=layer.kv_lora_rank,
        dtype=torch.float8_e4m3fn if layer.impl.supports_quant_query_input else layer.act_dtype,
        kv_dtype=torch.uint8 if layer.impl.kv_format else FP8_TYPES.get(layer.kv_cache_dtype),
        **options,
    )


class LatentCacheImpl(MLAAttentionImpl[Any]):
    """Comes before one of vLLM's common classes, which takes the arguments."""

    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.supports_quant_query_input = takes_fp8_queries(self.kv_cache_dtype)
        self.kv_format = _RECORDS[self.head_size][0] if self.kv_cache_dtype == "fp8_ds_mla" else None

    def get_fp8_ds_mla_row_bytes(self) -> int:
        return _RECORDS[self.head_size][1]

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
        cache, options = self._open(kv_cache, k_scale)
        k_pe = k_pe.view(len(k_pe), 1, self.qk_rope_head_dim)
        widths = (self.kv_lora_rank, self.qk_rope_head_dim)
        latents, tails = (cache, None) if self.kv_format else cache.split_with_sizes(widths, dim=-1)
        rapt.append(kv_c_normed[:, None], k_pe, latents, tails, slot_mapping.flatten(), **options)

    def attend(
        self,
        planned: tuple[StepPlan, Batch],
        q: Tensor | tuple[Tensor, Tensor],
        kv_cache: Tensor,
        layer: MLAAttention,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        plan, batch = planned
        k, of_cache = self._open(kv_cache, layer._k_scale)
        v = None if self.kv_format else k[..., : self.kv_lora_rank]
        options |= of_cache | {"scale": self.scale}
        q, q_tail = q if isinstance(q, tuple) else (q, None)
        if q.shape[-1] < self.head_size:
            options["q_tail"] = q_tail
            if v is not None:
                k, options["k_tail"] = v, k[..., self.kv_lora_rank :]
        if self.supports_quant_query_input:
            out = q.new_empty(*q.shape[:2], self.kv_lora_rank, dtype=layer.act_dtype)
            options |= {"q_scale": layer._q_scale, "out": out}
        if self.need_to_return_lse_for_decode:
            out, lse = plan.run(batch, q, k, v, return_lse=True, **options)
            return out, lse
        return plan.run(batch, q, k, v, **options), None

    def _open(self, kv_cache: Tensor, scale: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The cache as [pages, slots, one head, channels or bytes], and the options that say what it holds."""
        cache = kv_cache.unsqueeze(2)
        if self.kv_format:
            return cache, {"kv_format": self.kv_format}
        if fp8 := FP8_TYPES.get(self.kv_cache_dtype):
            return cache.view(fp8), {"k_scale": scale, "v_scale": scale}
        return cache, {}
