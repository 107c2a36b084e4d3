"""What an installed FlashInfer has besides attention, for `rapt run`."""

import sys
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_ATTENTION = ("batch_invariant", "cascade", "cudnn", "decode", "mla", "pod", "prefill", "qsa", "sparse", "xqa")
# The door has part of each.
_SHARED = ("", ".jit", ".page", ".profiler", ".quantization", ".rope", ".testing", ".testing.utils")


def _is_attention(name: str) -> bool:
    first = name.removeprefix("flashinfer.").partition(".")[0]
    return first in _ATTENTION or "attention" in first or "fmha" in first


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "flashinfer"}


class InstalledFlashInfer:
    """Imported only once a program asks for such a part. Its attention must never run in Rapt's place."""

    def __init__(self, doors: MetaPathFinder) -> None:
        self._doors = doors

    @cached_property
    def modules(self) -> dict[str, ModuleType]:
        """It imports its own parts by their full names, so the door steps aside meanwhile."""
        if PathFinder.find_spec("flashinfer") is None:
            return {}
        door_modules, finders = _take_modules(), sys.meta_path
        sys.meta_path = [finder for finder in finders if finder is not self._doors]
        try:
            import_module("flashinfer")
        finally:
            sys.meta_path.insert(0, self._doors)
            installed = _take_modules()
            sys.modules.update(door_modules)
        for name, module in installed.items():
            if not _is_attention(name) and name.removeprefix("flashinfer") not in _SHARED:
                sys.modules[name] = module
        return installed

    def find_spec(self, name: str) -> ModuleSpec | None:
        if _is_attention(name):
            return None
        parent = name.rpartition(".")[0]
        return PathFinder.find_spec(name, getattr(self.modules.get(parent) or sys.modules[parent], "__path__", []))

    def add_names_to(self, door: ModuleType) -> None:
        for path in _SHARED:
            names = vars(import_module(door.__name__ + path))
            names["__getattr__"] = partial(self._attribute, f"flashinfer{path}", names["__getattr__"])

    def _attribute(self, module: str, refuse: Callable[[str], object], name: str) -> object:
        is_probe = name.startswith("__") and name != "__version__"
        if is_probe or _is_attention(name) or module not in self.modules:
            return refuse(name)
        if not hasattr(self.modules[module], name):  # `from flashinfer import x` would look for a part of the door
            return import_module(f"{module}.{name}") if self.find_spec(f"{module}.{name}") else refuse(name)
        value = getattr(self.modules[module], name)
        return refuse(name) if _is_attention(getattr(value, "__module__", None) or "") else value
