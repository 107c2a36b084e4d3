"""What a call writes must not overlap what it reads, except in the ways that are safe."""

import pytest
import torch

import rapt
from cases import Case, Result, is_poisoned, over, poisoned
from reference import assert_rows_close, assert_same_bits, attend
from routes import KERNELS, PLANS, cases_along

ROWS, HEADS, DIM = 8, 2, 64
SHAPE = (ROWS, HEADS, DIM)


class Tensors:
    def __init__(self, device):
        self.q, self.k, self.v, self.out = (torch.randn(SHAPE, device=device).bfloat16() for _ in range(4))
        self.long = torch.randn(ROWS + 1, HEADS, DIM, device=device).bfloat16()
        self.floats = torch.zeros(SHAPE, device=device)
        self.words = torch.zeros(2048, dtype=torch.int64, device=device)

    def snapshot(self):
        return torch.cat([tensor.flatten().view(torch.uint8) for tensor in vars(self).values()])


OVERLAPS = {
    "out is v": (lambda t: {"out": t.v}, "out", "v"),
    "out is q and k": (lambda t: {"k": t.q, "out": t.q}, "out", "k"),
    "out is q, a row on": (lambda t: {"q": t.long[:-1], "out": t.long[1:]}, "out", "q"),
    "out is q, transposed": (lambda t: {"out": t.q.view(HEADS, ROWS, DIM).transpose(0, 1)}, "out", "q"),
    "out is a repeated q": (lambda t: {"q": t.out[:1].expand(SHAPE), "out": t.out}, "out", "q"),
    "lse is in out": (lambda t: {"out": t.floats, "lse": t.floats[..., 0]}, "out", "lse"),
    "lse is in q": (lambda t: {"lse": t.q.view(torch.float32)[..., 0]}, "lse", "q"),
    "lse holds the sinks": (lambda t: {"lse": t.floats[..., 0], "sinks": t.floats[3, :, 0]}, "lse", "sinks"),
    "out holds a scale": (lambda t: {"out": t.floats, "v_scale": t.floats[7, 1, -1:]}, "out", "v_scale"),
    "the trace is k": (lambda t: {"trace": t.k.view(torch.int64).flatten()}, "trace", "k"),
    "the heads of out meet": (lambda t: {"out": t.out.as_strided(SHAPE, (128, 63, 1))}, "out", None),
    "the rows of out meet": (lambda t: {"out": t.out.as_strided(SHAPE, (64, 64, 1))}, "out", None),
    "lse meets itself": (lambda t: {"lse": t.floats.as_strided((ROWS, HEADS), (2, 6))}, "lse", None),
}


def refusal(written, other):
    cause = f"it shares memory with {other}$" if other else "some of its elements share memory"
    return pytest.raises(ValueError, match=f"^{written}: cannot be written, since {cause}")


def plan_for(device, keys=None, **options):
    rows = rapt.Uniform(1, ROWS)
    shape = {"num_q_heads": HEADS, "num_kv_heads": HEADS, "head_dim": DIM, "dtype": torch.bfloat16}
    return rapt.Plan(rows, keys or rows, **shape, device=device, **options)


@pytest.mark.parametrize("is_planned", [False, True])
@over(OVERLAPS, "spoil, written, other")
def test_attention_refuses_and_writes_nothing(device, is_planned, spoil, written, other):
    tensors = Tensors(device)
    before, call = tensors.snapshot(), plan_for(device).run if is_planned else rapt.attention
    with refusal(written, other):
        call(**{"q": tensors.q, "k": tensors.k, "v": tensors.v} | spoil(tensors))
    assert torch.equal(tensors.snapshot(), before)


def test_scratch_and_index_tensors_count_too(device):
    t = Tensors(device)
    keys = rapt.PageList(torch.tensor([0, ROWS], device=device), t.words[:ROWS])
    with refusal("out", "scratch"):
        rapt.attention(t.q, t.k, t.v, out=t.out, scratch=t.out[4:])
    with refusal("scratch", "k"):
        plan_for(device, scratch=t.k).run(t.q, t.k, t.v)
    with refusal("trace", "keys"):
        rapt.attention(t.q, t.k, t.v, None, keys, trace=t.words)
    with refusal("trace", "the page ids of keys"):
        plan_for(device, keys).run(t.q, t.k, t.v, trace=t.words)


IN_PLACE = {
    "decode": Case(q_lengths=(1, 1, 1), key_lengths=(5000, 17, 1200), causal=True, padding_rows=0),
    "prompts": Case(q_lengths=(300, 1, 70), key_lengths=(300, 900, 4000), causal=True, padding_rows=0),
}


