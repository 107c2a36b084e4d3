"""The keywords that vLLM's and SGLang's forks add, and what the door refuses."""

from collections.abc import Mapping
from typing import TypedDict

import torch
from torch import Tensor

from rapt.compat import _refusals
from rapt.compat._refusals import HINT, refuse, refuse_misplaced, require_flags, require_numbers

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]  # of Q, K and V


class ForkOptions(TypedDict, total=False):
    out: Tensor | None
    sinks: Tensor | None
    s_aux: Tensor | None  # vLLM's name for `sinks`
    q_v: Tensor | None  # vLLM's name for `qv`, with another default scale
    rel_bias: Tensor | None  # SGLang's bias by distance
    rel_bias_prep_cache: object  # a hint
    fa_version: int  # a hint
    ver: int  # a hint
    dropout_p: float  # this and the rest are refused unless they are off
    cp_world_size: int
    cp_rank: int
    only_qv: bool
    rel_bias_presheared: bool
    alibi_slopes: None
    cp_tot_seqused_k: None
    dynamic_causal: None
    output_scale: None
    score_mod: None
    mask_mod: None
    aux_tensors: None
    aux_tensor_leading_dims: None
    block_sparse_tensors: None
    gather_kv_indices: None
    gather_kv_valid_length: None
    sfq: None
    sfk: None
    sfv: None


_DOOR = "FlashAttention"
_OFF: dict[str, object] = {
    **dict.fromkeys(ForkOptions.__optional_keys__),
    **dict.fromkeys(["out", "sinks", "s_aux", "q_v", "fa_version", "ver"], HINT),  # any value is served
    **dict.fromkeys(["rel_bias", "rel_bias_prep_cache"], HINT),
    **dict.fromkeys(["dropout_p", "cp_rank", "only_qv", "rel_bias_presheared"], 0),
    "cp_world_size": 1,
}


def screen(fork: Mapping[str, object], descales: Descales, **tensors: Tensor | None) -> None:
    """Refuses unknown keywords, absent features and gradients, before anything is written."""
    _refusals.screen(_DOOR, fork, _OFF)
    tensors["q_descale"], tensors["k_descale"], tensors["v_descale"] = descales
    for name, value in (*tensors.items(), *fork.items()):
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            refuse(_DOOR, f"gradients, and {name} requires one: call it under torch.no_grad()")


def require_upstream_order(causal: bool, qv: Tensor | None, attention_chunk: int, sm_margin: int) -> None:
    """Any other known order puts a value of another kind in one of these places."""
    require_flags(causal=causal)  # SGLang's varlen call and FlashAttention-2 have the scale here,
    if qv is not None and not isinstance(qv, Tensor):  # and `causal` here
        refuse_misplaced("qv", "a tensor or None", qv)
    if isinstance(attention_chunk, float):  # releases without chunks have `softcap` here
        refuse_misplaced("attention_chunk", "an integer", attention_chunk)
    require_numbers(sm_margin=sm_margin)  # SGLang has `only_qv` here


def check_bias(bias: Tensor | None, q: Tensor, causal: bool, softcap: float) -> None:
    """Before anything is written. The fork defines it only for keys that are not ahead of their query."""
    if bias is None:
        return
    if not causal or softcap > 0:
        refuse(_DOOR, "rel_bias without causal, or under a softcap")
    if bias.shape[:-1] != q.shape[:-1]:
        raise ValueError(f"rel_bias must have the shape {[*q.shape[:-1], 'distances']}, not {list(bias.shape)}")


def either(name: str, value: Tensor | None, alias: str, alias_value: Tensor | None) -> Tensor | None:
    if value is not None and alias_value is not None:
        raise ValueError(f"{name} and {alias} are the same argument: give only one")
    return alias_value if value is None else value


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
