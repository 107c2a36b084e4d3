"""Every way into Rapt behind one signature, so that a test can send the same case through all of them.

A call takes a problem, and a dict in which it keeps its plan or wrapper for the next call, as a server would.
It returns a `Result` in the native API's conventions.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable

import torch

from cases import Case, Problem, Result
from compat import extend_calls, flashinfer_calls
from rapt.compat import flash_attn, flash_mla, flashinfer, sglang

OPTIONS = ("window_left", "mask", "sinks", "kv_scales")


@dataclasses.dataclass(frozen=True)
class Door:
    name: str
    call: Callable[..., Result]
    options: tuple[str, ...]  # those of OPTIONS that it has
    storage: Callable[[Case], dict] = lambda case: {}  # the changes that put a case into its form
    takes: Callable[[Case], bool] = lambda case: True

    def fit(self, case: Case) -> Case | None:
        lacked = (name for name in OPTIONS if name not in self.options)
        if not self.takes(case) or any(getattr(case, name) != getattr(Case, name) for name in lacked):
            return None
        return case.but(**self.storage(case))


def _attention(problem: Problem, kept: dict) -> Result:
    return problem.attention()


def _plan(problem: Problem, kept: dict) -> Result:
    if "plan" in kept:
        problem.update(kept["plan"])
    else:
        kept["plan"] = problem.plan()
    return problem.run(kept["plan"])


def _flashinfer_options(function: Callable, problem: Problem) -> dict:
    case, mask = problem.case, problem.batch_options.get("mask")
    options = {name: problem.run_options.get(name) for name in ("k_scale", "v_scale", "sinks")}
    options |= {"q_data_type": case.dtype, "kv_data_type": case.kv_dtype or case.dtype, "sm_scale": case.scale}
    options |= {"causal": case.causal, "window_left": case.window_left, "custom_mask": mask and mask.data}
    options |= {"q_len_per_req": max(case.q_lengths, default=1), "return_lse": True}
    return {name: options[name] for name in inspect.signature(function).parameters if name in options}


def _from_base_2(out: torch.Tensor, lse: torch.Tensor) -> Result:
    return Result(out, lse * math.log(2))


def _flashinfer_single(call: flashinfer_calls.Single, problem: Problem, kept: dict) -> Result:
    return _from_base_2(*call(problem, **_flashinfer_options(call.function, problem)))


def _flashinfer_batch(call: flashinfer_calls.Batch, problem: Problem, kept: dict, **plan_options) -> Result:
    if "wrapper" not in kept:
        kept["wrapper"] = call.new(problem.device)
    wrapper = call.plan(kept["wrapper"], problem, **_flashinfer_options(call.wrapper.plan, problem), **plan_options)
    options = _flashinfer_options(wrapper.run, problem) | problem.new_result()._asdict()
    return _from_base_2(*wrapper.run(*call.operands(problem), **options))


def _flashinfer_mla(problem: Problem, kept: dict) -> Result:
    case, keys, options = problem.case, problem.keys, problem.run_options
    if "wrapper" not in kept:
        kept["wrapper"] = flashinfer.BatchMLAPagedAttentionWrapper(flashinfer_calls.workspace(problem.device, 16 << 20))
    batch = (problem.queries, keys.indptr, keys.indices, keys.lengths)
    sizes = (problem.heads, problem.v_dim, case.tail_dim, case.page_size)
    kept["wrapper"].plan(*batch, *sizes, case.causal, case.scale, case.dtype, case.kv_dtype or case.dtype)
    q_pe, kpe = options.get("q_tail", problem.q[..., :0]), options.get("k_tail", problem.k[..., :0])
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if case.kv_dtype else {}
    operands = (problem.q, q_pe, problem.k[:, :, 0], kpe[:, :, 0])
    return _from_base_2(*kept["wrapper"].run(*operands, *problem.new_result(), return_lse=True, **scales))


def _flash_mla(problem: Problem, kept: dict, schedule: torch.Tensor | None = None, **options) -> Result:
    case, keys = problem.case, problem.keys
    metadata = kept.setdefault("metadata", flash_mla.get_mla_metadata())
    metadata[0].tile_scheduler_metadata = schedule
    q = problem.q.unflatten(0, (len(keys.lengths), case.q_lengths[0]))
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, problem.k, keys.table, keys.lengths, problem.v_dim, *metadata, case.scale, case.causal, **options
    )
    return Result(out.flatten(0, 1), torch.where(lse.isinf(), -lse, lse).transpose(1, 2).flatten(0, 1))


def _flash_mla_varlen(problem: Problem, kept: dict) -> Result:
    case = problem.case
    batch = (problem.queries, problem.keys.indptr, max(case.q_lengths, default=0), max(case.key_lengths, default=0))
    options = {"softmax_scale": case.scale, "causal": case.causal}
    return Result(*flash_mla.flash_attn_varlen_func(problem.q, problem.k, problem.v, *batch, **options))


def _flash_attn(function: Callable, problem: Problem, *arguments, **options) -> Result:
    """The LSE comes with its heads before its rows, and is +inf where K has no rows."""
    case, given = problem.case, problem.run_options
    options |= {"softmax_scale": case.scale, "causal": case.causal, "window_size": (case.window_left, -1)}
    for side in "kv":
        if isinstance(scale := given.get(f"{side}_scale"), float):
            scale = torch.full((len(case.q_lengths), case.kv_heads), scale, device=problem.device)
        options[f"{side}_descale"] = scale
    out, lse = function(*arguments, sinks=given.get("sinks"), return_softmax_lse=True, **options)
    lse = lse.transpose(-1, -2).flatten(0, -2)
    return Result(out.flatten(0, -3), lse if problem.k.numel() or case.sinks else -lse)


def _flash_attn_func(problem: Problem, kept: dict, **options) -> Result:
    case = problem.case
    q, out = (rows.unflatten(0, (len(case.q_lengths), -1)) for rows in (problem.q, problem.new_result().out))
    k, v = (rows.unflatten(0, (len(case.q_lengths), -1)) for rows in (problem.k, problem.v))
    return _flash_attn(flash_attn.flash_attn_func, problem, q, k, v, out=out, **options)


def _flash_attn_varlen(problem: Problem, kept: dict, **options) -> Result:
    case, tensors = problem.case, (problem.q, problem.k, problem.v)
    batch = (problem.queries, problem.keys.indptr, max(case.q_lengths, default=0), max(case.key_lengths, default=0))
    options["out"] = problem.new_result().out
    return _flash_attn(flash_attn.flash_attn_varlen_func, problem, *tensors, *batch, **options)


def _flash_attn_cache(problem: Problem, kept: dict, **options) -> Result:
    given, tensors = problem.run_options, (problem.q, problem.k, problem.v)
    options |= {"cu_seqlens_q": problem.queries, "max_seqlen_q": max(problem.case.q_lengths, default=0)}
    options |= {"page_table": problem.keys.table, "cache_seqlens": problem.keys.lengths}
    if "q_tail" in given:
        tensors, options["qv"] = (given["q_tail"], given["k_tail"], problem.k), problem.q
    return _flash_attn(flash_attn.flash_attn_with_kvcache, problem, *tensors, out=problem.new_result().out, **options)


def _extend(call: extend_calls.Door, problem: Problem, kept: dict) -> Result:
    return call.run(problem)


def _sglang_decode(problem: Problem, kept: dict, **more) -> Result:
    case, keys, options, out = problem.case, problem.keys, problem.run_options, problem.new_result().out
    tensors = (problem.q, problem.k, problem.v, out, keys.indptr, keys.indices, None, None, None)
    scales = (case.scale or case.dim**-0.5, options.get("k_scale"), options.get("v_scale"))
    more |= {"sinks": options.get("sinks"), "has_mla": case.v_place == "in k"}
    sglang.decode_attention_fwd(*tensors, 8, *scales, **more)
    return Result(out, None)


def _keys(form: str) -> Callable[[Case], dict]:
    return lambda case: {"key_form": form, "padding_rows": 0}


def _token_slots(case: Case) -> dict:
    return _keys("full pages")(case) | {"page_size": 1, "slot_axis": False}


def _prefix_in_token_slots(case: Case) -> dict:
    """The case's keys become the prefix, and each query brings one more."""
    return _token_slots(case) | {"fresh_lengths": case.q_lengths, "fresh_scales": False}


