"""SGLang's Triton attention calls, over a cache that is addressed by token slot."""

from torch import Tensor

import rapt
from rapt.compat._extend import Scale, extend, score_options, to_mask
from rapt.compat._indices import leading
from rapt.compat._refusals import refuse_given

__all__ = ["decode_attention_fwd", "extend_attention_fwd"]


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
    k_scale: Scale,
    v_scale: Scale,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    skip_prefix_custom_mask: bool = True,
    sliding_window_size: int = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int = -1,
    lse_extend: Tensor | None = None,
    skip_prefix: bool = False,
    skip_extend: bool = False,
    page_size: int = 1,
    score_mod: object = None,
    aux_tensors: object = None,
    extend_seq_lens_cpu: object = None,
    identity_kv_indices: bool = False,
    bf16_dot: bool = False,
    block_boundaries: Tensor | None = None,
) -> None:
    """Writes `o_extend` and any `lse_extend`. The scales apply to the prefix only.

    Without `is_causal`, a window bounds both sides. `kv_indices` holds token slots whatever `page_size` says.
    `extend_seq_lens_cpu` is a hint, and Rapt always widens an FP8 cache, as `bf16_dot` asks.
    """
    if not (score_mod is aux_tensors is block_boundaries is None):
        refuse_given("SGLang", score_mod=score_mod, aux_tensors=aux_tensors, block_boundaries=block_boundaries)
    options = score_options(q_extend, sm_scale or None, k_scale, v_scale, logit_cap, sinks, xai_temperature_len)
    options["lse"] = lse_extend
    if skip_prefix or skip_extend:
        prefix_lengths = leading(kv_indptr, qo_indptr.shape[0]).diff()
        options["first_keys"] = prefix_lengths if skip_prefix else None
        options["end_keys"] = prefix_lengths if skip_extend else None
    if skip_extend and k_extend.numel() == 0:  # skipped keys need no values, but still count for positions
        k_extend, v_extend = (q_extend.new_zeros(q_extend.shape[0], *side.shape[1:]) for side in (k_extend, v_extend))
    extend(
        (q_extend, k_extend, v_extend, o_extend),
        (k_buffer, v_buffer),
        (qo_indptr, kv_indptr, None if identity_kv_indices else kv_indices),
        to_mask(custom_mask, mask_indptr, skip_prefix_custom_mask, sliding_window_size, window_kv_offsets),
        options,
        is_causal=is_causal,
        max_len_extend=max_len_extend,
        window_left=sliding_window_size,
        window_right=-1 if is_causal else sliding_window_size,
    )


def decode_attention_fwd(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor | None,
    attn_lse: Tensor | None,
    num_kv_splits: Tensor | None,
    max_kv_splits: int,
    sm_scale: float,
    k_scale: Scale,
    v_scale: Scale,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: object = None,
    aux_tensors: object = None,
    enable_lean: bool | None = None,
    lean_Mp: Tensor | None = None,
    lean_Lp: Tensor | None = None,
    lean_Op: Tensor | None = None,
    lean_locks: Tensor | None = None,
    uneven_batch: Tensor | None = None,
    stop_at_request_splits: bool = False,
    lse_out: Tensor | None = None,
    gate_sink: object = None,
) -> None:
    """Writes `o` and any `lse_out`, for one query per request whose own key is in the cache already.

    Rapt divides the work its own way, so it ignores the split counts, `use_pdl`, `enable_lean` and `uneven_batch`, and
    leaves `attn_logits` and `lean_*` untouched. SGLang sets `stop_at_request_splits` in its deterministic mode, so
    that turns on batch invariance.
    """
    if not (score_mod is aux_tensors is gate_sink is None):
        refuse_given("SGLang", score_mod=score_mod, aux_tensors=aux_tensors, gate_sink=gate_sink)
    options = score_options(q, sm_scale, k_scale, v_scale, logit_cap, sinks, xai_temperature_len)
    requests, heads = q.shape[:2]
    if lse_out is None and attn_lse is not None and attn_lse.ndim == 3:
        # With context parallelism SGLang fills this with -inf, and afterwards sums over its splits.
        lse_out = attn_lse[:requests, :heads, 0]
    options["out"], options["lse"] = o, lse_out
    v = k_buffer[..., : o.shape[-1]] if has_mla else v_buffer
    keys = rapt.PageList(leading(kv_indptr, requests + 1), kv_indices)
    rapt.attention(q, k_buffer, v, rapt.Uniform(requests, 1), keys, batch_invariant=stop_at_request_splits, **options)
