"""Rapt's name in SGLang's resolution of its options, much of which goes by fixed lists of names."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from _rapt_plugins import SGLANG_BACKEND as NAME

Step = Callable[[Any], None]

_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_DRAFT_FIELD = "speculative_draft_attention_backend"
_WITH_FIXED_LISTS = ("GptOss", "Llama4", "Gemma4", "Exaone4", "ExaoneMoE", "ExaoneMoe")
_SPARSE_KERNELS = ("fa3", "flashmla_sparse", "flashmla_kv")  # those that `rapt.sglang` replaces


def is_named(server_args: Any) -> bool:
    """By the user. Resolution leaves those fields as they were typed."""
    return any(getattr(server_args, field) == NAME for field in (*_FIELDS, _DRAFT_FIELD))


def has_bidirectional_images(model_config: Any) -> bool:
    config = model_config.hf_config
    is_gemma_4 = config.architectures[0].startswith("Gemma4")
    return bool(model_config.is_multimodal) and (
        getattr(model_config.hf_text_config, "use_bidirectional_attention", None) == "vision"
        if is_gemma_4
        else config.architectures[0] == "Gemma3ForConditionalGeneration"
    )


def register() -> None:
    register_resolution_hook("handle_gpu_memory_settings")(_fit_model)
    register_resolution_hook("handle_model_specific_adjustments")(_pass_model_lists)
    register_resolution_hook("handle_speculative_decoding")(_pass_as_fa3)
    register_resolution_hook("validate_training_free_loop")(_check_outcome)  # the last step
    choices.add_draft_attention_backend_choices([NAME])
    choices.add_chunked_prefix_cache_attention_backend(NAME)
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])


def _rename(server_args: Any, fields: list[str], name: str) -> None:
    declare_resolution(server_args, NAME, **dict.fromkeys(fields, name))


def _named_fields(server_args: Any, fields: tuple[str, ...] = _FIELDS) -> list[str]:
    view = resolved_view(server_args)
    return [field for field in fields if getattr(view, field) == NAME]


def _is_sparse(server_args: Any) -> bool:
    from sglang.srt.configs.model_config import is_deepseek_dsa

    return bool(is_deepseek_dsa(model_config_of(server_args).hf_config))


def _fit_model(server_args: Any, step: Step) -> None:
    if is_named(server_args) and _is_sparse(server_args):
        # Under any other name SGLang would attend to every key. This one has the indexer, and gets Rapt's kernels.
        _rename(server_args, [*_FIELDS[:1], *_named_fields(server_args, (*_FIELDS, _DRAFT_FIELD))], "dsa")
    elif _named_fields(server_args, _FIELDS[:2]) and has_bidirectional_images(model_config_of(server_args)):
        reason = "a chunk could end inside an image, whose first tokens need its last"
        if (server_args.chunked_prefill_size or -1) > 0:
            raise ValueError(f"Rapt does not serve --chunked-prefill-size with this model's images, since {reason}")
        logging.getLogger("sglang.rapt").warning(f"Rapt turns chunked prefill off, since {reason}")
        declare_resolution(server_args, NAME, chunked_prefill_size=-1)
    step(server_args)


def _pass_as_fa3(server_args: Any, step: Step) -> None:
    fields = _named_fields(server_args)
    _rename(server_args, fields, "fa3")
    step(server_args)
    _rename(server_args, fields, NAME)


def _pass_model_lists(server_args: Any, step: Step) -> None:
    """Only for the models that have one, since others would get FlashAttention's limits."""
    if is_named(server_args) and model_config_of(server_args).hf_config.architectures[0].startswith(_WITH_FIXED_LISTS):
        return _pass_as_fa3(server_args, step)
    return step(server_args)


def _check_outcome(server_args: Any, step: Step) -> None:
    step(server_args)
    if not is_named(server_args):
        return
    from rapt.sglang import require_served_options

    view, is_sparse = resolved_view(server_args), _is_sparse(server_args)
    named = [field for field in _FIELDS if getattr(server_args, field) == NAME]
    expected: dict[str, tuple[str, ...]] = dict.fromkeys(named, ("dsa" if is_sparse else NAME,))
    if is_sparse:
        expected |= dict.fromkeys(["dsa_prefill_backend", "dsa_decode_backend"], _SPARSE_KERNELS)
    for field, names in expected.items():
        if getattr(view, field) not in names:
            raise ValueError(f"Rapt is named, but with this model and these options {field} is {getattr(view, field)}")
    require_served_options(view)
