"""Spoils one argument or one index of a valid call, and knows the error and the damage that may follow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import rapt
from cases import PAGED_FORMS, Problem, Result, is_poisoned
from sweep.draws import Dice, key_counts
from sweep.trial import Guarded, Trial


class Damage(NamedTuple):
    message: str
    error: type[Exception] = ValueError
    faulty: Sequence[int] = ()  # requests whose rows become NaN, if only the GPU can see the cause
    dropped: Sequence[int] = ()  # and those whose rows cannot be found
    q_rows: int | None = None  # if there are fewer than before


def _indices(problem: Problem) -> dict[str, Tensor]:
    """By the names that errors use."""
    queries = rapt.Ragged(problem.queries) if isinstance(problem.queries, Tensor) else problem.queries
    found = {}
    for name, value in ({"queries": queries, "keys": problem.keys} | problem.batch_options).items():
        value = rapt.Ragged(value) if name == "fresh" and isinstance(value, Tensor) else value
        fields = {f"{name}.{field}": getattr(value, field) for field in getattr(value, "__slots__", ())}
        found |= fields or {name: value}
    return {name: value for name, value in found.items() if isinstance(value, Tensor) and name != "mask.data"}


def _outside(dice: Dice, entry: Tensor, low: int, high: int | None) -> int:
    """Just outside the range, far outside, or in int64 the right value if it were cut to 32 bits."""
    limits = torch.iinfo(entry.dtype)
    wrapped = [int(entry) - 2**32, int(entry) + 2**32] if entry.dtype == torch.int64 else []
    values = [low - 1, limits.min, *wrapped[:1]]
    return dice.choice(values if high is None else [*values, high + 1, high + 1, limits.max, *wrapped[1:]])


def _blame(name: str, requests: Sequence[int], problem: Problem) -> Damage:
    message = rf"^{name}: .*\brequest ({'|'.join(map(str, requests))})\b"
    with_rows = [request for request in requests if problem.case.q_lengths[request]]
    return Damage(message, dropped=with_rows) if name.startswith("queries") else Damage(message, faulty=with_rows)


def spoil_offset(dice: Dice, problem: Problem) -> Damage | None:
    indices, requests = _indices(problem), len(problem.case.q_lengths)
    name = dice.choice(["queries.indptr", "keys.indptr", "fresh.indptr"])
    if name not in indices:
        return None
    offsets, place = indices[name], dice.randint(0, requests)
    most = 2**30 if name != "keys.indptr" else len(indices["keys.indices"]) if "keys.indices" in indices else None
    low = int(offsets[place - 1]) if place == requests else 0  # elsewhere, a lower offset may leave a valid batch
    offsets[place] = _outside(dice, offsets[place], low, most)
    return _blame(name, [request for request in (place - 1, place) if 0 <= request < requests], problem)


def spoil_length(dice: Dice, problem: Problem) -> Damage | None:
    case, indices = problem.case, _indices(problem)
    names = [name for name in indices if name.endswith("lengths")]
    if not names:
        return None
    name, request = dice.choice(names), dice.randrange(len(case.q_lengths))
    if name == "keys.last_page_lengths":
        if case.key_lengths[request] == 0:
            return None
        low, high = 1, case.page_size
    else:
        offsets = indices.get(name.replace("lengths", "indptr"))
        pages = indices["keys.table"].shape[1] if offsets is None else int(offsets.diff()[request])
        low, high = 0, pages * (case.page_size if name == "keys.lengths" and case.key_form in PAGED_FORMS else 1)
    indices[name][request] = _outside(dice, indices[name][request], low, high)
    return _blame(name, [request], problem)


def spoil_bound(dice: Dice, problem: Problem) -> Damage | None:
    case, indices = problem.case, _indices(problem)
    request = dice.randrange(len(case.q_lengths))
    ranges = {
        "first_keys": (0, key_counts(case)[request]),
        "end_keys": (case.first_keys[request] if case.first_keys else 0, key_counts(case)[request]),
        "mask.offsets": (0, len(problem.batch_options["mask"].data) if case.mask else 0),
        "mask.column_offsets": (0, 2**28),
        "keys.rows": (0, len(case.q_lengths)),
    }
    names = [name for name in ranges if name in indices]
    if not names:
        return None
    name = dice.choice(names)
    indices[name][request] = _outside(dice, indices[name][request], *ranges[name])
    return _blame("mask" if name.startswith("mask") else name, [request], problem)


def spoil_span(dice: Dice, problem: Problem) -> Damage | None:
    case = problem.case
    request = dice.randrange(len(case.q_lengths))
    if not (case.spans and case.spans[request]):
        return None
    first = sum(map(len, case.spans[:request]))
    bounds = [0, *(bound for span in case.spans[request] for bound in span)]
    place = dice.randrange(len(bounds) - 1)
    spans = problem.batch_options["spans"].bounds
    spans[first + place // 2, place % 2] = _outside(dice, spans[first + place // 2, place % 2], bounds[place], None)
    return _blame("spans.bounds", [request], problem)


def spoil_page_id(dice: Dice, problem: Problem) -> Damage | None:
    """That of a key which all of a request's queries see, since the GPU need not read any other."""
    case = problem.case
    request = dice.randrange(len(case.q_lengths))
    queries, keys = case.q_lengths[request], key_counts(case)[request]
    causal, left, right = case.visibility_of(request).values()
    right = 0 if causal else right
    first = max(case.first_keys[request] if case.first_keys else 0, keys - 1 - left if left >= 0 else 0)
    end = min(
        case.key_lengths[request],
        case.end_keys[request] if case.end_keys else keys,
        keys - queries + right + 1 if right >= 0 else keys,
    )
    if case.key_form not in PAGED_FORMS or case.mask or case.attention_chunk or queries == 0 or first >= end:
        return None
    page, pages = dice.randrange(first, end) // case.page_size, problem.keys
    if case.key_form == "table":
        ids = pages.table[request if pages.rows is None else pages.rows[request]]
    else:
        ids = pages.indices[pages.indptr[request] :]
    ids[page] = _outside(dice, ids[page], 0, len(problem.k) - 1)
    return _blame("keys", [request], problem)


