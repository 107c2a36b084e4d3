"""The life cycle of all wrappers: plan once, run for every layer.

Both steps are on a server's critical path, so they pass on only the options that are set, and `run` makes no torch
operation.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import Mask, PageList, Plan, Ragged, Uniform
from rapt._attention import RunOptions, default_out_dtype
from rapt._tracing import is_traced
from rapt.compat._indices import signed
from rapt.compat.flashinfer._arguments import DataType, as_dtype, checked_layout
from rapt.compat.flashinfer._copies import Batch, copy_batch
from rapt.compat.flashinfer._graph_buffers import GraphBuffers
from rapt.compat.flashinfer._plans import KeptPlan, Plans
from rapt.compat.flashinfer._score import BASE_2, Score, fold_head_scales, fold_q_scale

Sizes = tuple[int, int, int, int | None]  # query heads, KV heads, Q and K dim, V dim
Types = tuple[DataType, DataType | None, DataType | None]  # of Q, the cache and the output
Visibility = tuple[bool, int]  # causal, window_left
_Shape = tuple[Sizes, torch.dtype, torch.dtype, int, bool]  # then Q's and the cache's type, page size, invariance

NOT_PLANNED = "this wrapper has no plan: call plan first"


def rows_on_host(qo_indptr: Tensor) -> int | None:
    """The total number of query rows, unless reading it would wait for the GPU."""
    return qo_indptr.numpy().item(-1) if qo_indptr.is_cpu else None


class Wrapper:
    _batch: Batch
    _follows_buffers = False  # whether a run uses lengths that were written to the buffers of graph mode
    _is_always_invariant = False

    def __init__(
        self, device: torch.device, workspace: Tensor | None, kv_layout: str, buffers: GraphBuffers | None
    ) -> None:
        self._device = device
        self._workspace = workspace
        self._kv_layout = checked_layout(kv_layout)
        self._buffers = buffers
        self._plans = Plans()
        self._current: KeptPlan | None = None
        self._visibility: Visibility = (False, -1)
        self._options: RunOptions = {}
        self._use_profiler = False

    def _plan(
        self,
        queries: Tensor | Uniform,
        rows: int | None,
        keys: PageList | Ragged,
        mask: Mask | None,
        sizes: Sizes,
        types: Types,
        visibility: Visibility,
        score: Score,
        batch_invariant: bool = False,
    ) -> None:
        self._current = None  # until all has gone well
        q_type, kv_type, out_type = types
        q_type = as_dtype("q_data_type", q_type)
        kv_type = q_type if kv_type is None else as_dtype("kv_data_type", kv_type)
        page_size = keys.page_size if isinstance(keys, PageList) else 1
        self._out_type = default_out_dtype(q_type) if out_type is None else as_dtype("o_data_type", out_type)
        self._shape: _Shape = (sizes, q_type, kv_type, page_size, batch_invariant or self._is_always_invariant)
        self._rows = rows
        self._planned_score = score
        self._set_score(score)
        batch: Batch = (queries, keys, mask)
        if is_traced():
            from rapt import _compile

            batch = _compile.plan_eagerly(self._take, batch)
        else:
            batch = self._take(batch)
        if self._buffers is not None:
            self._plans.update(batch, page_size)
        self._set_visibility(visibility, batch)

    def _take(self, batch: Batch) -> Batch:
        """The batch to plan with. A wrapper that may have to plan it again keeps it as `_batch`."""
        return batch

    def _set_score(self, score: Score) -> None:
        sizes, q_type, _, _, _ = self._shape
        options = score.run_options(sizes[0], self._device)
        if self._kv_layout != "NHD":
            options["kv_layout"] = self._kv_layout
        if self._out_type is not default_out_dtype(q_type):
            options["out_dtype"] = self._out_type
        self._options = options

    def _set_visibility(self, visibility: Visibility, batch: Batch) -> None:
        """Makes current the native plan for this visibility and the latest batch."""
        key = (self._shape, visibility)
        kept = self._plans.find(key)
        if kept is None:
            kept = self._new_plan(visibility, batch)
            self._plans.add(key, kept)
        elif self._buffers is None:  # in graph mode `_plan` has updated them all
            kept.update(batch)
        self._current = kept
        self._visibility = visibility

    def _new_plan(self, visibility: Visibility, batch: Batch) -> KeptPlan:
        if self._buffers is not None and self._is_capturing():
            # Every replay would plan this batch again, over any later one.
            raise RuntimeError("with use_cuda_graph=True, make this call once before capturing it")
        (num_q_heads, num_kv_heads, head_dim, v_head_dim), q_type, kv_type, page_size, batch_invariant = self._shape
        queries, keys, mask = batch
        plan = Plan(
            queries,
            keys,
            num_q_heads=num_q_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            v_head_dim=v_head_dim,
            dtype=q_type,
            kv_dtype=kv_type,
            causal=visibility[0],
            window_left=visibility[1],
            device=self._device,
            scratch=self._workspace,
            batch_invariant=batch_invariant,
            mask=mask,
        )
        return KeptPlan(plan, page_size)

    def _is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _plan_from_buffers(self, buffers: GraphBuffers) -> None:
        if self._is_capturing():  # every replay would plan this batch again, over any later one
            return
        buffers.mark_as_planned()
        current, self._current = self._current, None  # until all has gone well
        self._plans.update(self._batch, self._shape[3])
        self._current = current
        if isinstance(self._batch[0], Tensor):
            self._rows = None

    def _profiler_options(self, profiler_buffer: Tensor | None) -> RunOptions:
        """Every kernel can record, so a buffer is filled whatever `plan` was told."""
        if profiler_buffer is not None:
            return {"trace": profiler_buffer}
        if self._use_profiler:
            raise ValueError("use_profiler in plan needs a profiler_buffer in run")
        return {}

    def _run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        q_scale: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        overrides: RunOptions | None = None,
        head_scales: tuple[object, ...] = (),
    ) -> Any:
        kept, buffers = self._current, self._buffers
        if kept is None:
            raise RuntimeError(NOT_PLANNED)
        if buffers is not None and self._follows_buffers and not is_traced() and buffers.have_new_lengths():
            self._plan_from_buffers(buffers)
        # Comparing a symbolic size would tie a trace to one number of rows.
        planned = None if is_dynamo_compiling() else self._rows
        if planned is not None and type(rows := q.shape[0]) is int and rows != planned:
            raise ValueError(f"q must have the {planned} rows that were planned, not {rows}")
        options = self._options.copy()
        if overrides is not None:
            options.update(overrides)
        if q_scale is not None:
            fold_q_scale(options, q_scale, q.shape[-1])
        if k_scale is not None:
            options["k_scale"] = k_scale
        if v_scale is not None:
            options["v_scale"] = v_scale
        if head_scales:
            fold_head_scales(options, q, head_scales)
        if out is not None:
            if out.dtype is not self._out_type:
                raise ValueError(f"out must have the planned type {self._out_type}, not {out.dtype}")
            options["out"] = out
        if return_lse or lse is not None:
            options["lse"] = lse
            options["return_lse"] = return_lse
            options.setdefault("lse_factor", BASE_2)
        try:
            return kept.plan.run(q, k, v, **options)
        except TypeError as error:
            raise ValueError(*error.args) from None  # FlashInfer's error for a tensor of the wrong type


class WorkspaceWrapper(Wrapper):
    """Adds a caller's workspace, graph mode and FlashInfer's old names."""

    def __init__(self, workspace: Tensor, kv_layout: str, buffers: GraphBuffers | None) -> None:
        super().__init__(workspace.device, workspace, kv_layout, buffers)

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers is not None

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Call `plan` next. Graphs captured earlier keep the old workspace. Rapt needs no int workspace."""
        self._device = float_workspace_buffer.device
        self._workspace = float_workspace_buffer
        self._plans.retire()
        self._current = None

    if TYPE_CHECKING:

        def run(self, *args: Any, **kwargs: Any) -> Any: ...

    def run_return_lse(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, return_lse=True, **kwargs)

    def end_forward(self) -> None:
        """Does nothing."""

    def _page_list(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, seq_lens: Tensor | None, page_size: int
    ) -> PageList:
        if self._buffers is not None:
            indices = self._buffers.page_ids
        if seq_lens is None:
            return PageList(indptr, indices, None, page_size, last_page_len)
        return PageList(indptr, indices, signed(seq_lens), page_size)

    def _overwrite_score(self, score: Score) -> None:
        """The lasting effect of `forward`. It cannot drop a planned cap or encoding by leaving it out."""
        if self._current is None:
            raise RuntimeError(NOT_PLANNED)
        if score.pos_encoding_mode == "NONE":
            score = score._replace(pos_encoding_mode=self._planned_score.pos_encoding_mode)
        if score.logits_soft_cap is None:
            score = score._replace(logits_soft_cap=self._planned_score.logits_soft_cap)
        self._set_score(score)

    def _require_planned_window(self, window_left: int) -> None:
        if max(window_left, -1) != max(self._visibility[1], -1):
            raise ValueError(f"window_left must be None or the planned {self._visibility[1]}, not {window_left}")


