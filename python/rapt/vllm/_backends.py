"""What Rapt serves. vLLM asks these questions at start-up, and takes those that are not answered here for a no."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from rapt.vllm._grouped import GroupedBuilder, GroupedImpl
from rapt.vllm._latent import LatentBuilder, LatentImpl
from rapt.vllm._sparse import SparseBuilder, SparseImpl

_LARGEST_DIM = 576


class _Backend(AttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int | MultipleOf]:
        return [MultipleOf(16)]  # any other size is right too, but TMA cannot bring its pages

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        *others: Any,
    ) -> str | None:
        name = ("RAPT_MLA_SPARSE" if use_sparse else "RAPT_MLA") if use_mla else "RAPT"
        if name != cls.get_name():
            return f"this model needs --attention-backend {name}, or as a draft that name in --speculative-config"
        if kv_cache_dtype == "fp8_ds_mla" and head_size not in (512, 576):
            return "the records of fp8_ds_mla have 512 or 576 channels"
        return None


class RaptBackend(_Backend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"]

    @staticmethod
    def get_name() -> str:
        return "RAPT"

    @staticmethod
    def get_builder_cls() -> type[GroupedBuilder]:
        return GroupedBuilder

    @staticmethod
    def get_impl_cls() -> type[GroupedImpl]:
        return GroupedImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return max(head_size, head_size_v) <= _LARGEST_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class RaptMLABackend(_Backend, MLACommonBackend):
    # vLLM's MLA layer reads any FP8 cache as e4m3.
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "RAPT_MLA"

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl


class RaptSparseMLABackend(_Backend):
    supported_kv_cache_dtypes: ClassVar = [*RaptMLABackend.supported_kv_cache_dtypes, "fp8_ds_mla"]

    @staticmethod
    def get_name() -> str:
        return "RAPT_MLA_SPARSE"

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_DIM

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
