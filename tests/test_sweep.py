"""Random problems, for the combinations that nobody thought of. A failure prints its case, ready to paste."""

import random

import pytest
import torch

import rapt
from cases import E4M3, E5M2, KEY_FORMS, PAGED_FORMS, ROW_FORMS, SCALE_FORMS, Case, verify_case


class Dice(random.Random):
    def rarely(self, *values, otherwise=None):
        return self.choice(values) if self.random() < 0.3 else otherwise

    def lengths(self, requests: int, form: str, *longest: int) -> tuple[int, ...]:
        lengths = tuple(self.randint(0, self.choice(longest)) for _ in range(requests))
        return (max(lengths),) * requests if form == "uniform" else lengths


def draw_tuned_case(dice: Dice) -> Case:
    """A case that every kernel can serve."""
    requests = dice.randint(1, 6)
    q_form, key_form = dice.choice(ROW_FORMS), dice.choice(KEY_FORMS)
    page_size = dice.choice([1, 2, 5, 16, 16, 64])
    key_lengths = dice.lengths(requests, key_form, 5, 70, 600)
    if key_form == "full pages":
        key_lengths = tuple(length - length % page_size for length in key_lengths)
    return Case(
        seed=dice.randrange(1000),
        q_lengths=dice.lengths(requests, q_form, 2, 4, 24),
        key_lengths=key_lengths,
        kv_heads=dice.randint(1, 3),
        group=dice.choice([1, 2, 3, 5, 8, 12]),
        dim=dice.choice([64, 128, 256]),
        dtype=dice.choice([torch.bfloat16, torch.float16]),
        kv_dtype=dice.choice([None, None, E4M3, E5M2]),
        out_dtype=dice.rarely(torch.float32),
        q_form=q_form,
        key_form=key_form,
        page_size=page_size,
        layout=dice.choice(["NHD", "HND"]),
        v_place=dice.rarely("combined" if key_form in PAGED_FORMS else "apart", "in k", otherwise="apart"),
        views=dice.choice(["contiguous", "strided"]),
        index_dtype=dice.choice([torch.int32, torch.int64]),
        index_place=dice.rarely("strided", "host", otherwise="device"),
        causal=dice.random() < 0.6,
        window_left=dice.rarely(0, 7, 33, 200, otherwise=-1),
        window_right=dice.rarely(0, 1, 9, otherwise=-1),
        first_keys=dice.rarely(tuple(dice.randint(0, length) for length in key_lengths)),
        mask=dice.rarely("bool", "bytes", "bits"),
        mask_columns=dice.rarely(dice.lengths(requests, "ragged", 20)),
        scale=dice.rarely(0.02, 0.04),  # more, and a sink can push a row below float16's normal numbers
        soft_cap=dice.rarely(2.0, 30.0),
        sinks=dice.rarely(torch.float32, torch.bfloat16),
        alibi_slopes=dice.rarely(torch.float32),
        alibi_by_row=dice.random() < 0.5,
        temperature_length=dice.rarely(40, 128),
        kv_scales=dice.choice([None, *SCALE_FORMS]),
    )


def draw_any_case(dice: Dice, device: str) -> Case:
    case = draw_tuned_case(dice)
    dim = dice.randint(17, dice.choice([64, 128, 256, 576]))
    tail_dim = dice.rarely(dim // 8, dim // 3, otherwise=0)
    fresh_form = dice.choice(ROW_FORMS)
    case = case.but(
        dim=dim,
        tail_dim=tail_dim,
        v_dim=dice.randint(12, dim - tail_dim),
        v_place=dice.rarely("in k", otherwise="apart"),
        views=dice.choice(["contiguous", "strided", "unaligned"]),
        fresh_lengths=dice.choice([None, dice.lengths(len(case.q_lengths), fresh_form, 4, 80)]),
        fresh_form=fresh_form,
        mask_fresh_only=dice.random() < 0.3,
    )
    if dim % 2 == 0 and dice.random() < 0.5:
        case = case.but(rope=rapt.Rope(dice.choice([1e4, 1e6]), dice.choice([1.0, 8.0])), dtype=torch.float16)
    return case.but(dtype=torch.float32) if device == "cpu" and dice.random() < 0.3 else case


def draw_prefill_case(dice: Dice) -> Case:
    """Several tiles of queries, with the head sizes and fresh keys that the prefill kernel serves."""
    case = draw_tuned_case(dice)
    requests, unit = len(case.q_lengths), 16 if case.kv_dtype else 8  # rows of a multiple of 16 bytes
    dim = dice.randrange(32, 257, unit)
    fresh_form = dice.choice(ROW_FORMS)
    fresh_lengths = dice.lengths(requests, fresh_form, 4, 200)
    ends = zip(case.first_keys or [0] * requests, case.key_lengths, fresh_lengths, strict=True)
    return case.but(
        q_lengths=dice.lengths(requests, case.q_form, 20, 70),
        dim=dim,
        v_dim=dim if case.v_place == "combined" else dice.randrange(32, dim + 1, unit),
        out_dtype=None,
        fresh_lengths=fresh_lengths,
        fresh_form=fresh_form,
        end_keys=dice.rarely(tuple(dice.randint(first, cached + fresh) for first, cached, fresh in ends)),
        mask_fresh_only=dice.random() < 0.3,
    )


@pytest.mark.parametrize("seed", range(60))
def test_problems_for_every_kernel(backend, seed):
    verify_case(draw_tuned_case(Dice(seed)), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(200, 240))
def test_problems_for_prefill(seed):
    verify_case(draw_prefill_case(Dice(seed)), "cuda")


@pytest.mark.parametrize("seed", range(100, 160))
def test_any_problem(device, seed):
    verify_case(draw_any_case(Dice(seed), device), device)
