"""The shapes that aiter's extend calls are tuned on."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch
from extend_calls import AITER, AITER_V2, DOORS, extend_case

from cases import E4M3, Case, Problem, over


class Shape(NamedTuple):
    batch: int
    heads: int
    prefix: int
    new: int
    dim: int = 576
    v_dim: int = 512

    def __str__(self) -> str:
        return f"{self.batch}x{self.prefix}+{self.new} d{self.dim}"

    def draw(self, seed: int, kv_heads: int = 1, **changes) -> Case:
        """Lengths run from 1 to the maximum, which the second request, if any, has."""
        dice = random.Random(seed)
        new, cached = (
            [most if request == 1 else dice.randint(min(1, most), most) for request in range(self.batch)]
            for most in (self.new, self.prefix)
        )
        case = extend_case(new, cached, kv_heads=kv_heads, group=self.heads // kv_heads, seed=seed, **changes)
        return case.but(dim=self.dim, v_dim=self.v_dim, sampled_queries=96 if self.new >= 1024 else None)


SMALL = [
    Shape(2, 4, 0, 512, 48, 32),
    Shape(3, 5, 0, 333, 30, 17),
    Shape(3, 5, 110, 333, 19, 19),
    Shape(2, 1, 64, 32, 192, 128),
    *(Shape(1, 16, prefix, new) for prefix, new in ((0, 7), (7, 4), (32, 4), (64, 3), (127, 4), (255, 15))),
]
LARGE = [
    Shape(3, 5, 512, 333, 17, 17),
    Shape(8, 16, 0, 1024, 128, 128),
    Shape(8, 16, 0, 16324, 128, 128),
    Shape(4, 16, 64, 96, 192, 128),
    Shape(3, 16, 452, 16),
    *(Shape(4, 16, prefix, new) for prefix, new in ((512, 14), (1024, 16), (2048, 13))),
]


def verify_combinations(shape: Shape, device: str, **precision) -> None:
    combinations = itertools.product([True, False], [None, "bool"], ["apart", "in k"])
    for seed, (causal, mask, v_place) in enumerate(combinations):
        problem = Problem(shape.draw(seed, causal=causal, mask=mask, v_place=v_place, **precision), device)
        no_rows = {} if shape.prefix else {"k_buffer": problem.k[:0], "v_buffer": problem.v[:0]}
        problem.verify(AITER.run(problem, **no_rows))


both_precisions = pytest.mark.parametrize(
    "precision", [{"dtype": torch.float16, "scale": 1.0}, {"dtype": torch.bfloat16}], ids=["fp16, scale 1", "bf16"]
)


@both_precisions
@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_small_shapes(device, shape, precision):
    verify_combinations(shape, device, **precision)


@pytest.mark.gpu
@both_precisions
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_large_shapes(shape, precision):
    verify_combinations(shape, "cuda", **precision)


@pytest.mark.parametrize(
    "options", [{"kv_heads": 2, "window_left": 128, "sinks": torch.bfloat16}, {}], ids=["window and sinks", "plain"]
)
def test_v2(device, options):
    prefix, new = (8192, 1024) if device == "cuda" else (300, 40)
    problem = Problem(Shape(4, 16, prefix, new, 192, 128).draw(0, **options), device)
    problem.verify(AITER_V2.run(problem, k_scale=1.0, v_scale=1.0))


ABSORBED = extend_case((70, 1, 0, 4), (130, 700, 9, 0), kv_heads=1, group=16, dim=576, v_dim=512, v_place="in k")


@over(
    {
        "plain": ABSORBED.but(scale=192**-0.5),
        "128 heads": ABSORBED.but(group=128, q_lengths=(2, 1, 0, 4), fresh_lengths=(2, 1, 0, 4), views="strided"),
        "FP8 prefix": ABSORBED.but(kv_dtype=E4M3, kv_scales="float"),
        "tree of drafts": ABSORBED.but(mask="bool", dtype=torch.float16),
    }
)
@over(DOORS, "door")
def test_absorbed_mla(device, door, case):
    problem = Problem(case, device)
    problem.verify(door.run(problem))
