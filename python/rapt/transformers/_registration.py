"""Makes transformers call Rapt: through its registries, and by wrapping two methods where it has none."""

import functools
import inspect
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rapt.transformers._attention import attention_forward
from rapt.transformers._masks import make_mask
from rapt.transformers._paged import holds_keys_and_values

NAME = "rapt"
PAGED_NAME = "paged|rapt"
# Before 5.19, continuous batching runs under a name of its own, for which no mask is made.
_HAS_PAGED_NAMES = "paged|sdpa" in ALL_ATTENTION_FUNCTIONS


def register() -> None:
    ALL_ATTENTION_FUNCTIONS.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    if _HAS_PAGED_NAMES:
        ALL_ATTENTION_FUNCTIONS.register(PAGED_NAME, attention_forward)
    _keep_rapt_when_batching(ContinuousBatchingManager)
    if "kwargs" in inspect.signature(PagedAttentionCache.update).parameters:
        _leave_paging_to_rapt(PagedAttentionCache)


def _keep_rapt_when_batching(manager_class: Any) -> None:
    """The manager knows only the built-in implementations: it swaps any other for FlashAttention, or rejects it."""
    switch = manager_class.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_unless_rapt(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *args, **kwargs)
        elif _HAS_PAGED_NAMES:
            model.set_attn_implementation(PAGED_NAME)
            manager._original_attn_impl = NAME

    manager_class.switch_to_cb_friendly_attn = switch_unless_rapt


def _leave_paging_to_rapt(cache_class: Any) -> None:
    """Where a layer updates the paged cache before it attends, that would copy all its keys out of their pages."""
    update = cache_class.update

    @functools.wraps(update)
    def update_unless_rapt(
        cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        if cache.config._attn_implementation != NAME or not holds_keys_and_values(cache, layer_idx):
            return update(cache, key_states, value_states, layer_idx, kwargs)
        kwargs["cache"], kwargs["states_to_cache"] = cache, (key_states, value_states)
        return key_states, value_states

    cache_class.update = update_unless_rapt
