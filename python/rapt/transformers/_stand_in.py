"""An object that works as a tensor, whose entries are computed only if something reads them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class TensorStandIn:
    """No subclass of `Tensor`, so that the compiler sees an ordinary object while nothing reads the entries."""

    def as_tensor(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return function(*_tensors(args), **{name: _tensors(value) for name, value in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.as_tensor(), name)


def _tensors(value: Any) -> Any:
    if isinstance(value, TensorStandIn):
        return value.as_tensor()
    return type(value)([_tensors(each) for each in value]) if type(value) in (list, tuple) else value


def _forward(name: str) -> None:
    def operator(self: TensorStandIn, *operands: Any) -> Any:
        return getattr(self.as_tensor(), name)(*_tensors(operands))

    setattr(TensorStandIn, name, operator)


# Python looks operators up on the class, never through `__getattr__`.
for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor"):
    for _form in ("", "r", "i"):
        _forward(f"__{_form}{_name}__")
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "bool", "len", "iter", "setitem"):
    _forward(f"__{_name}__")
