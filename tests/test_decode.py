"""How the decode kernel passes from item to item, and combines the splits of a unit."""

import pytest
import torch

from cases import E4M3, Case, Problem, over
from staging import verify_while_most_sms_are_held
from traces import planned_items

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernel", ["decode"], indirect=True)]

LONG = Case(q_lengths=(1,), key_lengths=(40_000,), kv_heads=1, group=8, causal=True)
# No round, one, or a key more; and teams of 1, 2 and 4 warps, each after each.
SHORT = LONG.but(
    q_lengths=(1, 1, 2, 1, 4, 2, 2, 4, 4, 1, 1, 1, 1, 4),
    key_lengths=(128, 0, 129, 1, 256, 257, 0, 5, 513, 0, 0, 64, 65, 127),
    kv_heads=2,
)


@over(
    {
        "128": SHORT,
        "64, a window": SHORT.but(dim=64, window_left=100),
        "256, a mask": SHORT.but(dim=256, mask="bool"),
        "e4m3": SHORT.but(kv_dtype=E4M3, kv_scales="request"),
        "one key": SHORT.but(q_lengths=(1,), key_lengths=(1,), key_form="uniform"),
    }
)
def test_short_items_in_turn(kernel, case):
    """An item's first keys are requested under the last ones of the item before."""
    problem = Problem(case, "cuda")
    for max_sms in (1, 3):
        problem.verify(problem.run(problem.plan(max_sms=max_sms)))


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
