"""Recognises those of transformers' mask functions that Rapt computes without a mask."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils


@dataclass
class Pattern:
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    sequence_ids: Tensor | None = None  # [batch, tokens] of packed sequences


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    """The pattern that `mask_function` describes, or None if any part of it is unknown."""
    pattern = Pattern()
    return pattern if _narrow(pattern, mask_function) else None


def _narrow(pattern: Pattern, function: Callable[..., Any]) -> bool:
    if function is masking_utils.bidirectional_mask_function:
        return True
    if function is masking_utils.causal_mask_function:
        pattern.causal = True
        return True
    # The rest are closures, which only their maker's name and their cells tell apart. Dynamo shows neither.
    if torch.compiler.is_compiling() or not isinstance(function, FunctionType):
        return False
    if function.__module__ != masking_utils.__name__:
        return False
    values = (cell.cell_contents for cell in function.__closure__ or ())
    cells = dict(zip(function.__code__.co_freevars, values, strict=True))
    has_window, is_packed = pattern.window_left >= 0, pattern.sequence_ids is not None
    match function.__qualname__.partition(".")[0], cells:
        case "and_masks", {"mask_functions": parts}:
            return all(_narrow(pattern, part) for part in reversed(parts))  # packing comes last
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0 and not has_window:
            pattern.window_left = size - 1
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(reach)} if reach >= 0 and not has_window:
            pattern.window_left = pattern.window_right = reach
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if not is_packed:
            pattern.sequence_ids = ids
        case "remap_positions_for_packed_sequence", {"mask_function": inner} if is_packed:
            return _narrow(pattern, inner)  # within a sequence it only shifts all positions alike
        case _:
            return False
    return True
