"""SGLang's whole engine on Rapt, in processes of its own for each run. Its logprobs are judged by transformers'."""

import json
import subprocess
import sys
from pathlib import Path
from shutil import copytree
from statistics import mean
from tempfile import mkdtemp

import pytest

pytest.importorskip("sglang")

from safetensors.torch import load_file, save_file
from without_gpu import DEVICE

from cases import over
from logprobs import draw_prompts, error_over_plain_attention, gap
from small_models import IMAGE, add_mtp_layer, save_gemma4, save_model

ARGUMENTS = {"dtype": "bfloat16", "context_length": 512, "max_running_requests": 4, "max_total_tokens": 4096}
ARGUMENTS |= {"mem_fraction_static": 0.5, "chunked_prefill_size": 160, "skip_tokenizer_init": True}
ARGUMENTS |= {"sampling_backend": "pytorch", "grammar_backend": "none"}
if DEVICE == "cpu":
    ARGUMENTS |= {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}
*FIRST, SHARING = draw_prompts(300, 5, 45)
ROUNDS = [FIRST, [SHARING]]
needs_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def generate(tmp_path, platform):
    def run(model, backend="rapt", rounds=ROUNDS, tokens=12, **arguments):
        arguments = ARGUMENTS | {"model_path": str(model), "attention_backend": backend} | arguments
        job = Path(mkdtemp(dir=tmp_path), "job.json")
        job.write_text(json.dumps({"arguments": arguments, "rounds": rounds, "tokens": tokens}))
        # A failing engine kills its process group.
        subprocess.run(
            [sys.executable, Path(__file__).with_name("run_engine.py"), job], check=True, start_new_session=True
        )
        return {"prompts": [prompt for prompts in rounds for prompt in prompts], "outputs": json.loads(job.read_text())}

    return run


def saved(shape, tmp_path):
    # SGLang's GPU kernel for an MTP layer's input takes no narrower model.
    save_model(shape, tmp_path / shape, **{"hidden_size": 512} if shape == "deepseek_v3" else {})
    return tmp_path / shape


def drafted_by(model, branches):
    """The model drafts for itself. Not every draft is right, since SGLang leaves out a prompt's first token there."""
    has_mtp = model.name == "deepseek_v3"  # SGLang loads no other draft from that architecture
    if has_mtp:
        add_mtp_layer(model)
    return {
        "speculative_algorithm": "EAGLE" if has_mtp else "STANDALONE",
        "speculative_draft_model_path": str(model),
        "speculative_num_steps": 3,
        "speculative_eagle_topk": branches,
        "speculative_num_draft_tokens": 4 * branches,
    }


RUNS = {
    "Llama": ("llama", {"enable_mixed_chunk": True}),
    "gpt-oss": ("gpt_oss", {}),
    "DeepSeek V3": ("deepseek_v3", {}),
}


@over(RUNS, "shape, arguments")
def test_logprobs_are_as_close_as_those_of_plain_attention(generate, tmp_path, monkeypatch, shape, arguments):
    monkeypatch.setenv("SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD", "128")  # so MLA takes both forms over a prefix
    model = saved(shape, tmp_path)
    run = generate(model, **arguments)
    assert shape == "gpt_oss" or run["outputs"][-1]["cached"] >= 96  # a window pool has let that prefix go
    assert error_over_plain_attention(model, run) < 2


def test_llama_4_in_pages_of_16(generate, tmp_path):
    """SGLang's class for text pairs rotary channels by halves, and only its class for images reorders the weights."""
    model = saved("llama4_text", tmp_path)
    reordered = copytree(model, tmp_path / "reordered")
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:
            weights[name] = weight.unflatten(0, (-1, 64, 2)).transpose(1, 2).flatten(0, 2)
    save_file(weights, reordered / "model.safetensors")
    assert error_over_plain_attention(model, generate(reordered, page_size=16)) < 2


DRAFTS = {
    "a chain": ("llama", 1, 1, 7),
    "a tree": ("llama", 2, 1, 7),
    "a tree in pages of 16": ("llama", 2, 16, 7),
    "a tree under a window": ("gpt_oss", 2, 1, 7),
    "a tree by an MTP layer": ("deepseek_v3", 2, 1, 9),  # that layer is half of the model
}


@over(DRAFTS, "shape, branches, page_size, bound")
def test_speculation(generate, tmp_path, shape, branches, page_size, bound):
    model = saved(shape, tmp_path)
    run = generate(model, page_size=page_size, **drafted_by(model, branches))
    assert error_over_plain_attention(model, run) < 2
    # Eleven tokens take 3 verifications if all drafts are accepted, and 11 if none is.
    assert 3 <= mean(output["verifications"] for output in run["outputs"]) < bound


@pytest.mark.parametrize("is_faulty", [False, True])
def test_gemma_4_with_images(generate, tmp_path, monkeypatch, is_faulty):
    if is_faulty:
        monkeypatch.setenv("PLANTED_FAULT", "1")
    save_gemma4(tmp_path / "gemma4")
    rounds = [[[*FIRST[0][:120], IMAGE, 5, 6, IMAGE, 7], [2, IMAGE, 9]]]
    # On a GPU, the vision tower's default attention does not mask an image's padding, whereas transformers does.
    arguments = {"skip_tokenizer_init": False, "chunked_prefill_size": None, "mm_attention_backend": "sdpa"}
    run = generate(tmp_path / "gemma4", rounds=rounds, tokens=6, **arguments)
    error = error_over_plain_attention(tmp_path / "gemma4", run)
    assert error > 5 if is_faulty else error < 2


@needs_gpu
@pytest.mark.parametrize("variant", ["plain", "fp8", "speculation"])
@pytest.mark.parametrize("shape", ["llama", "gpt_oss", "deepseek_v3"])
def test_it_is_as_close_to_transformers_as_fa3_is(generate, tmp_path, shape, variant):
    model = saved(shape, tmp_path)
    cache = {"kv_cache_dtype": "fp8_e4m3"} if variant == "fp8" else {}
    # Drafts must not change the logprobs. fa3 runs without them, since it fails on a draft model with a window pool.
    drafts = drafted_by(model, 2) if variant == "speculation" else {}
    runs = [generate(model, "rapt", **cache, **drafts), generate(model, "fa3", **cache)]
    errors = [error_over_plain_attention(model, run) for run in runs]
    print(f"Rapt is {gap(*runs):.4f} from fa3; their errors are {errors} times that of bfloat16")
    assert errors[0] < 1.5 * errors[1]
