"""Turning a buffer of in-kernel events into a Perfetto trace."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from rapt import _trace
from rapt.compat.flashinfer._refusals import missing_names

__all__ = ["export_to_perfetto_trace"]
__getattr__ = missing_names(__name__)


def export_to_perfetto_trace(
    profiler_buffer: Tensor, event_names: Sequence[str], file_name: str | os.PathLike[str]
) -> None:
    """Writes a process per SM, and in it a track per group of each block. Warns if the buffer was too small."""
    if profiler_buffer.dtype != torch.uint64:
        raise ValueError(f"profiler_buffer must be torch.uint64, not {profiler_buffer.dtype}")
    _trace.export(profiler_buffer, "profiler_buffer", event_names, file_name)
