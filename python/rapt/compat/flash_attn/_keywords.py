"""The keywords that vLLM's and SGLang's forks add, and what the door refuses."""

from collections.abc import Mapping
from typing import TypedDict

import torch
from torch import Tensor

from rapt.compat._refusals import refuse, refuse_given

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]  # of Q, K and V


class ForkOptions(TypedDict, total=False):
    out: Tensor | None
    sinks: Tensor | None
    s_aux: Tensor | None  # vLLM's name for `sinks`
    q_v: Tensor | None  # vLLM's name for `qv`, with another default scale
    fa_version: int  # a hint
    ver: int  # a hint
    dropout_p: float  # this and the rest are refused unless they are off
    alibi_slopes: None
    cp_world_size: int
    cp_rank: int
    cp_tot_seqused_k: None
    score_mod: None
    aux_tensors: None


_DOOR = "FlashAttention"
_KNOWN = ForkOptions.__optional_keys__
_OFF = {"dropout_p": 0, "cp_world_size": 1, "cp_rank": 0, "attention_chunk": 0} | dict.fromkeys(
    ["alibi_slopes", "cp_tot_seqused_k", "score_mod", "aux_tensors", "rotary_cos", "rotary_sin", "rotary_seqlens"]
)


def screen(fork: Mapping[str, object], descales: Descales, **arguments: object) -> None:
    """Refuses unknown keywords, absent features and gradients, before anything is written."""
    if not _KNOWN.issuperset(fork):
        raise TypeError(f"Rapt's {_DOOR} door got an unexpected keyword argument {min(fork.keys() - _KNOWN)!r}")
    arguments["q_descale"], arguments["k_descale"], arguments["v_descale"] = descales
    for name, value in (*arguments.items(), *fork.items()):
        if value is None:
            continue
        if name in _OFF and (isinstance(value, Tensor) or value != _OFF[name]):
            refuse_given(_DOOR, **{name: value})
        if isinstance(value, Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                refuse(_DOOR, f"gradients, and {name} requires one: call it under torch.no_grad()")
            if name in ("q", "qv", "q_v") and is_fp8(value):
                refuse(_DOOR, f"FP8 queries: {name} must be float16 or bfloat16, whatever the cache is")


def either(name: str, value: Tensor | None, alias: str, alias_value: Tensor | None) -> Tensor | None:
    if value is not None and alias_value is not None:
        raise ValueError(f"{name} and {alias} are the same argument: give only one")
    return alias_value if value is None else value


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def require_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must have the shape [{', '.join(axes)}], not {list(tensor.shape)}")
