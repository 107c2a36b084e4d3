"""Problems that random numbers do not give: with chosen values, or far larger than their reference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import rapt
from cases import Case, Problem, Result, offsets_of, poisoned
from reference import assert_same_bits, attend

Craft = Callable[[str, Tensor, list[int]], object]


class Crafted(Problem):
    """`craft(name, values, offsets)` may change "q", "k", "v", "fresh_k" and "fresh_v" before they are rounded.

    Each holds all requests back to back. Scales and sinks do not depend on the batch.
    """

    def __init__(self, case: Case, device: str, craft: Craft) -> None:
        sides = "k" if case.v_place == "in k" else "kv"
        self._craft, self._option_random = craft, torch.Generator(device).manual_seed(1)
        self._draws = [("q", case.q_lengths), *((side, case.key_lengths) for side in sides)]
        self._draws += [(f"fresh_{side}", case.fresh_lengths) for side in sides]
        super().__init__(case, device)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._option_random, device=self.device)

    def _normal(self, *shape: int) -> Tensor:
        if len(shape) < 3:
            return torch.randn(shape, generator=self._option_random, device=self.device)
        (name, lengths), values = self._draws.pop(0), super()._normal(*shape)
        self._craft(name, values, offsets_of(lengths))
        return values

    def dense(self, request: int) -> list[Tensor]:
        """Q and the cached K and V, in Q's type."""
        cache = self._sources[0].dequantised(request)
        return [tensor.to(self.case.dtype) for tensor in (self._q[self._queries_of(request)], *cache)]


class Tiled(Problem):
    """The case's batch `times` over, on the same pages."""

    def __init__(self, case: Case, device: str, times: int) -> None:
        super().__init__(case.but(padding_rows=0), device)
        self._times, keys, options = times, self.keys, self.run_options
        self.q, self.queries = self._tiled(self.q), self._tiled_offsets(self.queries)
        options |= {name: self._tiled(options[name]) for name in ("q_tail", "fresh_k", "fresh_v") if name in options}
        if case.fresh_lengths is not None:
            self.batch_options["fresh"] = self._tiled_offsets(self.batch_options["fresh"])
        if isinstance(keys, rapt.Ragged):
            self.k, self.v = self._tiled(self.k), self._tiled(self.v)
        elif isinstance(keys, rapt.PageList):
            keys.indices = keys.indices[: keys.indptr[-1]]
        for name, tensor in key_indices(self).items():
            setattr(keys, name, self._tiled_offsets(tensor) if name == "indptr" else self._tiled(tensor))

    def _tiled(self, tensor: Tensor) -> Tensor:
        return tensor.repeat(self._times, *[1] * (tensor.dim() - 1))

    def _tiled_offsets(self, offsets: Tensor) -> Tensor:
        return torch.cat([offsets[:1], self._tiled(offsets.diff()).cumsum(0).to(offsets.dtype)])

    def new_result(self) -> Result:
        shape = (len(self.q), self.heads)
        out = poisoned((*shape, self.v_dim), self.case.dtype, self.device)
        return Result(out, poisoned(shape, torch.float32, self.device))

    def verify(self, result: Result) -> None:
        """Each element's least and greatest value over the copies stand for all of them, and keep a NaN."""
        for extreme in (torch.amin, torch.amax):
            parts = (part if part is None else extreme(part.unflatten(0, (self._times, -1)), 0) for part in result)
            super().verify(Result(*parts))


class Stretched(Crafted):
    """One request of `key_count` cached keys, which are a few pages many times each, and then keys that occur once.

    The very last are larger, so that they still matter. Queries and their windows must lie among the unique keys.
    """

    REPEATED = UNIQUE = 2**14

    def __init__(self, case: Case, device: str, key_count: int) -> None:
        case = case.but(key_lengths=(self.REPEATED + self.UNIQUE,))
        super().__init__(case, device, lambda name, values, _: name == "k" and values[-2048:].mul_(4))
        self._repeats = (key_count - self.UNIQUE) // self.REPEATED
        pages = torch.arange((self.REPEATED + self.UNIQUE) // case.page_size, device=device)
        pages = pages.repeat_interleave(torch.where(pages < self.REPEATED // case.page_size, self._repeats, 1))
        assert len(pages) * case.page_size == key_count
        if isinstance(self.keys, rapt.BlockTable):
            self.keys.table = self.keys.table[:, pages]
        else:
            self.keys.indptr, self.keys.indices = self.index([0, len(pages)]), self.keys.indices[pages]
        if self.keys.lengths is not None:
            self.keys.lengths.fill_(key_count)

    def _reference(self, request: int) -> tuple[Tensor, Tensor]:
        """A key that occurs n times is one whose logit is higher by log(n), which one more channel sees to."""
        scale = self.case.dim**-0.5
        k, v = map(torch.cat, zip(*(source.dequantised(request) for source in self._sources), strict=True))
        q, k = torch.nn.functional.pad(self._q.double(), (0, 1), value=1), torch.nn.functional.pad(k, (0, 1))
        k[: self.REPEATED, :, -1] = math.log(self._repeats) / scale
        return attend(q, k, v, scale=scale, rows=self._checked_queries(request), **self.visibility)


def key_indices(problem: Problem) -> dict[str, Tensor]:
    names = ("indptr", "indices", "table", "lengths", "last_page_lengths")
    return {name: tensor for name in names if (tensor := getattr(problem.keys, name, None)) is not None}


def cache_tensors(problem: Problem) -> dict[str, Tensor]:
    """K, and any V and tail that have memory of their own."""
    v = None if problem.case.v_place == "in k" else problem.v
    tensors = {"k": problem.k, "v": v, "k_tail": problem.run_options.get("k_tail")}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def replace_cache(problem: Problem, tensors: dict[str, Tensor]) -> None:
    """Takes what `cache_tensors` gives."""
    problem.k = tensors["k"]
    problem.v = tensors.get("v", problem.k[..., : problem.v_dim])
    if "k_tail" in tensors:
        problem.run_options["k_tail"] = tensors["k_tail"]


def assert_same_results(got: Result, want: Result) -> None:
    assert_same_bits(got.out, want.out)
    if want.lse is not None:
        assert_same_bits(got.lse, want.lse)
