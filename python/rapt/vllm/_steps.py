"""Plans that last as long as the engine, so that its CUDA graphs follow them from step to step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config

import rapt

FP8_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def takes_fp8_queries(kv_cache_dtype: str) -> bool:
    config = get_current_vllm_config()
    return (
        FP8_TYPES.get(kv_cache_dtype) == torch.float8_e4m3fn
        and not config.attention_config.disable_flashinfer_q_quantization
        and config.parallel_config.decode_context_parallel_size == 1  # new tokens would meet 16-bit keys
    )


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of `Plan.update`. Its tensors are vLLM's own, which it may change in place."""

    queries: Tensor
    keys: rapt.BlockTable | rapt.Ragged
    options: dict[str, Any]
    spans: tuple[Tensor, Tensor] | None = None  # bounds and offsets, for the layers that heed them


class StepPlan:
    """Takes the arguments of `rapt.Plan`, with a `page_size` of None for ragged keys.

    `span_window_left` is that of `rapt.Spans`, or None to ignore them.
    """

    def __init__(
        self, page_size: int | None, device: torch.device, span_window_left: int | None = None, **shape: Any
    ) -> None:
        offsets = torch.zeros(1, dtype=torch.int32, device=device)
        no_pages = rapt.BlockTable(offsets.new_zeros(0, 1), offsets[:0], page_size or 1)
        keys = no_pages if page_size else rapt.Ragged(offsets)
        self._plan = rapt.Plan(offsets, keys, device=device, batch_invariant=envs.VLLM_BATCH_INVARIANT, **shape)
        self._span_window_left = span_window_left
        self._batch: Batch | None = None

    def update(self, batch: Batch) -> None:
        reach = self._span_window_left
        spans = None if batch.spans is None or reach is None else rapt.Spans(*batch.spans, reach)
        self._plan.update(batch.queries, batch.keys, spans=spans, **batch.options)
        self._batch = batch

    def run(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor | None, **options: Any) -> Any:
        if batch is not self._batch:  # vLLM has built another step's metadata since
            self.update(batch)
        return self._plan.run(q, k, v, **options)
