"""Draws whole attention problems, stores them as awkwardly as the API allows, and knows their right results.

Pages are shuffled, memory that must not be read or written holds NaN, and unused page ids are wild. The numbers depend
on the seed, sizes and types alone, so cases that differ only in how they are stored have the same result.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import rapt
from rapt._reference import row_errors
from reference import assert_lse_close, assert_rows_close, attend, bits_of

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WILD_ID = 2**31 - 1
KERNEL_NAMES = ("decode", "decode-2", "prefill", "prefill-64", "mixed", "latent", "latent-32", "striped", "general")
MLA_KERNELS = ("latent", "latent-32", "striped")
WITHOUT_INVARIANCE = ("decode", "decode-2", "mixed", "striped")
ROW_FORMS = ("indptr", "ragged", "gaps", "uniform")
PAGED_FORMS = ("page list", "last page", "full pages", "table")
KEY_FORMS = (*PAGED_FORMS, "ragged", "gaps", "uniform")
SCALE_FORMS = ("float", "element", "head", "request")
Q_SCALE_FORMS = (*SCALE_FORMS, "query head", "request and query head")


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    q_lengths: Sequence[int] = (1, 3, 1, 2)
    key_lengths: Sequence[int] = (37, 130, 1, 64)
    fresh_lengths: Sequence[int] | None = None
    kv_heads: int = 2
    group: int = 4
    dim: int = 128  # a tail included
    v_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    q_magnitudes: Sequence[float] = (1.0,)  # repeated over the heads
    positive_values: bool = False  # so that no row cancels, as some among many would with only a few channels
    seed: int = 0
    sampled_queries: int | None = None  # per request, where the reference for all would be too large

    q_form: str = "indptr"  # one of ROW_FORMS
    key_form: str = "page list"  # one of KEY_FORMS
    picks_rows: bool = False  # a table has more rows than there are requests, in another order
    fresh_form: str = "indptr"
    page_size: int = 16
    layout: str = "NHD"
    slot_axis: bool = True  # pages of one key may do without
    v_place: str = "apart"  # or "combined" with K in one tensor, or "in k"
    tail_dim: int = 0
    views: str = "contiguous"  # or "strided", or "unaligned"
    index_dtype: torch.dtype = torch.int32
    index_place: str = "device"  # or "strided", or "host"
    padding_rows: int = 2

    causal: bool = False
    causal_flags: Sequence[int] | None = None
    window_left: int = -1
    window_right: int = -1
    attention_chunk: int = 0
    spans: Sequence[Sequence[tuple[int, int]]] | None = None  # by request
    span_window_left: int = -1
    left_windows: Sequence[int] | None = None
    right_windows: Sequence[int] | None = None
    first_keys: Sequence[int] | None = None
    end_keys: Sequence[int] | None = None
    mask: str | None = None  # "bool", "bytes" or "bits"
    mask_columns: Sequence[int] | None = None
    mask_fresh_only: bool = False

    scale: float | None = None
    soft_cap: float | None = None
    sinks: torch.dtype | None = None
    alibi_slopes: torch.dtype | None = None
    steepest_slope: float = 1 / 16
    alibi_by_row: bool = False
    distance_bias: torch.dtype | None = None
    distances: int = 100
    temperature_length: int | None = None
    rope: rapt.Rope | None = None
    kv_scales: str | None = None  # one of SCALE_FORMS
    q_scales: str | None = None  # for FP8 queries: one of Q_SCALE_FORMS
    fresh_scales: bool = True  # whether fresh keys have `kv_scales` too

    @property
    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or (torch.bfloat16 if self.dtype == E4M3 else self.dtype)

    def visibility_of(self, request: int) -> dict:
        def narrower(shared: int, own: Sequence[int] | None) -> int:
            return min((bound for bound in (shared, own[request] if own else -1) if bound >= 0), default=-1)

        return {
            "causal": bool(self.causal or (self.causal_flags and self.causal_flags[request])),
            "window_left": narrower(self.window_left, self.left_windows),
            "window_right": narrower(self.window_right, self.right_windows),
        }

    def blocks_of(self, request: int) -> dict:
        spans = self.spans[request] if self.spans else ()
        return {"attention_chunk": self.attention_chunk, "spans": spans, "span_window_left": self.span_window_left}

    def but(self, **changes) -> "Case":
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        return without_defaults(self)


def without_defaults(record) -> str:
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    given = (f"{field.name}={value!r}" for field, value in values.items() if value != field.default)
    return f"{type(record).__name__}({', '.join(given)})"


def for_striped(case: Case) -> Case:
    """Without what the striped kernel cannot serve: fresh keys unlike the cache, e5m2, and e4m3 with V apart."""
    is_served = case.kv_dtype == E4M3 and case.v_place == "in k" and (case.fresh_lengths is None or case.dtype == E4M3)
    if not is_served:
        case = case.but(
            kv_dtype=None,
            **{"dtype": torch.bfloat16, "q_scales": None, "out_dtype": None} if case.dtype == E4M3 else {},
        )
    return case.but(kv_scales=case.kv_scales if case.fresh_lengths is None else None)


class Result(NamedTuple):
    out: Tensor
    lse: Tensor | None


def uneven(requests: int, longest: int, seed: int = 0) -> tuple[int, ...]:
    """Lengths as in serving: most are short, some are empty, and a few are long."""
    draws = torch.rand(requests, generator=torch.Generator().manual_seed(seed))
    return tuple((draws**4 * (longest + 1)).long().tolist())


def over(table: dict, names: str = "case"):
    """Parametrises a test by a table whose keys are the ids."""
    return pytest.mark.parametrize(names, table.values(), ids=table.keys())


def poisoned(shape: Sequence[int], dtype: torch.dtype, device: str | torch.device) -> Tensor:
    """All bits set: NaN in every float type, and not the NaN that arithmetic makes."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    bits_of(tensor).fill_(-1)
    return tensor


