"""Makes transformers call Rapt: through its registries, and by wrapping three methods where it has none."""

import functools
import inspect
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rapt.transformers._attention import attention_forward
from rapt.transformers._keywords import refuse
from rapt.transformers._masks import make_mask
from rapt.transformers._paged import holds_keys_and_values
from rapt.transformers._steps import Step, screen_model

NAME = "rapt"
PAGED_NAME = "paged|rapt"
# Before 5.19, continuous batching runs under a name of its own, for which no mask is made.
_HAS_PAGED_NAMES = "paged|sdpa" in ALL_ATTENTION_FUNCTIONS


def register() -> None:
    ALL_ATTENTION_FUNCTIONS.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    if _HAS_PAGED_NAMES:
        ALL_ATTENTION_FUNCTIONS.register(PAGED_NAME, _attention_in_steps_only)
    _keep_rapt_when_batching(ContinuousBatchingManager)
    _watch_steps(ModelRunner)
    if "kwargs" in inspect.signature(PagedAttentionCache.update).parameters:
        _leave_paging_to_rapt(PagedAttentionCache)


def _attention_in_steps_only(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Under the paged name no mask is made, so any other call would lose its padding."""
    if "rapt_step" not in kwargs:
        refuse(
            f"a call of {type(module).__name__} without the batch's keywords during continuous batching: "
            "if the model's layers drop them, use generate; otherwise stop the manager first"
        )
    return attention_forward(module, *args, **kwargs)


def _uses_rapt(config: Any) -> bool:
    return config._attn_implementation in (NAME, PAGED_NAME)


def _keep_rapt_when_batching(manager_class: Any) -> None:
    """The manager knows only the built-in implementations: it swaps any other for FlashAttention, or rejects it."""
    switch = manager_class.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_unless_rapt(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _uses_rapt(model.config):
            switch(manager, model, *args, **kwargs)
            return
        screen_model(model)
        if _HAS_PAGED_NAMES and model.config._attn_implementation == NAME:
            model.set_attn_implementation(PAGED_NAME)
            manager._original_attn_impl = NAME

    manager_class.switch_to_cb_friendly_attn = switch_unless_rapt


def _watch_steps(runner_class: Any) -> None:
    """A layer that bypasses the batch's keywords would attend across requests, and without their past."""
    forward = runner_class._forward_process_and_sample

    @functools.wraps(forward)
    def forward_watched(runner: Any, model: Any, batch_data: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not _uses_rapt(model.config):
            return forward(runner, model, batch_data, *args, **kwargs)
        step = Step(type(model).__name__)
        result = forward(runner, model, {**batch_data, "rapt_step": step}, *args, **kwargs)
        step.finish(batch_data["cache"])
        return result

    runner_class._forward_process_and_sample = forward_watched


def _leave_paging_to_rapt(cache_class: Any) -> None:
    """Where a layer updates the paged cache before it attends, that would copy all its keys out of their pages."""
    update = cache_class.update

    @functools.wraps(update)
    def update_unless_rapt(
        cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        if not _uses_rapt(cache.config):
            return update(cache, key_states, value_states, layer_idx, kwargs)
        if "rapt_step" not in kwargs:
            refuse(f"continuous batching of a model whose layer {layer_idx} drops the batch's keywords: use generate")
        kwargs["cache"], kwargs["rapt_update"] = cache, (layer_idx, key_states, value_states)
        if holds_keys_and_values(cache, layer_idx):
            return key_states, value_states
        return update(cache, key_states, value_states, layer_idx, kwargs)

    cache_class.update = update_unless_rapt
