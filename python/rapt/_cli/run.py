"""Run a Python script or module with Rapt in the place of FlashInfer, FlashMLA and FlashAttention-3."""

import os
import runpy
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from rapt._cli.doors import DoorImporter
from rapt._cli.usage import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as with python -m")
    parser.add_argument("program", metavar="PROGRAM", help="a script, or a module's name")
    parser.add_argument("args", nargs=REMAINDER, help="passed on as they are").required = False


def execute(args: Namespace) -> int:
    sys.argv = args.argv[args.argv.index(args.program) :]  # argparse would drop a "--"
    sys.meta_path.insert(0, DoorImporter())
    (_run_module if args.is_module else _run_script)(args.program)
    return 0


def _run_module(name: str) -> None:
    _search_first(os.getcwd())
    if find_spec(name.partition(".")[0]) is None:
        sys.exit(f"rapt run: no module named {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(script: str) -> None:
    path = Path(script).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot open {script}: {error.strerror}") from None
    _search_first(str(path.resolve().parent))
    # runpy would make __file__ equal to sys.argv[0], and take __main__ away before threads and exit handlers end.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(main))


def _search_first(directory: str) -> None:
    """Replaces the entry that Python put on the path for `rapt` itself. With a safe path there is none."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = directory
