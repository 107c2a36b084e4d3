"""FlashAttention-3's forward calls, served by Rapt on CUDA and CPU tensors."""

from typing import NoReturn

from rapt.compat.flash_attn._calls import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from rapt.compat.flash_attn._combine import flash_attn_combine

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"Rapt's FlashAttention door does not have {name}")
