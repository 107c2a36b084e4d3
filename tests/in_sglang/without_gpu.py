"""Without a GPU, importing this before SGLang lets that run on the CPU, in torch and interpreted Triton."""

import os
import sys
from importlib import import_module
from types import SimpleNamespace

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
if DEVICE == "cpu":
    os.environ |= {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
    sys.modules["vllm._custom_ops"] = SimpleNamespace(rotary_embedding=None)  # imported on an unknown platform

    # Speculation's own kernels have Triton forms, for Intel's GPUs.
    for name in ("spec_tree", "cache_locs"):
        import_module(f"sglang.kernels.ops.speculative.{name}")._is_xpu = True
    # Llama 4 otherwise counts on a rotation in place, which torch's form is not.
    import_module("sglang.srt.models.llama4")._is_npu = True
    # DeepSeek's MTP layer waits for a GPU when it takes the target's embedding.
    torch.cuda.synchronize = lambda *_: None
