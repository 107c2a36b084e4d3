"""A step around the backend of each `torch.compile` that meets Rapt. It looks after inputs that share memory.

Where a written input shares its storage with another, torch compiles the first call's offsets into the graph and never
checks them. Nor does it know that a plan reads its page ids and mask. So the backend is shown inputs that share
nothing, and a run reads those of them that hold its plan's tensors. Each call checks that this describes its inputs,
and otherwise runs the graph as traced, which is slower but always right.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import symbolic_convert
from torch._guards import TracingContext
from torch.fx import GraphModule

from rapt._autograd import refuse_gradients
from rapt._compile.graph import Graph, PlanNumber, value_of
from rapt._compile.overlap import begins_with, is_leading_slice, may_overlap, overlaps_written, place_of
from rapt._plan_numbers import find_plan

_Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


def wrap_backend() -> None:
    """Does nothing unless dynamo is tracing."""
    trace = _dynamos_trace()
    if trace is not None and not isinstance(trace.compiler_fn, _Wrapped):
        trace.compiler_fn = _Wrapped(trace.compiler_fn)


def refuse_traced_gradients(sources: list[Tensor], written: list[Tensor]) -> None:
    """Of a base that dynamo knows only through views, marks just those: it expects later ones to be as they came."""
    trace, unmarked = _dynamos_trace(), [t._base for t in written if t._base is not None and not t._base.requires_grad]
    refuse_gradients(sources, [], written)
    if trace is not None:
        inputs = [value_of(node) for node in trace.root_tracer.graph.find_nodes(op="placeholder")]
        for base in unmarked:
            views = [value for value in inputs if isinstance(value, Tensor) and value._base is base]
            # Reading a view's `grad_fn` makes it keep one.
            if views and all(view.grad_fn for view in views) and not any(value is base for value in inputs):
                base.detach_()


def _dynamos_trace() -> Any:
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return None if translator is None else translator.output


class _Wrapped:
    def __init__(self, backend: _Backend) -> None:
        self._backend = backend
        self.__name__ = getattr(backend, "__name__", type(backend).__name__)

    def __call__(self, module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
        if torch.compiler.is_exporting():
            return self._backend(module, examples)
        return _CheckedGraph(self._backend, Graph(module), examples).run


class _CheckedGraph:
    def __init__(self, backend: _Backend, graph: Graph, examples: list[Any]) -> None:
        self._as_traced = GraphModule(graph.module, copy.deepcopy(graph.module.graph))
        self._tensors = [i for i, example in enumerate(examples) if _is_plain(example)]
        self._written = set(graph.written_inputs()) & set(self._tensors)
        self._slices = self._slice_inputs(graph, examples)
        self._tensors = [i for i in self._tensors if i not in self._slices]
        self._owners = self._show_owners(graph, examples)
        # Torch would copy an input that a call writes and that takes part in autograd, so `run` marks them instead.
        self._marked_inputs = [i for i in self._written if _requires_grad(value_of(graph.inputs[i]))]
        if not torch.is_grad_enabled() or set(self._marked_inputs).isdisjoint(graph.inputs_written_by_rapt()):
            self._marked_inputs = []
        self._marked_outputs = [_requires_grad(output) for output in graph.outputs()]
        graph.module.recompile()
        self._compiled = backend(graph.module, self._separated(examples))

    def run(self, *inputs: Any) -> Any:
        if not self._describes(inputs):
            warnings.warn(
                "a function that calls Rapt runs uncompiled: it writes an input that overlaps another, or a plan's "
                "page ids or mask, in a way that it was not compiled for. Take such views inside the function",
                RuntimeWarning,
                stacklevel=1,
            )
            return self._as_traced(*inputs)
        outputs = self._compiled(*inputs)
        if not self._marked_inputs:
            return outputs
        outputs = [out.detach() if marked else out for out, marked in zip(outputs, self._marked_outputs, strict=True)]
        new = [out for out, marked in zip(outputs, self._marked_outputs, strict=True) if marked]
        refuse_gradients(list(filter(_requires_grad, inputs)), new, [inputs[i] for i in self._marked_inputs])
        return outputs

    def _describes(self, inputs: Sequence[Any]) -> bool:
        plans = [(find_plan(number.of(inputs)), owners) for number, owners in self._owners.items()]
        for plan, _ in plans:
            plan.is_compiled = True
            if plan.is_reusable:
                plan.note_use()
        if not self._written:
            return True
        groups = self._by_storage(inputs)
        for plan, owners in plans:
            for kept, owner in zip(plan.native.kept_tensors(), owners, strict=True):
                if kept is not None and not (
                    begins_with(inputs[owner], kept) if owner is not None else not self._writers(kept, groups, inputs)
                ):
                    return False
        for group in groups.values():
            if len(group) > 1 and not self._written.isdisjoint(group):
                origin = inputs[group[0]].data_ptr()  # so that all layers look alike
                places = tuple([place_of(inputs[i], origin) for i in group])
                if overlaps_written(places, tuple([i in self._written for i in group])):
                    return False
        return all(is_leading_slice(inputs[part], inputs[whole]) for part, whole in self._slices.items())

    def _by_storage(self, inputs: Sequence[Any]) -> dict[int, list[int]]:
        groups = defaultdict(list)
        for i in self._tensors:
            groups[inputs[i].untyped_storage().data_ptr()].append(i)
        return groups

    def _writers(self, kept: Tensor, groups: dict[int, list[int]], inputs: Sequence[Any]) -> list[int]:
        """The written inputs that overlap a tensor of a plan."""
        group = groups.get(kept.untyped_storage().data_ptr(), ())
        return [i for i in group if i in self._written and may_overlap(place_of(inputs[i]), place_of(kept))]

    def _slice_inputs(self, graph: Graph, examples: list[Any]) -> dict[int, int]:
        """Makes the graph slice an input out of one that holds it, as MLA's K holds V. Returns {part: whole}."""
        slices: dict[int, int] = {}
        for group in self._by_storage(examples).values():
            wholes: list[int] = []
            for i in sorted(self._written.intersection(group), key=lambda i: -examples[i].numel()):
                whole = next((j for j in wholes if is_leading_slice(examples[i], examples[j])), None)
                if whole is None:
                    wholes.append(i)
                else:
                    slices[i] = whole
                    graph.slice_input(i, whole)
        return slices

    def _show_owners(self, graph: Graph, examples: list[Any]) -> dict[PlanNumber, list[int | None]]:
        """For each plan's number, the written inputs that begin with its page ids and with its mask."""
        owners: dict[PlanNumber, list[int | None]] = {}
        groups, runs = self._by_storage(examples), list(graph.runs())
        in_subgraphs = {number for call, number in runs if call.graph is not graph.module.graph}
        for call, number in runs:
            owners[number] = [None, None]
            for side, kept in enumerate(find_plan(number.of(examples)).native.kept_tensors()):
                if kept is not None and number not in in_subgraphs:
                    writers = self._writers(kept, groups, examples)
                    owners[number][side] = next((i for i in writers if begins_with(examples[i], kept)), None)
            if owners[number] != [None, None]:
                graph.add_owners(call, owners[number])
        return owners

    def _separated(self, examples: list[Any]) -> list[Any]:
        """The examples, with a storage of its own for each that is written and shares one."""
        shown = list(examples)
        shared = [i for group in self._by_storage(examples).values() if len(group) > 1 for i in group]
        for i in self._written.intersection([*shared, *self._slices]):
            shown[i] = _alias_of(examples[i])
        if self._marked_inputs:
            shown = [example.detach() if _requires_grad(example) else example for example in shown]
        dynamic_sizes = TracingContext.get().tensor_to_context
        for example, stand_in in zip(examples, shown, strict=True):
            if stand_in is not example and example in dynamic_sizes:
                dynamic_sizes[stand_in] = dynamic_sizes[example]
        return shown


def _is_plain(value: object) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided  # type: ignore[attr-defined]


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _alias_of(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()[:]  # another storage over the same memory
    alias = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.requires_grad and not tensor.is_leaf:
        with torch.enable_grad():
            refuse_gradients([tensor], [alias], [])  # any history will do: it is never run
    return alias.requires_grad_(tensor.requires_grad)
