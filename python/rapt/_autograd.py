"""Rapt has no backward pass. What a call writes is marked so that a backward through it raises, and drops no gradient.

Inference that runs without `torch.no_grad` comes here too. It must keep working, and must not pile up graphs on a
cache that is written at every step.
"""

import functools
import gc
import sys
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta

from rapt._tracing import NO_BACKWARD, is_traced

# What lies behind a node of the graph: the nodes of leaves, and weak references to the storages that calls were given.
_History = frozenset[Any]
_HISTORY = "rapt history"  # its key in the node's metadata


class RaptCall(torch.autograd.Function):
    """Makes its first argument depend on the others."""

    @staticmethod
    def forward(ctx: Any, written: Tensor, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(written)
        ctx.rapt_inputs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (written, *sources)]
        return written

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        if not is_traced():
            raise NotImplementedError(NO_BACKWARD)
        from rapt._gradient_operator import refuse_gradient

        zero = refuse_gradient(gradient)  # the compiler traces a backward that may never run
        return tuple(zero.to(device, dtype).expand(shape) for shape, dtype, device in ctx.rapt_inputs)


class _Thaw(RaptCall):
    """Gives a view a node of its own. In a list, autograd does not look at it first."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, views: list[Tensor]) -> Tensor:  # type: ignore[override]
        ctx.rapt_inputs = [(base.shape, base.dtype, base.device)]
        return views[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return RaptCall.backward(ctx, gradient)[0], None


def refuse_gradients(sources: list[Tensor], new: list[Tensor], given: list[Tensor]) -> None:
    """`sources` are a call's arguments that require grad. It allocated `new`, and wrote the caller's `given`."""
    # Torch keeps the history of a view in its base.
    bases = {id(base): base for base in map(_base_of, given) if base.is_floating_point()}
    for source in sources:
        if hasattr(_base_of(source).grad_fn, "rapt_inputs"):
            _thaw(source)
    for base in bases.values():
        _require_writable(base)
        views = _views_at_risk(base, [*sources, *given])
        # The write has made frozen views of any of the bases unusable.
        others = [_base_of(source) if id(_base_of(source)) in bases else source for source in sources]
        others = [source for source in others if source is not base]
        if is_traced():
            RaptCall.apply(base, *others)
        else:
            _mark_in_place_of_last_write(base, others)
        for view in views:
            _thaw(view)
    for result in new:
        RaptCall.apply(result, *sources)


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _require_writable(base: Tensor) -> None:
    if base.is_inference() or (base.is_leaf and base.requires_grad):
        kind = "an inference tensor" if base.is_inference() else "a leaf that requires grad"
        raise RuntimeError(f"autograd cannot follow a write to {kind}: call Rapt under torch.no_grad()")


def _is_frozen(tensor: Tensor) -> bool:
    """Whether torch refuses any use of this view, such as one from `unbind`, once its base has a new history."""
    return tensor._base is not None and _get_creation_meta(tensor) != CreationMeta.DEFAULT


def _thaw(tensor: Tensor) -> None:
    """Lets a frozen view follow its base's history. That loses nothing, since the base's raises."""
    if _is_frozen(tensor):
        _Thaw.apply(tensor._base, [tensor])
        _set_creation_meta(tensor, CreationMeta.DEFAULT)


def _views_at_risk(base: Tensor, arguments: list[Tensor]) -> list[Tensor]:
    """The views of `base` that may be frozen, such as the other layers of a cache."""
    views = list({id(tensor): tensor for tensor in arguments if tensor._base is base}.values())
    has_others = base._use_count() > 1 + len(views)
    if has_others and (not base.requires_grad or any(map(_is_frozen, views))):
        # Slow, but a base does not list its views.
        return [item for item in gc.get_objects() if issubclass(type(item), Tensor) and item._base is base]
    return views


def _mark_in_place_of_last_write(base: Tensor, sources: list[Tensor]) -> None:
    """A graph that leads to an earlier write of `base` would chain the steps together, so its leaves stand for it."""
    storage = weakref.ref(base.untyped_storage())
    kept, dropped = [], _History()
    for tensor in (base, *sources):
        history = _history_behind(tensor.grad_fn)
        if storage in history:
            dropped |= history
            if tensor is base:
                base.detach_()
        elif tensor is not base:
            kept.append(tensor)
    kept += [node.variable for node in dropped if _is_leaf(node) and _is_held(node)]
    node = RaptCall.apply(base, *kept).grad_fn
    node.metadata[_HISTORY] = _history_behind(node) | {storage}


def _history_behind(last: Any) -> _History:
    """Each node remembers its history, so a call visits only those that are new since the call before."""

    def known(node: Any) -> _History | None:
        if node is None or _is_leaf(node):
            return _History(() if node is None else (node,))
        history: _History | None = node.metadata.get(_HISTORY)
        return history

    pending = [last]
    while pending:
        if known(pending[-1]) is not None:
            pending.pop()
            continue
        earlier = {node: known(node) for node, _ in pending[-1].next_functions}
        if unknown := [node for node, history in earlier.items() if history is None]:
            pending += unknown
        else:
            pending.pop().metadata[_HISTORY] = _History().union(*filter(None, earlier.values()))
    return known(last) or _History()


def _is_leaf(node: object) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _is_held(leaf_node: Any) -> bool:
    """Nobody can ask for the gradient of a leaf that only a graph holds, so such a leaf is let go."""
    return _references(leaf_node) > _references(_unheld_leaf())


def _references(leaf_node: Any) -> int:
    return sys.getrefcount(leaf_node.variable)


@functools.cache
def _unheld_leaf() -> Any:
    return torch.autograd.graph.get_gradient_edge(torch.zeros(1, device="cpu", requires_grad=True)).node
