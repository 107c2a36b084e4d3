"""What the engines' back ends share: plans that last as long as the engine, and so follow it from step to step."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rapt


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of `Plan.update`. Its tensors may be the engine's own, which that changes in place."""

    queries: Tensor | rapt.Uniform
    keys: rapt.BlockTable | rapt.Ragged
    options: dict[str, Any]
    spans: tuple[Tensor, Tensor] | None = None  # bounds and offsets, for the layers that heed them


class StepPlan:
    """Takes the arguments of `rapt.Plan`, with a `page_size` of None for ragged keys.

    `span_window_left` is that of `rapt.Spans`, or None to ignore them.
    """

    def __init__(
        self,
        page_size: int | None,
        device: torch.device,
        span_window_left: int | None = None,
        has_fresh_keys: bool = False,
        **shape: Any,
    ) -> None:
        offsets = torch.zeros(1, dtype=torch.int32, device=device)
        no_pages = rapt.BlockTable(offsets.new_zeros(0, 1), offsets[:0], page_size or 1)
        keys = no_pages if page_size else rapt.Ragged(offsets)
        self._plan = rapt.Plan(offsets, keys, fresh=offsets if has_fresh_keys else None, device=device, **shape)
        self._span_window_left = span_window_left
        self._batch: Batch | None = None

    def update(self, batch: Batch) -> None:
        reach = self._span_window_left
        spans = None if batch.spans is None or reach is None else rapt.Spans(*batch.spans, reach)
        self._plan.update(batch.queries, batch.keys, spans=spans, **batch.options)
        self._batch = batch

    def run(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor | None, **options: Any) -> Any:
        """Plans first, unless the batch is the last one planned."""
        if batch is not self._batch:
            self.update(batch)
        return self._plan.run(q, k, v, **options)


class OutputProjection:
    """Finds what a model reads after an attention layer, given the module that holds the layer."""

    _TYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.uint8, torch.int32)

    def __init__(self, holder: torch.nn.Module) -> None:
        self._holder = weakref.ref(holder)

    def weights(self, device: torch.device) -> Tensor | None:
        """Anew each time, since engines replace a weight when they quantise, reload or offload it."""
        weight: Any = getattr(getattr(self._holder(), "o_proj", None), "weight", None)
        # torchao's weights have no address.
        is_plain = isinstance(weight, Tensor) and weight.dtype in self._TYPES and weight.data_ptr()
        return weight if is_plain and weight.device == device else None


def listed_spans(of_requests: list[list[tuple[int, int]]]) -> tuple[Tensor, Tensor] | None:
    """For `Batch`, on the CPU, from each request's pairs of first and last position."""
    bounds = [(first, last + 1) for spans in of_requests for first, last in sorted(spans)]
    if not bounds:
        return None
    return torch.tensor(bounds, device="cpu"), torch.tensor([0, *map(len, of_requests)], device="cpu").cumsum(0)


def decline(subject: str, needs: dict[str, object]) -> None:
    """Raises for the first of the features that is needed."""
    for what, is_needed in needs.items():
        if is_needed:
            raise NotImplementedError(f"{subject}: Rapt does not serve {what}")
