"""Draws valid trials. Each is aimed at one kernel, whose shapes and storage it keeps to; all else is free."""

import itertools
import random
from collections.abc import Sequence

import torch

import rapt
from cases import (
    E4M3,
    E5M2,
    KERNEL_NAMES,
    KEY_FORMS,
    MLA_KERNELS,
    PAGED_FORMS,
    Q_SCALE_FORMS,
    ROW_FORMS,
    SCALE_FORMS,
    WILD_ID,
    WITHOUT_INVARIANCE,
    Case,
    for_striped,
)
from sweep.trial import Trial

AIMS = (*KERNEL_NAMES, "prefill", "general", "general")  # these two serve the most shapes
GROUPS = (1, 1, 2, 3, 4, 5, 7, 8, 12, 16, 33, 64)
LATENT_GROUPS = (1, 5, 16, 17, 24, 32, 33, 40, 64, 65, 100, 128)
NARROWEST_GROUP = {"latent-32": 33}
EDGES = (16, 32, 64, 80, 96, 128, 192, 256)  # of tiles and steps


class Dice(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def rarely(self, *values, otherwise=None):
        return self.choice(values) if self.chance(0.25) else otherwise

    def length(self, longest: int) -> int:
        length = self.choice(EDGES) + self.randint(-1, 1) if self.chance(0.15) else self.randint(0, longest)
        return 0 if self.chance(0.08) else min(length, longest)

    def lengths(self, requests: int, form: str, *longest: int) -> tuple[int, ...]:
        lengths = tuple(self.length(self.choice(longest)) for _ in range(requests))
        return (max(lengths),) * requests if form == "uniform" else lengths


def _draw_shape(dice: Dice, aim: str, device: str) -> Case:
    case = Case(
        seed=dice.randrange(1 << 20),
        kv_heads=dice.choice([1, 1, 2, 3, 4, 8]),
        group=dice.choice(GROUPS),
        dim=dice.choice([64, 128, 256]),
        dtype=dice.choice([torch.bfloat16, torch.float16, *([torch.float32] if device == "cpu" else [])]),
        kv_dtype=dice.choice([None, None, None, E4M3, E5M2]),
        v_place=dice.rarely("combined", "in k", otherwise="apart"),
        views=dice.choice(["contiguous", "strided"]),
    )
    if case.kv_dtype == E4M3 and dice.chance(0.5):
        case = case.but(dtype=E4M3, q_scales=dice.choice([None, *Q_SCALE_FORMS]), out_dtype=dice.rarely(torch.float16))
    unit = 16 if case.kv_dtype else 8  # rows of a multiple of 16 bytes
    if aim in MLA_KERNELS:
        main_dim = dice.choice([512, dice.randrange(272, 513, unit)])
        rest = dice.choice([64, dice.randrange(0, 65, unit)])
        case = case.but(
            kv_heads=dice.rarely(2, otherwise=1),
            group=dice.choice([group for group in LATENT_GROUPS if group >= NARROWEST_GROUP.get(aim, 1)]),
            dim=main_dim + rest,
            tail_dim=dice.choice([0, rest]),
            v_dim=dice.rarely(dice.randrange(32, main_dim + 1, 8), otherwise=main_dim),
            v_place=dice.rarely("apart", otherwise="in k") if case.dtype != E4M3 else "in k",
        )
        if case.dtype != E4M3 and dice.chance(0.2):
            case = case.but(kv_heads=2, group=dice.choice([2, 8]), dim=512, tail_dim=0, v_dim=512, v_place="apart")
    elif aim != "general" and dice.chance(0.6):
        dim, v_dim = (dice.randrange(unit, 257, unit) for _ in "kv")
        dim, v_dim = dice.choice([(192, 128), (dice.choice([80, 96, 112]),) * 2, (dim, dim), (dim, v_dim)])
        case = case.but(dim=dim, v_dim=v_dim)
    elif aim == "general" and dice.chance(0.85):
        dim, v_dim = (dice.randint(1, dice.choice([8, 64, 128, 256, 576])) for _ in "kv")
        case = case.but(
            dim=dim,
            v_dim=dice.rarely(dim, otherwise=v_dim),
            tail_dim=dice.rarely(dice.randrange(dim), otherwise=0),
            views=dice.choice(["contiguous", "strided", "unaligned"]),
        )
    if aim == "decode-2":
        case = case.but(dim=min(case.dim, 128), v_dim=case.v_dim and min(case.v_dim, 128))
    if aim.startswith(("decode", "general")):
        case = case.but(out_dtype=dice.rarely(torch.float32, torch.float16, torch.bfloat16))

    main_dim, v_dim = case.dim - case.tail_dim, case.v_dim or case.dim
    if v_dim < 24:
        return case.but(v_place="apart", positive_values=True)
    fits = {"apart": True, "in k": v_dim <= main_dim, "combined": v_dim == main_dim == case.dim}
    return case if fits[case.v_place] else case.but(v_place="apart")


def _draw_storage(dice: Dice, case: Case) -> Case:
    page_size = dice.choice([1, 1, 2, 5, 16, 16, 32, 48, 64, 256, dice.randint(1, 100)])
    return case.but(
        q_form=dice.choice(ROW_FORMS),
        key_form=dice.choice(PAGED_FORMS if case.v_place == "combined" else KEY_FORMS),
        picks_rows=dice.chance(0.5),
        fresh_form=dice.choice(ROW_FORMS),
        page_size=page_size,
        slot_axis=page_size > 1 or dice.chance(0.5),
        layout=dice.choice(["NHD", "HND"]),
        index_dtype=dice.choice([torch.int32, torch.int64]),
        index_place=dice.rarely("strided", "host", otherwise="device"),
        padding_rows=dice.choice([0, 2]),
    )


def key_counts(case: Case) -> list[int]:
    fresh_lengths = case.fresh_lengths or [0] * len(case.key_lengths)
    return [cached + fresh for cached, fresh in zip(case.key_lengths, fresh_lengths, strict=True)]


def _cost(case: Case) -> float:
    """Of drawing and verifying it. 1 is some 50 ms of one core."""
    heads, channels = case.kv_heads * case.group, case.dim + (case.v_dim or case.dim)
    scores = heads * sum(queries * keys for queries, keys in zip(case.q_lengths, key_counts(case), strict=True))
    slots = sum(key_counts(case)) + len(case.q_lengths) * (case.page_size if case.key_form in PAGED_FORMS else 2)
    rows = sum(case.q_lengths) + 2 * len(case.q_lengths) * (case.q_form == "gaps")
    return (scores * (channels + 600) + 400 * channels * (slots * case.kv_heads + 2 * rows * heads)) / 8e8


def _draw_batch(dice: Dice, case: Case, aim: str, kind: str) -> Case:
    requests = dice.randint(*{"long": (1, 3), "crowd": dice.choice([(30, 70), (250, 300)])}.get(kind, (1, 6)))
    if kind == "crowd":
        longest_queries, longest_keys, longest_fresh = (0, 0, 0, 0, 1, 1, 9), (0, 3, 40), (0, 4)
    else:
        longest_queries = (2, 4, 24, 200) if aim.startswith(("prefill", "mixed", "general")) else (1, 2, 4, 24)
        longest_keys, longest_fresh = dice.choice([(5, 70), (5, 70, 600), (70, 600)]), (4, 200)
    key_lengths = list(dice.lengths(requests, case.key_form, *longest_keys))
    if kind == "long":
        key_lengths[dice.randrange(requests)] = dice.randint(1200, 4200)
    if case.key_form == "uniform":
        key_lengths = [max(key_lengths)] * requests
    unit = case.page_size if case.key_form == "full pages" else 1
    return case.but(
        q_lengths=dice.lengths(requests, case.q_form, *longest_queries),
        key_lengths=tuple(length - length % unit for length in key_lengths),
        fresh_lengths=dice.lengths(requests, case.fresh_form, *longest_fresh) if dice.chance(0.35) else None,
    )


def _draw_lengths(dice: Dice, case: Case, aim: str) -> Case:
    """Draws again until the reference is affordable."""
    # Only long keys make prefill split, and only a crowd makes a call without a plan launch the planner.
    kind = dice.choices(["short", "long", "crowd"], weights=[6, 3, 1])[0]
    if kind != "short":
        case = case.but(kv_heads=min(case.kv_heads, 1 if case.dim > 128 else 2))
    for attempt in itertools.count():
        drawn = _draw_batch(dice, case, aim, "short" if kind == "crowd" and attempt > 30 else kind)
        # Otherwise batches without work, which are always affordable, would crowd out the others.
        is_wanted = (any(drawn.q_lengths) and any(drawn.key_lengths)) or (attempt == 0 and dice.chance(0.3))
        if is_wanted and _cost(drawn) < 1 + attempt / 100:
            return drawn


def _draw_spans(dice: Dice, queries: int, keys: int) -> tuple[tuple[int, int], ...]:
    """Most lie among the queries. Some are empty, touch, or reach past the keys."""
    low = max(keys - queries - dice.choice([2, 40, keys]), 0)
    bounds = sorted(dice.randint(low, keys + 3) for _ in range(2 * dice.choice([0, 1, 1, 2, 3, 20])))
    return tuple(zip(bounds[::2], bounds[1::2], strict=True))


def _draw_options(dice: Dice, case: Case, aim: str) -> Case:
    counts = key_counts(case)
    first_keys = dice.rarely(tuple(dice.length(count) for count in counts))
    ends = zip(first_keys or [0] * len(counts), counts, strict=True)
    case = case.but(
        causal=dice.chance(0.6),
        window_left=dice.rarely(0, 7, 33, 200, 1500, 2**31, otherwise=-1),
        window_right=dice.rarely(0, 1, 9, 2**31, otherwise=-1),
        attention_chunk=dice.rarely(1, 5, 32, 100, 1024, 2**31, otherwise=0),
        first_keys=first_keys,
        end_keys=dice.rarely(tuple(count - dice.length(count - first) for first, count in ends)),
        scale=dice.rarely(0.02, 0.04, -0.03, 0.0),
        soft_cap=dice.rarely(2.0, 30.0),
        sinks=dice.rarely(torch.float32, torch.bfloat16, torch.float16),
        temperature_length=dice.rarely(40, 128),
        kv_scales=dice.choice([None, None, *SCALE_FORMS]),
        fresh_scales=dice.chance(0.7),
        causal_flags=dice.rarely(tuple(dice.choice([0, 0, 1, -3]) for _ in counts)),
        left_windows=dice.rarely(tuple(dice.choice([-1, 0, 20, 300, WILD_ID]) for _ in counts)),
        right_windows=dice.rarely(tuple(dice.choice([-5, 0, 3, WILD_ID]) for _ in counts)),
    )
    if dice.chance(0.25):
        case = case.but(
            mask=dice.choice(["bool", "bytes", "bits"]),
            mask_columns=dice.rarely(dice.lengths(len(counts), "ragged", 20)),
            mask_fresh_only=dice.chance(0.3),
        )
    elif dice.chance(0.3):
        spans = tuple(_draw_spans(dice, *lengths) for lengths in zip(case.q_lengths, counts, strict=True))
        case = case.but(spans=spans, span_window_left=dice.choice([-1, case.window_left, 0, 10]))
    if dice.chance(0.2) and aim not in MLA_KERNELS:
        case = case.but(
            distance_bias=dice.choice(
                [torch.bfloat16, torch.float16, *[torch.float32] * (case.dtype == torch.float32)]
            ),
            distances=dice.choice([0, 1, 7, 128, 300]),
        )
    # The bounds on the error hold for logits that float32, and after RoPE Q's type, can resolve that finely.
    if dice.chance(0.25):
        largest_bias = 4 if case.dtype == torch.float32 else 25
        case = case.but(
            alibi_slopes=dice.choice([torch.float32, torch.bfloat16]),
            steepest_slope=largest_bias / max(*counts, *case.q_lengths, 100),
            alibi_by_row=dice.chance(0.5),
        )
    if aim == "general" and case.dim % 2 == 0 and dice.chance(0.5):
        case = case.but(rope=rapt.Rope(dice.choice([1e4, 1e6]), dice.choice([1.0, 8.0])), q_magnitudes=(0.3,))
    elif case.dtype != torch.float32 and not case.sinks:
        case = case.but(q_magnitudes=dice.rarely((4.0, 0.0, 1.0), otherwise=(1.0,)))
    if case.fresh_lengths and aim.startswith(("decode", "mixed")):
        return case.but(kv_dtype=None, kv_scales=None)
    return for_striped(case) if aim == "striped" else case


def draw_trial(dice: Dice, device: str, kernels: Sequence[str]) -> Trial:
    """Only `kernels` are forced."""
    aim = dice.choice(AIMS)
    case = _draw_storage(dice, _draw_shape(dice, aim, device))
    case = _draw_options(dice, _draw_lengths(dice, case, aim), aim)
    max_sms = dice.choice([None, None, 1, dice.randint(2, 9), dice.randint(2, 140 if device == "cuda" else 9)])
    return Trial(
        case,
        kernel=aim if dice.chance(0.75) and device == "cuda" and aim in kernels else None,
        scratch_bytes=dice.choice([None, None, 0, 16 * dice.randrange(1 << 14), 16 * dice.randrange(1 << 19)]),
        max_sms=None if aim == "decode-2" else max_sms,
        max_q_len=dice.rarely(max(case.q_lengths), 1000),
        batch_invariant=dice.chance(0.25) and aim not in WITHOUT_INVARIANCE,
    )
