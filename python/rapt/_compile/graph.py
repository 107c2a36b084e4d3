"""What a graph from dynamo does with its inputs, which are named by their positions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node, map_arg

_NAME, _INTEGERS, _WRITTEN, _OWNERS = 0, 2, 5, 7  # among the arguments of `rapt::call`

_IN_PLACE = re.compile("(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift))(__)?")


class PlanNumber(NamedTuple):
    position: int | None  # of the input that it is
    constant: int  # if it is none

    def of(self, inputs: Sequence[Any]) -> int:
        number = self.constant if self.position is None else inputs[self.position]
        return number if isinstance(number, int) else int(number.node.hint)  # an example's, without a guard


class Graph:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.inputs: list[Node] = list(module.graph.find_nodes(op="placeholder"))
        parts = [part for part in module.modules() if isinstance(part, GraphModule)]
        self._operations = [node for part in parts for node in part.graph.nodes if node.op.startswith("call_")]
        self._calls: list[Any] = [node for node in self._operations if _is_rapts(node)]

    def written_inputs(self) -> list[int]:
        """Those that share a storage with anything that the graph may write."""
        return self._inputs_sharing_storage(map(_may_write, self._operations))

    def inputs_written_by_rapt(self) -> list[int]:
        return self._inputs_sharing_storage(map(_may_write, self._calls))

    def runs(self) -> Iterator[tuple[Node, PlanNumber]]:
        values = map(value_of, self.inputs)
        sizes = {str(value): i for i, value in enumerate(values) if isinstance(value, torch.SymInt)}
        for call in self._calls:
            if call.args[_NAME] == "run":
                number = value_of(call.args[_INTEGERS][0])
                yield call, PlanNumber(sizes[str(number)], 0) if str(number) in sizes else PlanNumber(None, int(number))

    def outputs(self) -> list[object]:
        results: Any = self.module.graph.output_node().args[0]
        return [value_of(result) for result in results]

    def add_owners(self, call: Node, owners: Sequence[int | None]) -> None:
        """Makes a run read the inputs that begin with its plan's page ids and mask."""
        call.args = (*call.args[:_OWNERS], *(None if i is None else self.inputs[i] for i in owners))

    def slice_input(self, part: int, whole: int) -> None:
        """Takes input `part` as a leading slice of input `whole`."""
        graph = self.module.graph
        view, users = self.inputs[whole], list(self.inputs[part].users)
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            for axis in range(value_of(view).ndim):
                size = graph.call_method("size", (self.inputs[part], axis))
                view = graph.call_method("narrow", (view, axis, 0, size))
        view.meta["example_value"] = value_of(self.inputs[part])
        for user in users:
            user.replace_input_with(self.inputs[part], view)

    def _inputs_sharing_storage(self, arguments: Iterable[Any]) -> list[int]:
        storages: set[object] = set()
        map_arg(list(arguments), lambda node: storages.add(_storage_of(node)))
        storages.discard(None)
        return [i for i, node in enumerate(self.inputs) if _storage_of(node) in storages]


def value_of(node: object) -> Any:
    """The fake value that dynamo found for a node."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _storage_of(node: Node) -> object:
    value = value_of(node)
    return value.untyped_storage() if isinstance(value, Tensor) and value.layout == torch.strided else None


def _is_rapts(node: Node) -> bool:
    return node.target in (torch.ops.rapt.call, torch.ops.rapt.call.default)


def _may_write(node: Node) -> Any:
    """The arguments that an operation may write. Versions would not tell, since many writes leave them alone."""
    target, everything = node.target, (node.args, node.kwargs)
    if _is_rapts(node):
        return node.args[_WRITTEN]
    if isinstance(target, HigherOrderOperator):  # a subgraph speaks for itself, and a Triton kernel does not
        return () if any(source.op == "get_attr" for source in node.all_input_nodes) else everything
    if isinstance(target, OpOverloadPacket):
        overloads = [getattr(target, name) for name in target.overloads()]
        return [_written_by_schema(node, overload) for overload in overloads]
    if isinstance(target, OpOverload):
        return _written_by_schema(node, target)
    module = (getattr(target, "__module__", None) or "torch").split(".")[0]
    if module not in ("torch", "_operator", "builtins", "math"):  # from `allow_in_graph`
        return everything
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    has_underscore = name.endswith("_") and not name.endswith("__") and module != "_operator"
    if has_underscore or _IN_PLACE.fullmatch(name) or node.kwargs.get("inplace"):
        return node.args[0] if node.args else everything
    return node.kwargs.get("out")


def _written_by_schema(node: Node, operator: OpOverload) -> list[Any]:
    parameters = operator._schema.arguments
    given = dict(zip((one.name for one in parameters if not one.kwarg_only), node.args, strict=False)) | node.kwargs
    return [given.get(one.name) for one in parameters if one.alias_info is not None and one.alias_info.is_write]
