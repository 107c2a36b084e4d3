"""Tuning tables, written as a person would write them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import rapt
from cases import Case, Problem
from rapt import _core

NEVER = {"kernel": "cpu", "split": "never"}
LONG = Case(q_lengths=(1,), key_lengths=(6000,), kv_heads=1)  # which every device splits by default


def survey(problem: Problem, **changes) -> _core.Survey:
    return _core.survey(lambda: problem.attention(**changes))


def entry_for(problem: Problem, choice: dict, **changes) -> dict:
    return json.loads(str(survey(problem, **changes).bucket)) | {"choice": choice}


def write_table(path: Path, *entries: dict) -> Path:
    path.write_text(json.dumps({"format_version": 1, "entries": entries}, indent=2))
    return path


def entries_of(path: Path) -> list[dict]:
    return json.loads(Path(path).read_text(encoding="utf-8"))["entries"]


def tuned_to(description: str) -> str | None:
    return description.partition("; tuned to ")[2].partition(";")[0] or None


def start_python(code: str, *args, **variables) -> subprocess.Popen:
    """A new process, which can import these helpers."""
    path = os.pathsep.join(map(str, [Path(rapt.__file__).parents[1], Path(__file__).parent]))
    environment = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-B", "-c", code, *map(str, args)], env=environment, text=True, **pipes)
