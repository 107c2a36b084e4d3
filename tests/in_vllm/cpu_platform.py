"""Without a GPU, importing this before the rest of vLLM gives it a platform that selects back ends as CUDA's does.

vLLM's CUDA wheel then has none, and its CPU platform would ignore the selected back end.
"""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    # vLLM keeps Triton without a driver only if the GPUs are hidden on purpose.
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

import vllm.platforms  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum  # noqa: E402

# For a whole engine.
ENVIRONMENT = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
WITHOUT_GPU = {"worker_cls": "cpu_worker.Worker", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}


class CpuAsHopper(Platform):
    _enum = PlatformEnum.CPU
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        questions = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**questions):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector_config):
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

        return MLAPrefillBackendEnum.CPU.get_class()

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True


if DEVICE == "cpu":
    InterpretedFunction.constexprs = ()  # vLLM asks for what only a compiled kernel has
    vllm.platforms.current_platform = CpuAsHopper()
