"""vLLM's whole engine on Rapt, a process for each run. Its logprobs are judged by those of transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("vllm")

from cpu_platform import DEVICE

from logprobs import draw_prompts, error_over_plain_attention, gap
from small_models import IMAGE, SHAPES, save_gemma4, save_model

HERE = Path(__file__).parent
ARGUMENTS = {"dtype": "bfloat16", "max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 160}
ARGUMENTS |= {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.1}
# Or each run would first compile kernels of vLLM's that it has no use for, and FlashInfer's for linear attention.
ARGUMENTS |= {"kernel_config": {"enable_jit_warmup": False}, "additional_config": {"gdn_prefill_backend": "triton"}}
UNCOMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


PROMPTS = draw_prompts(300, 5, 45, 125)
needs_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def generate(tmp_path, device):
    if device != DEVICE:
        pytest.skip(f"vLLM's platform here is {DEVICE}")

    def run(model, backend, prompts=PROMPTS, tokens=12, fault=None, varies_load=False, **arguments):
        arguments = ARGUMENTS | {"model": str(model), "attention_backend": backend} | arguments
        job = tmp_path / f"{backend}.json"
        work = {
            "arguments": arguments,
            "prompts": prompts,
            "tokens": tokens,
            "fault": fault,
            "varies_load": varies_load,
        }
        job.write_text(json.dumps(work))
        subprocess.run([sys.executable, HERE / "generate.py", job], check=True)
        return json.loads(job.read_text()) | {"prompts": prompts}

    return run


def saved(shape, tmp_path):
    save_model(shape, tmp_path / shape)
    return tmp_path / shape


def backend_for(shape):
    return "RAPT_MLA" if shape == "deepseek_v3" else "RAPT"


@pytest.mark.parametrize("shape", SHAPES)
def test_logprobs_are_as_close_as_those_of_plain_attention(generate, tmp_path, shape):
    if DEVICE == "cpu" and shape in ("gpt_oss", "qwen3_5_text"):
        pytest.skip("vLLM's own kernels for this model need a GPU")
    model = saved(shape, tmp_path)
    run = generate(model, backend_for(shape))
    assert error_over_plain_attention(model, run) < 2


def test_with_speculation_preemption_and_a_cached_prefix(generate, tmp_path):
    model = saved("llama", tmp_path)
    run = generate(
        model,
        "RAPT",
        draw_prompts(120, 120, 120, 120),
        24,
        speculative_config=NGRAMS,
        block_size=16,
        num_gpu_blocks_override=33,
    )
    for event in ("spec_decode_num_drafts", "num_preemptions", "prefix_cache_hits"):
        assert run["counts"][f"vllm:{event}"] > 0
    assert error_over_plain_attention(model, run) < 2


def test_a_lost_page_is_noticed(generate, tmp_path):
    model = saved("llama", tmp_path)
    assert error_over_plain_attention(model, generate(model, "RAPT", tokens=4, fault="a lost page", **UNCOMPILED)) > 10


WITH_IMAGES = [[*PROMPTS[0][:120], IMAGE, 5, 6, IMAGE, 7], PROMPTS[1], [2, IMAGE, 9]]
FOR_IMAGES = UNCOMPILED | {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 2, "video": 0, "audio": 0}}


@pytest.mark.parametrize("fault", [None, "no spans"])
def test_gemma_4_with_images(generate, tmp_path, fault):
    save_gemma4(tmp_path / "gemma4")
    run = generate(tmp_path / "gemma4", "RAPT", WITH_IMAGES, 6, fault, **FOR_IMAGES)
    error = error_over_plain_attention(tmp_path / "gemma4", run)
    assert error > 5 if fault else error < 2


@needs_gpu
@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_it_is_as_close_to_vllms_back_ends_as_they_are_to_each_other(generate, tmp_path, shape, cache):
    model, backend = saved(shape, tmp_path), backend_for(shape)
    peers = ("FLASHMLA", "TRITON_MLA") if backend == "RAPT_MLA" else ("FLASH_ATTN", "TRITON_ATTN")
    settings = UNCOMPILED | {"kv_cache_dtype": cache}
    if shape == "llama4_text":  # FlashAttention-4, vLLM's choice over FP8, fails on the lengths of its chunks
        settings["attention_config"] = {"flash_attn_version": 3}
    rapt, usual, other = (generate(model, name, **settings) for name in (backend, *peers))
    print(f"Rapt is {gap(rapt, usual):.4f} from {peers[0]}, and {peers[1]} is {gap(other, usual):.4f}")
    assert gap(rapt, usual) < 1.5 * gap(other, usual)


@needs_gpu
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_with_images_it_is_as_close_to_transformers_as_vllms_back_end_is(generate, tmp_path, cache):
    """Of vLLM's, only Triton serves spans over an FP8 cache."""
    save_gemma4(tmp_path / "gemma4")
    rapt, usual = (
        generate(tmp_path / "gemma4", name, WITH_IMAGES, kv_cache_dtype=cache, **FOR_IMAGES)
        for name in ("RAPT", "TRITON_ATTN")
    )
    errors = [error_over_plain_attention(tmp_path / "gemma4", run) for run in (rapt, usual)]
    print(f"Rapt is {gap(rapt, usual):.4f} from TRITON_ATTN; their errors are {errors} times that of bfloat16")
    assert errors[0] < 1.5 * errors[1]


@needs_gpu
@pytest.mark.parametrize("cache", ["auto", "fp8_ds_mla"])
def test_sparse_mla_is_as_close_to_vllms_back_ends_as_they_are_to_each_other(generate, tmp_path, cache):
    """Two prompts are longer than the 2048 keys that the indexer picks. Only FlashMLA reads records."""
    model, prompts = saved("deepseek_v32", tmp_path), draw_prompts(3500, 5, 2600, 300)
    settings = UNCOMPILED | {"max_model_len": 4096, "max_num_batched_tokens": 1024}
    runs = [("RAPT_MLA_SPARSE", cache), ("FLASHMLA_SPARSE", cache), ("FLASH_ATTN_MLA_SPARSE", "auto")]
    rapt, usual, other = (generate(model, name, prompts, kv_cache_dtype=kind, **settings) for name, kind in runs)
    print(f"Rapt is {gap(rapt, usual):.4f} from {runs[1][0]}, and {runs[2][0]} is {gap(other, usual):.4f}")
    assert gap(rapt, usual) < 1.5 * gap(other, usual)


@needs_gpu
def test_full_graphs_for_mixed_steps(generate, tmp_path):
    model = saved("llama", tmp_path)
    run = generate(model, "RAPT", compilation_config={"cudagraph_mode": "FULL"})
    assert error_over_plain_attention(model, run) < 2


@needs_gpu
@pytest.mark.parametrize("shape, fault", [*((shape, None) for shape in SHAPES), ("llama", "no invariance")])
def test_batch_invariance_gives_equal_bits_under_any_load(generate, tmp_path, monkeypatch, shape, fault):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, prompts = saved(shape, tmp_path), draw_prompts(2500, 5, 1018, 125)
    settings = {"max_model_len": 4096, "enable_prefix_caching": False}
    run = generate(model, backend_for(shape), prompts, 16, fault, varies_load=True, **settings)
    second_halves = [{name: steps[8:] for name, steps in output.items()} for output in run["outputs"]]
    assert (run["alone"] == run["outputs"]) == (fault is None)
    if shape != "qwen3_5_text":  # vLLM's linear attention sums a prompt in another order than its decodes
        assert (run["resumed"] == second_halves) == (fault is None)
