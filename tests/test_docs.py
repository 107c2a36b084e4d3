"""The example in docs/api.md runs, and computes what it says."""

import re
from pathlib import Path

import torch

from reference import assert_rows_close, attend


def test_api_example(device):
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    with torch.device(device):
        exec(example, names)
    out = torch.cat([names["prefill"], names["decode"]])
    for rows in ([*range(20), 23], [20, 21, 22, 24]):
        want, _ = attend(*(names[name][rows] for name in "qkv"), causal=True)
        assert_rows_close(out[rows], want, torch.bfloat16)
