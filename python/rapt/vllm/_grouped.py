"""Grouped attention: a builder that plans each step for a group of layers, and each layer's calls."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

import rapt
from rapt._serving import Batch, OutputProjection, StepPlan, decline, listed_spans
from rapt.vllm._context_parallel import ContextShard
from rapt.vllm._settings import FP8_TYPES, step_plan, takes_fp8_queries

_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class _LayerShape(NamedTuple):
    """Layers of one group share a plan if they agree in these arguments of `StepPlan`."""

    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype | None
    window_left: int
    window_right: int  # a causal step ignores it
    span_window_left: int | None

    @classmethod
    def of(cls, layer: Attention) -> "_LayerShape":
        window = -1 if layer.sliding_window is None else layer.sliding_window - 1
        dims = (layer.num_heads, layer.num_kv_heads, layer.head_size, layer.head_size_v)
        dtype = torch.float8_e4m3fn if layer.impl.supports_quant_query_input else layer.dtype
        span_window = window if layer.mm_prefix_clamp_sliding_window else -1
        has_spans = layer.use_mm_prefix and layer.attn_type == AttentionType.DECODER
        return cls(
            *dims, dtype, FP8_TYPES.get(layer.kv_cache_dtype), window, window, span_window if has_spans else None
        )


class _Plans(NamedTuple):
    own: StepPlan  # over the cache, or over the step's own keys if there is no cache, or only a shard of it
    of_shard: StepPlan | None


@dataclass
class GroupedMetadata:
    plans: dict[str, _Plans]  # by layer
    batch: Batch
    shard: ContextShard | None
    shard_batch: Batch | None
    slot_mapping: Tensor  # for vLLM's cross-attention and KV connectors


class GroupedBuilder(AttentionMetadataBuilder[GroupedMetadata]):
    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        has_cache = layers[0].attn_type not in _WITHOUT_CACHE
        ranks, rank = get_dcp_world_size_and_rank(has_cache and kv_cache_spec.dcp_sharded)
        for layer in layers:
            _require_served(layer, ranks > 1, vllm_config.model_config.is_mm_prefix_lm)
        self._shard = ContextShard(ranks, rank, kv_cache_spec, vllm_config) if ranks > 1 else None
        self._page_size = kv_cache_spec.block_size if has_cache and ranks == 1 else None
        self._has_alibi = any(layer.impl.alibi_slopes is not None for layer in layers)
        self.supports_draft_decode_metadata_update = ranks == 1  # a shard's lengths are not vLLM's own tensor

        def plans_for(shape: _LayerShape) -> _Plans:
            own = shape if self._page_size else shape._replace(kv_dtype=None)
            gathered = shape._replace(num_q_heads=ranks * shape.num_q_heads)
            return _Plans(
                step_plan(self._page_size, device, causal=has_cache, **own._asdict()),
                step_plan(kv_cache_spec.block_size, device, **gathered._asdict()) if ranks > 1 else None,
            )

        self._plans = {shape: plans_for(shape) for shape in {_LayerShape.of(layer) for layer in layers}}
        self._plans_by_layer = {layer.layer_name: self._plans[_LayerShape.of(layer)] for layer in layers}

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: object) -> AttentionCGSupport:
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> GroupedMetadata:
        step = common_attn_metadata
        causal = step.causal if self._page_size or self._shard else False
        if self._has_alibi and causal is not True:
            raise NotImplementedError("Rapt's ALiBi is for causal attention only")
        queries = step.query_start_loc[: step.num_reqs + 1]
        table, lengths = step.block_table_tensor[: step.num_reqs], step.seq_lens[: step.num_reqs]
        options: dict[str, Any] = {"causal": causal, "max_q_len": step.max_query_len, "max_kv_len": step.max_seq_len}
        if isinstance(causal, Tensor):
            options |= {"causal": False, "causal_flags": causal[: step.num_reqs]}
        keys = rapt.BlockTable(table, lengths, self._page_size) if self._page_size else rapt.Ragged(queries)
        batch = Batch(queries, keys, options, _spans_of(step))
        shard_batch = self._shard.batch_of(batch, table, lengths) if self._shard else None
        metadata = GroupedMetadata(self._plans_by_layer, batch, self._shard, shard_batch, step.slot_mapping)
        self.update_draft_decode_metadata(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: GroupedMetadata) -> None:
        for own, of_shard in self._plans.values():
            own.update(metadata.batch)
            if of_shard and metadata.shard_batch:
                of_shard.update(metadata.shard_batch)


def _spans_of(step: CommonAttentionMetadata) -> tuple[Tensor, Tensor] | None:
    """Those that reach a query of this step."""
    if not step.mm_req_doc_ranges or not any(step.mm_req_doc_ranges.values()):
        return None
    # The bound is exact within a prompt, and no span lies beyond one.
    ends, offsets = step.seq_lens_cpu_upper_bound.tolist(), step.query_start_loc_cpu.tolist()
    of_requests = []
    for request in range(step.num_reqs):
        first_query = ends[request] - (offsets[request + 1] - offsets[request])
        ranges = step.mm_req_doc_ranges.get(request, ())
        of_requests.append([(first, last) for first, last in ranges if last > first and last >= first_query])
    return listed_spans(of_requests)


def _require_served(layer: Attention, is_sharded: bool, has_spans: bool) -> None:
    """What vLLM's questions do not ask."""
    has_alibi = layer.impl.alibi_slopes is not None
    shares_keys = layer.kv_sharing_target_layer_name is not None or layer.attn_type != AttentionType.DECODER
    declined = {
        "ALiBi in an encoder or in cross-attention": has_alibi and layer.attn_type != AttentionType.DECODER,
        "ALiBi or decode context parallelism with image spans": has_spans and (has_alibi or is_sharded),
        "ALiBi under a soft cap": has_alibi and layer.impl.soft_cap,
        "segments that see each other both ways": getattr(layer, "doc_range_segments", False),
        "ALiBi or a window under decode context parallelism": is_sharded and (has_alibi or layer.sliding_window),
        "another layer's keys under decode context parallelism": is_sharded and shares_keys,
        "batch invariance under decode context parallelism": is_sharded and envs.VLLM_BATCH_INVARIANT,
    }
    decline(layer.layer_name, declined)


