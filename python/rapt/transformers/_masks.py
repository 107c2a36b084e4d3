"""Says once per forward pass, in Rapt's terms, which keys each query sees."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

import rapt
from rapt.transformers._keywords import refuse
from rapt.transformers._patterns import Pattern, recognise
from rapt.transformers._stand_in import TensorStandIn

# Older code hides a key by adding -10000, which bfloat16 rounds to this.
_HIDING_BIAS = -9984.0


@dataclass(eq=False)
class RaptMask(TensorStandIn):
    """Stands in for the additive 4-D mask of eager attention, and becomes that for a model that computes with it."""

    ndim: ClassVar[int] = 4

    shape: tuple[int, int, int, int]  # batch, 1, queries, keys
    pattern: Pattern
    keys: rapt.BlockTable  # each row of the batch is one page
    uses_whole_pages: bool = True
    first_keys: Tensor | None = None
    end_keys: Tensor | None = None
    entries: rapt.Mask | None = None
    spans: rapt.Spans | None = None
    sequence_starts: Tensor | None = None  # an indptr over all tokens of the batch
    dtype: torch.dtype = torch.float32
    whole: "RaptMask | None" = None  # the mask whose last queries this one views
    tensor: Tensor | None = None

    @property
    def hides_by_position_only(self) -> bool:
        return self.uses_whole_pages and self.first_keys is None and self.entries is None and self.spans is None

    @property
    def is_materialised(self) -> bool:
        """If so, the model may have written to the tensor, and only that counts."""
        return self.tensor is not None if self.whole is None else self.whole.is_materialised

    def as_tensor(self) -> Tensor:
        if self.whole is not None:
            return self.whole.as_tensor()[:, :, -self.shape[2] :]
        if self.tensor is None:
            hidden = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
            self.tensor = hidden.masked_fill_(self._visible(), 0)
        return self.tensor

    def _visible(self) -> Tensor:
        """Goes by the fields. The mask function would not do later on, as a static cache moves its offset in place."""
        _, _, queries, keys = self.shape
        key = torch.arange(keys, device=self.device)
        lengths = self.keys.lengths.view(-1, 1, 1, 1)
        ahead = key - (lengths + torch.arange(-queries, 0, device=self.device).unsqueeze(1))
        visible = (key < lengths).expand(self.shape)
        if self.pattern.causal:
            visible = visible & (ahead <= 0)
        if self.pattern.window_left >= 0:
            visible = visible & (ahead >= -self.pattern.window_left)
        if self.pattern.window_right >= 0:
            visible = visible & (ahead <= self.pattern.window_right)
        if (size := self.pattern.attention_chunk) and self.first_keys is not None:
            from_first = key - self.first_keys.view(-1, 1, 1, 1)
            visible = visible & (from_first // size == (from_first - ahead) // size)
        if (ids := self.pattern.block_ids) is not None:
            own = ids.gather(1, (key - ahead)[:, 0, :, 0].clamp(min=0))[:, None, :, None]
            reach = keys if self.pattern.block_window_left < 0 else self.pattern.block_window_left
            visible = visible | ((own == ids[:, None, None, :]) & (own >= 0) & (ahead >= -reach) & (key < lengths))
        if (ids := self.pattern.sequence_ids) is not None:
            visible = visible & (ids[:, None, :, None] == ids[:, None, None, :])
        if self.first_keys is not None:
            visible = visible & (key >= self.first_keys.view(-1, 1, 1, 1))
        if self.end_keys is not None:
            visible = visible & (key < self.end_keys.view(-1, 1, 1, 1))
        return visible if self.entries is None else visible & self.entries.data.view(self.shape)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # An additive tensor would make every layer wait for the device, to look for a bias.
        if function is torch.cat and args and all(isinstance(m, cls) and not m.is_materialised for m in args[0]):
            visible = torch.cat([mask._visible() for mask in args[0]], *args[1:], **(kwargs or {}))
            if visible.shape[1] == 1:
                joined = from_tensor(visible, (visible.shape[0], 1, visible.shape[2], visible.shape[3]))
                return replace(joined, dtype=args[0][0].dtype)
        # Padding with False takes the mask for a bool one, as Gemma 4's audio encoder does in transformers 5.17.
        if function is pad and kwargs is not None and kwargs.get("value") is False:
            args = (args[0].as_tensor() == 0, *args[1:])
        return TensorStandIn.__torch_function__(function, types, args, kwargs)

    # The rest spares common uses the tensor, whose size is queries times keys.

    @property
    def device(self) -> torch.device:
        return self.keys.lengths.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def contiguous(self) -> "RaptMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "RaptMask | Tensor":
        """A model spread over several devices moves its mask to each."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.is_materialised or target.dtype != self.dtype or kwargs.get("copy"):
            converted: Tensor = self.as_tensor().to(*args, **kwargs)
            return converted

        def move(value: Any) -> Any:
            if is_dataclass(value) and not isinstance(value, type):
                return replace(value, **{field.name: move(getattr(value, field.name)) for field in fields(value)})
            return value.to(target.device) if isinstance(value, Tensor) else value

        moved: RaptMask = self if target.device == self.device else move(self)
        return moved

    def __getitem__(self, index: Any) -> "RaptMask | Tensor":
        """Rapt aligns queries with the end of the keys, so the last ones need no other description."""
        if isinstance(index, tuple) and len(index) <= 4 and all(isinstance(each, slice) for each in index):
            spans = [each.indices(size) for each, size in zip((*index, *[slice(None)] * 4), self.shape, strict=False)]
            batch, _, queries, keys = self.shape
            first = spans[2][0]
            if first < queries and spans == [(0, batch, 1), (0, 1, 1), (first, queries, 1), (0, keys, 1)]:
                if first == 0:
                    return self
                if self.sequence_starts is None:
                    view = replace(self, shape=(batch, 1, queries - first, keys), whole=self)
                    if self.entries is not None:
                        view.entries = _entries(view, self.entries.data.view(self.shape)[:, :, first:])
                    return view
        return self.as_tensor()[index]


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | RaptMask | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_hints: Any,
) -> RaptMask | Tensor:
    """Query i stands at `q_offset + i` and key j at `kv_offset + j`. `attention_mask` is False for padding.

    A static cache gives `q_offset` as a tensor.
    """
    if isinstance(attention_mask, RaptMask):  # `generate` made it ahead of the model, for a static cache
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    pattern = recognise(mask_function)
    mask = None if pattern is None else _align(shape, pattern, q_offset + q_length - kv_offset, device)
    if mask is not None and attention_mask is not None:
        if attention_mask.ndim != 2:
            refuse(f"an attention_mask of {attention_mask.ndim} axes: give it 2 or 4")
        is_token = attention_mask[:, kv_offset : kv_offset + kv_length]
        mask = _hide_padding(mask, pad(is_token, (0, kv_length - is_token.shape[1])))
    if mask is not None and mask.pattern.sequence_ids is not None:
        mask = _split_sequences(mask, mask.pattern.sequence_ids)
    if mask is not None and mask.pattern.chunk_origins is not None:
        mask = _find_first_chunk(mask, mask.pattern.chunk_origins, q_offset, kv_offset)
    if mask is not None and mask.pattern.block_ids is not None:
        mask = _find_spans(mask, mask.pattern.block_ids[:, kv_offset : kv_offset + kv_length])
    if mask is None:
        visible: Any = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        mask = from_tensor(visible, shape)
    mask.dtype = dtype
    # In transformers 5.17, this model extends its mask only if that is an instance of `Tensor`.
    return mask.as_tensor() if getattr(config, "model_type", None) == "deepseek_v4" else mask


