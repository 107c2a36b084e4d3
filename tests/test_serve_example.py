import runpy
from pathlib import Path

import pytest

import rapt

SERVE = str(Path(__file__).parents[1] / "examples" / "serve.py")


def test_the_serving_example_matches_torch(capsys):
    runpy.run_path(SERVE, run_name="__main__")
    assert "Every step matches" in capsys.readouterr().out


def test_the_serving_example_notices_a_wrong_result(monkeypatch):
    run = rapt.Plan.run
    monkeypatch.setattr(rapt.Plan, "run", lambda *args: run(*args) * 1.05)
    with pytest.raises(SystemExit, match="above the tolerance"):
        runpy.run_path(SERVE, run_name="__main__")
