"""Models of real shapes, with few layers and random weights at a scale at which attention decides the logits."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 128
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WINDOWS = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
SHAPES = {
    "llama": {"head_dim": 128, "max_position_embeddings": 4096},
    "gemma3_text": _WINDOWS | {"head_dim": 256, "num_attention_heads": 4},
    "gpt_oss": _WINDOWS | {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 4},
    "qwen3_5_text": {"head_dim": 256, "layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v3": {"num_key_value_heads": 8, "q_lora_rank": 128, "first_k_dense_replace": 2},
}
SPARSE_SHAPES = {"deepseek_v32": SHAPES["deepseek_v3"] | {"num_attention_heads": 16, "num_key_value_heads": 16}}


@torch.no_grad()
def save_model(shape, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(shape, **_SIZES | (SHAPES | SPARSE_SHAPES)[shape]))
    for name, weight in model.named_parameters():
        if "sinks" in name:
            weight.normal_(2)
        elif weight.ndim == 2:
            # Flat scores would average a long context to nothing.
            weight.normal_(std=(2 if "q_proj" in name or "q_b_proj" in name else 1) * weight.shape[1] ** -0.5)
    model.bfloat16().save_pretrained(folder)
