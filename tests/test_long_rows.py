"""A row's error does not grow with its keys, and its sums survive being moved aside."""

import math

import pytest
import torch

import doors
from cases import E4M3, Case
from problems import Crafted
from rapt._reference import row_errors
from routes import GPU_KERNELS, Route, along, cases_along

SHORT, LONG = 1024, 131_072
ON_WGMMA = [Route(doors.ATTENTION, "prefill"), Route(doors.ATTENTION, "mixed"), Route(doors.ATTENTION, "latent", True)]


def drawn(kind, name, rows, shape):
    """FP8 sums are off by a share of the logit, so both lengths must have the same logits at the top."""
    random = torch.Generator().manual_seed(ord(name))
    repeats = name != "q" and kind in ("outliers", "peaked")
    values = torch.randn(SHORT if repeats else rows, *shape, generator=random)
    if kind == "outliers":
        values *= 1 + 9 * (torch.rand(values.shape, generator=random) < 1e-3)
    if kind == "peaked" and name == "q":
        values *= 4
    is_mla_key = name == "k" and shape[-1] == 576
    if kind in ("positive", "needle") and (name == "v" or is_mla_key):
        values.abs_()
    if kind == "needle" and name == "q":
        values[..., -1] = 8
    elif kind == "needle" and name == "k":
        # One key has about half of the weight, since the others' logits fall as their number grows.
        values[..., -1] = -math.log(rows / SHORT) / 8 * shape[-1] ** 0.5
        values[100, :, -1] = math.log(1.65 * SHORT) / 8 * shape[-1] ** 0.5
    elif kind == "needle":
        values[100] = 4
        values[100, :, ::2] = -4  # or some rows would cancel
    return values.repeat(rows // len(values), 1, 1)


def error_at(keys, route, kind, **resources):
    def craft(name, values, offsets):
        values.copy_(drawn(kind, name, len(values), values.shape[1:]))

    case = Case(q_lengths=(64,), key_lengths=(keys,), kv_heads=1, group=8, dtype=E4M3, padding_rows=0)
    problem = route.draw(case, Crafted, craft=craft)
    return row_errors(problem.attention(**resources).out, problem.expected.out).mean()


KINDS = pytest.mark.parametrize("kind", ["normal", "outliers", "peaked", "positive", "needle"])


@KINDS
@along(GPU_KERNELS)
def test_the_error_of_fp8_queries_does_not_grow_with_length(route, kind):
    assert error_at(LONG, route, kind) < 1.05 * error_at(SHORT, route, kind) < 5e-3


@KINDS
@along(ON_WGMMA)
def test_nor_does_it_where_one_block_has_all_keys(route, kind):
    unsplit = {"scratch": torch.empty(16, dtype=torch.uint8, device=route.device)}
    assert error_at(LONG, route, kind, **unsplit) < 1.05 * error_at(SHORT, route, kind, **unsplit) < 5e-3


@along([Route(doors.ATTENTION, "latent", True)])
def test_mlas_long_sum_over_channels_keeps_the_bits_of_large_logits(route):
    """As one FP8 sum it would lose 6e-3 here, where rounding the output alone loses 1.7e-3."""
    case = Case(q_lengths=(16,), key_lengths=(LONG,), kv_heads=1, group=16, dtype=E4M3, padding_rows=0)
    problem = route.draw(case, Crafted, craft=lambda name, values, offsets: values.mul_(6 if name == "q" else 1))
    assert row_errors(problem.attention().out, problem.expected.out).mean() < 2.2e-3


HALF_A_MILLION = Case(
    q_lengths=(40,), key_lengths=(1 << 19,), kv_heads=1, group=1, dtype=torch.float16, q_magnitudes=(0.1,)
)


@cases_along(ON_WGMMA, {"dim 128": HALF_A_MILLION, "dim 256": HALF_A_MILLION.but(dim=256)})
def test_half_a_million_positive_values_in_float16(route, case):
    problem = route.draw(case, Crafted, craft=lambda name, values, offsets: values.abs_())
    problem.verify(problem.attention(scratch=torch.empty(16, dtype=torch.uint8, device=route.device)))


def rising(name, values, offsets):
    """Rows outgrow their references every few thousand keys, and all of those still count."""
    if name == "q":
        values[..., 0] = values.shape[-1] ** 0.5 / 4
    elif name == "k":
        values[3000::5000, :, 0] = 24 + 2 * torch.arange(len(values[3000::5000]), device=values.device)[:, None]


# Around the first checkpoints, for steps of 64, 80, 96 and 128 keys.
EDGES = tuple(128 * keys + more for keys in (96, 128, 160, 256) for more in (0, 1, 200))
AT_EDGES = Case(q_lengths=(40,) * len(EDGES), key_lengths=EDGES, kv_heads=1, group=1, causal=True, sampled_queries=8)
WITH_FRESH = {"fresh_lengths": AT_EDGES.q_lengths, "kv_scales": "head"}
CHECKPOINTS = {f"dim {dim}": AT_EDGES.but(dim=dim, dtype=torch.float16) for dim in (64, 128, 256)}
CHECKPOINTS |= {
    "bfloat16": AT_EDGES,
    "an FP8 cache": AT_EDGES.but(kv_dtype=E4M3),
    "fresh keys in another unit": AT_EDGES.but(dtype=torch.float16, **WITH_FRESH),
    "a soft cap": AT_EDGES.but(dtype=torch.float16, soft_cap=30.0),
}


@cases_along(ON_WGMMA, CHECKPOINTS)
def test_jobs_that_end_around_a_checkpoint(route, case):
    problem = route.draw(case, Crafted, craft=rising)
    problem.verify(problem.attention(scratch=torch.empty(16, dtype=torch.uint8, device=route.device)))
