"""Flags that several commands have: the device, the timing, and files to write."""

import os
from argparse import ArgumentParser
from pathlib import Path

import torch

from rapt import _core
from rapt._cli.usage import UsageError
from rapt._files import check_writable

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_device(parser: ArgumentParser) -> None:
    text = "default: cuda if there is a GPU and this build has kernels"
    parser.add_argument("--device", choices=("cuda", "cpu"), help=text)


def add_back_to_back(parser: ArgumentParser) -> None:
    text = "on a GPU, time calls that follow each other directly, not what a call adds to a model's layer"
    parser.add_argument("--back-to-back", action="store_true", help=text)


def choose_device(name: str | None) -> torch.device:
    has_gpu = torch.cuda.is_available() and _core.cuda_kernels()
    if name == "cuda" and not has_gpu:
        raise UsageError("--device cuda needs a GPU and a build with CUDA kernels; see `rapt info`")
    return torch.device(name or ("cuda" if has_gpu else "cpu"))


def check_outputs(data: Path | None, plot: Path | None) -> None:
    """Comes before the work, so that none is wasted."""
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"--plot: {plot} does not end in one of {', '.join(PLOT_SUFFIXES)}")
    if data and plot and os.path.realpath(data) == os.path.realpath(plot):
        raise UsageError(f"--plot: {plot} is the other output too")
    for path in filter(None, (data, plot)):
        try:
            check_writable(path)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
