"""The oracle and the comparisons, on which every other test relies."""

import math

import pytest
import torch

import rapt
from cases import over
from rapt._reference import row_errors
from reference import assert_lse_close, attend


def test_oracle_agrees_with_torch():
    q, k, v = torch.randn(5, 6, 8).double(), torch.randn(9, 2, 8).double(), torch.randn(9, 2, 3).double()
    visible = torch.ones(5, 9, dtype=torch.bool).tril(4)
    by_head = [tensor.transpose(0, 1) for tensor in (q, k, v)]
    want = torch.nn.functional.scaled_dot_product_attention(*by_head, attn_mask=visible, enable_gqa=True)
    torch.testing.assert_close(attend(q, k, v, causal=True)[0], want.transpose(0, 1))


HIDDEN = -math.inf
# The logits of the query at position 3 of 5, where q.k = j.
LOGITS = {
    "plain": ({}, [0, 1, 2, 3, 4]),
    "causal": ({"causal": True}, [0, 1, 2, 3, HIDDEN]),
    "window": ({"window_left": 1, "window_right": 0}, [HIDDEN, HIDDEN, 2, 3, HIDDEN]),
    "end key": ({"end_key": 3}, [0, 1, 2, HIDDEN, HIDDEN]),
    "first key": ({"first_key": 2}, [HIDDEN, HIDDEN, 2, 3, 4]),
    "mask": (
        {"mask": torch.tensor([[1, 1, 0, 1, 1], [0] * 5]), "causal": True, "window_left": 2},
        [HIDDEN, 1, HIDDEN, 3, 4],
    ),
    "alibi": ({"alibi_slopes": torch.tensor([2.0])}, [-6, -3, 0, 3, 6]),
    "alibi by row": ({"alibi_slopes": torch.tensor([2.0]), "alibi_by_row": True}, [0, 3, 6, 9, 12]),
    "cap, then temperature": (
        {"soft_cap": 2.0, "temperature_length": 2},
        [math.log2(3) * 2 * math.tanh(j / 2) for j in range(5)],
    ),
    "sink": ({"sinks": torch.tensor([7.0])}, [0, 1, 2, 3, 4, 7]),
    "rope": ({"rope": rapt.Rope(scale=2.0)}, [j * math.cos((3 - j) / 2) for j in range(5)]),
}


@over(LOGITS, "options, logits")
def test_oracle_follows_the_formulas(options, logits):
    q = torch.tensor([1.0, 0.0]).expand(2, 1, 2)
    k = torch.arange(5.0)[:, None, None] * q[0]
    out, lse = attend(q, k, torch.eye(5)[:, None], scale=1.0, rows=[0], **options)
    logits = torch.tensor(logits, dtype=torch.float64)
    torch.testing.assert_close(out[0, 0], logits.softmax(0)[:5])
    torch.testing.assert_close(lse[0, 0], logits.logsumexp(0))


def test_row_errors_forgive_neither_nan_nor_noise_in_empty_rows():
    got = torch.tensor([[3, 5], [math.nan, 4], [0, 0], [1e-30, 0], [math.nan, 0]])
    want = torch.tensor([[3, 4], [3, 4], [0, 0], [0, 0], [math.nan, 0]])
    assert row_errors(got, want).tolist() == [0.2, math.inf, 0, math.inf, math.inf]


@pytest.mark.parametrize("got, want", [(math.nan, 1.0), (-5e4, -math.inf), (-math.inf, 1.0), (5.02, 5.0)])
def test_a_wrong_lse_fails(got, want):
    with pytest.raises(AssertionError, match="LSE"):
        assert_lse_close(torch.tensor([[got]]), torch.tensor([[want]]), torch.bfloat16)
