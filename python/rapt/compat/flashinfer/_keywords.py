"""The keywords that FlashInfer 0.7 adds, each with the value that leaves its feature off."""

from rapt.compat._refusals import HINT

Keywords = dict[str, object]

DECODE_WRAPPER: Keywords = {"jit_kwargs": None, "batch_invariant": False}
PREFILL_WRAPPER: Keywords = {"variant_owns_mask": False, "batch_invariant": False}
MLA_WRAPPER: Keywords = {"fp8q_backend": HINT}

_PLAN: Keywords = {"has_sinks": HINT, "use_token_head_sf": False}
DECODE_PLAN = _PLAN | {"v_sf_swizzled": False, "is_causal": True}
PAGED_PLAN = _PLAN | {"v_sf_swizzled": False, "uniform_q_len": HINT}
RAGGED_PLAN = _PLAN | {"uniform_q_len": HINT, "qo_indptr_cpu": HINT, "kv_indptr_cpu": HINT}
MLA_PLAN: Keywords = {
    **dict.fromkeys(["metadata", "cum_seq_lens_q", "block_tables", "seq_lens"]),
    **dict.fromkeys(["max_q_len", "enable_pdl"], HINT),
    **dict.fromkeys(["lse_mode", "scale_mode"], HINT),  # they announce arguments of `run`, which decide
    "query_layout": "split",
    "kv_cache_layout": "split",
    "output_scale": "none",
    "skip_softmax": False,
    "use_sinks": False,
}

PREFILL_RUN: Keywords = {"lse_base": "log2", "lse_layout": "NH"}
MLA_RUN: Keywords = dict.fromkeys(
    ["query", "kv_cache", "q_scale", "sinks", "bmm1_scale", "bmm2_scale", "skip_softmax_threshold_scale_factor"]
)
