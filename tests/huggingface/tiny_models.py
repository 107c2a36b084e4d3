"""Small random models of transformers, their inputs, and eager attention as their judge."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

import rapt.transformers  # noqa: E402, F401

VOCABULARY, WIDTH, LAYERS, WINDOW, TOKENS, NEW_TOKENS = 256, 128, 2, 24, 50, 6
PAGES, PAGE_SIZE = 64, 16
# Of a row of logits. Rapt's own bound is 1e-5, and eager attention and the layers between add as much.
FLOAT32_ERROR = 2e-5

SIZES = dict(vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=LAYERS)
NO_SPECIAL_TOKENS = dict(pad_token_id=0, bos_token_id=None, eos_token_id=None)
DECODERS = {
    "llama": dict(num_attention_heads=8, num_key_value_heads=2, head_dim=128),
    "gemma2": dict(
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=256,
        query_pre_attn_scalar=144,
        sliding_window=WINDOW,
        attn_logit_softcapping=2.0,
        tie_word_embeddings=False,
    ),
    # All experts serve every token, or rounding could send one to another expert and swamp attention's error.
    "gpt_oss": dict(
        num_attention_heads=8,
        num_key_value_heads=1,
        head_dim=64,
        sliding_window=WINDOW,
        num_local_experts=2,
        num_experts_per_tok=2,
        experts_implementation="batched_mm",
    ),
}
GQA = dict(num_attention_heads=4, num_key_value_heads=2)
# Its last two layers attend to the keys of the first two.
GEMMA4 = GQA | dict(
    head_dim=64,
    global_head_dim=64,
    num_hidden_layers=4,
    num_kv_shared_layers=2,
    layer_types=["sliding_attention", "full_attention"] * 2,
    sliding_window=WINDOW,
    vocab_size_per_layer_input=VOCABULARY,
    hidden_size_per_layer_input=8,
)
# The tokens of each row that are no padding.
PADDINGS = {
    "none": [[(0, TOKENS)]] * 3,
    "left": [[(0, TOKENS)], [(11, TOKENS)], [(TOKENS - 3, TOKENS)]],
    "right": [[(0, TOKENS)], [(0, 37)], [(0, 3)]],
    "gaps": [[(0, TOKENS)], [(2, 30), (41, TOKENS)], [(0, 5), (TOKENS - 1, TOKENS)]],
}


def random_model(kind, auto_class=transformers.AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | NO_SPECIAL_TOKENS | DECODERS.get(kind, {}) | settings)
    return randomised(auto_class.from_config(config, attn_implementation="eager"))


def randomised(model):
    """Scores have a spread of 1 to 2, so that attention picks keys, and sinks are as large as the best of them."""
    for name, weights in model.named_parameters():
        if name.endswith("sinks"):
            weights.uniform_(2, 5)
        elif weights.ndim == 2:
            gain = 1.25 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1
            weights.normal_(std=gain * weights.shape[1] ** -0.5)
        weights.copy_(weights.bfloat16())
    return model.eval()


def using(model, implementation, dtype=torch.float32):
    """A copy. Buffers, such as RoPE's frequencies, stay in float32 as they do when a model is loaded."""
    model = copy.deepcopy(model)
    for weights in model.parameters():
        weights.data = weights.data.to(dtype)
    model.set_attn_implementation(implementation)
    return model


class Contest:
    """A model with Rapt, in float32 on the CPU or bfloat16 on the GPU, and the eager models that judge it."""

    def __init__(self, model, device):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self.exact = model.to(device)
        self.rapt = using(model, "rapt", dtype)
        self.rounded = None if device == "cpu" else using(model, "eager", dtype)

    def judge(self, got, compute):
        """`compute` takes an eager model to the rows that `got` should hold."""
        want = compute(self.exact)
        assert got.shape == want.shape
        if self.rounded is None:
            assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() <= FLOAT32_ERROR
        else:
            assert (got.float() - want).norm() <= 2 * (compute(self.rounded).float() - want).norm()

    def judge_both(self, compute):
        self.judge(compute(self.rapt), compute)


def random_tokens(*shape, device="cpu"):
    return torch.randint(1, VOCABULARY, shape).to(device)


def padded_batch(padding, device="cpu"):
    mask = torch.zeros(3, TOKENS, dtype=torch.long)
    for row, spans in enumerate(PADDINGS[padding]):
        for begin, end in spans:
            mask[row, begin:end] = 1
    return random_tokens(3, TOKENS, device=device), mask.to(device)


def run_batch(model, prompts, new_tokens, **settings):
    """Steps are smaller than the longest prompts, so those come in chunks, beside the others' decodes."""
    page_size = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    settings = {page_size: PAGE_SIZE, "num_blocks": PAGES, "max_batch_tokens": 32, "return_logprobs": True} | settings
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings),
        progress_bar=False,
    )
    return list(results.values())


def generate_batch(model, prompts, new_tokens, **settings):
    results = run_batch(model, prompts, new_tokens, **settings)
    assert [result.error for result in results] == [None] * len(prompts)
    assert [result.prompt_ids for result in results] == prompts
    return results
