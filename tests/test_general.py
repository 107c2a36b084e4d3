"""The general kernel's own paths: narrow rows that are not aligned, and the merge that a split unit's blocks share.

Rows are narrow if K and V have 2 to 32 channels of Q's type, and the scores are simple. A step is then 64 keys.
"""

import pytest
import torch

import rapt
from cases import WILD_ID, Case, Problem, over
from staging import verify_repeats_and_replays, verify_while_most_sms_are_held
from traces import planned_items

NARROW = Case(
    q_lengths=(1, 19, 0, 3, 2),
    key_lengths=(3000, 1500, 7, 0, 64),
    group=5,
    dim=17,
    v_dim=31,
    views="unaligned",
    positive_values=True,
    causal=True,
)
EXTEND = NARROW.but(fresh_lengths=(1, 70, 0, 0, 2), page_size=5)
EDGES = (0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 193)

GENERAL = pytest.param("general", marks=pytest.mark.gpu)
on_general = pytest.mark.parametrize("backend", [GENERAL], indirect=True)
on_cpu_and_general = pytest.mark.parametrize("backend", ["cpu", GENERAL], indirect=True)


def verify_split_and_unsplit(problem: Problem) -> None:
    """On five SMs, a block's split may be followed by other items, which come before its share of the combine."""
    too_small_to_split = torch.empty(16, dtype=torch.uint8, device=problem.device)
    for scratch, max_sms in ((problem.new_scratch(), None), (problem.new_scratch(), 5), (too_small_to_split, None)):
        plan = problem.plan(scratch=scratch, max_sms=max_sms)
        if problem.device == "cuda":
            assert (planned_items(problem.describe(plan))["reduction"] == 0) == (scratch is too_small_to_split)
        problem.verify(problem.run(plan))
        problem.verify(problem.attention(scratch=scratch, max_sms=max_sms))


@on_cpu_and_general
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dim, v_dim", [(2, 32), (3, 2), (17, 3), (31, 17), (32, 31), (1, 2), (32, 33)])
def test_dims_within_and_just_beyond_narrow_rows(backend, dim, v_dim, dtype):
    verify_split_and_unsplit(Problem(EXTEND.but(dim=dim, v_dim=v_dim, dtype=dtype), backend))


@on_cpu_and_general
@over(
    {
        "float32 output": EXTEND.but(out_dtype=torch.float32),
        "contiguous and ragged": NARROW.but(views="contiguous", key_form="ragged"),
        "V in K": NARROW.but(dim=31, v_dim=27, v_place="in k", dtype=torch.float16),
        "sinks, one scale": NARROW.but(sinks=torch.float32, kv_scales="float"),
        "window, first key in either source": EXTEND.but(window_left=2100, first_keys=(1003, 1510, 0, 0, 0)),
        "tiles of unequal heads": NARROW.but(q_lengths=(1, 2, 0, 3, 2), kv_heads=1, group=67),
    }
)
def test_narrow_rows(backend, case):
    verify_split_and_unsplit(Problem(case, backend))


@on_cpu_and_general
def test_narrow_rows_around_steps_of_both_sources(backend):
    problem = Problem(EXTEND.but(q_lengths=(1, 2) * 6, key_lengths=EDGES, fresh_lengths=EDGES[5:] + EDGES[:5]), backend)
    for max_sms in (None, 1):
        problem.verify(problem.attention(max_sms=max_sms))


@on_general
def test_faults_spoil_only_their_requests_narrow_rows(backend):
    problem = Problem(NARROW.but(key_form="table"), backend)
    problem.keys.table[0, 100], problem.keys.lengths[4] = WILD_ID, -1
    result = problem.attention()
    with pytest.raises(ValueError, match=r"request [04]"):
        rapt.check()
    problem.verify(result, faulty=[0, 4])


@on_general
@pytest.mark.parametrize("planned", [False, True], ids=["one call", "plan"])
def test_repeats_and_replays_give_the_same_bits(backend, planned):
    verify_repeats_and_replays(Problem(EXTEND, backend), planned)


@on_general
@over({"aligned": Case(group=16), "narrow": NARROW})
def test_split_keys_while_other_streams_hold_most_sms(backend, case):
    verify_while_most_sms_are_held(Problem(case.but(q_lengths=(4,), key_lengths=(20_000,)), backend), blocks_per_sm=2)
