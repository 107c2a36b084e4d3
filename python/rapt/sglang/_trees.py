"""Trees of draft tokens. Their queries attend to the committed keys, then to their ancestors, and the two are merged.

A node's position is its depth, not its place in the batch, so one call could not apply a window.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import rapt
from rapt._serving import Batch
from rapt.sglang._steps import Sight, Step


@dataclass
class Nodes:
    sees: Tensor  # [requests, queries, nodes]
    query_depths: Tensor  # [requests, queries]
    depths: Tensor  # [requests, nodes]


def ancestors_in(mask: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    """[requests, tokens, tokens] from SGLang's mask, whose rows also have a column for each committed key."""
    width = lengths[:, None, None] + tokens
    begins = tokens * (width.cumsum(0) - width)
    nodes = torch.arange(tokens, device=mask.device)
    entries = begins + nodes[:, None] * width + (width - tokens) + nodes
    return mask[entries.clamp(max=len(mask) - 1)].bool()  # it lacks a graph's padding requests


def to_verify(sees: Tensor) -> Nodes:
    depths = (sees.sum(dim=2) - 1).clamp(min=0)
    return Nodes(sees, depths, depths)


def to_draft(requests: int, branches: int, steps: int, step: int, device: torch.device) -> Nodes:
    """Each branch has a node for every step, and its query is that of this one."""
    nodes = torch.arange(branches * steps, device=device)
    depths = nodes % steps
    sees = (nodes // steps == torch.arange(branches, device=device)[:, None]) & (depths <= step)
    return Nodes(
        sees.expand(requests, -1, -1), depths.new_full((requests, branches), step), depths.expand(requests, -1)
    )


class Tree:
    """`node_slots` has those of all requests, back to back."""

    def __init__(self, step: Step, node_slots: Tensor, find_nodes: Callable[[], Nodes]) -> None:
        self._step, self._node_slots, self._find_nodes = step, node_slots, find_nodes

    @cached_property
    def _nodes(self) -> Nodes:
        return self._find_nodes()

    def batches(self, sight: Sight, to_window_pool: Callable[[Tensor], Tensor]) -> tuple[Batch, Batch]:
        """Over the committed keys, and over the nodes in pages of one key. Neither needs causality or a window."""
        step, nodes = self._step, self._nodes
        requests, queries, count = nodes.sees.shape
        lengths, sees = step.seq_lens, nodes.sees
        pages, skipped = step.pages(sight, lengths)
        over_committed = Batch(rapt.Uniform(requests, queries), pages, {})
        numbers = torch.arange(requests, device=lengths.device)
        if sight.is_local:  # each query has a first key of its own, and so becomes a request
            firsts = sight.first_key(lengths[:, None] + nodes.query_depths)
            sees = sees & ((lengths[:, None] + nodes.depths)[:, None] >= firsts[..., None])
            owners = numbers[:, None].expand(-1, queries).flatten()
            rows = owners if pages.rows is None else pages.rows[owners]
            keys = rapt.BlockTable(pages.table, pages.lengths[owners], pages.page_size, rows)
            first_keys = (firsts.T.minimum(lengths) - skipped).T.flatten()
            over_committed = Batch(rapt.Uniform(requests * queries, 1), keys, {"first_keys": first_keys})
        slots = self._node_slots[: requests * count].view(requests, count)
        own = rapt.BlockTable(
            to_window_pool(slots) if sight.in_window_pool else slots, torch.full_like(lengths, count), 1
        )
        mask = rapt.Mask(sees.contiguous().flatten(), numbers * (queries * count))
        return over_committed, Batch(rapt.Uniform(requests, queries), own, {"mask": mask})
