"""An import hook that gives other libraries' names to the modules in `rapt.compat`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import walk_packages
from types import ModuleType

from rapt._cli.installed_flashinfer import InstalledFlashInfer

DOORS = {
    "flashinfer": "rapt.compat.flashinfer",
    "flash_mla": "rapt.compat.flash_mla",
    "flash_attn_interface": "rapt.compat.flash_attn",
}


def _stand_in(name: str) -> str | None:
    library, dot, submodule = name.partition(".")
    door = DOORS[library]
    if not dot or name == "flash_mla.flash_mla_interface":
        return door
    submodules = walk_packages(vars(import_module(door)).get("__path__", []), f"{door}.")
    return f"{door}.{submodule}" if f"{door}.{submodule}" in (module.name for module in submodules) else None


class DoorImporter(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._installed = InstalledFlashInfer(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        library = name.partition(".")[0]
        if library not in DOORS:
            return None
        if stand_in := _stand_in(name):
            return ModuleSpec(name, self, origin=stand_in)
        if library == "flashinfer" and (spec := self._installed.find_spec(name)):
            if sys.modules.pop(name, None):  # it came in with its package just now, and must not run twice
                return ModuleSpec(name, self)
            return spec
        raise ModuleNotFoundError(f"Rapt stands in for {library} here, and does not provide {name}", name=name)

    def exec_module(self, module: ModuleType) -> None:
        # An import yields what it finds in sys.modules afterwards: the door itself, with its own name and spec.
        assert module.__spec__
        name, stand_in = module.__name__, module.__spec__.origin
        if stand_in is None:
            sys.modules[name] = self._installed.modules[name]
            return
        door = sys.modules[name] = import_module(stand_in)
        if name == "flashinfer":
            self._installed.add_names_to(door)
        vars(door).setdefault("__path__", [])  # or Python would not ask for its submodules
