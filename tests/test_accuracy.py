"""On data that looks like a model's, the error is at most twice that of plain torch attention in the same type."""

import pytest
import torch

import rapt
from cases import E4M3, Case, over
from problems import Crafted
from rapt._reference import row_errors
from routes import GPU_KERNELS, KERNELS, along
from traces import planned_items

BASE = Case(q_lengths=(4,) * 4, kv_heads=1, group=8, causal=True, padding_rows=0)


def outlier_channels(name, values, offsets):
    values[..., 3::32] *= 20 if name == "v" else 6
    if name == "k":
        values[..., 3::32] += 8


def attention_sink(name, values, offsets):
    """The last channel raises the logit of each request's first key by 12. That key's value is small."""
    if name == "q":
        values[..., -1] = 16
    else:
        values[offsets[:-1]] *= 0.25
    if name == "k":
        values[..., -1] = 0
        values[offsets[:-1], :, -1] = 12 / 16 * values.shape[-1] ** 0.5


def peaked_scores(name, values, offsets):
    if name == "q":
        values *= 8


def plain_attention(q, k, v):
    """Causal, over one KV head. Scores, weights and output are each rounded to the inputs' type."""
    scores = q @ k[:, 0].T * q.shape[-1] ** -0.5
    is_ahead = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
    return scores.masked_fill(is_ahead[:, None], -torch.inf).softmax(dim=-1) @ v[:, 0]


@pytest.mark.parametrize("craft", [outlier_channels, attention_sink, peaked_scores])
@over({"split": (True, (6000, 300, 40, 1000)), "unsplit": (False, (1500,) * 4)}, "is_split, key_lengths")
@pytest.mark.parametrize("kv_dtype", [None, E4M3], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@along(KERNELS)
def test_error_is_within_twice_that_of_plain_attention(route, dtype, kv_dtype, is_split, key_lengths, craft):
    case = BASE.but(key_lengths=key_lengths, dtype=dtype, kv_dtype=kv_dtype)
    if not route.fit(case):
        pytest.skip(f"{route.kernel} has no FP8")
    problem = route.draw(case, Crafted, craft=craft)
    if route.device == "cpu":
        plan = problem.plan(max_sms=1)  # four parts, on any machine
    else:
        plan = problem.plan(scratch=None if is_split else torch.empty(16, dtype=torch.uint8, device="cuda"))
    assert (planned_items(problem.describe(plan))["reduction"] > 0) == is_split
    result = problem.run(plan)
    problem.verify(result)

    plain = torch.cat([plain_attention(*problem.dense(request)) for request in range(len(key_lengths))])
    errors, plain_errors = (row_errors(out, problem.expected.out) for out in (result.out, plain))
    assert plain_errors.max() < 0.5, "the baseline is wrong, and would excuse anything"
    assert errors.max() <= 2 * plain_errors.max()
    assert errors.mean() <= 2 * plain_errors.mean()


@along(GPU_KERNELS)
def test_splitting_keys_adds_no_error(route):
    """Partial results in bfloat16 would add a fifth to it."""
    problem = route.draw(BASE.but(q_lengths=(4,), key_lengths=(4096,)))
    split, whole = problem.plan(), problem.plan(scratch=torch.empty(16, dtype=torch.uint8, device="cuda"))
    assert (
        planned_items(problem.describe(split))["reduction"] > planned_items(problem.describe(whole))["reduction"] == 0
    )
    errors = [row_errors(problem.run(plan).out, problem.expected.out).mean() for plan in (split, whole)]
    assert errors[0] <= 1.07 * errors[1]


@pytest.mark.parametrize("dtype, size", [(torch.float16, 1), (torch.bfloat16, 1), (torch.bfloat16, 2**-112)], ids=str)
@pytest.mark.parametrize("latent_kernel", ["latent", "striped"], indirect=True)
@pytest.mark.gpu
def test_partial_results_hold_any_values_beside_an_infinite_one(latent_kernel, dtype, size):
    q, k = (torch.zeros(rows, heads, 576, dtype=dtype, device="cuda") for rows, heads in ((1, 16), (4096, 1)))
    v = torch.full((4096, 1, 512), size, dtype=dtype, device="cuda")
    v[7, :, 3] = torch.inf
    assert torch.equal(rapt.attention(q, k, v, max_sms=4), v[7:8].expand(1, 16, 512))
