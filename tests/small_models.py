"""Models of real shapes, with few layers and random weights at a scale at which attention decides the logits."""

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 128
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WINDOWS = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 1e4}
SHAPES = {
    "llama": {"head_dim": 128, "max_position_embeddings": 4096},
    "gemma3_text": _WINDOWS | {"head_dim": 256, "num_attention_heads": 4},
    "gpt_oss": _WINDOWS | {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 4},
    "qwen3_5_text": {"head_dim": 256, "layer_types": ["linear_attention", "full_attention"]},
    "llama4_text": {
        "head_dim": 128,
        "attention_chunk_size": 64,
        "num_hidden_layers": 4,  # SGLang takes every fourth for a global one, whatever the config says
        "no_rope_layers": [1, 1, 1, 0],
        "interleave_moe_layer_step": 5,
    },
    "deepseek_v3": {
        "num_key_value_heads": 8,
        "q_lora_rank": 128,
        "first_k_dense_replace": 2,
        "moe_layer_freq": 1,
        "rope_parameters": _YARN,
    },
}
SPARSE_SHAPES = {"deepseek_v32": SHAPES["deepseek_v3"] | {"num_attention_heads": 16, "num_key_value_heads": 16}}


_IMAGE_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
IMAGE, IMAGE_ROWS = VOCABULARY, 70  # the first of those, and the most that it stands for: more than the window


def save_model(shape, folder, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(shape, **_SIZES | (SHAPES | SPARSE_SHAPES)[shape] | changes)
    _save(AutoModelForCausalLM.from_config(config), folder)


def add_mtp_layer(folder):
    """To a saved DeepSeek V3. It repeats the first layer, whose MLP is its shared experts: some drafts are right."""
    config = AutoConfig.from_pretrained(folder)
    config.update({"num_nextn_predict_layers": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"})
    config.update({"n_shared_experts": 4, "moe_intermediate_size": config.intermediate_size // 4})
    config.save_pretrained(folder)
    weights, first = load_file(folder / "model.safetensors"), "model.layers.0."
    layer = {
        name.removeprefix(first).replace("mlp.", "mlp.shared_experts."): weight
        for name, weight in weights.items()
        if name.startswith(first)
    }
    hidden, inner, experts = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    for expert in range(experts):
        for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
            layer[f"mlp.experts.{expert}.{name}_proj.weight"] = torch.zeros(shape)
    layer |= {"mlp.gate.weight": torch.zeros(experts, hidden), "mlp.gate.e_score_correction_bias": torch.zeros(experts)}
    layer |= {f"{name}.weight": torch.ones(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.eye(hidden, 2 * hidden) * hidden**-0.5  # the embedding, as before its norm
    for name, weight in layer.items():
        weights[f"model.layers.{config.num_hidden_layers}.{name}"] = weight.to(torch.bfloat16, copy=True)
    save_file(weights, folder / "model.safetensors")


def save_gemma4(folder):
    """With its vision tower, and the tokenizer and processor that images need."""
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()  # SGLang turns a prompt with images into text and back
    special = _IMAGE_TOKENS | {name: f"<{name}>" for name in ("audio_token", "boa_token", "eoa_token")}
    words.add_special_tokens(list(special.values()))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", extra_special_tokens=special
    )
    images = transformers.Gemma4ImageProcessor(max_soft_tokens=IMAGE_ROWS)
    parts = (transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, transformers.Gemma4VideoProcessor())
    transformers.Gemma4Processor(*parts, image_seq_length=IMAGE_ROWS).save_pretrained(folder)
    text = _SIZES | _WINDOWS | {"vocab_size": VOCABULARY + 64, "hidden_size_per_layer_input": 0}
    text |= {"global_head_dim": 512, "use_bidirectional_attention": "vision", "max_position_embeddings": 4096}
    vision = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "position_embedding_size": 64}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "default_output_length": IMAGE_ROWS}
    ids = {f"{name}_id": IMAGE + nth for nth, name in enumerate([*_IMAGE_TOKENS, "audio_token"])}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, **ids)
    model = transformers.Gemma4ForConditionalGeneration(config)
    for name, weight in model.model.language_model.named_parameters():
        if "q_norm" in name:
            weight.data.fill_(2 * len(weight) ** -0.5)  # it stands for the scale of the scores
    _save(model, folder)


def random_image(seed):
    colours = torch.randint(256, (8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(colours.numpy()).resize((384, 384), Image.Resampling.NEAREST)


@torch.no_grad()
def _save(model, folder):
    for name, weight in model.named_parameters():
        if "sinks" in name:
            weight.normal_(2)
        elif weight.ndim == 2:
            # Flat scores would average a long context to nothing.
            weight.normal_(std=(2 if "q_proj" in name or "q_b_proj" in name else 1) * weight.shape[1] ** -0.5)
    model.bfloat16().save_pretrained(folder)
