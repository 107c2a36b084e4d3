"""Problems in the form of aiter's and SGLang's calls. Arguments go by position, so that their order is tested too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cases import Case, Problem, Result
from rapt.compat import aiter, sglang

_COMMON = """q_extend k_extend v_extend o_extend k_buffer v_buffer qo_indptr kv_indptr kv_indices custom_mask is_causal
    mask_indptr max_len_extend """


class Door(NamedTuple):
    function: Callable[..., None]
    parameters: list[str]

    def call(self, arguments: dict) -> Result:
        assert self.function(*(arguments[name] for name in self.parameters)) is None
        return Result(arguments["o_extend"], arguments["lse_extend"] if "lse_extend" in self.parameters else None)

    def run(self, problem: Problem, **changes) -> Result:
        return self.call(arguments_of(problem) | changes)


def _door(function: Callable[..., None], options: str) -> Door:
    return Door(function, (_COMMON + options).split())


AITER = _door(
    aiter.extend_attention_fwd,
    """sm_scale logit_cap skip_prefix_custom_mask config k_scale v_scale sliding_window_size sinks window_kv_offsets
    xai_temperature_len force_v2_prefill""",
)
AITER_V2 = _door(
    aiter.extend_attention_fwd_v2,
    """sm_scale k_scale v_scale sliding_window_size sinks window_kv_offsets xai_temperature_len skip_prefix_custom_mask
    logit_cap""",
)
SGLANG = _door(
    sglang.extend_attention_fwd,
    """k_scale v_scale sm_scale logit_cap skip_prefix_custom_mask sliding_window_size sinks window_kv_offsets
    xai_temperature_len lse_extend skip_prefix skip_extend page_size score_mod aux_tensors extend_seq_lens_cpu
    identity_kv_indices bf16_dot block_boundaries""",
)
DOORS = {"aiter": AITER, "aiter v2": AITER_V2, "sglang": SGLANG}

TOKEN_SLOTS = Case(key_form="full pages", page_size=1, slot_axis=False)


def extend_case(new: Sequence[int], cached: Sequence[int], **changes) -> Case:
    case = TOKEN_SLOTS.but(q_lengths=new, key_lengths=cached, fresh_lengths=new, fresh_scales=False)
    return case.but(causal=True, mask_fresh_only=True).but(**changes)


def arguments_of(problem: Problem) -> dict:
    """Those of every door, with new results."""
    case, options, mask = problem.case, problem.run_options, problem.batch_options.get("mask")
    out, lse = problem.new_result()
    return {
        "q_extend": problem.q,
        "k_extend": options["fresh_k"],
        "v_extend": options["fresh_v"],
        "o_extend": out,
        "k_buffer": problem.k,
        "v_buffer": problem.v,
        "qo_indptr": problem.queries,
        "kv_indptr": problem.keys.indptr,
        "kv_indices": getattr(problem.keys, "indices", None),
        "custom_mask": mask and mask.data,
        "is_causal": case.causal,
        "mask_indptr": mask and mask.offsets,
        "max_len_extend": max(case.q_lengths, default=0),
        "sm_scale": case.scale,
        "k_scale": options.get("k_scale"),
        "v_scale": options.get("v_scale"),
        "logit_cap": case.soft_cap or 0.0,
        "skip_prefix_custom_mask": case.mask_fresh_only,
        "sliding_window_size": case.window_left,
        "sinks": options.get("sinks"),
        "window_kv_offsets": mask and mask.column_offsets,
        "xai_temperature_len": case.temperature_length or -1,
        "lse_extend": lse,
        "skip_prefix": case.first_keys is not None,
        "skip_extend": case.end_keys is not None,
        "identity_kv_indices": case.key_form == "ragged",
        "score_mod": None,
        "aux_tensors": None,
        "block_boundaries": None,
        # None of these may change the result.
        "page_size": 16,
        "config": {"BLOCK_M": 3},
        "force_v2_prefill": True,
        "bf16_dot": True,
        "extend_seq_lens_cpu": list(case.q_lengths),
    }