def _latents_and_tails(form: str) -> Callable[[Case], dict]:
    return lambda case: _keys(form)(case) | {"tail_dim": case.dim - case.v_dim}


def _is_uniform(case: Case) -> bool:
    return len(set(case.q_lengths)) == 1


def _is_dense(case: Case) -> bool:
    return _is_uniform(case) and len(set(case.key_lengths)) == 1


def _flash_attn_door(name: str, call: Callable, storage: Callable, takes: Callable = lambda case: True) -> Door:
    """Its scales apply only to an FP8 cache."""
    options = ("window_left", "sinks", "kv_scales")
    return Door(name, call, options, storage, lambda case: takes(case) and bool(case.kv_dtype or not case.kv_scales))


def _wrapper(name: str, call: flashinfer_calls.Batch, options: tuple[str, ...], **more) -> Door:
    return Door(name, functools.partial(_flashinfer_batch, call), options, _keys(call.case.key_form), **more)


ATTENTION = Door("attention", _attention, OPTIONS)
PLAN = Door("plan", _plan, OPTIONS)
SINGLE_PREFILL = Door(
    "FlashInfer single prefill",
    functools.partial(_flashinfer_single, flashinfer_calls.single_prefill),
    ("window_left", "mask", "kv_scales"),
    _keys("ragged"),
    lambda case: len(case.q_lengths) == 1,
)
SINGLE_DECODE = Door(
    "FlashInfer single decode",
    functools.partial(_flashinfer_single, flashinfer_calls.single_decode),
    ("window_left", "kv_scales"),
    _keys("ragged"),
    lambda case: tuple(case.q_lengths) == (1,),
)
DECODE = _wrapper(
    "FlashInfer decode",
    flashinfer_calls.decode,
    ("window_left", "sinks", "kv_scales"),
    takes=lambda case: _is_uniform(case) and case.causal,
)
PAGED = _wrapper("FlashInfer paged", flashinfer_calls.paged, OPTIONS)
RAGGED = _wrapper("FlashInfer ragged", flashinfer_calls.ragged, ("window_left", "mask", "kv_scales"))
BATCH_ATTENTION = _wrapper("BatchAttention", flashinfer_calls.mixed, ("kv_scales",))
MLA_WRAPPER = Door("FlashInfer", _flashinfer_mla, (), _latents_and_tails("page list"))
FLASH_MLA = Door("FlashMLA", _flash_mla, (), _keys("table"), _is_uniform)
VARLEN = Door("FlashMLA varlen", _flash_mla_varlen, (), _keys("ragged"))
FLASH_ATTN = _flash_attn_door("FlashAttention dense", _flash_attn_func, _keys("ragged"), _is_dense)
FLASH_ATTN_VARLEN = _flash_attn_door("FlashAttention varlen", _flash_attn_varlen, _keys("ragged"))
FLASH_ATTN_CACHE = _flash_attn_door("FlashAttention cache", _flash_attn_cache, _keys("table"))
FLASH_ATTN_MLA = _flash_attn_door("FlashAttention", _flash_attn_cache, _latents_and_tails("table"))
AITER = Door("aiter", functools.partial(_extend, extend_calls.AITER), OPTIONS, _prefix_in_token_slots)
SGLANG = Door("SGLang extend", functools.partial(_extend, extend_calls.SGLANG), OPTIONS, _prefix_in_token_slots)
SGLANG_DECODE = Door(
    "SGLang decode", _sglang_decode, ("sinks", "kv_scales"), _token_slots, lambda case: set(case.q_lengths) == {1}
)