class ForwardWrapper(WorkspaceWrapper):
    """Decode and prefill also have `forward`, an older `run` that takes options of `plan`."""

    _forward: Callable[..., Any]  # takes `return_lse` first
    _follows_buffers = True
    resolved_backend = "rapt"

    # vLLM compares these four with its layer's before each run.
    @property
    def _causal(self) -> bool:
        return self._visibility[0]

    @property
    def _window_left(self) -> int:
        return self._visibility[1]

    @property
    def _sm_scale(self) -> float | None:
        return self._options.get("scale")

    @property
    def _logits_soft_cap(self) -> float:
        return self._options.get("soft_cap") or 0.0

    def _take(self, batch: Batch) -> Batch:
        """`forward` plans again for another visibility, when the caller's tensors may hold the next batch."""
        if self._buffers is None:
            batch = self._batch = copy_batch(batch, self._device)
        else:
            self._batch = self._buffers.stand_in_for(batch)
        return batch  # in graph mode the caller's, since the host can check what is on the CPU

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(False, *args, **kwargs)

    def forward_return_lse(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(True, *args, **kwargs)

    def _overwrite_options(self, visibility: Visibility, score: Score) -> None:
        self._overwrite_score(score)
        if visibility != self._visibility:
            self._set_visibility(visibility, self._batch)
