"""From one of SGLang's forward batches to Rapt's batches. No value on the GPU is read here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_exec
from torch import Tensor
from torch.nn.functional import pad

import rapt
from rapt._serving import Batch


def is_invariant() -> bool:
    return bool(get_exec().deterministic.enable_deterministic_inference)


class Sight(NamedTuple):
    """Which keys a layer sees, and in which pool."""

    causal: bool
    window: int
    chunk: int
    is_cross: bool
    in_window_pool: bool

    def first_key(self, positions: Tensor) -> Tensor:
        first = positions // self.chunk * self.chunk if self.chunk else torch.zeros_like(positions)
        return first.maximum(positions - self.window) if self.window >= 0 else first

    @property
    def is_local(self) -> bool:
        return self.window >= 0 or self.chunk > 0


@dataclass(frozen=True)
class Slots:
    """SGLang's table of each request's slots. A page's id is its first slot."""

    table: Tensor
    page_size: int
    to_window_pool: Callable[[Tensor], Tensor]
    keeps_positions: bool  # a request's first keys may not be left out


def _offsets(lengths: Tensor) -> Tensor:
    return pad(lengths.cumsum(0), (1, 0))


class Step:
    """Holds SGLang's tensors, and launches nothing before the first layer asks. So all runs on the layers' stream.

    `tokens` is the number of queries if all requests have as many. `ahead` counts the keys beyond `seq_lens`.
    """

    def __init__(self, batch: Any, slots: Slots, is_eager: bool, tokens: int | None = None, ahead: int = 0) -> None:
        self.requests = batch.batch_size
        self.rows, self.seq_lens = batch.req_pool_indices[: self.requests], batch.seq_lens[: self.requests]
        self.spans: tuple[Tensor, Tensor] | None = None
        self._slots, self._tokens, self._ahead = slots, tokens, ahead
        self._encoder_lens, self._extend_lens = batch.encoder_lens, batch.extend_seq_lens
        self._max_q_len = tokens or max(batch.extend_seq_lens_cpu, default=0)
        self._max_kv_len = 0
        if is_eager and batch.seq_lens_cpu is not None and batch.encoder_lens is None and self.requests:
            self._max_kv_len = int(batch.seq_lens_cpu.max()) + ahead
        self.is_eager_prompt = is_eager and batch.forward_mode.is_extend_without_speculative()
        self.has_prefix = not self.is_eager_prompt or any(batch.extend_prefix_lens_cpu)
        self._made: dict[object, Any] = {}

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @cached_property
    def queries(self) -> Tensor | rapt.Uniform:
        if self._tokens:
            return rapt.Uniform(self.requests, self._tokens)
        return _offsets(self._extend_lens[: self.requests])

    @cached_property
    def _lengths(self) -> Tensor:
        lengths: Tensor = self.seq_lens + self._ahead if self._ahead else self.seq_lens
        return lengths if self._encoder_lens is None else lengths + self._encoder_lens[: self.requests]

    def over_cache(self, sight: Sight, has_fresh_keys: bool) -> Batch:
        options: dict[str, Any] = {"max_q_len": self._max_q_len, "max_kv_len": self._max_kv_len}
        lengths = self._lengths
        if sight.is_cross:
            lengths = self._encoder_lens[: self.requests]
        elif self._encoder_lens is not None:  # a row has the encoder's slots first
            options["first_keys"] = self._encoder_lens[: self.requests]
        if has_fresh_keys:
            lengths, options["fresh"] = lengths - self._extend_lens[: self.requests], self.queries
        return Batch(self.queries, self.pages(sight, lengths)[0], options, self.spans)

    def over_rows(self, offsets: Tensor, max_kv_len: int, causal: bool) -> Batch:
        options = {"max_q_len": self._max_q_len, "max_kv_len": max_kv_len, "causal": causal}
        return Batch(self.queries, rapt.Ragged(offsets), options, self.spans)

    def over_own_rows(self, causal: bool) -> Batch:
        assert isinstance(self.queries, Tensor)
        return self.over_rows(self.queries, self._max_q_len, causal)

    def over_whole_rows(self) -> Batch:
        return self.over_rows(_offsets(self.seq_lens), self._max_kv_len, causal=True)

    def pages(self, sight: Sight, lengths: Tensor) -> tuple[rapt.BlockTable, Tensor | int]:
        """And how many of each request's first keys they leave out."""
        slots, size = self._slots, self._slots.page_size
        if not sight.in_window_pool:
            return rapt.BlockTable(slots.table[:, ::size], lengths, size, self.rows), 0
        if self._tokens is None or slots.keeps_positions or not sight.is_local:
            table = slots.table[:, : self._max_kv_len or None : size][self.rows]
            return rapt.BlockTable(slots.to_window_pool(table), lengths, size), 0
        # In a graph, a whole row would be as long as the longest context.
        unit = math.lcm(size, sight.chunk or 1)
        skipped = sight.first_key((lengths - self._tokens).clamp(min=0)) // unit * unit
        width = max(sight.window, sight.chunk) + self._tokens + unit
        columns = skipped[:, None] + torch.arange(0, width, size, device=lengths.device)
        table = slots.table[self.rows[:, None], columns.clamp(max=slots.table.shape[1] - 1)]
        return rapt.BlockTable(slots.to_window_pool(table), lengths - skipped, size), skipped
