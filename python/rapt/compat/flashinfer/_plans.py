"""The native plans of one wrapper: the latest few, and all that a CUDA graph may hold."""

from collections.abc import Hashable
from dataclasses import dataclass

from rapt import Plan
from rapt.compat.flashinfer._copies import Batch

MOST_RECENT_PLANS = 16  # far more than the windows among one model's layers


@dataclass
class KeptPlan:
    plan: Plan
    page_size: int

    def update(self, batch: Batch) -> None:
        queries, keys, mask = batch
        self.plan.update(queries, keys, mask=mask)


class Plans:
    def __init__(self) -> None:
        self._recent: dict[Hashable, KeptPlan] = {}  # the least recently used comes first
        self._only_in_graphs: list[KeptPlan] = []

    def find(self, key: Hashable) -> KeptPlan | None:
        kept = self._recent.pop(key, None)
        if kept is not None:
            self._recent[key] = kept
        return kept

    def add(self, key: Hashable, kept: KeptPlan) -> None:
        self._recent[key] = kept
        # Captured ones stay findable, or a key that comes back would be captured, and kept, once more.
        droppable = [key for key, kept in self._recent.items() if not kept.plan.is_captured]
        if len(droppable) > MOST_RECENT_PLANS:
            del self._recent[droppable[0]]

    def retire(self) -> None:
        """None is found again, and only the captured ones live on."""
        self._only_in_graphs += self._recent.values()
        self._recent.clear()
        self._forget_dead_graphs()

    def update(self, batch: Batch, page_size: int) -> None:
        self._forget_dead_graphs()
        for kept in (*self._only_in_graphs, *self._recent.values()):
            if kept.page_size == page_size:
                kept.update(batch)

    def _forget_dead_graphs(self) -> None:
        self._only_in_graphs = [kept for kept in self._only_in_graphs if kept.plan.is_captured]
