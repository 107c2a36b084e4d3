"""Says once per forward pass, in Rapt's terms, which keys each query sees."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

import rapt
from rapt.transformers._keywords import refuse
from rapt.transformers._patterns import Pattern, recognise

# Older code hides a key by adding -10000, which bfloat16 rounds to this.
_HIDING_BIAS = -9984.0


@dataclass
class RaptMask:
    """Stands in for the 4-D mask. It is no tensor, so that a model with attention of its own cannot misread it."""

    ndim: ClassVar[int] = 4  # transformers takes a mask of two axes for padding

    shape: tuple[int, int, int, int]  # batch, 1, queries, keys
    pattern: Pattern
    keys: rapt.BlockTable  # each row of the batch is one page
    uses_whole_pages: bool = True
    first_keys: Tensor | None = None
    end_keys: Tensor | None = None
    entries: rapt.Mask | None = None
    sequence_starts: Tensor | None = None  # an indptr over all tokens of the batch

    @property
    def hides_by_position_only(self) -> bool:
        return self.uses_whole_pages and self.first_keys is None and self.entries is None

    def contiguous(self) -> "RaptMask":
        """Some versions of `generate` ask this of any mask."""
        return self

    def to(self, device: object = None, **_: object) -> "RaptMask":
        """A model spread over several devices moves its mask to each."""
        if not isinstance(device, torch.device | str | int):
            self._refuse_tensor_use()

        def move(value: Any) -> Any:
            if is_dataclass(value) and not isinstance(value, type):
                return replace(value, **{field.name: move(getattr(value, field.name)) for field in fields(value)})
            return value.to(device) if isinstance(value, Tensor) else value

        moved: RaptMask = move(self)
        return moved

    def _refuse_tensor_use(self, *_: object, **__: object) -> NoReturn:
        refuse("this model, which computes with its attention mask outside transformers' attention interface")

    __add__ = __radd__ = __getitem__ = size = _refuse_tensor_use
    dtype = property(_refuse_tensor_use)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | RaptMask | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_hints: Any,
) -> RaptMask:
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
    if mask is not None:
        return mask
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
    return from_tensor(visible, shape)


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


def _entries(mask: RaptMask, visible: Tensor) -> rapt.Mask:
    _, _, queries, keys = mask.shape
    return rapt.Mask(visible.contiguous().flatten(), mask.keys.table[:, 0] * (queries * keys))


def _can_read(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))