@cases_along(KERNELS + PLANS, IN_PLACE)
def test_out_may_be_q(route, case):
    problem = route.draw(case)
    assert problem.expected  # from the queries, before they go
    result = Result(problem.q[..., : problem.v_dim], None)
    problem.verify(problem.run(problem.plan(), result) if route in PLANS else problem.attention(result))


@pytest.mark.parametrize("axis", [1, 2], ids=["within a row", "within a head"])
def test_views_that_interleave_do_not_overlap(device, axis):
    q, k, v, out = torch.stack(list(torch.randn(4, *SHAPE, device=device).bfloat16()), dim=axis).unbind(axis)
    want = attend(q, k, v)[0]
    assert_rows_close(rapt.attention(q, k, v, out=out), want, q.dtype)
    assert_rows_close(rapt.attention(q, k, v, out=q), want, q.dtype)


@over(
    {
        "one cache for both": (lambda k, v, cache: (k, v, cache[0], cache[0]), "k_cache", "v_cache"),
        "caches a slot apart": (lambda k, v, cache: (k, v, cache[0, :, 1:], cache[0, :, :-1]), "k_cache", "v_cache"),
        "k from the cache": (lambda k, v, cache: (cache[0, 0, :ROWS], v, *cache), "k_cache", "k"),
        "v from the cache": (lambda k, v, cache: (k, cache[1, 1, :ROWS], *cache), "v_cache", "v"),
        "other channels": (lambda k, v, cache: (k, k[..., 8:], cache[0], cache[0, ..., :-8]), "k_cache", "v_cache"),
        "slots that meet": (
            lambda k, v, cache: (k, v, cache[0].as_strided(cache[0].shape, (128, 128, 64, 1)), cache[1]),
            "k_cache",
            None,
        ),
    },
    "spoil, written, other",
)
def test_append_refuses_and_writes_nothing(device, spoil, written, other):
    cache, tensors = poisoned((2, 2, 16, HEADS, DIM), torch.bfloat16, device), Tensors(device)
    with refusal(written, other):
        rapt.append(*spoil(tensors.k, tensors.v, cache), torch.arange(ROWS, device=device))
    assert is_poisoned(cache)


def test_append_takes_caches_that_are_shifted_views_of_one_pool(device):
    pool, tensors = poisoned((3, 16, HEADS, DIM), torch.bfloat16, device), Tensors(device)
    rapt.append(tensors.k, tensors.v, pool[:-1], pool[1:], torch.arange(ROWS, device=device))
    assert_same_bits(pool[0, :ROWS], tensors.k)
    assert_same_bits(pool[1, :ROWS], tensors.v)
    with refusal("v_cache", "k"):
        rapt.append(pool[2, :ROWS], tensors.v, pool[:-1], pool[1:], torch.arange(ROWS, device=device))


def test_append_takes_values_that_are_channels_of_the_keys(device):
    cache, k = poisoned((1, 16, HEADS, DIM), torch.bfloat16, device), Tensors(device).k
    rapt.append(k, k[..., :48], cache, cache[..., :48], torch.arange(ROWS, device=device))
    assert_same_bits(cache[0, :ROWS], k)
    assert is_poisoned(cache[0, ROWS:])


@over(
    {
        "a row on": (lambda out, lse: {"out": out[1:, 0]}, "out", "partials: out"),
        "across the parts": (lambda out, lse: {"out": out[:-1, :, 0]}, "out", "partials: out"),
        "an LSE a row on": (lambda out, lse: {"lse": lse[1:, 0]}, "lse", "partials: lse"),
        "an LSE in a part": (lambda out, lse: {"lse": out[:-1, 0, :, 0]}, "lse", "partials: out"),
        "an LSE in the result": (lambda out, lse: {"out": out[:-1, 0], "lse": out[:-1, 0, :, 0]}, "out", "lse"),
    },
    "spoil, written, other",
)
def test_merge_refuses(device, spoil, written, other):
    out, lse = torch.ones(ROWS + 1, 2, 2, DIM, device=device), torch.ones(ROWS + 1, 2, 2, device=device)
    with refusal(written, other):
        rapt.merge([(out[:-1], lse[:-1])], **spoil(out, lse))


def test_merge_into_one_part_of_a_stack(device):
    out = torch.tensor([1.0, 2.0, 6.0], device=device)[:, None, None].repeat(ROWS, 1, HEADS, DIM)
    lse = torch.zeros(ROWS, 3, HEADS, device=device)
    rapt.merge([(out, lse)], out=out[:, 1], lse=lse[:, 1])
    assert torch.allclose(out[:, 1], torch.tensor(3.0, device=device))
    assert torch.allclose(lse[:, 1].exp(), torch.tensor(3.0, device=device))
