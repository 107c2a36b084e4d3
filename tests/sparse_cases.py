"""Draws sparse problems on the CPU, and knows their right results.

Lists have repeats, -1 anywhere and empty rows, and wild entries past their lengths. A key that no query sees is NaN.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import rapt
from cases import E4M3, WILD_ID, is_poisoned, offsets_of, poisoned, without_defaults
from records import FORMATS, Records
from reference import assert_lse_close, assert_rows_close, attend, bits_of


@dataclasses.dataclass(frozen=True, repr=False)
class SparseCase:
    q_lengths: Sequence[int] = (1, 5, 0, 2)
    key_lengths: Sequence[int] = (300, 170, 9, 40)
    key_form: str = "table"  # or "page list", "ragged" or "pool"
    page_size: int = 16
    kv_heads: int = 1
    group: int = 8
    dim: int = 128
    v_dim: int | None = None  # then V is in K
    has_tail: bool = False
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    kv_format: str | None = None
    q_magnitude: float = 1.0
    seed: int = 0

    entries: int = 150
    block_size: int = 1
    lists_per_head: bool = False
    gaps: float = 0.2  # the share of -1
    has_lengths: bool = False
    skips_invalid: bool = False
    index_dtype: torch.dtype = torch.int32
    second_entries: int | None = None
    second_page_size: int = 2

    causal: bool = False
    window_left: int = -1
    scale: float | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    has_scales: bool = False
    has_statistics: bool = False

    def but(self, **changes) -> "SparseCase":
        return dataclasses.replace(self, **changes)

    def packed(self, name: str) -> "SparseCase":
        dim = FORMATS[name].dim
        return self.but(kv_format=name, dim=dim, v_dim=512, kv_heads=1, has_tail=self.has_tail and dim > 512)

    def __repr__(self) -> str:
        return without_defaults(self)


MLA = SparseCase(dim=576, v_dim=512, group=16)


class SparseResult(NamedTuple):
    out: Tensor
    lse: Tensor
    max_logits: Tensor | None


def moved(value, device: str):
    """With its strides. Views of one tensor that go together must be taken anew."""
    if dataclasses.is_dataclass(value):
        return type(value)(*(moved(getattr(value, field.name), device) for field in dataclasses.fields(value)))
    if not isinstance(value, Tensor):
        return value
    memory = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).to(device, copy=True)
    empty = torch.empty(0, dtype=value.dtype, device=device)
    return empty.set_(memory.untyped_storage(), value.storage_offset(), value.shape, value.stride())


class _Cache:
    def __init__(self, case: SparseCase, pages: int, page_size: int, random: torch.Generator) -> None:
        self._case, self.page_size, self.slots = case, page_size, pages * page_size
        self.is_seen = torch.zeros(self.slots, case.kv_heads, dtype=torch.bool)
        if case.kv_format:
            self._records = Records.drawn(case.kv_format, self.slots, random)
            self.k = self._records.values()[:, None]
        else:
            self._sides = torch.randn(2, self.slots, case.kv_heads, case.dim, generator=random).to(
                case.kv_dtype or case.dtype
            )
            self.k = self._sides[0].double()
        self.v = self.k[..., : case.v_dim] if case.v_dim else self._sides[1].double()

    def stored(self, device: str) -> tuple[Tensor, Tensor | None]:
        case = self._case
        if case.kv_format:
            records = self._records.laid_out(case.kv_format, self.page_size, ~self.is_seen[:, 0], 16 * (case.seed % 3))
            return moved(records, device), None
        bits_of(self._sides)[:, ~self.is_seen] = -1
        k, v = moved(self._sides, device).unflatten(1, (-1, self.page_size))
        return k, k[..., : case.v_dim] if case.v_dim else v


class SparseProblem:
    """The public attributes are the arguments for Rapt, and a test may spoil them."""

    def __init__(self, case: SparseCase, device: str) -> None:
        self.case, self.device, self.heads = case, device, case.kv_heads * case.group
        self._random = torch.Generator().manual_seed(case.seed)
        self._requests = [request for request, count in enumerate(case.q_lengths) for _ in range(count)]
        self._q = (
            case.q_magnitude * torch.randn(len(self._requests), self.heads, case.dim, generator=self._random)
        ).to(case.dtype)
        self._score = {"scale": case.scale, "soft_cap": case.soft_cap}
        self._sinks = torch.randn(self.heads, generator=self._random) + 2 if case.has_sinks else None
        self._scales = {"k_scale": 0.7, "v_scale": 1.5} if case.has_scales else {"k_scale": 1.0, "v_scale": 1.0}
        self._scales["q_scale"] = 0.6 if case.dtype == E4M3 else 1.0
        self._picks = [[[] for _ in range(case.kv_heads)] for _ in self._requests]

        keys, cache = self._draw_keys()
        options = {"lists": self._draw_lists(cache, case.entries, case.key_form == "pool"), "sinks": self._sinks}
        if case.second_entries is not None:
            second = _Cache(case, 37, case.second_page_size, self._random)
            options["second_lists"] = self._draw_lists(second, case.second_entries, True)
            options["second_k"] = second.stored("cpu")[0]
        options |= {name: torch.tensor(value) for name, value in self._scales.items() if value != 1}
        self.queries, self.keys = (moved(x, device) for x in (torch.tensor(offsets_of(case.q_lengths)), keys))
        self.options = {name: moved(value, device) for name, value in options.items()} | self._score
        self.options |= {"kv_format": case.kv_format, "lse_without_sinks": case.has_statistics}
        self.q, (self.k, self.v) = moved(self._q, device), cache.stored(device)
        if case.key_form == "ragged":
            self.k, self.v = (side if side is None else side[:, 0] for side in (self.k, self.v))
        if case.has_tail:
            self.q, self.options["q_tail"] = self.q[..., :512], self.q[..., 512:]
            if not case.kv_format:
                self.k, self.options["k_tail"] = self.k[..., :512], self.k[..., 512:]
        self.visibility = {"causal": case.causal, "window_left": case.window_left}

    def _draw_keys(self) -> tuple[object, _Cache]:
        case = self.case
        page_size = 1 if case.key_form == "ragged" else case.page_size
        counts = [-(-length // page_size) for length in case.key_lengths]
        starts, lengths = torch.tensor(offsets_of(counts)), torch.tensor(case.key_lengths)
        cache = _Cache(case, sum(counts) + 2, page_size, self._random)
        ids = (
            torch.arange(sum(counts))
            if case.key_form == "ragged"
            else torch.randperm(sum(counts) + 2, generator=self._random)[2:]
        )
        self._slots = [(own[:, None] * page_size + torch.arange(page_size)).flatten() for own in ids.split(counts)]
        ids = ids.to(case.index_dtype)
        table = torch.nn.utils.rnn.pad_sequence(ids.split(counts), batch_first=True, padding_value=-5)
        forms = {
            "table": rapt.BlockTable(table, lengths, page_size),
            "page list": rapt.PageList(starts, ids, lengths, page_size),
            "ragged": rapt.Ragged(starts),
            "pool": rapt.Pool(),
        }
        return forms[case.key_form], cache

    def _draw_lists(self, cache: _Cache, entries: int, gives_slots: bool) -> rapt.KeyLists:
        case, rows = self.case, len(self._requests)
        shape = (rows + 1, case.kv_heads if case.lists_per_head else 1, entries)
        keys = torch.tensor(
            [cache.slots if gives_slots else case.key_lengths[request] for request in self._requests] + [0]
        )
        blocks = -(-keys // case.block_size)[:, None, None]
        indices = (torch.rand(shape, generator=self._random) * blocks).long()
        is_gap = (torch.rand(shape, generator=self._random) < case.gaps) | (indices >= blocks)
        if case.gaps > 0:
            is_gap[2::7] = True
            is_gap[3::7, :, : entries * 2 // 3] = True
        lengths = torch.randint(0, entries + 1, (rows + 1,), generator=self._random) if case.has_lengths else None
        is_ignored = torch.arange(entries).expand(shape) >= (entries if lengths is None else lengths[:, None, None])
        for row in range(rows):
            for head in range(case.kv_heads):
                own = (row, head if case.lists_per_head else 0)
                picked = indices[own][~is_gap[own] & ~is_ignored[own]]
                picked = (picked[:, None] * case.block_size + torch.arange(case.block_size)).flatten()
                picked = picked[picked < keys[row]]
                slots = picked if gives_slots else self._slots[self._requests[row]][self._visible(row, picked)]
                cache.is_seen[slots, head] = True
                self._picks[row][head].append((cache, slots))
        none = torch.where(indices % 2 == 0, blocks + indices, -2 - indices) if case.skips_invalid else torch.tensor(-1)
        indices = torch.where(is_ignored, WILD_ID, torch.where(is_gap, none, indices)).to(case.index_dtype)
        if case.seed % 2 == 1:
            indices = indices.transpose(0, 2).contiguous().transpose(0, 2)
        lengths = None if lengths is None else lengths.to(case.index_dtype)
        return rapt.KeyLists(
            indices if case.lists_per_head else indices[:, 0], lengths, case.block_size, case.skips_invalid
        )

    def _visible(self, row: int, keys: Tensor) -> Tensor:
        case, request = self.case, self._requests[row]
        position = row - offsets_of(case.q_lengths)[request + 1] + case.key_lengths[request]
        keys = keys[keys <= position] if case.causal else keys
        return keys[keys >= position - case.window_left] if case.window_left >= 0 else keys

    def new_result(self) -> SparseResult:
        case, shape = self.case, self._q.shape[:2]
        out = poisoned((*shape, case.v_dim or case.dim), torch.bfloat16 if case.dtype == E4M3 else case.dtype, "cpu")
        lse, maxima = (poisoned(shape[::-1], torch.float32, "cpu").t() for _ in range(2))
        return SparseResult(*(moved(part, self.device) for part in (out, lse, maxima if case.has_statistics else None)))

    def attention(self, **changes) -> SparseResult:
        result = self.new_result()
        options = self.visibility | self.options | result._asdict() | changes
        rapt.attention(self.q, self.k, self.v, self.queries, self.keys, **options)
        return result

    def plan(self, **changes) -> rapt.Plan:
        case = self.case
        shape = {
            "num_q_heads": self.heads,
            "num_kv_heads": case.kv_heads,
            "head_dim": case.dim,
            "v_head_dim": case.v_dim,
        }
        shape |= {
            "dtype": case.dtype,
            "kv_dtype": torch.uint8 if case.kv_format else case.kv_dtype,
            "device": self.device,
        }
        shape["listed_keys"] = max((case.entries + (case.second_entries or 0)) * case.block_size, 1)
        return rapt.Plan(self.queries, self.keys, **shape | self.visibility | changes)

    def run(self, plan: rapt.Plan, result: SparseResult | None = None, **changes) -> SparseResult:
        result = result or self.new_result()
        plan.run(self.q, self.k, self.v, **self.options | result._asdict() | changes)
        return result

    def _reference(self, row: int, kv_head: int) -> tuple[Tensor, Tensor, Tensor]:
        case, scales = self.case, self._scales
        heads = slice(kv_head * case.group, (kv_head + 1) * case.group)
        q = self._q[row, None, heads].double() * scales["q_scale"]
        picks = self._picks[row][kv_head]
        k = torch.cat([cache.k[slots, kv_head, None] for cache, slots in picks]) * scales["k_scale"]
        v = torch.cat([cache.v[slots, kv_head, None] for cache, slots in picks]) * scales["v_scale"]
        out, lse = attend(q, k, v, sinks=None if self._sinks is None else self._sinks[heads], **self._score)
        logits = q @ k[:, 0].T * (case.dim**-0.5 if case.scale is None else case.scale)
        logits = case.soft_cap * torch.tanh(logits / case.soft_cap) if case.soft_cap else logits
        logits = torch.nn.functional.pad(logits, (1, 0), value=-math.inf)
        return out, logits.logsumexp(dim=2) if case.has_statistics else lse, logits.amax(dim=2)

    @functools.cached_property
    def expected(self) -> SparseResult:
        parts = [self._reference(row, head) for row in range(len(self._q)) for head in range(self.case.kv_heads)]
        return SparseResult(
            *(torch.cat(part).unflatten(0, (len(self._q), -1)).flatten(1, 2) for part in zip(*parts, strict=True))
        )

    def verify(self, result: SparseResult, faulty_rows: Sequence[int] = ()) -> None:
        is_sound = torch.ones(len(self._q), dtype=torch.bool)
        is_sound[list(faulty_rows)] = False
        out, lse, maxima = (part if part is None else part.cpu() for part in result)
        assert out[~is_sound].isnan().all() and lse[~is_sound].isnan().all()
        assert not any(is_poisoned(out[row]) for row in faulty_rows)
        want = SparseResult(*(part[is_sound] for part in self.expected))

        def locate(_):
            return f"on {self.device} in {self.case}"

        assert_rows_close(out[is_sound], want.out, self.case.dtype, locate)
        assert_lse_close(lse[is_sound], want.lse, self.case.dtype, locate)
        if maxima is not None:
            # Exact but for float32, unless scores are summed in FP8 or records are rounded to bfloat16.
            is_rounded = self.case.dtype == E4M3 or self.case.kv_format in ("v32", "v32_no_rope")
            atol = 2e-2 if is_rounded else 1e-4
            torch.testing.assert_close(
                maxima[is_sound].double(), want.max_logits, rtol=1e-5, atol=atol * self.case.q_magnitude
            )
