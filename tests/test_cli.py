import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import rapt
import rapt.compat.flashinfer
from rapt import _core
from rapt._cli import main
from rapt._cli.doors import DOORS, DoorImporter

REPORT_SURROUNDINGS = """
import json, sys
import __main__
import flashinfer
print(json.dumps({
    "flashinfer": flashinfer.__name__,
    "argv": sys.argv,
    "path": sys.path,
    "names": [__name__, __file__, __package__],
    "is_main": vars(__main__) is globals(),
}))
sys.exit(7)
"""


def python(*args, cwd):
    path = os.pathsep.join([str(cwd / "installed"), str(Path(rapt.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": path}
    result = subprocess.run([sys.executable, *args], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 7, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def installed(tmp_path):
    """A folder that holds another flashinfer, with sampling, and with attention that Rapt lacks."""
    package = tmp_path / "installed" / "flashinfer"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from .pod import Fused\nfrom .sampling import sample\n__version__ = '0.7.8'")
    (package / "pod.py").write_text("class Fused: pass")
    (package / "jit.py").write_text("def build(): return 7")
    (package / "sampling.py").write_text("from flashinfer.jit import build\ndef sample(): return build()")
    (package / "comm.py").write_text("from .jit import build")  # which the package does not import
    return package.parent


@pytest.fixture
def interpreter(monkeypatch):
    """Undoes what `rapt run` does to this process."""
    for name in ("argv", "path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def take_libraries():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in DOORS}

    for name, module in list(sys.modules.items()):
        if name.startswith("rapt.compat.flashinfer") and "__getattr__" in vars(module):
            monkeypatch.setattr(module, "__getattr__", module.__getattr__)
    before = take_libraries()
    yield
    take_libraries()
    sys.modules.update(before)


@pytest.fixture
def doors(interpreter, installed):
    sys.path.insert(0, str(installed))
    sys.meta_path.insert(0, DoorImporter())


@pytest.mark.parametrize("program", [["tools/report.py"], ["-m", "tools.report"]], ids=["script", "module"])
def test_run_differs_from_python_only_in_flashinfer(tmp_path, installed, program):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "report.py").write_text(REPORT_SURROUNDINGS)
    command = [*program, "--", "-m", "--help", "two words", program[-1]]
    plain = python(*command, cwd=tmp_path)
    assert plain["flashinfer"] == "flashinfer"
    assert python("-m", "rapt", "run", *command, cwd=tmp_path) == plain | {"flashinfer": "rapt.compat.flashinfer"}


def test_run_succeeds_with_the_script_and_lets_its_exceptions_through(interpreter, tmp_path):
    script = tmp_path / "divide.py"
    script.write_text("import sys; 1 / int(sys.argv[1])")
    assert main(["run", str(script), "1"]) == 0
    with pytest.raises(ZeroDivisionError):
        main(["run", str(script), "0"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "rapt run: the following arguments are required: PROGRAM\n"),
        (["absent.py"], "rapt run: cannot open absent.py: No such file or directory\n"),
    ],
)
def test_run_refuses_a_missing_script(interpreter, capsys, args, message):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["run", *args])
    assert capsys.readouterr().err == message


def test_run_refuses_a_missing_module(interpreter):
    with pytest.raises(SystemExit, match=r"no module named absent\.tool"):
        main(["run", "-m", "absent.tool"])


@pytest.mark.parametrize("name", ["flashinfer", "flashinfer.decode", "flashinfer.testing.utils", "flash_mla"])
def test_an_import_yields_the_door_itself(doors, name):
    module = import_module(name)
    assert module is import_module(f"rapt.compat.{name}")
    assert module.__name__ == module.__spec__.name == f"rapt.compat.{name}"


@pytest.mark.parametrize("name", ["pod", "absent"])
def test_attention_that_the_door_lacks_is_named(doors, name):
    with pytest.raises(ImportError, match=rf"Rapt .* does not provide flashinfer\.{name}"):
        import_module(f"flashinfer.{name}")
    with pytest.raises(AttributeError, match=r"does not have flashinfer\.Fused"):
        import_module("flashinfer").Fused()


def test_the_rest_of_an_installed_flashinfer_works(doors):
    door = import_module("flashinfer")
    assert "flashinfer.sampling" not in sys.modules
    assert import_module("flashinfer.sampling").sample is door.sample
    assert door.sample() == door.jit.build() == door.comm.build() == 7
    assert door.__version__ == "0.7.8"
    assert door.jit.__name__ == "rapt.compat.flashinfer.jit"


def test_info_shows_the_version_and_the_back_ends(capsys):
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    for fact in [rapt.__version__, _core.cpu_description(), *(_core.cuda_kernels() or ["built without CUDA"])]:
        assert fact in shown
