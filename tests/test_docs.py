"""The examples in the docs run, and do what they say."""

import re
from pathlib import Path

import torch

from reference import assert_rows_close, attend
from traces import counted, read_slices


def run_first_example(page: str, device: str) -> dict:
    text, names = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8"), {}
    with torch.device(device):
        exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    return names


def test_api_example(device):
    names = run_first_example("api.md", device)
    out = torch.cat([names["prefill"], names["decode"]])
    for rows in ([*range(20), 23], [20, 21, 22, 24]):
        want, _ = attend(*(names[name][rows] for name in "qkv"), causal=True)
        assert_rows_close(out[rows], want, torch.bfloat16)


def test_tracing_example(device, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_first_example("tracing.md", device)
    assert counted(read_slices(Path("attention.perfetto-trace")))["prefill"] > 0
