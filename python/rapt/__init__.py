"""Rapt: ragged and paged attention for LLM serving."""

from rapt._attention import Plan, attention
from rapt._batch import (
    Append,
    BlockTable,
    KeyLists,
    Mask,
    Norm,
    PageList,
    Pool,
    Positions,
    Ragged,
    Rope,
    Rotary,
    Spans,
    Uniform,
)
from rapt._core import __version__, check
from rapt._faults import Fault, defer_faults, take_fault
from rapt._rotation import rotate, rotate_and_append
from rapt._state import append, merge
from rapt._trace import export_trace
from rapt._tuning import load_tuning

__all__ = [
    "Append",
    "BlockTable",
    "Fault",
    "KeyLists",
    "Mask",
    "Norm",
    "PageList",
    "Plan",
    "Pool",
    "Positions",
    "Ragged",
    "Rope",
    "Rotary",
    "Spans",
    "Uniform",
    "__version__",
    "append",
    "attention",
    "check",
    "defer_faults",
    "export_trace",
    "load_tuning",
    "merge",
    "rotate",
    "rotate_and_append",
    "take_fault",
]
