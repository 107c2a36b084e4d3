"""Each argument of aiter's and SGLang's calls is honoured, or refused by name."""

import inspect

import pytest
import torch
from extend_calls import AITER, DOORS, SGLANG, TOKEN_SLOTS, arguments_of, extend_case
from torch.utils._python_dispatch import TorchDispatchMode

import rapt
from cases import E4M3, Problem, Result, captured, is_poisoned, over, poisoned
from rapt.compat import sglang
from reference import assert_same_bits, bits_of

NEW, CACHED = (37, 1, 9, 4), (150, 33, 0, 70)
BASE = extend_case(NEW, CACHED, dim=64, group=2)
MASKED = BASE.but(mask="bool", mask_fresh_only=False)
EVERYTHING = MASKED.but(
    kv_dtype=E4M3,
    kv_scales="float",
    scale=0.2,
    soft_cap=4.0,
    window_left=40,
    mask_columns=(3, 0, 8, 13),
    sinks=torch.bfloat16,
    temperature_length=16,
)

every_door = over(DOORS, "door")


def verify_honoured(run, problem, ignored):
    problem.verify(run(problem))
    with pytest.raises(AssertionError, match="are off by"):
        problem.verify(run(problem, **ignored))


@every_door
def test_parameters_have_their_names(door):
    assert list(inspect.signature(door.function).parameters) == door.parameters


@over(
    {
        "is_causal": (BASE, {"is_causal": False}),
        "sm_scale": (BASE.but(scale=0.3), {"sm_scale": None}),
        "k_scale, a float": (BASE.but(kv_dtype=E4M3, kv_scales="float"), {"k_scale": None}),
        "v_scale, a float": (BASE.but(kv_scales="float"), {"v_scale": None}),
        "k_scale, a tensor": (BASE.but(kv_scales="element"), {"k_scale": None}),
        "v_scale, a tensor": (BASE.but(kv_dtype=E4M3, kv_scales="element"), {"v_scale": None}),
        "logit_cap": (BASE.but(soft_cap=1.5), {"logit_cap": 0.0}),
        "custom_mask": (MASKED.but(mask="bytes"), {"custom_mask": None}),
        "skip_prefix_custom_mask on": (BASE.but(mask="bool"), {"skip_prefix_custom_mask": False}),
        "skip_prefix_custom_mask off": (MASKED, {"skip_prefix_custom_mask": True}),
        "sliding_window_size": (BASE.but(window_left=20), {"sliding_window_size": -1}),
        "sinks": (BASE.but(sinks=torch.bfloat16), {"sinks": None}),
        "float64 sinks": (BASE.but(sinks=torch.float64), {"sinks": None}),
        "window_kv_offsets": (MASKED.but(window_left=40, mask_columns=(3, 0, 8, 13)), {"window_kv_offsets": None}),
        "xai_temperature_len": (BASE.but(temperature_length=16), {"xai_temperature_len": -1}),
        "all at once": (EVERYTHING, {"logit_cap": 0.0}),
    },
    "case, ignored",
)
@every_door
def test_options_of_every_door(device, door, case, ignored):
    verify_honoured(door.run, Problem(case, device), ignored)


# The window and the temperature show whether positions have moved.
POSITIONAL = BASE.but(window_left=20, temperature_length=16)


@over(
    {
        "skip_prefix": (POSITIONAL.but(first_keys=CACHED), {"skip_prefix": False}),
        "skip_extend": (POSITIONAL.but(end_keys=CACHED), {"skip_extend": False}),
        "skip_extend under a mask": (MASKED.but(end_keys=CACHED), {"skip_extend": False}),
        "both skips": (BASE.but(first_keys=CACHED, end_keys=CACHED), {"skip_prefix": False}),
    },
    "case, ignored",
)
def test_options_of_sglang(device, case, ignored):
    verify_honoured(SGLANG.run, Problem(case, device), ignored)


def test_lse_extend_is_filled_in_natural_logarithms_with_the_sink(device):
    problem = Problem(BASE.but(sinks=torch.float32), device)
    out, lse = problem.new_result()
    SGLANG.run(problem, o_extend=out, lse_extend=lse)
    problem.verify(Result(out, lse))


def test_skip_extend_needs_no_new_keys(device):
    problem = Problem(POSITIONAL.but(end_keys=CACHED, kv_dtype=E4M3), device)
    problem.verify(SGLANG.run(problem, k_extend=problem.k[:0], v_extend=problem.v[:0]))


def test_identity_kv_indices_leaves_the_indices_unread(device):
    problem = Problem(BASE.but(key_form="ragged"), device)
    problem.verify(SGLANG.run(problem, kv_indices=problem.index([-1] * sum(CACHED))))


@pytest.mark.parametrize("door, window_right", [(AITER, -1), (SGLANG, 5)], ids=["aiter", "sglang"])
def test_only_sglang_bounds_a_non_causal_window_on_the_right(device, door, window_right):
    problem = Problem(BASE.but(causal=False, window_left=5, window_right=window_right), device)
    problem.verify(door.run(problem))


