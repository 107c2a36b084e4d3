"""The index buffers that a wrapper is given with `use_cuda_graph=True`."""

from torch import Tensor


class GraphBuffers:
    """Buffers under their arguments' names. That for page ids may be filled in part; others fix the batch size."""

    def __init__(self, **buffers: Tensor | None) -> None:
        self._buffers = {name: buffer for name, buffer in buffers.items() if buffer is not None}
        if absent := [name for name in buffers if name not in self._buffers]:
            raise ValueError(f"use_cuda_graph=True needs {', '.join(absent)}")
        self._page_ids_name = next((name for name in buffers if "indices" in name), "")

    @property
    def page_ids(self) -> Tensor:
        return self._buffers[self._page_ids_name]

    def fill(self, non_blocking: bool, *tensors: Tensor) -> None:
        """Takes a tensor for each buffer, in order, and copies none unless all fit."""
        copies = []
        for (name, buffer), tensor in zip(self._buffers.items(), tensors, strict=True):
            target = buffer[: tensor.numel()] if name == self._page_ids_name else buffer
            if target.shape != tensor.shape:
                raise ValueError(f"{name} has the shape {list(buffer.shape)}, but plan was given {list(tensor.shape)}")
            copies.append((target, tensor))
        for target, tensor in copies:
            target.copy_(tensor, non_blocking=non_blocking)