def unpadded(shape: tuple[int, int, int, int], pattern: Pattern, device: torch.device | str) -> RaptMask:
    batch, _, _, keys = shape
    table = torch.arange(batch, device=device).unsqueeze(1)
    return RaptMask(shape, pattern, rapt.BlockTable(table, torch.full((batch,), keys, device=device), keys))


def from_tensor(tensor: Tensor, shape: tuple[int, int, int, int]) -> RaptMask:
    """Takes a bool mask that is True where visible, or an additive one."""
    if tensor.ndim == 4 and tensor.shape[1] != 1:
        refuse(f"an attention_mask for each head, and its shape is {tuple(tensor.shape)}")
    if tensor.ndim != 4 or any(size != 1 and size != full for size, full in zip(tensor.shape, shape, strict=True)):
        refuse(f"an attention_mask of shape {tuple(tensor.shape)}: it must have 4 axes and broadcast to {shape}")
    if tensor.dtype != torch.bool:
        if not tensor.is_floating_point():
            refuse(f"a 4-D attention_mask of {tensor.dtype}: it must be bool or floating point")
        if not ((tensor == 0) | (tensor <= _HIDING_BIAS)).all():
            refuse("an attention_mask that adds a bias: each entry must be 0, or -10000 or less")
        tensor = tensor == 0
    mask = unpadded(shape, Pattern(), tensor.device)
    mask.entries = _entries(mask, tensor.expand(shape))
    return mask


