"""How the decode kernel passes from item to item, and combines the splits of a unit."""

import pytest
import torch

from cases import E4M3, Case, Problem, over, uneven
from staging import verify_while_most_sms_are_held
from traces import planned_items

pytestmark = pytest.mark.gpu
one_block = pytest.mark.parametrize("kernel", ["decode"], indirect=True)
one_or_two_blocks = pytest.mark.parametrize("kernel", ["decode", "decode-2"], indirect=True)

LONG = Case(q_lengths=(1,), key_lengths=(40_000,), kv_heads=1, group=8, causal=True)
# No round, one, or a key more; and teams of 1, 2 and 4 warps, each after each.
SHORT = LONG.but(
    q_lengths=(1, 1, 2, 1, 4, 2, 2, 4, 4, 1, 1, 1, 1, 4),
    key_lengths=(128, 0, 129, 1, 256, 257, 0, 5, 513, 0, 0, 64, 65, 127),
    kv_heads=2,
)


@one_block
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


@one_block
@over(
    {
        "8 rows": LONG,
        "3 rows of 64, sinks": LONG.but(group=3, dim=64, sinks=torch.float32),
        "drafts of 256": LONG.but(q_lengths=(4,), group=7, dim=256, dtype=torch.float16),
        "e4m3": LONG.but(kv_dtype=E4M3, kv_scales="head"),
    }
)
def test_few_and_many_splits(kernel, case):
    """One block combines them or many, and one lane takes a vector or several, not all of which have as many."""
    problem = Problem(case, "cuda")
    for max_sms in (2, 3, 5, 8, 9, 16, 17, 33, 65, None):
        plan = problem.plan(max_sms=max_sms)
        assert planned_items(problem.describe(plan))["reduction"] > 0
        problem.verify(problem.run(plan))
        problem.verify(problem.attention(max_sms=max_sms))


@one_or_two_blocks
@over(
    {
        "long ones among short ones": LONG.but(q_lengths=(1,) * 40, key_lengths=(300, 9000, 20, 0, 700) * 8),
        "a crowd": LONG.but(q_lengths=(1,) * 150, key_lengths=uneven(150, 600), kv_heads=4, kv_dtype=E4M3),
        "drafts of 64": LONG.but(q_lengths=(4, 3, 2), key_lengths=(30_000, 100, 5000), dim=64, sinks=torch.float32),
    }
)
def test_blocks_with_a_split_and_other_items(hopper, kernel, case):
    """The block of a unit's last split goes on without waiting for the others."""
    problem = Problem(case, "cuda")
    problem.verify(problem.run(problem.plan()))
    for _ in ("planning", "from the plan cache"):
        problem.verify(problem.attention())


@one_or_two_blocks
def test_split_keys_while_another_stream_holds_most_sms(hopper, kernel):
    verify_while_most_sms_are_held(Problem(LONG, "cuda"), blocks_per_sm=1)