@every_door
def test_zeros_and_negatives_turn_options_off(device, door):
    problem = Problem(MASKED.but(causal=False), device)
    off = {"sm_scale": 0.0, "sliding_window_size": 0, "xai_temperature_len": 0, "logit_cap": -1.0}
    problem.verify(door.run(problem, **off, window_kv_offsets=problem.index([5] * 4)))


@over(
    {
        "None": lambda device: None,
        "one axis of float32": lambda device: torch.empty(0, device=device),
        "other heads and channels, on the CPU": lambda device: torch.empty(0, 1, 5, dtype=torch.float16),
    },
    "placeholder",
)
@every_door
def test_buffers_without_rows_may_be_anything(device, door, placeholder):
    problem = Problem(BASE.but(key_lengths=(0,) * 4), device)
    problem.verify(door.run(problem, **dict.fromkeys(("k_buffer", "v_buffer", "kv_indices"), placeholder(device))))


def test_a_prefix_without_buffers_is_reported(device):
    with pytest.raises(ValueError, match="k: too few rows"):
        AITER.run(Problem(BASE, device), k_buffer=None, v_buffer=None)
        rapt.check()


def test_index_tensors_may_be_of_mixed_types_and_longer_than_the_batch(device):
    problem = Problem(EVERYTHING.but(first_keys=CACHED), device)
    arguments = arguments_of(problem)
    for name in ("kv_indptr", "mask_indptr", "window_kv_offsets"):
        arguments[name] = torch.nn.functional.pad(arguments[name].long(), (0, 3), value=-1)
    problem.verify(SGLANG.call(arguments))


@pytest.mark.parametrize("on_host", [False, True])
def test_scales_may_be_tensors_of_any_float_type(device, on_host):
    problem = Problem(BASE.but(kv_scales="element"), device)
    scales = {name: problem.run_options[name].double().squeeze() for name in ("k_scale", "v_scale")}
    problem.verify(AITER.run(problem, **{name: scale.cpu() if on_host else scale for name, scale in scales.items()}))


@every_door
def test_the_usual_call_runs_no_torch_operation(door):
    class Forbidden(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *_):
            pytest.fail(f"ran {operation}")

    arguments = arguments_of(Problem(EVERYTHING, "cpu"))
    with Forbidden():
        door.call(arguments)


@pytest.mark.gpu
@over(
    {
        **{name: (door, EVERYTHING.but(mask="bytes", kv_scales="element"), False) for name, door in DOORS.items()},
        "odd dims": (AITER, BASE.but(dim=30, v_dim=17), False),
        "skip_extend": (SGLANG, POSITIONAL, True),
    },
    "door, case, skip_extend",
)
def test_a_graph_follows_lengths_that_change_between_replays(door, case, skip_extend):
    steps = [((2, 1, 0, 3), (5, 0, 9, 1)), ((150, 1, 70, 4), (900, 33, 0, 70)), ((1, 40, 9, 0), (0, 300, 64, 7))]
    cases = [case.but(q_lengths=new, fresh_lengths=new, key_lengths=cached) for new, cached in steps]
    problems = [Problem(case.but(end_keys=case.key_lengths if skip_extend else None), "cuda") for case in cases]
    fixed = arguments_of(Problem(problems[1].case, "cuda"))  # the largest in every tensor
    result = door.call(fixed)
    graph = captured(lambda: door.call(fixed))
    for problem in problems:
        for name, value in arguments_of(problem).items():
            if isinstance(value, torch.Tensor):
                bits_of(fixed[name]).fill_(-1)
                bits_of(fixed[name])[: len(value)] = bits_of(value)
        graph.replay()
        problem.verify(result)


DECODE = TOKEN_SLOTS.but(q_lengths=(1,) * 4, key_lengths=(700, 1, 0, 33), padding_rows=0)


def decode(problem: Problem, out: torch.Tensor | None = None, **changes) -> Result:
    case, options = problem.case, problem.run_options
    arguments = {
        "q": problem.q,
        "k_buffer": problem.k,
        "v_buffer": problem.v,
        "o": problem.new_result().out if out is None else out,
        "kv_indptr": problem.keys.indptr,
        "kv_indices": problem.keys.indices,
        "attn_logits": None,
        "attn_lse": None,
        "num_kv_splits": None,
        "max_kv_splits": 8,
        "sm_scale": case.dim**-0.5 if case.scale is None else case.scale,
        "k_scale": options.get("k_scale", 1.0),
        "v_scale": options.get("v_scale", 1.0),
        "logit_cap": case.soft_cap or 0.0,
        "sinks": options.get("sinks"),
        "xai_temperature_len": case.temperature_length or -1,
    }
    by_position = [changes.pop(name, value) for name, value in arguments.items()]
    assert sglang.decode_attention_fwd(*by_position, **changes) is None
    return Result(arguments["o"], None)


