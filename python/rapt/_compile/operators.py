"""The torch operators through which traced code makes a native call, whose arguments are checked when it runs.

A trace holds `rapt::call`, which becomes `rapt::execute`. The step between them is for written tensors that begin
inside their storage, such as one layer's slice of a cache: left to itself, torch writes those in the wrong place.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rapt import _core, _gradient_operator  # noqa: F401  (a backward from torch's cache needs it registered)
from rapt._compile.backend import refuse_traced_gradients, wrap_backend
from rapt._compile.flatten import Flattened, rebuild
from rapt._plan_numbers import find_plan
from rapt._tracing import has_dual_level, refuse_transforms


def _run(
    number: int, q: Tensor, k: Tensor, v: Tensor | None, options: dict[str, object], *owners: Tensor | None
) -> None:
    """`owners` begin with the plan's page ids and mask, as the graph has them at this point."""
    native = find_plan(number).native
    if not owners:
        native.run(q, k, v, options)
        return
    stand_ins = [
        None if owner is None or kept is None else owner.as_strided(kept.shape, kept.stride())
        for owner, kept in zip(owners, native.kept_tensors(), strict=True)
    ]
    native.run_on(q, k, v, options, *stand_ins)


_CALLS: dict[str, Callable[..., object]] = {
    "attention": _core.attention,
    "run": _run,
    "append": _core.append,
    "append_packed": _core.append_packed,
    "rotate": _core.rotate,
    "rotate_and_append": _core.rotate_and_append,
    "merge": _core.merge,
}


def call(name: str, *arguments: object) -> None:
    """Adds a native call to the graph being traced."""
    refuse_transforms()
    flat = Flattened()
    flat.add(arguments)
    torch.ops.rapt.call(name, flat.joined_forms(), flat.integers, flat.floats, flat.read, flat.written, flat.written[0])


def _lower(
    name: str,
    forms: str,
    integers: list[int],
    floats: list[float],
    read: list[Tensor],
    written: list[Tensor],
    first_written: Tensor,  # `torch.jit` overlooks writes to a list, and would drop the call
    ids_owner: Tensor | None = None,
    mask_owner: Tensor | None = None,
) -> None:
    wrap_backend()
    if name == "run":
        _require_known_plan(integers[0], first_written)
    # Each once: inductor would give every mention its own copy, and keep only the last.
    bases = list({id(base): base for base in map(_base_of, written)}.values())
    # Torch would replace a view by its base too, but count its place from the start of the storage.
    places: list[int | torch.SymInt] = []
    for tensor in written:
        base = _base_of(tensor)
        places.append([known is base for known in bases].index(True))
        if tensor is base:
            places.append(_WHOLE)
        else:
            places += [tensor.ndim, tensor.storage_offset() - base.storage_offset(), *tensor.shape, *tensor.stride()]
    originals = [None if statically_known_true(base.storage_offset() == 0) else base for base in bases]
    # A replay would not read a CPU tensor again, so such a call stays between the CUDA graphs.
    operator = torch.ops.rapt.execute_uncaptured if any(tensor.is_cpu for tensor in read) else torch.ops.rapt.execute
    owners = [] if ids_owner is mask_owner is None else [ids_owner, mask_owner]
    with torch.no_grad():
        operator(name, forms, integers, floats, read, bases, owners, places, originals)
    torch.autograd.graph.increment_version(written)
    if torch.is_grad_enabled() and (sources := [tensor for tensor in (*read, *written) if tensor.requires_grad]):
        refuse_traced_gradients(sources, written)


def _require_known_plan(number: int, out: Tensor) -> None:
    if torch.compiler.is_exporting():
        raise RuntimeError("a rapt.Plan belongs to its process and cannot be exported: use rapt.attention")
    is_reordered = isinstance(out, FunctionalTensor) and statically_known_true(number < 0)
    if is_reordered and any(kept is not None for kept in find_plan(number).native.kept_tensors()):
        raise RuntimeError(
            "this graph cannot know that Plan.run reads the plan's page ids or mask: "
            "give torch.compile the function that calls it, or use rapt.attention"
        )


def _base_of(tensor: Tensor) -> Tensor:
    base = get_base(tensor) if isinstance(tensor, FunctionalTensor) else None
    return tensor if base is None else base


def _execute(
    name: str,
    forms: str,
    integers: list[int],
    floats: list[float],
    read: list[Tensor],
    bases: list[Tensor],
    owners: list[Tensor | None],
    places: list[int],
    originals: list[Tensor | None],
) -> None:
    if has_dual_level() and any(unpack_dual(tensor).tangent is not None for tensor in (*read, *bases)):
        raise NotImplementedError("Rapt has no forward-mode gradients: call it on detached tensors to go without them")
    for base, original in zip(bases, originals, strict=True):
        if original is not None and original.data_ptr() != base.data_ptr():
            base.copy_(original)  # inductor made a copy for the call to write, but from the wrong place
    _CALLS[name](*rebuild(forms, read, _views(bases, iter(places)), integers, floats), *owners)


_WHOLE = -1  # in place of a view's rank


def _views(bases: list[Tensor], places: Iterator[int]) -> Iterator[Tensor]:
    for nth in places:
        base, rank = bases[nth], next(places)
        if rank == _WHOLE:
            yield base
        else:
            offset, shape, strides = next(places), list(islice(places, rank)), list(islice(places, rank))
            yield base.as_strided(shape, strides, base.storage_offset() + offset)


_PARAMETERS = "str name, str forms, SymInt[] integers, float[] floats, Tensor[] read, Tensor(a!)[] written"


def _define_execute(name: str, *tags: torch.Tag) -> None:
    schema = f"({_PARAMETERS}, Tensor?[] owners, SymInt[] places, Tensor?[] originals) -> ()"
    # Exact strides, so that no cache is copied and V stays a view of K.
    torch.library.define(name, schema, tags=(torch.Tag.needs_exact_strides, *tags))
    torch.library.impl(name, "default", _execute)
    # Autograd stays on for the native call, which deals with it when a graph from `make_fx` runs.
    torch.library.impl(name, "Autograd", torch.library.fallthrough_kernel)
    torch.library.register_fake(name, lambda *arguments: None)


_define_execute("rapt::execute")
_define_execute("rapt::execute_uncaptured", torch.Tag.cudagraph_unsafe)
torch.library.define(
    "rapt::call",
    f"({_PARAMETERS}, Tensor(b! -> *) first_written, Tensor? ids_owner=None, Tensor? mask_owner=None) -> ()",
)
torch.library.impl("rapt::call", "CompositeImplicitAutograd", _lower)
