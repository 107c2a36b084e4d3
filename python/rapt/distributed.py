"""Attention over keys that are sharded across the ranks of a `torch.distributed` group."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

import rapt
from rapt._attention import default_out_dtype
from rapt._batch import Keys, PageList, Ragged, Rows, Uniform

__all__ = ["Plan"]


class _PlanOptions(TypedDict, total=False):
    v_head_dim: int | None
    kv_dtype: torch.dtype | None
    scratch: Tensor | None
    max_sms: int | None
    max_q_len: int | None


class _RunOptions(TypedDict, total=False):
    kv_layout: str | None
    scale: float | None
    soft_cap: float | None
    q_scale: float | Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    q_tail: Tensor | None
    k_tail: Tensor | None


def _honoured(options: Mapping[str, object], known: Mapping[str, object]) -> dict[str, Any]:
    """Goes by what is known to work, since an option that reads positions would get those within the shard."""
    given = {name: value for name, value in options.items() if value is not None}
    if refused := [name for name in given if name not in known]:
        raise TypeError(f"{', '.join(refused)}: not supported by rapt.distributed")
    return given


def _moved(indices: Tensor, device: torch.device) -> Tensor:
    # The first copy is not pinned, so the caller may overwrite `indices` while the second is under way.
    return indices.to(torch.int64, copy=True).to(device, non_blocking=True)


def _lengths(form: Rows | Keys, device: torch.device) -> Tensor:
    if isinstance(form, Tensor):
        form = Ragged(form)
    if isinstance(form, rapt.Pool):
        raise TypeError("Pool: not supported by rapt.distributed")
    if isinstance(form, Uniform):
        return torch.full((form.requests,), form.length, dtype=torch.int64, device=device)
    if isinstance(form, rapt.BlockTable):
        return _moved(form.lengths, device)
    if form.lengths is not None:
        return _moved(form.lengths, device)
    entries = _moved(form.indptr, device).diff()
    if not isinstance(form, PageList):
        return entries
    if form.last_page_lengths is None:
        return entries * form.page_size
    return torch.where(entries > 0, (entries - 1) * form.page_size + _moved(form.last_page_lengths, device), 0)


def _indptr(rows: Rows, device: torch.device) -> Tensor:
    if isinstance(rows, Uniform):
        return torch.arange(rows.requests + 1, device=device) * rows.length
    return _moved(rows.indptr if isinstance(rows, Ragged) else rows, device)


class _WithoutBackward(torch.autograd.Function):
    """The all-gather would detach the result from the operands, and their gradients would silently lack its term."""

    @staticmethod
    def forward(_: Any, compute: Callable[[], tuple[Tensor, Tensor]], *operands: Tensor) -> tuple[Tensor, Tensor]:
        return compute()

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("rapt.distributed has no backward pass: call it under torch.no_grad(), or detach its inputs")


class Plan:
    """Like `rapt.Plan`, but `keys` is this rank's shard: a request's keys are those of all ranks, in rank order.

    Every rank of `group` (by default, of the world) makes the same calls with the same queries. A lone query sees all
    keys either way, so decode is cheaper without `causal`.
    """

    def __init__(
        self,
        queries: Rows,
        keys: Keys,
        *,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device | str,
        causal: bool = False,
        group: dist.ProcessGroup | None = None,
        **options: Unpack[_PlanOptions],
    ) -> None:
        arguments = _honoured(options, _PlanOptions.__annotations__)
        self._group, self._rank = group, dist.get_rank(group)
        if self._rank < 0:
            raise ValueError("group: expected one that this process belongs to")
        self._row_shape = (num_q_heads, arguments.get("v_head_dim", head_dim))
        arguments |= {"num_q_heads": num_q_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        arguments |= {"dtype": dtype, "device": device}
        self._plans = [rapt.Plan(queries, keys, **arguments)]
        if causal:
            self._device = torch.empty(0, device=device).device  # a bare "cuda" would follow the current device
            self._plans.append(rapt.Plan(queries, keys, causal=True, **arguments))
            self._divide(queries, keys, arguments.get("max_q_len"))

    def update(self, queries: Rows, keys: Keys, *, max_q_len: int | None = None) -> None:
        """Moves on to another batch with the same form of keys and the same page size."""
        # A causal plan needs this too: it checks the batch as given, before any arithmetic on it.
        self._plans[0].update(queries, keys, max_q_len=max_q_len)
        if len(self._plans) > 1:
            self._divide(queries, keys, max_q_len)

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        return_lse: bool | None = False,
        **options: Unpack[_RunOptions],
    ) -> Any:
        """Returns the output over all shards, or (output, LSE) with `return_lse`, with the same bits on every rank."""
        arguments = _honoured(options, _RunOptions.__annotations__)

        def compute() -> tuple[Tensor, Tensor]:
            return self._attend(q, k, v, sinks, out_dtype or default_out_dtype(q.dtype), arguments)

        operands = [each for each in (q, k, v, sinks, *arguments.values()) if getattr(each, "requires_grad", False)]
        result = _WithoutBackward.apply(compute, *operands) if operands else compute()
        return result if return_lse else result[0]

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor | None, sinks: Tensor | None, dtype: torch.dtype, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        # Outputs and LSEs share a message, whose size keeps each rank's outputs aligned to 16 bytes once gathered.
        shape = (len(q), *self._row_shape)
        out_size, lse_size = math.prod(shape), math.prod(shape[:2])
        # No plan writes rows of padding: `merge` must skip them, and the other ranks must not get freed memory.
        message = q.new_full(((out_size + lse_size + 3) // 4 * 4,), -math.inf, dtype=torch.float32)

        def unpacked(flat: Tensor) -> tuple[Tensor, Tensor]:
            outs, lses = flat[..., :out_size], flat[..., out_size : out_size + lse_size]
            return outs.unflatten(-1, shape), lses.unflatten(-1, shape[:2])

        out, lse = unpacked(message)
        for plan in self._plans:
            # A sink belongs in the softmax once.
            plan.run(q, k, v, out=out, lse=lse, sinks=sinks if self._rank == 0 else None, **options)

        # One stack may have any number of parts, whereas `merge` takes only 16 pairs.
        outs, lses = unpacked(self._gathered(message))
        stack = (outs.transpose(0, 1), lses.transpose(0, 1))
        return rapt.merge([stack], out=q.new_empty(shape, dtype=dtype))

    def _gathered(self, flat: Tensor) -> Tensor:
        """[ranks, elements]."""
        ranks = dist.get_world_size(self._group)
        gathered = flat.new_empty(ranks * len(flat))
        dist.all_gather_into_tensor(gathered, flat, group=self._group)
        return gathered.view(ranks, len(flat))

    def _divide(self, queries: Rows, keys: Keys, max_q_len: int | None) -> None:
        """With n keys on later ranks, a request's last n queries stand beyond this shard and see all of it.

        The others end where the shard ends, which is how a causal plan aligns them.
        """
        later_keys = self._gathered(_lengths(keys, self._device))[self._rank + 1 :].sum(dim=0)
        indptr, counts = _indptr(queries, self._device), _lengths(queries, self._device)
        leading = (counts - later_keys).clamp(min=0)
        beyond = Ragged(torch.cat([indptr[:-1] + leading, indptr[-1:]]), counts - leading)
        whole_plan, causal_plan = self._plans
        whole_plan.update(beyond, keys, max_q_len=max_q_len)
        causal_plan.update(Ragged(indptr, leading), keys, max_q_len=max_q_len)
