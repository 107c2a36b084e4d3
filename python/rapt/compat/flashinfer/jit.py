"""Rapt's kernels are compiled ahead of time, so there is nothing to warm up."""

from collections.abc import Iterable

from rapt.compat.flashinfer._refusals import missing_names

__all__ = ["build_jit_specs"]
__getattr__ = missing_names(__name__)


def build_jit_specs(specs: Iterable[object], verbose: bool = False, skip_prebuilt: bool = True) -> None:
    """Does nothing."""
