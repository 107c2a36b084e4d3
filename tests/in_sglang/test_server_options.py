"""What SGLang makes of its options when Rapt is named."""

import subprocess
import sys

import pytest

pytest.importorskip("sglang")

from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.server_args import ServerArgs
from transformers import AutoConfig

from cases import over

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "exaone4": "Exaone4ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4_text": "Gemma4ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
}


@pytest.fixture
def resolve(tmp_path, device, platform):
    def resolved(shape, **options):
        AutoConfig.for_model(shape, architectures=[ARCHITECTURES[shape]], dtype="bfloat16").save_pretrained(tmp_path)
        options = {"attention_backend": "rapt", "mem_fraction_static": 0.5} | options
        arguments = ServerArgs(model_path=str(tmp_path), device=device, **options)
        arguments.resolve_once()
        return resolved_view(arguments)

    return resolved


@pytest.mark.parametrize("shape", ["gpt_oss", "exaone4", "gemma4_text"])
def test_models_with_a_fixed_list_of_names(resolve, shape):
    assert resolve(shape).attention_backend == "rapt"


def test_rapt_for_decodes_alone(resolve):
    options = resolve("gpt_oss", attention_backend="triton", decode_attention_backend="rapt")
    assert (options.attention_backend, options.decode_attention_backend) == ("triton", "rapt")


def test_deterministic_mode_keeps_the_radix_cache(resolve):
    assert not resolve("llama", enable_deterministic_inference=True).disable_radix_cache


def test_no_chunk_ends_inside_an_image(resolve):
    assert resolve("gemma3").chunked_prefill_size > 0
    assert resolve("gemma3", enable_multimodal=True).chunked_prefill_size == -1
    assert resolve("gemma3", enable_multimodal=True, attention_backend="triton").chunked_prefill_size > 0
    with pytest.raises(ValueError, match="inside an image"):
        resolve("gemma3", enable_multimodal=True, chunked_prefill_size=2048)


def test_a_sparse_model_keeps_its_indexer(resolve, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_: (9, 0))
    assert resolve("deepseek_v32").attention_backend == "dsa"
    with pytest.raises(ValueError, match="dsa_decode_backend is tilelang"):
        resolve("deepseek_v32", dsa_decode_backend="tilelang")


@over(
    {
        "a mode": ({"enable_two_batch_overlap": True, "moe_a2a_backend": "deepep"}, "--enable-two-batch-overlap"),
        "context parallelism": ({"tp_size": 2, "attn_cp_size": 2}, "context parallelism"),
    },
    "options, message",
)
def test_what_is_declined(resolve, options, message):
    with pytest.raises(NotImplementedError, match=message):
        resolve("llama", **options)


def test_another_back_end_never_runs_in_its_place(resolve):
    with pytest.raises(ValueError, match="attention_backend is triton"):
        resolve("llama", prefill_attention_backend="triton", decode_attention_backend="triton")


def test_a_failed_registration_is_raised_once_the_name_is_used(platform):
    program = """
import _rapt_plugins
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.plugins import load_plugins

_rapt_plugins.version = lambda _: "2.0.0"
load_plugins()
ATTENTION_BACKENDS["rapt"](None)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("register with SGLang: Rapt's back end needs SGLang 1.0, but this is SGLang 2.0.0\n")