def _align(
    shape: tuple[int, int, int, int], pattern: Pattern, keys_to_last_query: int | Tensor, device: torch.device | str
) -> RaptMask | None:
    """Rapt puts the last query at the last key, so the slots of a static cache beyond it must not count."""
    mask = unpadded(shape, pattern, device)
    if not pattern.causal and pattern.window_left < 0:
        return mask
    if not isinstance(keys_to_last_query, Tensor):
        if keys_to_last_query == shape[3]:
            return mask
        if not 0 < keys_to_last_query < shape[3]:
            return None
    mask.keys.lengths.clamp_(max=keys_to_last_query)
    mask.uses_whole_pages = False
    return mask if pattern.causal else None


def _hide_padding(mask: RaptMask, is_token: Tensor) -> RaptMask | None:
    """Bounds each row's tokens. Only a prompt asks the device whether there is padding between them."""
    _, _, queries, keys = mask.shape
    first = is_token.byte().argmax(dim=1)
    if queries == 1:
        mask.entries = _entries(mask, is_token)  # for a lone query, the padding is the whole mask
    elif _can_read(is_token):
        count = is_token.sum(dim=1)
        end = first + count
        strays = is_token & (torch.arange(keys, device=is_token.device) >= end.unsqueeze(1))
        has_gaps, has_padding = torch.stack([strays.any(), (count < mask.keys.lengths).any() | first.any()]).tolist()
        if has_gaps:
            return None
        if not has_padding:
            return mask
        mask.end_keys = end.minimum(mask.keys.lengths)
    else:
        return None
    mask.first_keys = first.minimum(mask.keys.lengths)
    return mask


def _split_sequences(mask: RaptMask, sequence_ids: Tensor) -> RaptMask | None:
    if not (mask.hides_by_position_only and mask.shape[2] == mask.shape[3] and _can_read(sequence_ids)):
        return None
    is_start = pad(sequence_ids.diff(dim=1) != 0, (1, 0), value=True).flatten()
    mask.sequence_starts = pad(is_start, (0, 1), value=True).nonzero().flatten()
    return mask


def _find_first_chunk(mask: RaptMask, origins: Tensor, q_offset: int | Tensor, kv_offset: int) -> RaptMask | None:
    """Rapt's chunks count from the first key, which so becomes the first of the first query's chunk."""
    size = mask.pattern.attention_chunk
    has_whole_chunk = kv_offset == 0 or (isinstance(q_offset, int) and q_offset - kv_offset >= size - 1)
    if not (mask.pattern.causal and has_whole_chunk):
        return None
    first = origins + (q_offset - origins).clamp(min=0) // size * size - kv_offset
    if mask.first_keys is not None and mask.entries is None and (mask.first_keys > first).any():
        return None
    mask.first_keys = first.minimum(mask.keys.lengths if mask.end_keys is None else mask.end_keys)
    return mask


def _find_spans(mask: RaptMask, block_ids: Tensor) -> RaptMask | None:
    """The ids are those of the keys. Each must stand in one run."""
    pattern, (batch, _, queries, keys) = mask.pattern, mask.shape
    if queries == 1 and pattern.block_window_left == pattern.window_left:  # a block adds only later keys
        pattern.block_ids = None
        return mask
    if mask.entries is not None or block_ids.shape != (batch, keys) or not _can_read(block_ids):
        return None
    pattern.block_ids, ids = block_ids, pad(block_ids.cpu().clamp(min=-1), (1, 1), value=-1)
    changes = ids.diff(dim=1) != 0
    begins, ends = changes & (ids[:, 1:] >= 0), changes & (ids[:, :-1] >= 0)
    if (begins & (ids[:, 1:] <= ids[:, :-1].cummax(dim=1).values)).any():
        return None
    if begins.any():
        bounds = torch.stack([begins.nonzero()[:, 1], ends.nonzero()[:, 1]], dim=1)
        offsets = pad(begins.sum(dim=1).cumsum(0), (1, 0))
        mask.spans = rapt.Spans(bounds.to(mask.device), offsets.to(mask.device), pattern.block_window_left)
    return mask


def _entries(mask: RaptMask, visible: Tensor) -> rapt.Mask:
    _, _, queries, keys = mask.shape
    return rapt.Mask(visible.contiguous().flatten(), mask.keys.table[:, 0] * (queries * keys))


def _can_read(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))
