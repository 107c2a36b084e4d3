"""One layer's work in a step: storing its keys, and attending to them."""

from functools import cache
from typing import Any, NamedTuple

from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor

import rapt
from rapt._serving import OutputProjection, StepPlan, decline
from rapt.sglang._steps import Sight, Slots, Step, is_invariant
from rapt.sglang._trees import Tree

_TMA_PAGE_KEYS = 16


class _Kind(NamedTuple):
    """Layers share their plans if they agree in this."""

    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    sight: Sight
    span_window_left: int | None


def _paged(cache: Tensor, page_size: int) -> Tensor:
    """A page begins at every slot, so that SGLang's slots serve as page ids."""
    return cache if page_size == 1 else cache.unfold(0, page_size, 1).movedim(-1, 1)


class Layers:
    def __init__(self, runner: Any, slots: Slots) -> None:
        self._router, self._slots = runner.token_to_kv_pool.layer_router, slots
        self._dtype, self._kv_dtype, self._is_mla = runner.dtype, runner.kv_cache_dtype, runner.use_mla_backend
        self._chunk = runner.attention_chunk_size or 0
        self._windows_bound_images = runner.model_config.hf_config.architectures[0].startswith("Gemma4")
        self._is_invariant = is_invariant()
        self._kind_of, self._plan = cache(self._find_kind), cache(self._make_plan)
        self._output_projections = {
            layer: OutputProjection(holder)
            for holder in runner.model.modules()
            for layer in holder.children()
            if isinstance(layer, RadixAttention)
        }

    def _find_kind(self, layer: RadixAttention) -> _Kind:
        window = -1 if layer.is_cross_attention or layer.sliding_window_size is None else layer.sliding_window_size
        sight = Sight(
            causal=layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention,
            window=window,
            chunk=self._chunk if layer.use_irope else 0,
            is_cross=layer.is_cross_attention,
            in_window_pool=self._router.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW),
        )
        span_window = (window if window >= 0 else None) if self._windows_bound_images else -1
        return _Kind(layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim, layer.v_head_dim, sight, span_window)

    def _make_plan(
        self, kind: _Kind, page_size: int | None, has_fresh_keys: bool = False, of_tree: str = ""
    ) -> StepPlan:
        """A tree's batches say by themselves what is visible."""
        sight = kind.sight
        visibility = {"causal": sight.causal, "attention_chunk": sight.chunk}
        visibility |= {"window_left": sight.window, "window_right": sight.window}
        return StepPlan(
            page_size,
            self._slots.table.device,
            kind.span_window_left,
            has_fresh_keys,
            num_q_heads=kind.heads,
            num_kv_heads=kind.kv_heads,
            head_dim=kind.dim,
            v_head_dim=kind.v_dim,
            dtype=self._dtype,
            kv_dtype=self._kv_dtype if page_size else None,
            batch_invariant=self._is_invariant,
            **({} if of_tree else visibility),
        )

    def attend(
        self,
        step: Step,
        tree: Tree | None,
        layer: RadixAttention,
        batch: Any,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        stores: bool,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        sinks: Tensor | None = None,
        attn_sink: Tensor | None = None,
        return_lse: bool = False,
        **others: object,
    ) -> Any:
        decline(
            f"layer {layer.layer_id}", {f"the argument {name}": value is not None for name, value in others.items()}
        )
        kind = self._kind_of(layer)
        q = q.reshape(len(q), kind.heads, -1)
        options: dict[str, Any] = {
            "scale": layer.scaling,
            "soft_cap": layer.logit_cap,
            "temperature_length": max(layer.xai_temperature_len, 0),
            "sinks": attn_sink if sinks is None else sinks,
            "return_lse": return_lse or bool(batch.mha_return_lse),
            "out_dtype": layer.out_dtype,
        }
        if batch._attn_output is not None:  # a prefill graph's, which SGLang would otherwise copy into
            options |= {"out": batch._attn_output.view(-1, kind.heads, kind.v_dim), "out_dtype": None}
            options["fill_out_padding"] = True
        if not self._is_mla:
            result = self._grouped(step, tree, kind, layer, batch, q, k, v, stores, options)
        elif kind.dim == self._router.layer(layer.layer_id).view.kv_cache_dim:
            result = self._latent(step, tree, kind, layer, batch, (q, q_rope), (k, k_rope), stores, options)
        else:
            result = self._expanded(step, kind, batch, q, k, v, options)
        if batch.mha_return_lse:
            return result
        return (result[0].flatten(1), result[1]) if return_lse else result.flatten(1)

    def _grouped(
        self,
        step: Step,
        tree: Tree | None,
        kind: _Kind,
        layer: RadixAttention,
        batch: Any,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        stores: bool,
        options: dict[str, Any],
    ) -> Any:
        sight, is_fp8 = kind.sight, self._kv_dtype.itemsize == 1
        k_cache, v_cache = self._router.read(layer.layer_id).kv()
        if k_cache.dim() != 3:
            decline(f"layer {layer.layer_id}", {"caches that are not laid out by slots": True})
        scales = {"k_scale": layer.k_scale, "v_scale": layer.v_scale} if is_fp8 and layer.k_scale is not None else {}
        if stores and k is not None:
            slots = batch.encoder_out_cache_loc if sight.is_cross else batch.out_cache_loc
            if sight.in_window_pool:
                slots = step.once("window slots", lambda: self._slots.to_window_pool(batch.out_cache_loc))
            # Larger pages overlap in the view that attention gets, which therefore cannot be written.
            if self._slots.page_size == 1 and tree is None and not step.is_eager_prompt:
                options["append"] = rapt.Append(k, v, slots[: len(k)])
            else:
                rapt.append(k, v, k_cache, v_cache, slots[: len(k)], **scales)
        if tree is None and (projection := self._output_projections.get(layer)):
            options["prefetch"] = projection.weights(q.device)
        # A prompt's own keys come by TMA from their tensors, and not from small pages.
        if step.is_eager_prompt and k is not None and not (is_fp8 or self._is_invariant or sight.is_cross):
            if not step.has_prefix:
                own = step.once(("own rows", sight.causal), lambda: step.over_own_rows(sight.causal))
                return self._plan(kind, None).run(own, q, k, v, **options)
            if self._slots.page_size % _TMA_PAGE_KEYS != 0:
                options |= {"fresh_k": k, "fresh_v": v}
        return self._over_cache(step, tree, kind, q, (k_cache, v_cache, None), options | scales)

    def _latent(
        self,
        step: Step,
        tree: Tree | None,
        kind: _Kind,
        layer: RadixAttention,
        batch: Any,
        queries: tuple[Tensor, Tensor | None],
        keys: tuple[Tensor | None, Tensor | None],
        stores: bool,
        options: dict[str, Any],
    ) -> Any:
        (q, q_rope), (k, k_rope) = queries, keys
        if stores and k is not None:
            writer, slots = self._router.layer(layer.layer_id), KVWriteLoc.for_layer(batch, layer)
            if k.shape[-1] == kind.dim:
                writer.store(layer, slots, k, None)
            else:
                writer.store_mla(layer, slots, k, k_rope)
        cache = self._router.read(layer.layer_id).key()
        latents = cache[..., : kind.v_dim]
        if q.shape[-1] == kind.dim or q_rope is None:
            return self._over_cache(step, tree, kind, q, (cache, latents, None), options)
        options["q_tail"] = q_rope.reshape(len(q), kind.heads, -1)
        return self._over_cache(step, tree, kind, q, (latents, latents, cache[..., kind.v_dim :]), options)

    def _expanded(self, step: Step, kind: _Kind, batch: Any, q: Tensor, k: Any, v: Any, options: dict[str, Any]) -> Any:
        """MLA's prompts, whose keys the model has stored. It brings the prefix whole, or in chunks that it merges."""
        if batch.attn_attend_prefix_cache:
            nth = batch.prefix_chunk_idx
            offsets, longest = batch.prefix_chunk_cu_seq_lens[nth], batch.prefix_chunk_max_seq_lens[nth]
            rows = step.once(("chunk", nth), lambda: step.over_rows(offsets, longest, causal=False))
        elif batch.mha_one_shot:
            rows = step.once("whole rows", step.over_whole_rows)
        else:
            rows = step.once(("own rows", True), lambda: step.over_own_rows(True))
        return self._plan(kind, None).run(rows, q, k, v, **options)

    def _over_cache(
        self,
        step: Step,
        tree: Tree | None,
        kind: _Kind,
        q: Tensor,
        caches: tuple[Tensor, Tensor, Tensor | None],
        options: dict[str, Any],
    ) -> Any:
        size, sight, (k, v, tail) = self._slots.page_size, kind.sight, caches
        pages = (_paged(k, size), _paged(v, size))
        options["k_tail"] = None if tail is None else _paged(tail, size)
        if tree is None:
            has_fresh_keys = "fresh_k" in options
            batch = step.once((sight, has_fresh_keys), lambda: step.over_cache(sight, has_fresh_keys))
            return self._plan(kind, size, has_fresh_keys).run(batch, q, *pages, **options)
        decline("a tree of drafts", {"a temperature": options["temperature_length"], "an encoder": sight.is_cross})
        committed, nodes = step.once(sight, lambda: tree.batches(sight, self._slots.to_window_pool))
        wants_lse, options["return_lse"] = options["return_lse"], True
        first = self._plan(kind, size, of_tree="committed").run(committed, q, *pages, **options)
        options |= {"k_tail": tail, "sinks": None, "out": None, "out_dtype": first[0].dtype}
        second = self._plan(kind, 1, of_tree="nodes").run(nodes, q, k, v, **options)
        rapt.merge([first, second], out=first[0], lse=first[1])
        return first if wants_lse else first[0]
