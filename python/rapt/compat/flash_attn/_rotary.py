"""The rotary embedding of `flash_attn_with_kvcache`."""

import torch
from torch import Tensor

import rapt
from rapt.compat.flash_attn._cache import Tokens


class RotaryTables:
    """Request b's first new token stands at position `starts[b]`."""

    def __init__(
        self, cos: Tensor | None, sin: Tensor | None, interleaved: bool, starts: Tensor, requests: int
    ) -> None:
        if cos is None or sin is None:
            raise ValueError("rotary_cos and rotary_sin must be given together")
        if cos.ndim != 2 or sin.shape != cos.shape:
            raise ValueError(
                f"rotary_cos and rotary_sin must both be [positions, pairs], not {cos.shape} and {sin.shape}"
            )
        if starts.shape != (requests,):
            raise ValueError(f"rotary_seqlens, or cache_seqlens, must have the shape [{requests}], not {starts.shape}")
        self._cos, self._sin, self._interleaved, self._starts = cos, sin, interleaved, starts.to(cos.device)

    def at(self, tokens: Tokens, *, advances: bool = True) -> rapt.Rotary:
        """Unless it `advances`, all of a request's tokens stand at its start."""
        positions = self._starts[tokens.owners]
        if advances:
            positions = positions + tokens.places
        positions = torch.where(tokens.is_padding, 0, positions)
        return rapt.Rotary(self._cos, self._sin, positions, self._interleaved)
