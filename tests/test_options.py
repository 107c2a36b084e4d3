"""The options that change scores, visibility and the form of the result."""

import math

import pytest
import torch

import rapt
from cases import E4M3, SCALE_FORMS, Case, Problem, Result, over, verify_case
from reference import assert_rows_close, assert_same_bits

# On a GPU the first request is split, and the fourth takes several tiles.
BASE = Case(q_lengths=(3, 1, 4, 19, 2), key_lengths=(900, 130, 2, 75, 0), dim=64)
CAUSAL = BASE.but(causal=True)
EXTEND = CAUSAL.but(fresh_lengths=BASE.q_lengths)
ALIBI = BASE.but(alibi_slopes=torch.float32)
FIRST_KEYS = (517, 130, 1, 33, 0)
END_KEYS = (701, 130, 1, 64, 0)
# Across the first query, past the last key, empty, touching, and of a request without keys.
SPANS = (((5, 60), (700, 899), (899, 1000)), (), ((0, 2),), ((30, 60), (60, 60), (60, 66), (70, 74)), ((0, 5),))
BIAS = CAUSAL.but(distance_bias=torch.bfloat16)
COLUMNS = (3, 0, 8, 13, 1)

# Each is a case, and a change to it that must show in the result.
TUNED_OPTIONS = {
    "causal": (BASE, {"causal": True}),
    "causal by request": (BASE, {"causal_flags": (0, 1, 1, 7, 0)}),
    "causal by request within a right window": (BASE.but(window_right=1), {"causal_flags": (1, 0, 1, 0, 1)}),
    "left window": (BASE, {"window_left": 40}),
    "long left window": (CAUSAL, {"window_left": 700}),
    "left window of 0": (CAUSAL, {"window_left": 0}),
    "left windows by request": (CAUSAL, {"left_windows": (700, -1, 0, 9, 3)}),
    "left windows within the call's": (BASE.but(window_left=40), {"left_windows": (700, 5, -1, 0, 3)}),
    "right windows by request": (BASE.but(window_right=2), {"right_windows": (0, 1, -1, 9, 0)}),
    "windows by request over a mask": (BASE.but(mask="bits"), {"left_windows": (70,) * 5, "right_windows": (1,) * 5}),
    "right window": (BASE, {"window_right": 2}),
    "right window of 0": (BASE, {"window_right": 0}),
    "causal within a right window": (BASE.but(window_right=5), {"causal": True}),
    "attention chunks": (CAUSAL, {"attention_chunk": 64}),
    "attention chunks both ways": (BASE, {"attention_chunk": 7}),
    "attention chunks within windows": (BASE.but(window_left=9, window_right=2), {"attention_chunk": 64}),
    "attention chunks over a mask": (BASE.but(mask="bits"), {"attention_chunk": 64}),
    "attention chunks from the first key": (CAUSAL.but(attention_chunk=64), {"first_keys": (3, 1, 1, 2, 0)}),
    "spans": (CAUSAL, {"spans": SPANS}),
    "spans beside a window": (CAUSAL.but(window_left=3), {"spans": SPANS}),
    "spans within a window": (CAUSAL.but(window_left=3, spans=SPANS), {"span_window_left": 3}),
    "spans beside attention chunks": (CAUSAL.but(attention_chunk=8), {"spans": SPANS}),
    "spans within first and end keys": (CAUSAL.but(spans=SPANS, first_keys=FIRST_KEYS), {"end_keys": END_KEYS}),
    "a prefix, without offsets": (Case(q_lengths=(40,), key_lengths=(40,), causal=True), {"spans": (((0, 33),),)}),
    "first keys": (CAUSAL, {"first_keys": FIRST_KEYS}),
    "first keys within a window": (CAUSAL.but(window_left=50), {"first_keys": FIRST_KEYS}),
    "end keys": (BASE, {"end_keys": (701, 0, 2, 64, 0)}),
    "end keys after first keys": (CAUSAL.but(first_keys=FIRST_KEYS), {"end_keys": END_KEYS}),
    "end keys within a window": (CAUSAL.but(window_left=200, temperature_length=64), {"end_keys": END_KEYS}),
    "end keys over a mask": (BASE.but(mask="bits"), {"end_keys": END_KEYS}),
    "mask of bools": (BASE, {"mask": "bool"}),
    "mask of bytes": (BASE, {"mask": "bytes", "mask_columns": COLUMNS}),
    "mask of bits": (BASE, {"mask": "bits"}),
    "mask of bits with unused columns": (BASE, {"mask": "bits", "mask_columns": COLUMNS}),
    "mask without offsets": (Case(q_lengths=(5,), key_lengths=(77,)), {"mask": "bits"}),
    "mask in place of causal": (CAUSAL, {"mask": "bool"}),
    "mask in place of causal flags": (BASE.but(causal_flags=(1,) * 5), {"mask": "bool"}),
    "windows over a mask": (CAUSAL.but(mask="bool"), {"window_left": 30, "window_right": 3}),
    "scale": (BASE, {"scale": 0.3}),
    "negative scale": (CAUSAL, {"scale": -0.1}),
    "scale of 0": (CAUSAL, {"scale": 0.0}),
    "soft cap": (CAUSAL, {"soft_cap": 1.5}),
    "wide soft cap": (CAUSAL.but(scale=1.0), {"soft_cap": 30.0}),
    "sinks": (CAUSAL, {"sinks": torch.float32}),
    "bfloat16 sinks": (BASE.but(soft_cap=1.0, kv_scales="float"), {"sinks": torch.bfloat16}),
    "alibi": (CAUSAL, {"alibi_slopes": torch.float32}),
    "float16 alibi": (BASE, {"alibi_slopes": torch.float16}),
    "alibi by row": (ALIBI, {"alibi_by_row": True}),
    "alibi by row with sinks": (ALIBI.but(sinks=torch.float32, temperature_length=32), {"alibi_by_row": True}),
    "alibi by row under a cap": (ALIBI.but(soft_cap=5.0), {"alibi_by_row": True}),
    "bias by distance": (CAUSAL, {"distance_bias": torch.bfloat16}),
    "float16 bias, both ways": (BASE, {"distance_bias": torch.float16}),
    "bias for one distance": (BIAS.but(distance_bias=None, distances=1), {"distance_bias": torch.bfloat16}),
    "bias under a cap and a temperature": (BIAS, {"soft_cap": 2.0, "temperature_length": 16}),
    "bias over FP8, with queries of 0": (BIAS.but(kv_dtype=E4M3), {"q_magnitudes": (0.0, 1.0)}),
    "temperature": (CAUSAL, {"temperature_length": 64}),
    "temperature after a cap": (BASE.but(soft_cap=2.0, sinks=torch.float32), {"temperature_length": 16}),
    "scales of a 16-bit cache": (BASE, {"kv_scales": "request"}),
    **{f"FP8 scales by {form}": (BASE.but(kv_dtype=E4M3), {"kv_scales": form}) for form in SCALE_FORMS},
}