@over(
    {
        "sm_scale, even 0": (DECODE.but(scale=0.0), {"sm_scale": 128**-0.5}),
        "k_scale": (DECODE.but(kv_dtype=E4M3, kv_scales="float"), {"k_scale": 1.0}),
        "v_scale": (DECODE.but(kv_dtype=E4M3, kv_scales="element"), {"v_scale": 1.0}),
        "logit_cap": (DECODE.but(soft_cap=1.5), {"logit_cap": 0.0}),
        "sinks": (DECODE.but(sinks=torch.float32), {"sinks": None}),
        "xai_temperature_len": (DECODE.but(temperature_length=16), {"xai_temperature_len": -1}),
    },
    "case, ignored",
)
def test_options_of_decode(device, case, ignored):
    verify_honoured(decode, Problem(case, device), ignored)


def test_has_mla_reads_v_from_k(device):
    problem = Problem(DECODE.but(kv_heads=1, group=16, dim=576, v_dim=512, v_place="in k"), device)
    problem.verify(decode(problem, v_buffer=poisoned(problem.v.shape, problem.v.dtype, device), has_mla=True))


def test_decode_ignores_hints_scratch_and_spare_offsets(device):
    problem, scratch = Problem(DECODE, device), poisoned((4, 8, 8, 128), torch.float32, device)
    hints = {"attn_logits": scratch, "num_kv_splits": problem.index([3] * 4)}
    hints |= {"use_pdl": True, "page_size": 16, "enable_lean": True, "lean_Op": scratch}
    hints |= {"uneven_batch": problem.index([1]), "stop_at_request_splits": False, "lse_out": None, "gate_sink": None}
    out, _ = decode(problem, **hints, kv_indptr=torch.nn.functional.pad(problem.keys.indptr, (0, 3)))
    assert_same_bits(out, decode(problem).out)
    assert is_poisoned(scratch)


@pytest.mark.gpu
def test_a_graph_of_decode_follows_its_lengths():
    fixed, moved = Problem(DECODE, "cuda"), Problem(DECODE.but(key_lengths=(2, 300, 432, 0)), "cuda")
    result = decode(fixed)
    graph = captured(lambda: decode(fixed, result.out))
    fixed.keys.indptr.copy_(moved.keys.indptr)  # the same number of keys in all, so the same numbers and slots
    graph.replay()
    moved.verify(result)


@pytest.mark.parametrize("name", ["score_mod", "aux_tensors"])
@pytest.mark.parametrize("run, case", [(SGLANG.run, BASE), (decode, DECODE)], ids=["extend", "decode"])
def test_triton_code_is_refused_by_name(run, case, name):
    with pytest.raises(ValueError, match=f"does not support {name}"):
        run(Problem(case, "cpu"), **{name: [print]})


@over({"extend": (SGLANG.run, BASE, "block_boundaries"), "decode": (decode, DECODE, "gate_sink")}, "run, case, name")
def test_absent_features_are_refused_by_name(run, case, name):
    with pytest.raises(ValueError, match=f"does not support {name}"):
        run(Problem(case, "cpu"), **{name: torch.zeros(4, 2)})


def test_decode_fills_lse_out(device):
    problem = Problem(DECODE, device)
    out, lse = problem.new_result()
    decode(problem, out, lse_out=lse)
    problem.verify(Result(out, lse))


def test_the_splits_of_attn_lse_sum_to_the_lse(device):
    """That is where SGLang's context parallelism reads it."""
    problem, splits = Problem(DECODE, device), torch.full((6, 16, 8), -torch.inf, device=device)
    out, _ = decode(problem, attn_lse=splits)
    problem.verify(Result(out, splits[:4, :8].logsumexp(-1)))


@over(
    {
        "SGLang before scales": (SGLANG, "is_causal mask_indptr max_len_extend sm_scale logit_cap", "v_scale"),
        "SGLang before is_causal": (AITER, "mask_indptr max_len_extend sm_scale", "mask_indptr"),
        "SGLang's scales for aiter": (
            AITER,
            "is_causal mask_indptr max_len_extend k_scale v_scale sm_scale",
            "skip_prefix_custom_mask",
        ),
        "SGLang's window for aiter": (
            AITER,
            "is_causal mask_indptr max_len_extend sm_scale logit_cap skip_prefix_custom_mask sliding_window_size",
            "config",
        ),
    },
    "door, order, name",
)
def test_the_order_of_another_version_is_refused(door, order, name):
    arguments = arguments_of(Problem(BASE.but(scale=0.2, window_left=20, kv_scales="float"), "cpu"))
    with pytest.raises(TypeError, match=f"^{name} must be .* use keywords"):
        door.function(*(arguments[name] for name in (*door.parameters[:10], *order.split())))
