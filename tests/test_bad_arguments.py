"""What the host can see is refused before anything runs, by the name of the argument."""

import dataclasses
import math

import pytest
import torch

import rapt
from cases import E4M3, Case, Problem, is_poisoned, over

SMALL = Case(key_lengths=(37, 20, 1, 64), dim=64)


def every_other_channel(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def floats(problem, *shape):
    return torch.ones(shape, device=problem.device)


def keys_with(problem, **changes):
    return {"keys": dataclasses.replace(problem.keys, **changes)}


# Each gives the bad arguments for a problem, the error, and the name that it must mention.
BAD_OPERANDS = {
    "q is no tensor": (lambda p: {"q": [1.0]}, TypeError, "q"),
    "q on another kind of device": (lambda p: {"q": p.q.to("meta")}, ValueError, "q: .* got meta"),
    "q lacks an axis": (lambda p: {"q": p.q[0]}, ValueError, "q"),
    "q in float64": (lambda p: {"q": p.q.double()}, TypeError, "q"),
    "q in FP8": (lambda p: {"q": p.q.to(E4M3)}, TypeError, "q|dtype"),
    "q with strided channels": (lambda p: {"q": every_other_channel(p.q)}, ValueError, "q"),
    "k with strided channels": (lambda p: {"k": every_other_channel(p.k)}, ValueError, "k"),
    "k of another size": (lambda p: {"k": p.k[..., :32]}, ValueError, "k"),
    "k of another page size": (lambda p: {"k": p.k[:, :8], "v": p.v[:, :8]}, ValueError, "k"),
    "k in another 16-bit type": (lambda p: {"k": p.k.half(), "v": p.v.half()}, TypeError, "k|kv_dtype"),
    "k in the other layout": (lambda p: {"kv_layout": "HND"}, ValueError, "k|num_kv_heads"),
    "v of another type": (lambda p: {"v": p.v.to(E4M3)}, TypeError, "v"),
    "v with other heads": (lambda p: {"v": p.v[:, :, :1]}, ValueError, "v"),
    "v with fewer pages": (lambda p: {"v": p.v[1:]}, ValueError, "v"),
    "v missing": (lambda p: {"v": None}, ValueError, "k|v"),
    "out with fewer rows": (lambda p: {"out": p.q[1:].clone()}, ValueError, "out"),
    "out of integers": (lambda p: {"out": p.q.int()}, TypeError, "out"),
    "out broadcast": (lambda p: {"out": p.q[:1].clone().expand_as(p.q)}, ValueError, "out"),
    "out_dtype in FP8": (lambda p: {"out": None, "out_dtype": E4M3}, TypeError, "out|out_dtype"),
    "out_dtype against out": (lambda p: {"out_dtype": torch.float32}, (TypeError, ValueError), "out|out_dtype"),
    "lse transposed": (lambda p: {"lse": floats(p, p.heads, len(p.q))}, ValueError, "lse"),
    "lse in 16 bits": (lambda p: {"lse": p.q[..., 0].clone()}, TypeError, "lse"),
    "unknown option": (lambda p: {"softcap": 30.0}, TypeError, "softcap"),
    "unknown layout": (lambda p: {"kv_layout": "DHN"}, ValueError, "kv_layout"),
    "scale is no number": (lambda p: {"scale": "0.1"}, TypeError, "scale"),
    "scale is NaN": (lambda p: {"scale": math.nan}, ValueError, "scale"),
    "negative soft cap": (lambda p: {"soft_cap": -1.0}, ValueError, "soft_cap"),
    "temperature length of 1": (lambda p: {"temperature_length": 1}, ValueError, "temperature_length"),
    "rope with theta 0": (lambda p: {"rope": rapt.Rope(theta=0.0)}, ValueError, "rope"),
    "too few sinks": (lambda p: {"sinks": floats(p, p.heads - 1)}, ValueError, "sinks"),
    "integer sinks": (lambda p: {"sinks": floats(p, p.heads).int()}, TypeError, "sinks"),
    "slopes per KV head": (lambda p: {"alibi_slopes": floats(p, 2)}, ValueError, "alibi_slopes"),
    "scales per query head": (lambda p: {"k_scale": floats(p, p.heads)}, ValueError, "k_scale"),
    "scales for too few requests": (lambda p: {"v_scale": floats(p, 3, 2)}, ValueError, "v_scale"),
    "scales in 16 bits": (lambda p: {"v_scale": floats(p, 2).half()}, TypeError, "v_scale"),
    "a tail of k alone": (lambda p: {"k_tail": p.k}, ValueError, "k_tail|q_tail"),
    "a tail of q alone": (
        lambda p: {"q": p.q[..., :32], "k": p.k[..., :32], "q_tail": p.q[..., 32:]},
        ValueError,
        "k_tail",
    ),
    "fresh keys outside the batch": (lambda p: {"fresh_k": p.k[0], "fresh_v": p.v[0]}, ValueError, "fresh|fresh_k"),
}

BAD_BATCHES = {
    "queries of no known form": (lambda p: {"queries": [0, 1, 4, 5, 7]}, TypeError, "queries"),
    "queries in floats": (lambda p: {"queries": p.queries.float()}, TypeError, "queries"),
    "queries with two axes": (lambda p: {"queries": p.queries[None]}, ValueError, "queries"),
    "queries without offsets": (lambda p: {"queries": p.queries[:0]}, ValueError, "queries"),
    "queries of fewer requests": (lambda p: {"queries": p.queries[:-1]}, ValueError, "queries|keys"),
    "negative uniform length": (lambda p: {"queries": rapt.Uniform(4, -1)}, ValueError, "queries"),
    "too many requests": (lambda p: {"queries": rapt.Uniform(2**24, 0)}, ValueError, "queries"),
    "keys of no known form": (lambda p: {"keys": "paged"}, TypeError, "keys"),
    "page ids in 16 bits": (lambda p: keys_with(p, indices=p.keys.indices.short()), TypeError, "keys.indices"),
    "too few lengths": (lambda p: keys_with(p, lengths=p.keys.lengths[1:]), ValueError, "keys.lengths"),
    "two kinds of length": (lambda p: keys_with(p, last_page_lengths=p.keys.lengths), ValueError, "last_page_lengths"),
    "page size of 0": (lambda p: keys_with(p, page_size=0), ValueError, "page_size"),
    "table with one axis": (
        lambda p: {"keys": rapt.BlockTable(p.keys.indices, p.keys.lengths, 16)},
        ValueError,
        "table",
    ),
    "too few first keys": (lambda p: {"first_keys": p.index([0])}, ValueError, "first_keys"),
    "mask in floats": (lambda p: {"mask": rapt.Mask(floats(p, 999), p.index([0] * 4))}, TypeError, "mask"),
    "mask without offsets": (lambda p: {"mask": rapt.Mask(floats(p, 999).bool())}, ValueError, "mask.offsets"),
    "fresh keys without tensors": (lambda p: {"fresh": p.queries}, ValueError, "fresh_k"),
    "scratch with gaps": (lambda p: {"scratch": floats(p, 64)[::2]}, ValueError, "scratch"),
    "unaligned scratch": (lambda p: {"scratch": floats(p, 64)[1:]}, ValueError, "scratch"),
    "too few end keys": (lambda p: {"end_keys": p.index([0])}, ValueError, "end_keys"),
    "end keys that are no integers": (lambda p: {"end_keys": p.index([0] * 4).float()}, TypeError, "end_keys"),
    "no SMs": (lambda p: {"max_sms": 0}, ValueError, "max_sms"),
    "negative number of SMs": (lambda p: {"max_sms": -1}, ValueError, "max_sms"),
    "fraction of an SM": (lambda p: {"max_sms": 1.5}, TypeError, "max_sms"),
    "unknown option": (lambda p: {"first_key": p.index([0] * 4)}, TypeError, "first_key"),
}

BAD_SHAPES = {
    "heads that do not divide": ({"num_kv_heads": 3}, ValueError, "num_kv_heads"),
    "no heads": ({"num_kv_heads": 0}, ValueError, "num_kv_heads"),
    "too many heads": ({"num_q_heads": 4098}, ValueError, "num_q_heads"),
    "head size of 0": ({"head_dim": 0}, ValueError, "head_dim"),
    "head too large": ({"head_dim": 577}, ValueError, "head_dim"),
    "V too large": ({"v_head_dim": 577}, ValueError, "v_head_dim"),
    "queries in e5m2": ({"dtype": torch.float8_e5m2}, TypeError, "dtype"),
    "FP8 queries over a 16-bit cache": ({"dtype": E4M3, "kv_dtype": torch.bfloat16}, TypeError, "kv_dtype.*q is FP8"),
    "cache in another 16-bit type": ({"kv_dtype": torch.float16}, TypeError, "kv_dtype"),
    "unknown device": ({"device": "meta"}, ValueError, "device: .* got meta"),
}


def refused(error, name):
    return pytest.raises(error, match=rf"\b({name})\b")


@over(BAD_OPERANDS, "spoil, error, name")
def test_bad_operands(device, spoil, error, name):
    problem = Problem(SMALL, device)
    plan, result, changes = problem.plan(), problem.new_result(), spoil(problem)
    with refused(error, name):
        problem.attention(result, **changes)
    with refused(error, name):
        problem.run(plan, result, **changes)
    assert all(map(is_poisoned, result))
    problem.verify(problem.run(plan))


@over(BAD_BATCHES, "spoil, error, name")
def test_bad_batches(device, spoil, error, name):
    problem = Problem(SMALL, device)
    with refused(error, name):
        problem.attention(**spoil(problem))
    with refused(error, name):
        problem.run(problem.plan(**spoil(problem)))


@over(BAD_SHAPES, "changes, error, name")
def test_bad_shapes(device, changes, error, name):
    problem = Problem(SMALL, device)
    with refused(error, name):
        problem.plan(**changes)


@over(
    {
        "heads": (SMALL.but(group=2), ValueError, "q"),
        "KV heads": (SMALL.but(kv_heads=4, group=2), ValueError, "k"),
        "head size": (SMALL.but(dim=128), ValueError, "q"),
        "V size": (SMALL.but(v_dim=32), ValueError, "v"),
        "type": (SMALL.but(dtype=torch.float16), TypeError, "q"),
        "type of the cache": (SMALL.but(kv_dtype=E4M3), TypeError, "k"),
    },
    "case, error, name",
)
def test_tensors_must_match_the_plan(device, case, error, name):
    plan, problem = Problem(SMALL, device).plan(), Problem(case, device)
    with refused(error, name):
        problem.run(plan)


def test_a_plan_fixes_visibility(device):
    problem = Problem(SMALL, device)
    with refused(TypeError, "window_left"):
        problem.run(problem.plan(), window_left=4)


@over({"page size": SMALL.but(page_size=8), "form": SMALL.but(key_form="ragged")})
def test_update_keeps_the_form_of_keys(device, case):
    problem, other = Problem(SMALL, device), Problem(case, device)
    plan = problem.plan()
    with refused(ValueError, "keys"):
        other.update(plan)
    problem.verify(problem.run(plan))


@over(
    {
        "heads that do not divide": (SMALL.but(kv_heads=3), lambda p: {"q": p.q[:, :8]}, "num_kv_heads"),
        "rope on an odd size": (SMALL.but(dim=17), lambda p: {"rope": rapt.Rope()}, "rope"),
        "queries without keys": (SMALL, lambda p: {"keys": None}, "keys|k"),
    },
    "case, spoil, name",
)
def test_inconsistent_calls(device, case, spoil, name):
    problem = Problem(case, device)
    with refused(ValueError, name):
        problem.attention(**spoil(problem), out=None, lse=None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "home, away, name",
    [("cuda", "cpu", name) for name in ("k", "v", "out", "lse", "sinks", "k_scale", "scratch")]
    + [("cpu", "cuda", name) for name in ("k", "out", "keys")],
)
def test_mixed_devices(home, away, name):
    case = SMALL.but(sinks=torch.float32, kv_scales="head")
    problem, other = Problem(case, home), Problem(case, away)
    strangers = vars(other) | other.run_options | other.new_result()._asdict() | {"scratch": floats(other, 64)}
    with refused(ValueError, name):
        problem.attention(**{name: strangers[name]})


@pytest.mark.gpu
def test_float32_is_for_the_cpu():
    problem = Problem(SMALL.but(dtype=torch.float32), "cuda")
    with refused(TypeError, "q|dtype"):
        problem.attention()
