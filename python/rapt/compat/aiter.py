"""aiter's extend attention: new tokens attend to a cached prefix and to each other."""

from torch import Tensor

from rapt.compat._extend import Scale, extend, score_options, to_mask
from rapt.compat._refusals import refuse_misplaced

__all__ = ["extend_attention_fwd", "extend_attention_fwd_v2"]


def extend_attention_fwd(
    q_extend: Tensor,
    k_extend: Tensor,
    v_extend: Tensor,
    o_extend: Tensor,
    k_buffer: Tensor | None,
    v_buffer: Tensor | None,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    custom_mask: Tensor | None,
    is_causal: bool,
    mask_indptr: Tensor | None,
    max_len_extend: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    skip_prefix_custom_mask: bool = True,
    config: object = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    sliding_window_size: int = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int = -1,
    force_v2_prefill: bool = False,
) -> None:
    """Writes `o_extend`. The scales apply to the prefix only, and a window never hides keys after the query.

    `config` and `force_v2_prefill` are tuning hints, which Rapt ignores.
    """
    if isinstance(config, (int, float)):  # where SGLang has a window or a cap
        refuse_misplaced("config", "a dict or None", config)
    extend(
        (q_extend, k_extend, v_extend, o_extend),
        (k_buffer, v_buffer),
        (qo_indptr, kv_indptr, kv_indices),
        to_mask(custom_mask, mask_indptr, skip_prefix_custom_mask, sliding_window_size, window_kv_offsets),
        score_options(q_extend, sm_scale or None, k_scale, v_scale, logit_cap, sinks, xai_temperature_len),
        is_causal=is_causal,
        max_len_extend=max_len_extend,
        window_left=sliding_window_size,
    )


def extend_attention_fwd_v2(
    q_extend: Tensor,
    k_extend: Tensor,
    v_extend: Tensor,
    o_extend: Tensor,
    k_buffer: Tensor | None,
    v_buffer: Tensor | None,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    custom_mask: Tensor | None,
    is_causal: bool,
    mask_indptr: Tensor | None,
    max_len_extend: int,
    sm_scale: float | None,
    k_scale: Scale,
    v_scale: Scale,
    sliding_window_size: int,
    sinks: Tensor | None,
    window_kv_offsets: Tensor | None,
    xai_temperature_len: int,
    skip_prefix_custom_mask: bool,
    logit_cap: float,
) -> None:
    """`extend_attention_fwd` with its options in another order."""
    tensors = (q_extend, k_extend, v_extend, o_extend, k_buffer, v_buffer)
    common = (*tensors, qo_indptr, kv_indptr, kv_indices, custom_mask, is_causal, mask_indptr, max_len_extend)
    additions = (k_scale, v_scale, sliding_window_size, sinks, window_kv_offsets, xai_temperature_len)
    reordered = (*common, sm_scale, logit_cap, skip_prefix_custom_mask, None, *additions)
    extend_attention_fwd(*reordered)