def _tensors(problem: Problem) -> dict[str, Tensor]:
    arguments = {"q": problem.q, "k": problem.k, "v": problem.v} | problem.run_options
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor)}


def _replace(problem: Problem, name: str, value: object) -> None:
    (vars(problem) if name in ("q", "k", "v") else problem.run_options)[name] = value


def drop_row(dice: Dice, problem: Problem) -> Damage | None:
    """Ends queries, ragged keys or fresh keys one row before their last request does."""
    case = problem.case
    names, lengths, form = dice.choice(
        [
            (("q", "q_tail", "distance_bias"), case.q_lengths, case.q_form),
            (("k", "v", "k_tail"), case.key_lengths, case.key_form),
            (("fresh_k", "fresh_v", "fresh_k_tail"), case.fresh_lengths, case.fresh_form),
        ]
    )
    if form in PAGED_FORMS or not any(lengths or ()):
        return None
    request = max(request for request, length in enumerate(lengths) if length)
    rows = sum(lengths) - 1 + (2 * request + 1 if form == "gaps" else 0)
    axis = int(names[0] == "k" and case.layout == "HND")
    for name, tensor in _tensors(problem).items():
        if name in names:
            _replace(problem, name, tensor.narrow(axis, 0, rows))
    damage = _blame(names[0], [request], problem)
    if names[0] != "q":
        return damage
    return (
        Damage(damage.message, dropped=[request], q_rows=rows)
        if lengths[request] == 1
        else damage._replace(q_rows=rows)
    )


def spoil_tensor(dice: Dice, problem: Problem) -> Damage | None:
    name, tensor = dice.choice(list(_tensors(problem).items()))
    has_rows = tensor.dim() >= 3
    ways = {
        "no tensor": (lambda: [1.0], TypeError),
        "float64": (tensor.double, TypeError),
        "integers": (lambda: torch.zeros(tensor.shape, dtype=torch.int8), TypeError),
        "more axes": (lambda: tensor[None, None], ValueError),
    }
    if has_rows and tensor.shape[-1] > 1 and tensor.numel():
        ways["strided channels"] = (lambda: tensor.new_empty(*tensor.shape, 2)[..., 0], ValueError)
    if name not in ("q", "k", "v", "q_tail", "distance_bias"):  # without a plan, those define the sizes
        ways["a longer last axis"] = (lambda: tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 9), ValueError)
    spoilt, error = ways[dice.choice(list(ways))]
    _replace(problem, name, spoilt())
    return Damage(rf"^{name}\b", error)


def spoil_index_tensor(dice: Dice, problem: Problem) -> Damage | None:
    if not (indices := _indices(problem)):
        return None
    name, tensor = dice.choice(list(indices.items()))
    ways = [(tensor.float(), TypeError), (tensor.short(), TypeError), (tensor[None], ValueError)]
    if name not in ("queries.indptr", "keys.indices", "spans.bounds"):  # any size is right for those
        ways.append((torch.cat([tensor, tensor[-1:], tensor[-1:]]), ValueError))
    tensor.data, error = dice.choice(ways)
    return Damage(rf"^{name.removesuffix('.indptr')}\b", error)


def spoil_option(dice: Dice, problem: Problem) -> Damage:
    not_finite = [math.nan, math.inf, -math.inf, 1e39]
    values = {
        "scale": not_finite,
        "k_scale": not_finite,
        "v_scale": not_finite,
        "lse_factor": not_finite,
        "soft_cap": [*not_finite, -1.0],
        "temperature_length": [1, -1],
        "kv_layout": ["nhd", ""],
        "rope": [rapt.Rope(theta=0.0), rapt.Rope(scale=-1.0), rapt.Rope(theta=math.nan)],
    }
    name = dice.choice(list(values))
    if dice.chance(0.2):
        name, value, error = dice.choice([(name, [1], TypeError), (name + "s", 1.0, TypeError)])
    else:
        value, error = dice.choice(values[name]), ValueError
    problem.run_options[name] = value
    return Damage(rf"\b{name}\b", error)


# Each returns None, and leaves the problem alone, if it finds nothing to spoil.
CORRUPTIONS = (
    *(spoil_offset, spoil_length, spoil_bound, spoil_span, spoil_page_id, spoil_page_id, drop_row) * 2,
    *(spoil_tensor, spoil_index_tensor, spoil_option),
)


def verify_refusal(trial: Trial, seed: int, device: str) -> str:
    """Corrupts the trial as `seed` says, and returns what raised the error."""
    dice, problem, damage = Dice(seed), Problem(trial.case, "cpu"), None
    while damage is None:
        damage = dice.choice(CORRUPTIONS)(dice, problem)
    twin = problem.copied_to(device)
    for planned in (False, True):
        memory, refuser = Guarded(problem, device, trial.scratch_bytes), "the call"
        with pytest.raises(damage.error, match=damage.message):
            trial.call(twin, Result(*(part[: damage.q_rows] for part in memory.result)), memory.scratch, planned)
            refuser = "check()"
            rapt.check()
        result = memory.fetch()
        if refuser == "the call":
            assert all(map(is_poisoned, result)), "a refused call wrote results"
        else:
            problem.verify(result, damage.faulty, damage.dropped)
            assert damage.q_rows is None or all(is_poisoned(part[damage.q_rows :]) for part in result)
    return refuser
