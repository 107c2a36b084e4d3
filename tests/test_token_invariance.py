"""With `batch_invariant`, a token has the same bits however its prompt is cut, and when it is decoded."""

import random

import pytest
import torch

import doors
import rapt
from cases import E4M3, Case, Problem, Result, offsets_of
from problems import assert_same_results
from reference import bits_of
from routes import Route, along, cases_along

pytestmark = pytest.mark.usefixtures("several_threads")

# The queries stand on both sides of a border between chunks, for every size of step.
PROMPT = Case(q_lengths=(250,), key_lengths=(2200,), causal=True, key_form="table", padding_rows=0, sampled_queries=8)
PROMPT = PROMPT.but(kv_heads=1, group=3)
MLA = PROMPT.but(q_lengths=(70,), key_lengths=(2080,), dim=576, v_dim=512, v_place="in k", page_size=64)
PROMPTS = {
    "from its first token": PROMPT.but(q_lengths=(1100,), key_lengths=(1100,), kv_heads=2, group=1, dim=64),
    "bfloat16": PROMPT,
    "float16, sinks": PROMPT.but(dtype=torch.float16, sinks=torch.float32),
    "sinks, a window": PROMPT.but(dim=64, group=8, sinks=torch.float32, window_left=127),
    "a window over several chunks": PROMPT.but(window_left=1100, first_keys=(37,)),
    "a window in float16": PROMPT.but(window_left=300, dtype=torch.float16, page_size=1),
    "dim 256, a cap": PROMPT.but(dim=256, soft_cap=30.0, window_left=511),
    "192/128, peaked": PROMPT.but(dim=192, v_dim=128, q_magnitudes=(1.0, 12.0, 40.0)),
    "FP8": PROMPT.but(kv_dtype=E4M3, kv_scales="head"),
    "FP8, one scale, peaked": PROMPT.but(kv_dtype=E4M3, kv_scales="float", q_magnitudes=(1.0, 12.0), window_left=900),
    "FP8 queries": PROMPT.but(dtype=E4M3, q_scales="query head", kv_scales="element", window_left=1100),
    "FP8 at dim 256, a window": PROMPT.but(dim=256, kv_dtype=E4M3, kv_scales="head", window_left=511),
    "FP8 queries at dim 256": PROMPT.but(dim=256, dtype=E4M3, q_scales="element", kv_scales="request"),
    "one scale": PROMPT.but(kv_scales="float"),
    "ALiBi, a temperature": PROMPT.but(alibi_slopes=torch.float32, steepest_slope=0.01, temperature_length=128),
    "RoPE at an odd size": PROMPT.but(dim=20, rope=rapt.Rope(), q_magnitudes=(0.3,), window_left=400),
    "attention chunks": PROMPT.but(attention_chunk=1000),
    "a bias by distance": PROMPT.but(distance_bias=torch.bfloat16, distances=300),
    "dim 96": PROMPT.but(dim=96, window_left=1100),
    "narrow rows": PROMPT.but(dim=17, window_left=700),
    "long chunks": PROMPT.but(q_lengths=(130,), key_lengths=(41_000,), group=1),
    "a window within long chunks": PROMPT.but(q_lengths=(130,), key_lengths=(41_000,), group=1, window_left=5000),
    "MLA": MLA,
    "MLA with many heads": MLA.but(q_lengths=(9,), key_lengths=(2052,), group=128, sampled_queries=2),
    "MLA over FP8, a window": MLA.but(kv_dtype=E4M3, kv_scales="float", window_left=600, sinks=torch.float32),
    "MLA with FP8 queries": MLA.but(dtype=E4M3, q_scales="element", kv_scales="element"),
    "MLA with V apart": MLA.but(v_place="apart", dtype=torch.float16, window_left=600),
}
ROUTES = [Route(doors.ATTENTION, kernel) for kernel in ("cpu", "default", "general")]


def run_pieces(problem: Problem, pieces: list[range], **changes) -> Result:
    """Each range of the prompt's tokens is a request that has got as far as those, on the prompt's pages."""
    case, count = problem.case, len(pieces)
    lengths = problem.index([case.key_lengths[0] - case.q_lengths[0] + piece.stop for piece in pieces])
    batch = {
        "q": torch.cat([problem.q[piece.start : piece.stop] for piece in pieces]),
        "k": problem.k,
        "v": problem.v,
        "queries": problem.index(offsets_of([len(piece) for piece in pieces])),
        "keys": rapt.BlockTable(problem.keys.table.expand(count, -1), lengths, case.page_size),
    }
    options = {name: tensor.expand(count) for name, tensor in problem.batch_options.items()}
    options |= problem.visibility | problem.run_options | {"return_lse": True, "batch_invariant": True}
    if (bias := options.get("distance_bias")) is not None:
        options["distance_bias"] = torch.cat([bias[piece.start : piece.stop] for piece in pieces])
    return Result(*rapt.attention(**batch | options | changes))


def rows_of(result: Result, pieces: list[range]) -> Result:
    return Result(*(torch.cat([part[piece.start : piece.stop] for piece in pieces]) for part in result))


def cut(tokens: int, sizes: list[int]) -> list[range]:
    draws, pieces = random.Random(0), [range(0)]
    while pieces[-1].stop < tokens:
        pieces.append(range(pieces[-1].stop, min(pieces[-1].stop + draws.choice(sizes), tokens)))
    return pieces[1:]


@cases_along(ROUTES, PROMPTS)
def test_cuts_do_not_matter(route, case):
    problem, tokens = route.draw(case), case.q_lengths[0]
    whole = problem.attention(batch_invariant=True)
    problem.verify(whole)
    decodes = cut(tokens, [1])[:: 1 if route.device == "cuda" else 1 + tokens // 20]
    mixed = cut(tokens, [1, 2, 5, 33, 150])
    for pieces in (decodes, mixed, decodes[-1:], decodes[:3], mixed[-2:]):
        assert_same_results(run_pieces(problem, pieces), rows_of(whole, pieces))


@along(ROUTES[:2])
def test_they_do_in_the_default_mode(route):
    problem, decodes = route.draw(PROMPT), cut(250, [1])[::20]
    whole, decoded = rows_of(problem.attention(), decodes), run_pieces(problem, decodes, batch_invariant=False)
    assert not torch.equal(bits_of(whole.lse), bits_of(decoded.lse))


@cases_along(ROUTES, {name: case for name, case in PROMPTS.items() if case.window_left >= 0})
def test_freed_pages_do_not_matter(route, case):
    problem, last = route.draw(case), [range(case.q_lengths[0] - 1, case.q_lengths[0])]
    want = rows_of(problem.attention(batch_invariant=True), last)
    hidden = torch.arange(case.key_lengths[0] - 1 - case.window_left, device=route.device)
    for side in (problem.k, problem.v):
        bits_of(side)[problem.keys.table[0, hidden // case.page_size].long(), hidden % case.page_size] = -1
    assert_same_results(run_pieces(problem, last), want)


@along(ROUTES)
def test_left_padding_does_not_matter(route):
    problem = route.draw(PROMPT.but(key_form="ragged", window_left=1500))
    want = problem.attention(batch_invariant=True)
    k, v = (torch.cat([torch.full_like(side[:77], torch.nan), side]) for side in (problem.k, problem.v))
    padded = {"k": k, "v": v, "keys": rapt.Uniform(1, len(k)), "first_keys": problem.index([77])}
    assert_same_results(problem.attention(batch_invariant=True, **padded), want)
