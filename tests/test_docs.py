"""The manual's examples run and do what they say, and its links lead somewhere."""

import copy
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from manual import PAGES, anchors, examples, local_links
from reference import assert_lse_close, assert_rows_close, attend
from rotation import rotated
from traces import counted, read_slices


def assert_causal_attention(out, q, k, v):
    assert_rows_close(out, attend(q, k, v, causal=True)[0], q.dtype)


def stored(cache, first_page, keys):
    """A request's keys, where its pages are neighbours."""
    return cache[first_page:].flatten(0, 1)[:keys]


def check_readme(ran):
    for rows, page, keys in ((slice(20), 0, 20), (slice(20, 21), 2, 30)):
        k, v = stored(ran.k_cache, page, keys), stored(ran.v_cache, page, keys)
        assert_causal_attention(ran.out[rows], ran.q[rows], k, v)


def check_concepts(ran):
    steps = [(ran.prefill, ran.q, ran.k, ran.v), (ran.decode, ran.new_q, ran.new_k, ran.new_v)]
    if ran.q.is_cuda:
        steps.append((ran.replayed, ran.last_q, ran.last_k, ran.last_v))
    out, q, k, v = map(torch.cat, zip(*steps, strict=True))
    for request, prompt in enumerate((range(20), range(20, 23))):
        assert_causal_attention(ran.ragged[prompt], q[prompt], k[prompt], v[prompt])
        rows = [*prompt, *range(23 + request, len(q), 2)]
        assert_causal_attention(out[rows], q[rows], k[rows], v[rows])


def check_flashinfer(ran):
    out, lse = attend(ran.q[:1], *(stored(side, 0, 20) for side in ran.kv_cache.unbind(1)))
    assert_rows_close(ran.out[:1], out, ran.q.dtype)
    assert_lse_close(ran.lse[:1] * math.log(2), lse, ran.q.dtype)


def check_flash_attn(ran):
    k, v = (torch.cat([stored(cache, 0, 20), new[0]]) for cache, new in ((ran.k_cache, ran.k), (ran.v_cache, ran.v)))
    assert_causal_attention(ran.out[0], ran.q[0], k, v)


def check_mla(ran):
    k = stored(ran.k_cache, 2, 70)
    for out in (ran.out[1], ran.wrapper_out[1:]):
        assert_causal_attention(out, ran.q[1], k, k[..., :512])


def check_sparse(ran):
    codes, scales, tail = ran.cache.flatten(0, 1)[[199, 7, 130, 64]].split([512, 16, 128], dim=-1)
    wide = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, dim=-1)
    k = torch.cat([wide, tail.view(torch.bfloat16)], dim=-1)
    torch.testing.assert_close(k, ran.latents[[199, 7, 130, 64]].float(), rtol=2**-4, atol=2**-12)
    assert_causal_attention(ran.out, ran.q, k, k[..., :512])


def check_rotary(ran):
    assert_rows_close(ran.k_cache[1, :3], rotated(ran.k, ran.rotary, ran.norm), ran.k.dtype)


def check_extend(ran):
    k, v = (torch.cat([cache[ran.kv_indices], new]) for cache, new in ((ran.k_buffer, ran.k), (ran.v_buffer, ran.v)))
    assert_causal_attention(ran.out, ran.q, k, v)


def check_distributed(ran):
    assert_causal_attention(ran.out[:1], ran.q[:1], stored(ran.k_cache, 0, 20), stored(ran.v_cache, 0, 20))


def check_compile(ran):
    """The last step sees the keys of all four."""
    for request in range(2):
        assert_causal_attention(ran.out[request, None], ran.q[-1:, request], ran.k[:, request], ran.v[:, request])


def check_transformers(ran):
    """Each new token is the likeliest under eager attention in float32, or so close that bfloat16 may prefer it."""
    assert ran.model.config._attn_implementation == "rapt"
    eager = copy.deepcopy(ran.model).float()
    eager.set_attn_implementation("eager")
    prompts, end = [prompt[prompt != 0].tolist() for prompt in ran.prompts], ran.config.eos_token_id
    batched = {tuple(result.prompt_ids): result.generated_tokens for result in ran.results.values()}
    assert torch.equal(ran.tokens[:, :4], ran.prompts)
    for prompt, generated in zip(prompts, ran.tokens[:, 4:].tolist(), strict=True):
        for new in (generated, batched[tuple(prompt)]):
            count = new.index(end) + 1 if end in new else ran.greedy.max_new_tokens
            logits = eager(torch.tensor([prompt + new[: count - 1]], device=eager.device)).logits[0, -count:]
            assert (logits[range(count), new[:count]] >= logits.amax(-1) - 0.1 * logits.std(-1)).all()


def check_tracing(_):
    for name in ("attention", "batch"):
        assert counted(read_slices(Path(f"{name}.perfetto-trace")))["prefill"] > 0


CHECKS = {
    "README.md": check_readme,
    "compile.md": check_compile,
    "concepts.md": check_concepts,
    "distributed.md": check_distributed,
    "extend.md": check_extend,
    "flash_attn.md": check_flash_attn,
    "flashinfer.md": check_flashinfer,
    "mla.md": check_mla,
    "rotary.md": check_rotary,
    "sparse.md": check_sparse,
    "tracing.md": check_tracing,
    "transformers.md": check_transformers,
}


@pytest.fixture
def process_group(default_device, monkeypatch):
    backend = "nccl" if default_device == "cuda" else "gloo"
    monkeypatch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def pages_and_devices():
    for name, page in PAGES.items():
        if not all(example.needs_gpu for example in examples(page)):
            yield pytest.param(name, "cpu")
        if examples(page):
            yield pytest.param(name, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("name, default_device", list(pages_and_devices()))
def test_examples(name, default_device, request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if name == "distributed.md":
        request.getfixturevalue("process_group")
    variables = {"__name__": "__main__"}
    with torch.device(default_device):
        for example in examples(PAGES[name]):
            if default_device == "cuda" or not example.needs_gpu:
                exec(compile(example.code, PAGES[name], "exec"), variables)
    CHECKS[name](SimpleNamespace(**variables))


def test_every_page_with_examples_has_a_check():
    assert set(CHECKS) == {name for name, page in PAGES.items() if examples(page)}


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for file, anchor in local_links(PAGES[name]):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_readme_lists_every_page():
    linked = {file.name for file, _ in local_links(PAGES["README.md"])}
    assert set(PAGES) - linked == {"README.md"}
