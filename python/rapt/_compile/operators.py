"""The torch operators through which compiled code makes a native call, whose arguments are checked when it runs.

A trace holds `rapt::call`, which becomes `rapt::execute`. The step between them is for written tensors that begin
inside their storage, such as one layer's slice of a cache: left to itself, torch writes those in the wrong place.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rapt import _core
from rapt._compile.flatten import Flattened, rebuild
from rapt._plan_numbers import PLANS

_CALLS: dict[str, Callable[..., object]] = {
    "attention": _core.attention,
    "run": lambda number, q, k, v, options: PLANS[number].run(q, k, v, **options),
    "append": _core.append,
    "merge": _core.merge,
}


def call(name: str, *arguments: object) -> None:
    """Adds a native call to the graph being traced."""
    flat = Flattened()
    flat.add(arguments)
    torch.ops.rapt.call(name, flat.forms, flat.integers, flat.floats, flat.read, flat.written)


def _lower(
    name: str, forms: list[str], integers: list[int], floats: list[float], read: list[Tensor], written: list[Tensor]
) -> None:
    bases = [_base_of(tensor) for tensor in written]
    if name == "append" and _are_apart_in_one_storage(bases[0], bases[-1]):
        # Of two inputs in one storage, inductor lets an operator write only one, and copies the other whole.
        (k, v, *slots), (k_cache, v_cache) = read, written
        _lower(name, forms, integers, floats, [k, v[..., :0], *slots], [k_cache, k_cache[..., :0]])
        _lower(name, forms, integers, floats, [k[..., :0], v, *slots], [v_cache[..., :0], v_cache])
        return
    # Torch would replace a view by its base too, but count its place from the start of the storage.
    places = []
    for tensor, base in zip(written, bases, strict=True):
        places += [tensor.ndim, tensor.storage_offset() - base.storage_offset(), *tensor.shape, *tensor.stride()]
    originals = [None if statically_known_true(base.storage_offset() == 0) else base for base in bases]
    # A replay would not read a CPU tensor again, so such a call stays between the CUDA graphs.
    operator = torch.ops.rapt.execute_uncaptured if any(tensor.is_cpu for tensor in read) else torch.ops.rapt.execute
    operator(name, forms, integers, floats, read, bases, places, originals)


def _are_apart_in_one_storage(a: Tensor, b: Tensor) -> bool:
    if a is b or not isinstance(a, FunctionalTensor) or not isinstance(b, FunctionalTensor):
        return False
    return a.from_functional().untyped_storage() is b.from_functional().untyped_storage()


def _base_of(tensor: Tensor) -> Tensor:
    base = get_base(tensor) if isinstance(tensor, FunctionalTensor) else None
    return tensor if base is None else base


def _execute(
    name: str,
    forms: list[str],
    integers: list[int],
    floats: list[float],
    read: list[Tensor],
    bases: list[Tensor],
    places: list[int],
    originals: list[Tensor | None],
) -> None:
    for base, original in zip(bases, originals, strict=True):
        if original is not None and original.data_ptr() != base.data_ptr():
            base.copy_(original)  # inductor made a copy for the call to write, but from the wrong place
    _CALLS[name](*rebuild(forms, read, _views(bases, iter(places)), integers, floats))


def _views(bases: list[Tensor], places: Iterator[int]) -> Iterator[Tensor]:
    for base in bases:
        rank, offset = next(places), next(places)
        shape, strides = list(islice(places, rank)), list(islice(places, rank))
        yield base.as_strided(shape, strides, base.storage_offset() + offset)


_PARAMETERS = "str name, str[] forms, SymInt[] integers, float[] floats, Tensor[] read, Tensor(a!)[] written"


def _define_execute(name: str, *tags: torch.Tag) -> None:
    schema = f"({_PARAMETERS}, SymInt[] places, Tensor?[] originals) -> ()"
    # Exact strides, so that no cache is copied and V stays a view of K.
    torch.library.define(name, schema, tags=(torch.Tag.needs_exact_strides, *tags))
    torch.library.impl(name, "default", _execute)
    torch.library.register_fake(name, lambda *arguments: None)


_define_execute("rapt::execute")
_define_execute("rapt::execute_uncaptured", torch.Tag.cudagraph_unsafe)
torch.library.define("rapt::call", f"({_PARAMETERS}) -> ()")
torch.library.impl("rapt::call", "CompositeImplicitAutograd", _lower)
