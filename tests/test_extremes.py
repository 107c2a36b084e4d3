"""Options at the ends of float32, and sizes and indices beyond 32 bits."""

import math
import resource
import subprocess
import sys

import pytest
import torch

import rapt
from cases import Case, over
from routes import KERNELS, along

LARGEST = torch.finfo(torch.float32).max
SMALL = Case(causal=True)


@pytest.mark.parametrize("cap", [LARGEST, 1e37, 2.0**96, 2.0**-96, 1e-38, 1e-45, 1e-60])
@along(KERNELS)
def test_any_soft_cap(route, cap):
    problem = route.draw(SMALL.but(soft_cap=cap))
    problem.q[0] = problem._q[0] = 0  # for logits of exactly 0
    problem.verify(problem.attention())


@pytest.mark.parametrize("sink", [LARGEST, math.inf])
@along(KERNELS)
def test_a_sink_that_outweighs_everything(route, sink):
    problem = route.draw(SMALL.but(padding_rows=0))
    out, lse = problem.attention(sinks=torch.full((problem.heads,), sink, device=route.device), lse_factor=0.5)
    assert not out.any()
    assert torch.allclose(lse, torch.full_like(lse, sink / 2))


@over({"scale": {"scale": LARGEST}, "with k_scale": {"scale": 1e20, "k_scale": -1e20}}, "options")
def test_a_scale_that_would_overflow_is_refused(device, options):
    q = torch.zeros(2, 1, 64, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match=r"^scale: expected at most 2\^100, q_scale and k_scale included"):
        rapt.attention(q, q, q, **options)
    assert (rapt.attention(q, q, q + 1, scale=2.0**100) == 1).all()


@pytest.mark.parametrize("wild", [2**32 + 3, -(2**40)])
def test_an_index_beyond_32_bits_is_reported_whole(device, wild):
    q, ids = torch.zeros(4, 1, 64, dtype=torch.bfloat16, device=device), torch.tensor([[wild]], device=device)
    one, rows = torch.ones(1, dtype=torch.int64, device=device), rapt.Uniform(1, 4)
    calls = {
        "page id": lambda: rapt.attention(q, q, q, rows, rapt.BlockTable(ids, one, 1)),
        "has": lambda: rapt.attention(q, q, q, rows, rapt.BlockTable(one[None], ids[0], 1)),
        "include": lambda: rapt.attention(q, q, q, torch.cat([one, ids[0]])),
        "row 0 has": lambda: rapt.append(q[:1], q[:1], q.clone(), q.clone(), ids[0]),
    }
    for words, call in calls.items():
        with pytest.raises(ValueError, match=rf"{words} {wild}\b"):
            call()
            rapt.check()


def test_a_size_beyond_32_bits_is_reported_whole():
    q, rows = torch.zeros(1, 1, 8), rapt.Uniform(1, 1)
    with pytest.raises(ValueError, match=rf"^num_q_heads: expected 1 to 4096, got {2**33}$"):
        rapt.attention(q.expand(1, 2**33, 8), q, q)
    with pytest.raises(ValueError, match=rf"^head_dim: expected 1 to 576, got {2**33}$"):
        rapt.Plan(rows, rows, num_q_heads=1, num_kv_heads=1, head_dim=2**33, dtype=q.dtype)


def refuse_too_many_rows():
    from rapt.compat import flash_mla

    one, rows = torch.zeros(1, 1, 64), rapt.Uniform(1, 1)
    q, ids = one.expand(2**30 + 1, 1, 64), torch.zeros(1, 1, dtype=torch.int32)
    plan = rapt.Plan(rows, rows, num_q_heads=1, num_kv_heads=1, head_dim=64, dtype=q.dtype)
    resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
    for call in (
        lambda: rapt.attention(q, one, one, rows),
        lambda: plan.run(q, one, one),
        lambda: rapt.merge([(q, q[..., 0])]),
        lambda: flash_mla.flash_mla_with_kvcache(q[None], one[None], ids, ids[0], 64, None),
    ):
        with pytest.raises(ValueError, match=rf"the number of rows: expected 0 to {2**30}, got {2**30 + 1}$"):
            call()


def test_a_limit_is_met_before_a_result_is_allocated():
    code = f"import sys; sys.path[:] = {sys.path!r}; import test_extremes; test_extremes.refuse_too_many_rows()"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
