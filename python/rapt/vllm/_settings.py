"""What vLLM's settings mean for every kind of layer."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config

from rapt._serving import StepPlan

FP8_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def takes_fp8_queries(kv_cache_dtype: str) -> bool:
    config = get_current_vllm_config()
    return (
        FP8_TYPES.get(kv_cache_dtype) == torch.float8_e4m3fn
        and not config.attention_config.disable_flashinfer_q_quantization
        and config.parallel_config.decode_context_parallel_size == 1  # new tokens would meet 16-bit keys
    )


def step_plan(page_size: int | None, device: torch.device, **shape: Any) -> StepPlan:
    return StepPlan(page_size, device, batch_invariant=envs.VLLM_BATCH_INVARIANT, **shape)