def is_poisoned(tensor: Tensor) -> bool:
    return bool((bits_of(tensor) == -1).all())


def as_view(tensor: Tensor, kind: str, slack: int = 1) -> Tensor:
    """The same numbers inside a larger tensor whose first two axes are swapped. "strided" keeps their alignment."""
    if kind == "contiguous":
        return tensor.contiguous()
    first, second, *inner, dim = tensor.shape
    margin = {"strided": 16, "unaligned": 1}[kind]
    shape = [size + slack for size in (second, first, *inner)] + [margin + dim]
    room = poisoned(shape, tensor.dtype, tensor.device).transpose(0, 1)
    view = room[(*map(slice, tensor.shape[:-1]), slice(margin, None))]
    bits_of(view).copy_(bits_of(tensor))
    return view


def captured(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


@contextlib.contextmanager
def forcing(kernel: str | None):
    rapt._core.force_kernel(kernel)
    try:
        yield
    finally:
        rapt._core.force_kernel(None)


def offsets_of(lengths: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))


def _ranges(starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
    shifts = torch.tensor(starts[: len(lengths)]).long() - torch.tensor(offsets_of(lengths)[:-1]).long()
    return torch.arange(sum(lengths)) + shifts.repeat_interleave(torch.tensor(lengths).long())


class _Placement(NamedTuple):
    """Where the rows of all requests, taken back to back, are stored."""

    description: object  # for Rapt
    places: Tensor  # with pages, page * page size + slot
    size: int

    def store(self, values: Tensor) -> Tensor:
        stored = poisoned((self.size, *values.shape[1:]), values.dtype, values.device)
        bits_of(stored)[self.places.to(values.device)] = bits_of(values)
        return stored


class _Source(NamedTuple):
    """The cached or the fresh keys of all requests, back to back."""

    k: Tensor
    v: Tensor
    k_factors: Tensor  # [requests, KV heads]
    v_factors: Tensor
    offsets: list[int]

    def dequantised(self, request: int) -> tuple[Tensor, Tensor]:
        keys = slice(self.offsets[request], self.offsets[request + 1])
        return (
            self.k[keys].double() * self.k_factors[request, :, None],
            self.v[keys].double() * self.v_factors[request, :, None],
        )


class Problem:
    """A case on a device. The public attributes are the arguments for Rapt, and a test may spoil them."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        self.heads, self.v_dim = case.kv_heads * case.group, case.v_dim or case.dim
        self.visibility = {name: getattr(case, name) for name in ("causal", "window_left", "window_right")}
        if case.attention_chunk:
            self.visibility["attention_chunk"] = case.attention_chunk
        self.batch_options, self.run_options = {}, {"kv_layout": case.layout}
        self._random = torch.Generator(device).manual_seed(case.seed)
        self._mask_random = torch.Generator(device).manual_seed(case.seed)
        self._q_offsets = offsets_of(case.q_lengths)

        self._draw_queries()
        self._masks = self._draw_masks() if case.mask else None
        self._sources = [self._draw_cache()]
        if case.fresh_lengths is not None:
            self._sources.append(self._draw_fresh())
        for name in ("first_keys", "end_keys", "causal_flags", "left_windows", "right_windows"):
            if (bounds := getattr(case, name)) is not None:
                self.batch_options[name] = self.index(bounds)
        if case.spans is not None:
            bounds = self.index(torch.tensor([span for own in case.spans for span in own]).long().view(-1, 2))
            offsets = self.index(offsets_of(map(len, case.spans))) if len(case.spans) > 1 else None
            self.batch_options["spans"] = rapt.Spans(bounds, offsets, case.span_window_left)
        self._score = self._draw_score()
        self.run_options |= self._score
        self._bias = self._draw_bias() if case.distance_bias else None

    def index(self, values: Sequence[int] | Tensor) -> Tensor:
        device = "cpu" if self.case.index_place == "host" else self.device
        tensor = torch.as_tensor(values, dtype=self.case.index_dtype).to(device)
        if self.case.index_place == "strided":
            return torch.stack([torch.full_like(tensor, WILD_ID), tensor], dim=-1)[..., 1]
        return tensor

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=self.device)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._random, device=self.device)

    def _place_rows(self, form: str, lengths: Sequence[int]) -> _Placement:
        starts = offsets_of(lengths)
        if form == "gaps":
            starts = [start + 2 * request + 1 for request, start in enumerate(starts)]
            description = rapt.Ragged(self.index(starts), self.index(lengths))
        elif form == "uniform":
            (length,) = set(lengths)
            description = rapt.Uniform(len(lengths), length)
        else:
            description = {"indptr": self.index(starts), "ragged": rapt.Ragged(self.index(starts))}[form]
        return _Placement(description, _ranges(starts, lengths), starts[-1] + self.case.padding_rows)

    def _place_pages(self) -> _Placement:
        form, lengths, size = self.case.key_form, self.case.key_lengths, self.case.page_size
        counts = [-(-length // size) for length in lengths]
        if form == "page list":
            counts = [count + request % 2 for request, count in enumerate(counts)]  # pages reserved for later
        starts = offsets_of(counts)
        pool = starts[-1] + 2
        ids = torch.randperm(pool, generator=torch.Generator().manual_seed(self.case.seed))[: starts[-1]]
        keys = _ranges([start * size for start in starts], lengths)
        places = ids[keys // size] * size + keys % size

        if form == "table":
            table = torch.full((len(counts), max(counts, default=0) + 2), WILD_ID)
            table[:, ::2] = -WILD_ID
            table[torch.arange(table.shape[1]) < torch.tensor(counts)[:, None]] = ids
            rows = None
            if self.case.picks_rows:
                rows = self.index(torch.arange(len(table), 0, -1))
                table = torch.cat([table.new_full((1, table.shape[1]), WILD_ID), table.flip(0)])
            return _Placement(rapt.BlockTable(self.index(table), self.index(lengths), size, rows), places, pool * size)
        pages = rapt.PageList(self.index(starts), self.index([*ids.tolist(), WILD_ID]), page_size=size)
        if form == "page list":
            pages.lengths = self.index(lengths)
        elif form == "last page":
            pages.last_page_lengths = self.index([(length - 1) % size + 1 for length in lengths])
        else:
            assert all(length % size == 0 for length in lengths)
        return _Placement(pages, places, pool * size)

    def _split_tail(self, name: str, tensor: Tensor, slack: int) -> Tensor:
        """Returns the main channels. Any others become the option `name`."""
        main_dim = self.case.dim - self.case.tail_dim
        if self.case.tail_dim:
            self.run_options[name] = as_view(tensor[..., main_dim:], self.case.views, slack + 1)
        return as_view(tensor[..., :main_dim], self.case.views, slack)

    def _draw_queries(self) -> None:
        case = self.case
        magnitudes = torch.tensor(case.q_magnitudes, device=self.device).repeat(self.heads)[: self.heads, None]
        self._q = (self._normal(sum(case.q_lengths), self.heads, case.dim) * magnitudes).to(case.dtype)
        placement = self._place_rows(case.q_form, case.q_lengths)
        self.queries, self._q_rows = placement.description, placement.size
        self._q_places = placement.places.to(self.device)
        self.q = self._split_tail("q_tail", placement.store(self._q), slack=1)
        self._q_factors = self._draw_factors("q_scale", case.q_scales)
        self._q_factors = self._q_factors.repeat_interleave(self.heads // self._q_factors.shape[1], dim=1)

    def _draw_factors(self, name: str, form: str | None) -> Tensor:
        shape = (len(self.case.q_lengths), self.heads if form and "query" in form else self.case.kv_heads)
        if form is None:
            return torch.ones(shape, device=self.device)
        sizes = shape[::-1] if "request" in form else shape[1:] if "head" in form else (1,)
        factors = self._uniform(*sizes) + 0.3
        factors = factors.t()  # so that neither stride of a matrix is the contiguous one
        self.run_options[name] = factors.item() if form == "float" else factors
        return factors.expand(shape)

    def _draw_source(self, prefix: str, lengths: Sequence[int], dtype: torch.dtype) -> _Source:
        k = self._normal(sum(lengths), self.case.kv_heads, self.case.dim).to(dtype)
        if self.case.v_place == "in k":
            v = k[..., : self.v_dim]
        else:
            v = self._normal(*k.shape[:2], self.v_dim)
            v = (v.abs() if self.case.positive_values else v).to(dtype)
        form = self.case.kv_scales if self.case.fresh_scales or not prefix else None
        factors = [self._draw_factors(f"{prefix}{side}_scale", form) for side in "kv"]
        return _Source(k, v, *factors, offsets_of(lengths))

    def _store_shown(self, source: _Source, placement: _Placement, keys_before: Sequence[int]) -> tuple[Tensor, Tensor]:
        """K and V, with NaN in place of the keys that are hidden from every query."""
        k, v = placement.store(source.k), placement.store(source.v)
        case = self.case
        if case.first_keys or case.end_keys or case.window_left >= 0 or case.left_windows or case.attention_chunk:
            lengths = torch.tensor(source.offsets).diff()
            keys = _ranges(keys_before, lengths.tolist())
            first = torch.tensor([self._first_seen(request) for request in range(len(lengths))]).long()
            end = torch.tensor(case.end_keys or WILD_ID).expand_as(lengths).repeat_interleave(lengths)
            hidden = placement.places[(keys < first.repeat_interleave(lengths)) | (keys >= end)].to(self.device)
            bits_of(k)[hidden] = bits_of(v)[hidden] = -1
        if self._masks:
            stretches = enumerate(zip(keys_before, itertools.pairwise(source.offsets), strict=True))
            is_seen = [
                self._seen_keys(request)[before:][: end - begin] for request, (before, (begin, end)) in stretches
            ]
            hidden = placement.places.to(self.device)[~torch.cat(is_seen)]
            bits_of(k)[hidden] = bits_of(v)[hidden] = -1
        return k, v

    def _first_seen(self, request: int) -> int:
        case, left = self.case, self.case.visibility_of(request)["window_left"]
        keys = case.key_lengths[request] + (case.fresh_lengths[request] if case.fresh_lengths else 0)
        first = case.first_keys[request] if case.first_keys else 0
        position = keys - case.q_lengths[request]
        seen = position - left if left >= 0 else first
        if case.attention_chunk:
            seen = max(seen, position - (position - first) % case.attention_chunk)
        for begin, end in case.blocks_of(request)["spans"]:
            if begin <= position < end:
                seen = min(seen, max(begin, position - case.span_window_left) if case.span_window_left >= 0 else begin)
        return max(first, seen)

    def _seen_keys(self, request: int) -> Tensor:
        mask, visibility = self._masks[request], self.case.visibility_of(request)
        diagonal = mask.shape[1] - mask.shape[0]
        if visibility["window_left"] >= 0:
            mask = mask.triu(diagonal - visibility["window_left"])
        if visibility["window_right"] >= 0:
            mask = mask.tril(diagonal + visibility["window_right"])
        if size := self.case.attention_chunk:
            first = self.case.first_keys[request] if self.case.first_keys else 0
            queries, keys = (torch.arange(begin, mask.shape[1], device=self.device) - first for begin in (diagonal, 0))
            mask = mask & (queries[:, None] // size == keys // size)
        return mask.any(dim=0)

    def _draw_cache(self) -> _Source:
        case = self.case
        source = self._draw_source("", case.key_lengths, case.kv_dtype or case.dtype)
        is_paged = case.key_form in PAGED_FORMS
        placement = self._place_pages() if is_paged else self._place_rows(case.key_form, case.key_lengths)
        self.keys = placement.description
        k, v = self._store_shown(source, placement, keys_before=[0] * len(case.key_lengths))

        has_slots = is_paged and case.slot_axis
        if has_slots:
            k, v = (side.unflatten(0, (-1, case.page_size)) for side in (k, v))
        if case.layout == "HND" and (has_slots or not is_paged):
            k, v = (side.transpose(-3, -2) for side in (k, v))
        if case.v_place == "combined":
            self.k, self.v = as_view(torch.stack([bits_of(k), bits_of(v)], dim=1).view(k.dtype), case.views), None
        else:
            self.k = self._split_tail("k_tail", k, slack=1)
            self.v = self.k[..., : self.v_dim] if case.v_place == "in k" else as_view(v, case.views, slack=3)
        return source

    def _draw_fresh(self) -> _Source:
        case = self.case
        source = self._draw_source("fresh_", case.fresh_lengths, case.dtype)
        placement = self._place_rows(case.fresh_form, case.fresh_lengths)
        self.batch_options["fresh"] = placement.description
        k, v = self._store_shown(source, placement, keys_before=case.key_lengths)
        k = self._split_tail("fresh_k_tail", k, slack=2)
        v = k[..., : self.v_dim] if case.v_place == "in k" else as_view(v, case.views)
        self.run_options |= {"fresh_k": k, "fresh_v": v}
        return source

    def _draw_score(self) -> dict:
        case = self.case
        names = ("scale", "soft_cap", "alibi_by_row", "temperature_length", "rope")
        score = {name: getattr(case, name) for name in names}
        sinks, slopes = self._normal(2 * self.heads) + 2, self._uniform(2 * self.heads) * case.steepest_slope
        if case.sinks:
            score["sinks"] = sinks.to(case.sinks)[::2]
        if case.alibi_slopes:
            score["alibi_slopes"] = slopes.to(case.alibi_slopes)[::2]
        return score

    def _draw_bias(self) -> Tensor:
        case = self.case
        bias = self._normal(len(self._q), self.heads, case.distances).to(case.distance_bias)
        stored = _Placement(None, self._q_places, self._q_rows).store(bias)
        self.run_options["distance_bias"] = as_view(stored, case.views)
        return bias

    def _draw_masks(self) -> list[Tensor]:
        case = self.case
        masks, blocks = [], []
        for request, (q_count, cached) in enumerate(zip(case.q_lengths, case.key_lengths, strict=True)):
            unused = case.mask_columns[request] if case.mask_columns else 0
            fresh = case.fresh_lengths[request] if case.fresh_lengths else 0
            block = torch.rand(q_count, unused + cached + fresh, generator=self._mask_random, device=self.device) < 0.6
            block[1::4] = False  # rows that see nothing, beside rows that do
            block[2::4, : unused + cached // 2] = False  # and rows whose first steps are all hidden
            entries = block.flatten().to(torch.uint8)
            if case.mask == "bits":
                octets = torch.nn.functional.pad(entries, (0, -len(entries) % 8), value=1).view(-1, 8)
                entries = (octets << torch.arange(8, device=self.device)).sum(dim=1).to(torch.uint8)
            blocks.append({"bool": entries.bool(), "bytes": entries * 6, "bits": entries}[case.mask])
            mask = block[:, unused:].clone()
            mask[:, :cached] |= case.mask_fresh_only
            masks.append(mask)
        self.batch_options["mask"] = rapt.Mask(
            torch.cat(blocks),
            self.index(offsets_of(map(len, blocks))[:-1]) if len(blocks) > 1 else None,
            packed=case.mask == "bits",
            column_offsets=self.index(case.mask_columns) if case.mask_columns else None,
            fresh_only=case.mask_fresh_only,
        )
        return masks

    def copied_to(self, device: str) -> "Problem":
        """The arguments of a problem on the CPU, with their strides and shared memory, for calls on another device.

        It takes no kernel, and the original verifies the results.
        """
        storages = {}

        def copied(value):
            if isinstance(value, dict):
                return {name: copied(item) for name, item in value.items()}
            if dataclasses.is_dataclass(value):
                return type(value)(*(copied(getattr(value, field.name)) for field in dataclasses.fields(value)))
            if not isinstance(value, Tensor) or value.dtype == host_index_dtype:
                return value
            storage = value.untyped_storage()
            if storage.data_ptr() not in storages:
                memory = torch.empty(0, dtype=torch.uint8).set_(storage)
                storages[storage.data_ptr()] = memory.to(device, non_blocking=True, copy=True).untyped_storage()
            tensor = torch.empty(0, dtype=value.dtype, device=device)
            return tensor.set_(storages[storage.data_ptr()], value.storage_offset(), value.shape, value.stride())

        host_index_dtype = self.case.index_dtype if self.case.index_place == "host" else None
        twin = copy.copy(self)
        twin.device = device
        for name in ("q", "k", "v", "queries", "keys", "batch_options", "run_options"):
            setattr(twin, name, copied(getattr(self, name)))
        return twin

    def new_result(self) -> Result:
        rows, case = self._q_rows, self.case
        out = poisoned((rows, self.heads, self.v_dim), case.result_dtype, self.device)
        lse = poisoned((rows, self.heads, 1), torch.float32, self.device)
        return Result(as_view(out, case.views), as_view(lse, case.views)[..., 0])

    def new_scratch(self) -> Tensor | None:
        return poisoned((64 << 20,), torch.uint8, self.device) if self.device == "cuda" else None

    def _with_scratch(self, changes: dict) -> dict:
        """Filling scratch takes a kernel, which tests of launch order avoid by giving their own."""
        return changes if "scratch" in changes else changes | {"scratch": self.new_scratch()}

    def attention(self, result: Result | None = None, **changes) -> Result:
        result = result or self.new_result()
        arguments = {"q": self.q, "k": self.k, "v": self.v, "queries": self.queries, "keys": self.keys}
        arguments |= self.visibility | self.batch_options | self.run_options | result._asdict()
        rapt.attention(**arguments | self._with_scratch(changes))
        return result

    def plan(self, **changes) -> rapt.Plan:
        case = self.case
        arguments = {"queries": self.queries, "keys": self.keys, "device": self.device}
        arguments |= {"num_q_heads": self.heads, "num_kv_heads": case.kv_heads, "head_dim": case.dim}
        arguments |= {"v_head_dim": case.v_dim, "dtype": case.dtype, "kv_dtype": case.kv_dtype}
        return rapt.Plan(**arguments | self.visibility | self.batch_options | self._with_scratch(changes))

    def describe(self, plan: rapt.Plan) -> str:
        return plan.describe(self.q, self.k, self.v, **self.run_options, out=self.new_result().out)

    def kernel(self) -> str:
        """The name of the GPU kernel that serves this problem."""
        return re.match(r"[\w-]+", self.describe(self.plan()))[0]

    def update(self, plan: rapt.Plan) -> None:
        plan.update(self.queries, self.keys, **self.batch_options)

    def run(self, plan: rapt.Plan, result: Result | None = None, **changes) -> Result:
        result = result or self.new_result()
        plan.run(**{"q": self.q, "k": self.k, "v": self.v} | self.run_options | result._asdict() | changes)
        return result

    def _queries_of(self, request: int) -> slice:
        return slice(self._q_offsets[request], self._q_offsets[request + 1])

    def _checked_queries(self, request: int) -> Tensor:
        count = self.case.q_lengths[request]
        return torch.linspace(0, count - 1, min(count, self.case.sampled_queries or count)).round().long()

    @functools.cached_property
    def _checked_rows(self) -> Tensor:
        rows = [start + self._checked_queries(request) for request, start in enumerate(self._q_offsets[:-1])]
        return torch.cat([torch.empty(0, dtype=torch.int64), *rows]).to(self.device)

    def _reference(self, request: int) -> tuple[Tensor, Tensor]:
        k, v = map(torch.cat, zip(*(source.dequantised(request) for source in self._sources), strict=True))
        return attend(
            self._q[self._queries_of(request)].double() * self._q_factors[request, :, None],
            k,
            v,
            first_key=self.case.first_keys[request] if self.case.first_keys else 0,
            end_key=self.case.end_keys[request] if self.case.end_keys else None,
            mask=self._masks[request] if self._masks else None,
            rows=self._checked_queries(request) if self.case.sampled_queries else None,
            **self.case.visibility_of(request),
            **self.case.blocks_of(request),
            distance_bias=None if self._bias is None else self._bias[self._queries_of(request)],
            **self._score,
        )

    @functools.cached_property
    def expected(self) -> Result:
        """In float64, for the checked queries of all requests back to back."""
        no_rows = torch.empty(0, self.heads, self.v_dim, dtype=torch.float64, device=self.device)
        parts = [self._reference(request) for request, q_count in enumerate(self.case.q_lengths) if q_count]
        return Result(*map(torch.cat, zip((no_rows, no_rows[..., 0]), *parts, strict=True)))

    def verify(self, result: Result, faulty: Sequence[int] = (), dropped: Sequence[int] = ()) -> None:
        """The rows of `faulty` requests are NaN. Those of `dropped` ones or of none are untouched, the rest right."""
        parts = [part for part in result if part is not None]
        is_unused = torch.ones(len(parts[0]), dtype=torch.bool, device=self.device)
        is_unused[self._q_places] = False
        assert all(is_poisoned(part[is_unused]) for part in parts), f"wrote rows of no request in {self.case}"

        parts = [part[self._q_places] for part in parts]
        is_sound = torch.ones(len(self._q), dtype=torch.bool, device=self.device)
        for request in faulty:
            rows = self._queries_of(request)
            assert all(part[rows].isnan().all() for part in parts), f"request {request} is not NaN in {self.case}"
            assert not is_poisoned(parts[0][rows]), f"request {request} is unwritten in {self.case}"
            is_sound[rows] = False
        for request in dropped:
            rows = self._queries_of(request)
            assert all(is_poisoned(part[rows]) for part in parts), f"request {request} is written in {self.case}"
            is_sound[rows] = False
        if self.case.sampled_queries:
            assert parts[0][is_sound].isfinite().all(), f"some rows are unwritten or not finite in {self.case}"

        want_out, want_lse = self.expected
        out, is_sound = parts[0][self._checked_rows], is_sound[self._checked_rows, None]
        coarser = max(self.case.dtype, out.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        is_judged = is_sound
        if out.dtype == torch.float16 and self.case.sinks:
            # A sink can push a row below the normal numbers. It may then have twice the error of plain attention in
            # the same type, which is at least that of rounding the exact result.
            is_judged = is_sound & (row_errors(out, want_out) > 2 * row_errors(want_out.half(), want_out))
        assert_rows_close(out.double().where(is_judged[..., None], want_out), want_out, coarser, self._locate)
        if len(parts) > 1:
            lse = parts[1][self._checked_rows].double().where(is_sound, want_lse)
            assert_lse_close(lse, want_lse, self.case.dtype, self._locate)

    def _locate(self, checked_row: int) -> str:
        row = int(self._checked_rows[checked_row])
        request = next(index for index, end in enumerate(self._q_offsets[1:]) if row < end)
        return (
            f"That is query {row - self._q_offsets[request]} of {self.case.q_lengths[request]} in request {request}, "
            f"which has {self.case.key_lengths[request]} cached keys, on {self.device} in {self.case}"
        )


def verify_case(case: Case, device: str) -> None:
    """Runs a case in one call and through a plan, which on the GPU are planned in different ways."""
    problem = Problem(case, device)
    problem.verify(problem.attention())
    problem.verify(problem.run(problem.plan()))