class GroupedImpl(AttentionImpl[GroupedMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.soft_cap = logits_soft_cap
        self.sinks = sinks  # a weight, which is loaded later
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.kv_cache_dtype = kv_cache_dtype
        self._has_cache = attn_type not in _WITHOUT_CACHE
        # Above 256 channels, only the general kernel takes them.
        self.supports_quant_query_input = self._has_cache and head_size <= 256 and takes_fp8_queries(kv_cache_dtype)
        self.output_projection: OutputProjection | None = None

    def do_kv_cache_update(
        self, layer: Attention, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """For models that store keys without attending, as some drafts do."""
        if self._has_cache and kv_cache.numel() > 0:
            k_cache, v_cache, storage = self._open(layer, kv_cache)
            rapt.append(key, value, k_cache, v_cache, slot_mapping, **storage)

    def forward(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: GroupedMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Rapt has no quantised output")
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        own, of_shard = attn_metadata.plans[layer.layer_name]
        score: dict[str, Any] = {"scale": self.scale, "soft_cap": self.soft_cap}
        # Stale padding rows could be NaN, which a scale over all rows would spread.
        options = {"sinks": self.sinks, "alibi_slopes": self.alibi_slopes, "out": output, "fill_out_padding": True}
        if not self._has_cache:
            own.run(attn_metadata.batch, query, key, value, **score, **options)
            return output
        k_cache, v_cache, storage = self._open(layer, kv_cache)
        if self.supports_quant_query_input:
            storage["q_scale"] = layer._q_scale
        storage["append"] = _new_rows(layer, key, value, attn_metadata)
        shard, shard_batch = attn_metadata.shard, attn_metadata.shard_batch
        if not (shard and shard_batch and of_shard):
            if self.output_projection:
                options["prefetch"] = self.output_projection.weights(query.device)
            own.run(attn_metadata.batch, query, k_cache, v_cache, **score, **options, **storage)
            return output
        context = shard.attend(of_shard, shard_batch, query, k_cache, v_cache, **score, **storage)
        new_tokens = own.run(attn_metadata.batch, query, key, value, return_lse=True, **score, **options)
        rapt.merge([context, new_tokens], out=output, lse=new_tokens[1])
        return output

    def _open(self, layer: Attention, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """K, V and how they are stored. The cache is [pages, KV heads, slots, K and then V], with any strides."""
        storage: dict[str, Any] = {"kv_layout": "HND"}
        if fp8 := FP8_TYPES.get(self.kv_cache_dtype):
            kv_cache = kv_cache.view(fp8)
            # The tensors, since a CUDA graph would keep the numbers when other weights are loaded.
            storage |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        k_cache, v_cache = kv_cache.split_with_sizes((layer.head_size, layer.head_size_v), dim=-1)
        return k_cache, v_cache, storage


def _new_rows(layer: Attention, key: Tensor | None, value: Tensor | None, step: GroupedMetadata) -> rapt.Append | None:
    if key is None or value is None or layer.kv_sharing_target_layer_name is not None:
        return None
    is_cross = layer.attn_type == AttentionType.ENCODER_DECODER
    slots = step.slot_mapping if is_cross else get_attention_context(layer.layer_name)[3]
    return None if slots is None else rapt.Append(key, value, slots)


def _note_holder(holder: torch.nn.Module, _name: str, module: torch.nn.Module | None) -> None:
    if not (isinstance(module, Attention) and isinstance(module.impl, GroupedImpl)):
        return
    if get_current_vllm_config().offload_config.uva.cpu_offload_gb == 0:  # or they may be in the host's memory
        module.impl.output_projection = OutputProjection(holder)


# vLLM shows a back end its attention layers, but not the model around them.
register_module_module_registration_hook(_note_holder)
