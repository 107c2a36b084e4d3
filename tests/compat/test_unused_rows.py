"""Rows of no request show no earlier contents of memory in a result that a door allocates."""

import pytest
import torch

from cases import Case, Problem, over
from rapt.compat import flash_attn, flash_mla

PADDED = Case(key_form="ragged", padding_rows=3)


@pytest.fixture(autouse=True)
def new_tensors_hold_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def flash_attention(*arguments):
    out, lse = flash_attn.flash_attn_varlen_func(*arguments, return_softmax_lse=True)
    return out, lse.t()


each_door = over({"FlashAttention": flash_attention, "FlashMLA": flash_mla.flash_attn_varlen_func}, "function")


def padding_of(function, device):
    problem = Problem(PADDED, device)
    return [
        part[-3:] for part in function(problem.q, problem.k, problem.v, problem.queries, problem.keys.indptr, 3, 130)
    ]


@each_door
def test_their_output_is_zero(function, device):
    assert (padding_of(function, device)[0] == 0).all()


@each_door
def test_their_lse_is_that_of_a_row_without_keys(function, device):
    assert (padding_of(function, device)[1] == -torch.inf).all()
