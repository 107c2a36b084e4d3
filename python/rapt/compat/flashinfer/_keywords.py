"""The keywords of FlashInfer 0.7 that are hints, or whose feature Rapt lacks, with the value that leaves it off."""

from rapt.compat._refusals import HINT

Keywords = dict[str, object]

DECODE_WRAPPER: Keywords = {"jit_kwargs": None}
PREFILL_WRAPPER: Keywords = {"variant_owns_mask": False}
MLA_WRAPPER: Keywords = {"fp8q_backend": HINT}

_PLAN: Keywords = {"has_sinks": HINT, "use_token_head_sf": False}
DECODE_PLAN = _PLAN | {"v_sf_swizzled": False}
PAGED_PLAN = _PLAN | {"v_sf_swizzled": False, "uniform_q_len": HINT}
RAGGED_PLAN = _PLAN | {"uniform_q_len": HINT, "qo_indptr_cpu": HINT, "kv_indptr_cpu": HINT}
MLA_PLAN: Keywords = {
    **dict.fromkeys(["max_q_len", "enable_pdl"], HINT),
    # These announce arguments of `run`, which decide.
    **dict.fromkeys(["lse_mode", "scale_mode", "query_layout", "kv_cache_layout", "use_sinks"], HINT),
    "output_scale": "none",
    "skip_softmax": False,
}
