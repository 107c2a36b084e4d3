"""An import hook that gives other libraries' names to the modules in `rapt.compat`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

DOORS = {
    "flashinfer": "rapt.compat.flashinfer",
    "flash_mla": "rapt.compat.flash_mla",
    "flash_attn_interface": "rapt.compat.flash_attn",
}


class DoorImporter(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        library, dot, submodule = name.partition(".")
        if library not in DOORS:
            return None
        door = DOORS[library] + dot + submodule
        if find_spec(door) is None:
            raise ModuleNotFoundError(f"Rapt stands in for {library} here, and does not provide {name}", name=name)
        return ModuleSpec(name, self, origin=door)

    def exec_module(self, module: ModuleType) -> None:
        # An import yields what it finds in sys.modules afterwards: the door itself, with its own name and spec.
        assert module.__spec__ and module.__spec__.origin
        sys.modules[module.__name__] = import_module(module.__spec__.origin)
