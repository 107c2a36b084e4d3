"""A case's tensors, and how far an output is from the right one."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import rapt
from rapt import _reference
from rapt._cli.bench.case import RECORD_BYTES, Case, Picks

_COLD_BYTES = 160e6  # three times an H100's L2, so that no call finds its inputs there
_MAX_LAYERS = 128
_CHECKED_ROWS = 24


class Layer(NamedTuple):
    """One copy of the inputs. K and V are [pages, page size, heads, dim], or [keys, heads, dim] if they are ragged."""

    number: int
    q: Tensor
    k: Tensor
    v: Any  # None beside packed records


Call = Callable[[Layer], Tensor]  # attention that is planned already; the output reshapes to [rows, heads, V dim]


def _unpacked(records: Tensor) -> Tensor:
    codes, scales, tail = records.split_with_sizes([512, 16, 128], dim=-1)
    groups = codes.view(torch.float8_e4m3fn).float().unflatten(-1, (4, 128)) * scales.view(torch.float32)[..., None]
    return torch.cat([groups.flatten(-2), tail.view(torch.bfloat16)], dim=-1)


class Workload:
    def __init__(self, case: Case, device: torch.device, most_layers: int | None = None) -> None:
        self.case = case
        self.device = device
        self._random = torch.Generator(device).manual_seed(0)
        page_size = case.page_size or 1
        self.page_counts = [math.ceil(keys / page_size) for keys in case.kv_lens]
        self.q_indptr = self.indptr(case.q_lens)
        self.kv_indptr = self.indptr(self.page_counts)
        self.kv_lens = self.int32(case.kv_lens)
        self.last_page_lens = (self.kv_lens - 1) % page_size + 1
        self.page_ids = torch.randperm(sum(self.page_counts), generator=self._random, device=device).int()
        self.block_table = pad_sequence(list(self.page_ids.split_with_sizes(self.page_counts)), batch_first=True)
        layers = min(math.ceil(_COLD_BYTES / case.bytes), most_layers or _MAX_LAYERS)
        self.layers = [self._layer(number) for number in range(layers)]
        self.sinks = self._noise(case.dtype, case.heads) if case.sinks else None
        self.lists = self._draw_lists(case.picks) if case.picks else None

    def int32(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def indptr(self, counts: Iterable[int]) -> Tensor:
        return self.int32(accumulate(counts, initial=0))

    def gather(self, cache: Tensor, first: int, count: int = 1) -> Tensor:
        """[requests, keys, heads, dim] for `count` neighbouring requests of one length."""
        start, pages = sum(self.page_counts[:first]), count * self.page_counts[first]
        if self.case.page_size:
            rows = cache.view(torch.uint8).index_select(0, self.page_ids[start : start + pages]).view(cache.dtype)
        else:
            rows = cache[start : start + pages]
        return rows.view(count, -1, *cache.shape[-2:])[:, : self.case.kv_lens[first]]

    def error(self, out: Tensor) -> float:
        """The worst relative error among some rows of the first layer's output."""
        rows, expected = self._sample
        out = out.reshape(-1, self.case.heads, self.case.v_dim)
        return _reference.row_errors(out[rows], expected).max().item()

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """Rows spread over the first, middle and last request, and their right values."""
        case, (_, q, k, v) = self.case, self.layers[0]
        if case.is_packed:
            k = _unpacked(k)
            v = k[..., : case.v_dim]
        attend = partial(
            _reference.attend,
            causal=case.causal,
            window_left=case.window,
            sinks=self.sinks,
            temperature_length=case.temperature_length,
        )
        rows, expected = [], []
        for request in {0, len(case.requests) // 2, len(case.requests) - 1}:
            start, queries = sum(case.q_lens[:request]), case.q_lens[request]
            picked = torch.linspace(0, queries - 1, min(queries, _CHECKED_ROWS), device=self.device).long()
            operands = q[start : start + queries], self.gather(k, request)[0], self.gather(v, request)[0]
            rows.append(start + picked)
            if self.lists:
                expected += [attend(q[row, None], *self._listed(row, *operands[1:]))[0] for row in rows[-1].tolist()]
            else:
                expected.append(attend(*operands, rows=picked)[0])
        return torch.cat(rows), torch.cat(expected)

    def _listed(self, row: int, *sides: Tensor) -> list[Tensor]:
        assert self.lists
        size, heads = self.lists.block_size, torch.arange(self.case.kv_heads, device=self.device)
        keys = self.lists.indices[row, :, :, None] * size + torch.arange(size, device=self.device)
        return [side.float()[keys.flatten(1).T, heads] for side in sides]

    def _draw_lists(self, picks: Picks) -> rapt.KeyLists:
        lists, size = self.case.kv_heads if picks.per_kv_head else 1, picks.block_size
        scores = (
            torch.rand(queries, lists, keys // size, generator=self._random, device=self.device)
            for queries, keys in self.case.requests
        )
        return rapt.KeyLists(torch.cat([x.topk(picks.keys // size).indices.int() for x in scores]), block_size=size)

    def _layer(self, number: int) -> Layer:
        case, pages = self.case, len(self.page_ids)
        q = self._noise(case.dtype, sum(case.q_lens), case.heads, case.dim)
        page = (case.page_size, case.kv_heads) if case.page_size else (case.kv_heads,)
        if case.is_packed:
            records = torch.empty(pages, *page, RECORD_BYTES, dtype=torch.uint8, device=self.device)
            slots = torch.arange(pages * case.page_size, device=self.device)
            rapt.append(self._noise(case.dtype, len(slots), 1, case.dim), None, records, None, slots, kv_format="v32")
            return Layer(number, q, records, None)
        if case.page_size and case.dim == case.v_dim:  # as servers keep them: a page's V follows its K
            return Layer(number, q, *self._noise(case.kv_dtype, pages, 2, *page, case.dim).unbind(1))
        k = self._noise(case.kv_dtype, pages, *page, case.dim)
        v = k[..., : case.v_dim] if case.latent else self._noise(case.kv_dtype, pages, *page, case.v_dim)
        return Layer(number, q, k, v)

    def _noise(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Drawn in float32, which FP8 needs, and in pieces, since a cache may fill much of the device."""
        noise = torch.empty(shape, dtype=dtype, device=self.device)
        for piece in torch.split(noise.view(-1), 1 << 24):
            piece.copy_(torch.randn(len(piece), generator=self._random, device=self.device))
        return noise
