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
    attention_chunk: int = 0
    chunk_origins: Tensor | None = None  # [batch]: the position at which the first chunk begins
    block_ids: Tensor | None = None  # [batch, tokens]: those with the same one, unless negative, see each other
    block_window_left: int = -1


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    """The pattern that `mask_function` describes, or None if any part of it is unknown."""
    pattern = Pattern()
    return pattern if _narrow(pattern, mask_function) else None


def _narrow(pattern: Pattern, function: Callable[..., Any]) -> bool:
    if function is masking_utils.bidirectional_mask_function:
        return True
    if function is masking_utils.causal_mask_function:
        pattern.causal = True
        return pattern.block_ids is None
    has_window, is_packed = pattern.window_left >= 0, pattern.sequence_ids is not None
    is_regular = not (is_packed or pattern.attention_chunk or pattern.block_ids is not None)
    match _open(function):
        case "and_masks", {"mask_functions": parts}:
            return all(_narrow(pattern, part) for part in reversed(parts))  # packing comes last
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0 and not has_window:
            pattern.window_left = size - 1
            if pattern.block_ids is not None:
                pattern.block_window_left = size - 1
        case "chunked_overlay", {"chunk_size": int(size), "left_padding": origins} if size > 0 and is_regular:
            pattern.attention_chunk, pattern.chunk_origins = size, origins
        case "or_masks", {"mask_functions": (inner, other)} if is_regular and not pattern.causal:
            return _widen(pattern, inner, other)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(reach)} if (
            reach >= 0 and not has_window and pattern.block_ids is None
        ):
            pattern.window_left = pattern.window_right = reach
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if is_regular:
            pattern.sequence_ids = ids
        case "remap_positions_for_packed_sequence", {"mask_function": inner} if is_packed:
            return _narrow(pattern, inner)  # within a sequence it only shifts all positions alike
        case _:
            return False
    return True


def _widen(pattern: Pattern, inner: Callable[..., Any], other: Callable[..., Any]) -> bool:
    """A window that is there already has been laid over both."""
    maker, cells = _open(other)
    outer_window = pattern.window_left
    if maker != "blockwise_overlay" or pattern.window_right >= 0 or not _narrow(pattern, inner):
        return False
    if not pattern.causal or pattern.attention_chunk or pattern.block_ids is not None:
        return False
    pattern.block_ids, pattern.block_window_left = cells["block_sequence_ids"], outer_window
    return pattern.sequence_ids is None


def _open(function: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The maker's name and the cells of one of transformers' closures, which alone tell those apart."""
    if torch.compiler.is_compiling() or not isinstance(function, FunctionType):  # Dynamo shows neither
        return "", {}
    if function.__module__ != masking_utils.__name__:
        return "", {}
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, values, strict=True))