ROPE = CAUSAL.but(dtype=torch.float16, rope=rapt.Rope())
TILED_OPTIONS = {
    "rope": (ROPE.but(rope=None), {"rope": rapt.Rope()}),
    "rope's theta": (ROPE, {"rope": rapt.Rope(theta=5e5)}),
    "rope's scale": (ROPE, {"rope": rapt.Rope(scale=4.0)}),
    "rope on FP8": (Case(key_lengths=(37, 300, 20, 64), kv_dtype=E4M3, kv_scales="head"), {"rope": rapt.Rope()}),
    "rope over fresh keys and tails": (EXTEND.but(dtype=torch.float16, dim=30, tail_dim=10), {"rope": rapt.Rope()}),
    "fresh keys": (CAUSAL, {"fresh_lengths": (3, 0, 70, 19, 2)}),
    "window over fresh keys": (EXTEND, {"window_left": 9}),
    "first key among the fresh ones": (EXTEND, {"first_keys": (901, 5, 0, 80, 2)}),
    "end key in either source": (EXTEND, {"end_keys": (900, 77, 4, 80, 1)}),
    "mask over both sources": (EXTEND, {"mask": "bits", "mask_columns": COLUMNS}),
    "mask over fresh keys only": (EXTEND.but(mask="bytes"), {"mask_fresh_only": True}),
    "spans over both sources": (EXTEND, {"spans": SPANS}),
    "attention chunks over both sources": (EXTEND, {"attention_chunk": 41}),
    "bias over both sources": (EXTEND, {"distance_bias": torch.bfloat16}),
    "alibi over fresh keys": (EXTEND, {"alibi_slopes": torch.float32}),
    **{f"fresh scales by {form}": (EXTEND.but(kv_dtype=E4M3), {"kv_scales": form}) for form in SCALE_FORMS},
}


def verify_option(case, change, device):
    problem = Problem(case.but(**change), device)
    result = problem.attention()
    problem.verify(result)
    problem.verify(problem.run(problem.plan()))
    without = Problem(case, device)
    with pytest.raises(AssertionError, match="are off by"):
        without.verify(result)


@over(TUNED_OPTIONS, "case, change")
def test_options_of_every_kernel(backend, case, change):
    verify_option(case, change, backend)


@over(TILED_OPTIONS, "case, change")
def test_rope_and_fresh_keys(tiled_backend, case, change):
    verify_option(case, change, tiled_backend)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["decode"], indirect=True)
