"""FP8 caches under 16-bit queries, which lose no bits, and FP8 queries. Both are judged on the dequantised inputs."""

import pytest
import torch

import doors
import rapt
from cases import E4M3, E5M2, Q_SCALE_FORMS, Case, Problem, over
from reference import assert_same_bits
from routes import KERNELS, PLANS, Route, along, cases_along

GROUPED = [route for route in KERNELS if not route.is_mla]
WITH_LATENT = [*GROUPED, *(Route(doors.ATTENTION, kernel, is_mla=True) for kernel in ("latent", "striped"))]
BATCH = Case(q_lengths=(200, 1, 0, 70, 3), key_lengths=(700, 129, 5, 70, 400), causal=True, kv_heads=2, group=2)
BATCH = BATCH.but(kv_dtype=E4M3, kv_scales="head", sampled_queries=24)
STORAGE = {
    "pages": {},
    "small pages": {"page_size": 3},
    "ragged": {"key_form": "ragged"},
    "a mask": {"mask": "bits", "kv_scales": "request"},
    "a window": {"window_left": 150, "sinks": torch.float32, "soft_cap": 20.0},
    "fresh keys": {"fresh_lengths": BATCH.q_lengths},
}
DIMS = {f"{dim}/{v_dim}": {"dim": dim, "v_dim": v_dim} for dim, v_dim in [(64, 64), (128, 128), (192, 128), (256, 256)]}
DIMS["80/48"] = {"dim": 80, "v_dim": 48}
TYPES = {"bfloat16": {}, "float16 over e5m2": {"dtype": torch.float16, "kv_dtype": E5M2}, "FP8": {"dtype": E4M3}}
FP8 = BATCH.but(dtype=E4M3)


def crossed(*tables):
    cases = {"": BATCH}
    for table in tables:
        cases = {f"{a} {b}".strip(): case.but(**changes) for a, case in cases.items() for b, changes in table.items()}
    return cases


@cases_along([Route(doors.ATTENTION, "prefill")], crossed(TYPES, DIMS, STORAGE))
def test_every_way_into_the_prefill_kernel(route, case):
    problem = route.draw(case)
    problem.verify(problem.attention(max_sms=3))
    problem.verify(problem.attention())


LATENT = {
    "one tensor": {},
    "a tail, many heads": {"tail_dim": 64, "group": 100, "page_size": 64},
    "shorter rows": {"dim": 336, "tail_dim": 32, "v_dim": 272, "key_form": "ragged"},
    "no tail, a mask": {"dim": 512, "mask": "bool", "page_size": 1, "window_left": 90},
    "rows that outgrow their references": {"group": 32, "q_magnitudes": (1.0, 6.0, 0.0, 3.0), "page_size": 32},
    "fresh keys": {"fresh_lengths": (3, 1, 0, 20, 2)},
}
MLA = {"MLA": {"q_lengths": (3, 1, 0, 20, 2), "kv_heads": 1, "group": 5, "dim": 576, "v_dim": 512, "v_place": "in k"}}


@cases_along([Route(doors.ATTENTION, kernel) for kernel in ("latent", "striped")], crossed(TYPES, MLA, LATENT))
def test_every_way_into_the_mla_kernels(route, case):
    problem = route.draw(case)
    problem.verify(problem.attention(max_sms=3))
    problem.verify(problem.attention())


QUERIES = {f"a scale per {form}": FP8.but(q_scales=form) for form in Q_SCALE_FORMS}
QUERIES |= {f"dims {name}": FP8.but(q_scales="element", **dims) for name, dims in DIMS.items()}
QUERIES |= {
    "a float16 output": FP8.but(out_dtype=torch.float16),
    "split keys": FP8.but(q_lengths=(40, 1), key_lengths=(5000, 3000), q_scales="query head"),
    "fresh keys": FP8.but(fresh_lengths=BATCH.q_lengths, kv_scales=None, q_scales="request"),
    "fresh keys with scales of their own": FP8.but(fresh_lengths=BATCH.q_lengths, q_scales="query head"),
    "ALiBi": FP8.but(alibi_slopes=torch.float32, steepest_slope=0.02, q_scales="query head"),
    "RoPE, unaligned": FP8.but(rope=rapt.Rope(), dim=34, views="unaligned", q_magnitudes=(0.3,), q_scales="float"),
    "MLA": FP8.but(kv_heads=1, group=8, dim=576, v_dim=512, v_place="in k", tail_dim=64, q_scales="element"),
}


@cases_along([*GROUPED, *(route for route in PLANS if not route.is_mla or route.device == "cuda")], QUERIES)
def test_fp8_queries(route, case):
    problem = route.draw(case)
    problem.verify(route.call(problem))


@pytest.mark.parametrize("name", ["q_scale", "k_scale"])
@along(WITH_LATENT)
def test_scales_in_tensors_may_be_negative_or_zero(route, name):
    problem = route.draw(FP8.but(q_scales="query head"))
    scales = problem.run_options[name]
    scales[0] *= -1
    scales[1:2] = 0
    problem._q_factors = problem.run_options["q_scale"].expand_as(problem._q_factors)
    problem.verify(problem.attention())


@pytest.mark.parametrize("exponent", [-60, -20, 30, 80])
@along(WITH_LATENT)
def test_bfloat16_queries_keep_their_range(route, exponent):
    """Float16, in which the products run, holds none of these."""
    case = BATCH.but(q_magnitudes=(2.0**exponent, 2.0 ** (exponent - 40), 0.0), scale=0.1 * 2.0**-exponent)
    problem = route.draw(case)
    problem.verify(problem.attention())


def test_fp8_queries_get_a_bfloat16_output(device):
    problem = Problem(FP8.but(padding_rows=0), device)
    batch = (problem.q, problem.k, problem.v, problem.queries, problem.keys)
    out = rapt.attention(*batch, causal=True, **problem.run_options)
    assert_same_bits(out, problem.attention(scratch=None).out)


@over(
    {
        "with 16-bit queries": (BATCH, lambda device: 2.0, "q_scale: expected none, since q is bfloat16"),
        "of neither number of heads": (FP8, lambda device: torch.ones(3, device=device), "q_scale"),
        "not finite": (FP8, lambda device: float("nan"), "q_scale"),
    },
    "case, scale, message",
)
def test_a_bad_q_scale_is_refused(device, case, scale, message):
    with pytest.raises(ValueError, match=message):
        Problem(case, device).attention(q_scale=scale(device))
