"""The classes that SGLang's runners drive."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.attention.verify_mask import VerifyMask, maybe_create_verify_mask
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_spec
from torch import Tensor

import rapt
from _rapt_plugins._sglang_options import has_bidirectional_images
from rapt._serving import decline, listed_spans
from rapt.sglang._layers import Layers
from rapt.sglang._steps import Slots, Step, is_invariant
from rapt.sglang._trees import Tree, ancestors_in, to_draft, to_verify


class RaptBackend(AttentionBackend):
    """With `draft`, it serves that step of so many, for so many branches."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, draft: tuple[int, int, int] | None = None) -> None:
        super().__init__()
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.data_type = self.kv_cache_dtype = runner.kv_cache_dtype
        self._draft, self._is_draft_runner = draft, runner.is_draft_worker
        self._verifies_trees = runner.spec_algorithm.is_ngram() or (get_spec().speculative_eagle_topk or 0) > 1
        self._has_images = has_bidirectional_images(runner.model_config)
        self._slots = Slots(
            runner.req_to_token_pool.req_to_token,
            runner.page_size,
            partial(runner.runner_ids.ids_in, IdSpaceKind.SLIDING_WINDOW),
            keeps_positions=is_invariant(),
        )
        self._layers = Layers(runner, self._slots)
        self._step: tuple[Step, Tree | None] | None = None
        self._verify_mask: VerifyMask | None = None
        self._graph_ancestors = self._replayed_lengths = torch.empty(0)

    def shared_read_ends(self, fm: Any) -> SharedReadEnds:
        """Every layer reads the scheduler's table."""
        return SharedReadEnds.POST_REPLAY if fm.is_decode() or fm.is_target_verify() else SharedReadEnds.UNKNOWN

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    @property
    def verify_mask(self) -> VerifyMask | None:
        return self._verify_mask

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        table, tokens = self._slots.table, get_spec().speculative_num_draft_tokens
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=self._is_draft_runner,
            skip_prefill=False,
            max_bs=max_bs,
            max_kv_len=table.shape[1],
            num_draft_tokens=tokens,
            device=table.device,
            is_read=self._verifies_trees,
        )
        if self._verify_mask is not None:
            self._graph_ancestors = table.new_ones(max_bs, tokens, tokens, dtype=torch.bool)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._step = self._begin(forward_batch, is_eager=True)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._step = self._begin(forward_batch, is_eager=False)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        # A replay makes no eager call that would raise it.
        if fault := rapt.take_fault():
            raise ValueError(fault.message)
        if in_capture:
            self._step = None
        elif forward_batch.forward_mode.is_target_verify():
            self._replayed_lengths = forward_batch.seq_lens[: forward_batch.batch_size]
            self.update_verify_buffers_to_fill_after_draft(forward_batch.spec_info, forward_batch.batch_size)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        if self._verifies_trees and cuda_graph_bs is not None and len(spec_info.custom_mask) > 0:
            lengths, tokens = self._replayed_lengths, self._graph_ancestors.shape[1]
            self._graph_ancestors[: len(lengths)] = ancestors_in(spec_info.custom_mask, lengths, tokens)

    def _begin(self, batch: Any, is_eager: bool) -> tuple[Step, Tree | None]:
        mode, step_of = batch.forward_mode, partial(Step, batch, self._slots, is_eager)
        needs = {"bidirectional blocks": batch.bidir_blocks, "ragged verification": batch.ragged_verify_layout}
        decline("this batch", {what: value is not None for what, value in needs.items()})
        if mode.is_decode_or_idle():
            if self._draft is None:
                return step_of(tokens=1), None
            nth, steps, branches = self._draft
            if branches == 1:
                return step_of(tokens=1, ahead=nth + 1), None
            step = step_of(tokens=branches)
            nodes = partial(to_draft, step.requests, branches, steps, nth, step.rows.device)
            return step, Tree(step, batch.out_cache_loc, nodes)
        if mode.is_target_verify():
            spec_info, tokens = batch.spec_info, batch.spec_info.draft_token_num
            if not self._verifies_trees:
                return step_of(tokens=tokens, ahead=tokens), None
            step = step_of(tokens=tokens)

            def ancestors() -> Tensor:
                if is_eager:
                    return ancestors_in(spec_info.custom_mask, step.seq_lens, tokens)
                return self._graph_ancestors[: step.requests]

            return step, Tree(step, batch.out_cache_loc, lambda: to_verify(ancestors()))
        step = step_of()
        if self._has_images and batch.mm_inputs:
            step.spans = listed_spans([_images_in(inputs) for inputs in batch.mm_inputs])
        return step, None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward_extend(
        self, q: Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **options: Any
    ) -> Any:
        if self._step is None:
            raise RuntimeError("SGLang has given Rapt no metadata for this step")
        return self._layers.attend(*self._step, layer, forward_batch, q, k, v, save_kv_cache, **options)

    forward_decode = forward_extend


def _images_in(inputs: Any) -> list[tuple[int, int]]:
    return [span for item in (inputs.mm_items if inputs else ()) if item.is_image() for span in item.offsets]


class RaptDraftSteps:
    """EAGLE's drafting runs each step but the last with a back end of its own."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, branches: int, steps: int) -> None:
        self.runner_ids = runner.runner_ids
        self.attn_backends = [RaptBackend(runner, (nth, steps, branches)) for nth in range(steps - 1)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        pass

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)
