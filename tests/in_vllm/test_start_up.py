"""How vLLM finds Rapt, and what Rapt declines before the first request."""

import importlib
import pickle
import subprocess
import sys

import pytest
import torch

pytest.importorskip("vllm")

from checked_layers import Grouped, Latent, Sparse
from played_engine import DEEPSEEK, SPARSE_DEEPSEEK
from vllm.model_executor.layers.attention import CrossAttention
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import _rapt_plugins
from cases import over


def test_the_entry_point_loads_nothing_of_rapt():
    program = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
load_general_plugins()
assert AttentionBackendEnum.RAPT and AttentionBackendEnum.RAPT_MLA and "rapt" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_new_process_can_unpickle_the_choice():
    _rapt_plugins.register_with_vllm()
    program = "import pickle, sys; assert pickle.load(sys.stdin.buffer).name == 'RAPT_MLA'"
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(AttentionBackendEnum.RAPT_MLA), check=True)


def test_registering_twice_does_no_harm():
    for _ in range(2):
        _rapt_plugins.register_with_vllm()
    assert AttentionBackendEnum.RAPT.get_class().get_name() == "RAPT"


def test_another_version_is_refused_once_rapt_is_selected(monkeypatch):
    backends = importlib.import_module("rapt.vllm")
    monkeypatch.setattr(_rapt_plugins, "version", lambda _: "0.37.1")
    _rapt_plugins.register_with_vllm()
    with pytest.raises(ImportError, match=r"needs vLLM 0\.36, but this is vLLM 0\.37\.1"):
        importlib.reload(backends)


def test_a_version_that_takes_no_new_names_only_gets_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(_rapt_plugins, "version", lambda _: "0.26.0")
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    monkeypatch.setattr(_rapt_plugins.logging.getLogger("vllm.rapt"), "warning", warnings.append)
    _rapt_plugins.register_with_vllm()
    assert warnings == ["Rapt's back end needs vLLM 0.36, but this is vLLM 0.26.0"]


@over(
    {
        "an MLA model": (Latent, {"model": DEEPSEEK, "attention_backend": "RAPT"}, "--attention-backend RAPT_MLA"),
        "a sparse model": (Sparse, {"model": SPARSE_DEEPSEEK, "attention_backend": "RAPT_MLA"}, "RAPT_MLA_SPARSE"),
        "another model": (Grouped, {"attention_backend": "RAPT_MLA"}, "--attention-backend RAPT,"),
        "float32": (Grouped, {"dtype": "float32"}, "dtype not supported"),
        "scales per token": (Grouped, {"kv_cache_dtype": "fp8_per_token_head"}, "kv_cache_dtype not supported"),
        "MLA over e5m2": (Latent, {"model": DEEPSEEK, "kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        "MLA under a window": (lambda: Latent(sliding_window=64), {"model": DEEPSEEK}, "sliding window"),
        "a wide head": (lambda: Grouped(dim=640), {}, "head_size not supported"),
        "pages of 8": (Grouped, {"block_size": 8}, "block_size not supported"),
        "ALiBi under a cap": (lambda: Grouped(alibi=True, soft_cap=30.0), {}, "ALiBi under a soft cap"),
        "ALiBi across": (lambda: Grouped(alibi=True, kind=CrossAttention), {}, "ALiBi in an encoder"),
    },
    "layer, arguments, reason",
)
def test_what_is_declined(start, layer, arguments, reason):
    with pytest.raises((ValueError, NotImplementedError), match=reason):
        start(layer(), **arguments)


def test_alibi_that_looks_ahead_is_declined(start, device):
    """vLLM's falls off both ways."""
    engine = start(Grouped(alibi=True))
    for causal in (False, torch.ones(1, dtype=torch.int32, device=device)):
        with pytest.raises(NotImplementedError, match="causal attention only"):
            engine.step({"a": 4}, causal=causal)


def test_graphs_may_hold_any_batch(start):
    assert start(Grouped()).graphs.min_cg_support == AttentionCGSupport.ALWAYS
