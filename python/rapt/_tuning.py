"""Applying a table that `rapt tune` wrote."""

import os
import warnings

from rapt import _core
from rapt._plan_numbers import drop_spares


def load_tuning(path: str | os.PathLike[str] | None) -> None:
    """Applies a table to the calls and plans that follow, in all threads. Existing plans keep theirs.

    It replaces the previous table, or that of RAPT_TUNING; None leaves none. A table that cannot be read raises a
    ValueError, and the previous one stays. Entries for another device get a warning.
    """
    warning = _core.load_tuning("" if path is None else path)
    drop_spares()
    if warning:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
