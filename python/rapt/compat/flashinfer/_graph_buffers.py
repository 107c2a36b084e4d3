"""The index buffers that a wrapper is given with `use_cuda_graph=True`."""

from torch import Tensor

from rapt import PageList, Ragged
from rapt.compat.flashinfer._copies import Batch, copy_of, staged


class GraphBuffers:
    """Buffers under their arguments' names. That for page ids may be filled in part; others fix the batch size."""

    def __init__(self, **buffers: Tensor | None) -> None:
        self._buffers = {name: buffer for name, buffer in buffers.items() if buffer is not None}
        if absent := [name for name in buffers if name not in self._buffers]:
            raise ValueError(f"use_cuda_graph=True needs {', '.join(absent)}")
        self._by_role = {
            role: buffer
            for role in ("qo_indptr", "kv_indptr", "kv_indices", "last_page_len")
            for name, buffer in self._buffers.items()
            if role in name
        }
        # Runs read the page ids themselves, and torch does not count the writes to an inference tensor.
        self._watched = [x for name, x in self._buffers.items() if "kv_indices" not in name and not x.is_inference()]
        self._planned_writes = 0

    @property
    def page_ids(self) -> Tensor:
        return self._by_role["kv_indices"]

    def fill(self, non_blocking: bool, *tensors: Tensor) -> None:
        """Takes a tensor for each buffer, in order, and copies none unless all fit."""
        copies = []
        for (name, buffer), tensor in zip(self._buffers.items(), tensors, strict=True):
            target = buffer[: tensor.numel()] if "kv_indices" in name else buffer
            if target.shape != tensor.shape:
                raise ValueError(f"{name} has the shape {list(buffer.shape)}, but plan was given {list(tensor.shape)}")
            copies.append((target, tensor))
        for target, tensor in copies:
            target.copy_(staged(tensor, target.device), non_blocking=non_blocking)

    def stand_in_for(self, batch: Batch) -> Batch:
        """The batch that they have just been filled with, as they hold it. `seq_lens` has no buffer."""
        (queries, keys, mask), held = batch, self._by_role
        if isinstance(keys, Ragged):
            keys = Ragged(held["kv_indptr"])
        else:
            last_page_lengths = held["last_page_len"] if keys.lengths is None else None
            keys = PageList(held["kv_indptr"], self.page_ids, copy_of(keys.lengths), keys.page_size, last_page_lengths)
        self.mark_as_planned()
        return held.get("qo_indptr", queries), keys, mask

    def have_new_lengths(self) -> bool:
        """Whether torch has written to offsets or lengths since they were planned."""
        return self._count_writes() != self._planned_writes

    def mark_as_planned(self) -> None:
        self._planned_writes = self._count_writes()

    def _count_writes(self) -> int:
        writes = 0
        for buffer in self._watched:
            writes += buffer._version
        return writes