@over(
    {
        "pages of 16, in a window": EXTEND.but(window_left=9, fresh_form="gaps"),
        "pages of 1, under a mask": EXTEND.but(page_size=1, dim=128, mask="bits", views="strided"),
        "no cached keys": EXTEND.but(key_lengths=(0,) * 5, fresh_lengths=(3, 1, 70, 19, 0), dim=256),
        "both sources split": EXTEND.but(key_lengths=(3001, 5, 0, 75, 0), fresh_lengths=(3, 2500, 4, 19, 2), group=7),
        "bounds in either source": EXTEND.but(first_keys=(901, 5, 0, 80, 1), end_keys=(902, 77, 4, 90, 1)),
    }
)
def test_the_decode_kernel_serves_fresh_keys(kernel, case):
    verify_case(case, "cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_all_options_at_once(backend, dtype):
    case = ALIBI.but(dtype=dtype, kv_dtype=E4M3, kv_scales="request", scale=0.2, soft_cap=8.0, sinks=torch.float32)
    case = case.but(temperature_length=48, mask="bits", first_keys=FIRST_KEYS, window_left=300, window_right=7)
    verify_case(case, backend)


def test_a_window_wider_than_any_request_hides_nothing(backend):
    verify_case(BASE.but(window_left=2**40, window_right=2**31 - 1), backend)


def test_rope_is_exact_at_large_positions(device):
    case = Case(q_lengths=(2,), key_lengths=(200_000,), kv_heads=1, group=1, dim=8, v_dim=16, window_left=20)
    dtype = torch.float32 if device == "cpu" else torch.float16
    verify_case(case.but(dtype=dtype, key_form="ragged", rope=rapt.Rope(theta=10.0)), device)


def test_one_plan_serves_runs_with_different_options(backend):
    plan = Problem(BASE, backend).plan()
    for change in ({"scale": 0.4, "sinks": torch.float32}, {"soft_cap": 2.0, "layout": "HND"}, {}):
        problem = Problem(BASE.but(**change), backend)
        problem.verify(problem.run(plan))


@pytest.mark.parametrize("factor", [math.log2(math.e), 0.25])
def test_lse_factor(backend, factor):
    problem = Problem(CAUSAL.but(sinks=torch.float32, padding_rows=0), backend)
    out, lse = problem.attention(lse_factor=factor)
    problem.verify(Result(out, lse / factor))


@pytest.mark.parametrize("empty_lse", [math.inf, -5e4])
@over(
    {
        "no keys, or none before the query": CAUSAL,
        "hidden in every split": BASE.but(mask="bits"),
        "a sink is not nothing": CAUSAL.but(sinks=torch.float32),
    }
)
def test_empty_lse(backend, case, empty_lse):
    problem = Problem(case.but(padding_rows=0), backend)
    is_empty = problem.expected.lse == -math.inf
    assert bool(is_empty.any()) == (case.sinks is None)
    options = {"empty_lse": empty_lse, "lse_factor": 0.25}
    for out, lse in (problem.attention(**options), problem.run(problem.plan(), **options)):
        assert torch.equal(lse == empty_lse, is_empty)
        problem.verify(Result(out, (4 * lse).masked_fill(is_empty, -math.inf)))


def test_lse_with_heads_first(backend):
    problem = Problem(CAUSAL, backend)
    out, lse = problem.new_result()
    problem.verify(problem.attention(Result(out, lse.t().contiguous().t())))


@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
def test_results_are_allocated_unless_given(device, out_dtype):
    problem = Problem(Case(v_dim=64, padding_rows=0), device)
    plan, tensors = problem.plan(), (problem.q, problem.k, problem.v)
    out, lse = plan.run(*tensors, out_dtype=out_dtype, return_lse=True)
    assert (out.dtype, lse.dtype) == (out_dtype or torch.bfloat16, torch.float32)
    assert out.device == lse.device == problem.q.device
    problem.verify(Result(out, lse))
    assert_same_bits(plan.run(*tensors, out_dtype=out_dtype), out)

    given = problem.new_result()
    assert plan.run(*tensors, out=given.out) is given.out
    returned = plan.run(*tensors, **given._asdict(), return_lse=True)
    assert returned[0] is given.out and returned[1] is given.lse


def test_none_is_the_same_as_leaving_an_option_out(device):
    problem = Problem(Case(padding_rows=0), device)
    options = dict.fromkeys(rapt._attention.AttentionOptions.__annotations__)
    out = rapt.attention(problem.q, problem.k, problem.v, problem.queries, problem.keys, **options)
    assert_rows_close(out, problem.expected.out, torch.bfloat16)
