"""What Rapt declines, all of it before the first request."""

from typing import Any

from sglang.srt.configs.model_config import is_minimax_sparse
from sglang.srt.layers.attention.qsa.config import parse_qsa_profile
from sglang.srt.layers.radix_attention import RadixAttention

from rapt._serving import decline

_CACHE_TYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_SPECULATION = (None, "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")
_FLAGS = (
    "enable_unified_memory",
    "enable_page_major_kv_layout",
    "enable_hisparse",
    "enable_prefill_cp",
    "enable_two_batch_overlap",
    "enable_multi_layer_eagle",
    "speculative_adaptive",
    "dllm_algorithm",
)


def require_served_options(options: Any) -> None:
    needs = {f"--{flag.replace('_', '-')}": getattr(options, flag) for flag in _FLAGS}
    needs |= {
        f"--kv-cache-dtype {options.kv_cache_dtype}": options.kv_cache_dtype not in _CACHE_TYPES,
        f"--speculative-algorithm {options.speculative_algorithm}": options.speculative_algorithm not in _SPECULATION,
        "context parallelism": options.dcp_size > 1 or options.attn_cp_size > 1,
    }
    decline("SGLang's options", needs)


def require_served_model(runner: Any) -> None:
    config, pool = runner.model_config.hf_config, runner.token_to_kv_pool
    has_own_backend = (
        hasattr(runner.model_config.hf_text_config, "wrap_attention_backend")
        or config.architectures[0].startswith("Inkling")
        or is_minimax_sparse(config)
        or parse_qsa_profile(config) is not None
    )
    needs = {
        "models that bring attention kernels of their own": has_own_backend,
        "a window beside an always visible prompt": getattr(runner, "prefill_aware_swa", False),
        "a window pool per request": getattr(pool, "request_window", None) is not None,
        "quantised caches other than plain FP8": getattr(pool, "is_quantized_kv_cache", False),
    }
    decline(config.architectures[0], needs)
    for name, layer in runner.model.named_modules():
        if isinstance(layer, RadixAttention):
            needs = {
                "windows that start with their block": layer.window_anchor_at_start,
                f"the position encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
                f"a cap by {layer.logit_capping_method}": layer.logit_cap and layer.logit_capping_method != "tanh",
            }
            decline(name, needs)
