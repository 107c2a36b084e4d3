"""The shape of one benchmark, and the work that it takes at the least."""

from dataclasses import dataclass
from typing import Literal

import torch

from rapt._attention import default_out_dtype

RECORD_BYTES = 656


@dataclass(frozen=True)
class Picks:
    """Each query attends to random blocks of its request's keys, whatever its position."""

    keys: int
    block_size: int = 1
    per_kv_head: bool = False
    packed: bool = False  # into DeepSeek V3.2's records


@dataclass(frozen=True)
class Case:
    name: str
    requests: list[tuple[int, int]]  # (queries, keys) of each; the keys include the queries' own
    heads: int
    kv_heads: int
    dim: int = 128
    v_dim: int = 128
    page_size: int = 0  # 0 for ragged keys
    dtype: torch.dtype = torch.bfloat16
    fp8: torch.dtype | None = None  # the cache's type, if it is not Q's
    causal: bool = True
    window: int = -1  # a causal query sees this many keys before its own
    latent: bool = False  # V is the leading channels of K
    fresh: bool = False  # Rapt reads the queries' own keys from separate tensors; needs pages of one key
    door: Literal["v1", "v2", "flash_mla"] | None = None  # takes the place of a plan; aiter's two calls need `fresh`
    sinks: bool = False  # in Q's type; among the doors, only for "v2"
    temperature_length: int | None = None  # not for a door
    mask: Literal["all", "fresh"] | None = None  # the keys that a causal mask is spelt out for; not for a door
    picks: Picks | None = None  # needs pages, and is neither causal nor for a door

    @property
    def kv_dtype(self) -> torch.dtype:
        return torch.uint8 if self.is_packed else self.fp8 or self.dtype

    @property
    def is_packed(self) -> bool:
        return self.picks is not None and self.picks.packed

    @property
    def has_fp8_queries(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def q_lens(self) -> list[int]:
        return [queries for queries, _ in self.requests]

    @property
    def kv_lens(self) -> list[int]:
        return [keys for _, keys in self.requests]

    @property
    def is_decode(self) -> bool:
        return max(self.q_lens) == 1

    @property
    def is_masked(self) -> bool:
        """A lone query sees all keys, causal or not, and some libraries are faster when they are told so."""
        return self.causal and not self.is_decode

    @property
    def flops(self) -> int:
        """Both matrix products, over the visible (query, key) pairs only."""
        pairs = sum(self._visible_pairs(queries, keys) for queries, keys in self.requests)
        return pairs * self.heads * 2 * (self.dim + self.v_dim)

    @property
    def bytes(self) -> int:
        """Q, the output and every key that some query sees, each moved once."""
        query_bytes = self.heads * (
            self.dim * self.dtype.itemsize + self.v_dim * default_out_dtype(self.dtype).itemsize
        )
        key_bytes = self.kv_heads * (self.dim if self.latent else self.dim + self.v_dim) * self.kv_dtype.itemsize
        key_bytes = RECORD_BYTES if self.is_packed else key_bytes
        return sum(
            queries * query_bytes + self._seen_keys(queries, keys) * key_bytes for queries, keys in self.requests
        )

    def _seen_keys(self, queries: int, keys: int) -> int:
        if self.picks:
            return min(keys, queries * self.picks.keys)
        return keys if self.window < 0 else min(keys, queries + self.window)

    def _visible_pairs(self, queries: int, keys: int) -> int:
        if self.picks:
            return queries * self.picks.keys
        if not self.causal:
            return queries * keys
        reach = keys if self.window < 0 else self.window + 1
        return sum(min(position + 1, reach) for position in range(keys - queries, keys))
