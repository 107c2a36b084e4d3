"""Draws valid sparse problems, each with the way to call it."""

import dataclasses

import torch

from cases import E4M3, E5M2, forcing, poisoned, without_defaults
from records import FORMATS
from sparse_cases import SparseCase, SparseProblem
from sweep.draws import LATENT_GROUPS, Dice

AIMS = ("decode", "latent", "latent-32", "striped", "general")


@dataclasses.dataclass(frozen=True, repr=False)
class SparseTrial:
    case: SparseCase
    kernel: str | None = None  # to be forced, where it can serve
    scratch_bytes: int | None = None
    max_sms: int | None = None
    batch_invariant: bool = False

    def __repr__(self) -> str:
        return without_defaults(self)

    def verify(self, device: str) -> None:
        problem = SparseProblem(self.case, device)
        scratch = None if self.scratch_bytes is None else poisoned((self.scratch_bytes,), torch.uint8, device)
        resources = {"scratch": scratch, "max_sms": self.max_sms, "batch_invariant": self.batch_invariant}
        with forcing(self.kernel):
            problem.verify(problem.attention(**resources))
            problem.verify(problem.run(problem.plan(**resources)))


def _draw_shape(dice: Dice, aim: str) -> SparseCase:
    types = dice.choice([{}, {}, {"kv_dtype": E4M3}, {"dtype": E4M3}])
    if aim == "decode" or (aim == "general" and dice.chance(0.5)):
        types = dice.rarely({"dtype": torch.float16}, {"kv_dtype": E5M2}, otherwise=types)
        dim = dice.choice([128, 256] if aim == "decode" else [24, 64, 100, 192])
        return SparseCase(kv_heads=dice.choice([1, 2, 4]), group=dice.choice([1, 3, 8, 16, 20, 40]), dim=dim, **types)
    case = SparseCase(
        group=dice.choice(LATENT_GROUPS),
        dim=dice.choice([512, 576]),
        v_dim=512,
        second_entries=dice.rarely(0, 1, 64, 130),
        second_page_size=dice.choice([1, 2, 64]),
        has_statistics=dice.chance(0.5),
    )
    case = case.packed(dice.choice(list(FORMATS))) if dice.chance(0.5) else case.but(**types)
    may_have_tail = case.dim == 576 and (case.kv_format is not None or case.second_entries is None)
    return case.but(has_tail=may_have_tail and dice.chance(0.3))


def draw_sparse_trial(dice: Dice, runnable_kernels: tuple[str, ...]) -> SparseTrial:
    aim, requests = dice.choice(AIMS), dice.randint(1, 5)
    key_form, block_size = dice.choice(["table", "page list", "ragged", "pool"]), dice.rarely(2, 4, 7, 128, otherwise=1)
    case = _draw_shape(dice, aim).but(
        seed=dice.randrange(1 << 20),
        q_lengths=(dice.randint(1, 4), *(dice.choice([0, 1, 1, 2, 9]) for _ in range(requests - 1))),
        key_lengths=dice.lengths(requests, key_form, 40, 600),
        key_form=key_form,
        page_size=dice.choice([1, 3, 16, 64]),
        entries=dice.length(dice.choice([100, 1500])) // block_size,
        block_size=block_size,
        lists_per_head=dice.chance(0.4),
        gaps=dice.choice([0, 0.02, 0.5, 0.97]),
        has_lengths=dice.chance(0.4),
        skips_invalid=dice.chance(0.2),
        index_dtype=dice.rarely(torch.int64, otherwise=torch.int32),
        causal=key_form != "pool" and dice.chance(0.5),
        window_left=-1 if key_form == "pool" else dice.rarely(0, 50, otherwise=-1),
        soft_cap=dice.rarely(3.0),
        has_sinks=dice.chance(0.3),
        has_scales=dice.chance(0.3),
    )
    if case.second_entries and block_size > 7:
        case = case.but(second_entries=2)
    return SparseTrial(
        case,
        kernel=aim if aim in runnable_kernels else None,
        scratch_bytes=dice.rarely(16, 1 << 19),
        max_sms=dice.choice([None, 1, 3, 8]),
        batch_invariant=dice.chance(0.15),
    )
