"""How the decode kernel combines the splits of a split unit."""

import pytest
import torch

from cases import E4M3, Case, Problem, over
from staging import verify_while_most_sms_are_held
from traces import planned_items

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernel", ["decode"], indirect=True)]

LONG = Case(q_lengths=(1,), key_lengths=(40_000,), kv_heads=1, group=8, causal=True)


@over(
    {
        "8 rows": LONG,
        "3 rows of 64, sinks": LONG.but(group=3, dim=64, sinks=torch.float32),
        "drafts of 256": LONG.but(q_lengths=(4,), group=7, dim=256, dtype=torch.float16),
        "e4m3": LONG.but(kv_dtype=E4M3, kv_scales="head"),
    }
)
def test_few_and_many_splits(kernel, case):
    """They are combined in batches, the last of which may be short."""
    problem = Problem(case, "cuda")
    for max_sms in (2, 5, 8, 9, 16, 17, 65, None):
        plan = problem.plan(max_sms=max_sms)
        assert planned_items(problem.describe(plan))["reduction"] > 0
        problem.verify(problem.run(plan))
        problem.verify(problem.attention(max_sms=max_sms))


def test_split_keys_while_another_stream_holds_most_sms(hopper, kernel):
    verify_while_most_sms_are_held(Problem(LONG, "cuda"), blocks_per_sm=1)
