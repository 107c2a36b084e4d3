"""Norms and the rotary embedding, alone and on the way into a cache."""

import random
from dataclasses import replace

import pytest
import torch

import rapt
from cases import E4M3, E5M2, as_view, captured, is_poisoned, over, poisoned
from compiling import compiled
from compiling import fresh_compiler as fresh_compiler
from reference import assert_rows_close, assert_same_bits
from rotation import POSITIONS, new_rotary, rotated

BF16 = torch.bfloat16
WIDE = [BF16, torch.float16, torch.float32]
SLOTS = [7, -1, 0, 14, 8, -1, 3]
ROWS = len(SLOTS)

# dim, pairs, first channel
SHAPES = {
    "Llama": (128, 64, 0),
    "a quarter": (256, 32, 0),
    "six pieces": (96, 48, 0),
    "half a piece": (72, 16, 8),
    "the last channels": (512, 32, 448),
    "more pieces than lanes": (576, 32, 512),
    "part of a run": (96, 12, 0),
    "odd": (37, 9, 5),
    "one pair": (2, 1, 0),
}


def normal(device, *shape, dtype=BF16):
    return torch.randn(shape).to(device, dtype)


@over(SHAPES, "dim, pairs, first_channel")
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_against_float64(device, dtype, interleaved, dim, pairs, first_channel):
    x = normal(device, ROWS, 5, dim, dtype=dtype) * 3
    for table_dtype in WIDE:
        rotary = new_rotary(device, ROWS, pairs, table_dtype, interleaved=interleaved, first_channel=first_channel)
        for norm in (None, rapt.Norm(epsilon=4.0), rapt.Norm(normal(device, dim, dtype=table_dtype))):
            assert_rows_close(rapt.rotate(x, rotary, norm=norm), rotated(x, rotary, norm), dtype)


def test_a_quarter_turn_by_hand(device):
    x = torch.arange(1.0, 7.0, device=device).view(1, 1, 6)
    cos, sin = torch.tensor([[[1.0, 1.0], [0.0, 1.0]], [[0.0, 0.0], [1.0, 0.0]]], device=device)
    rotary = rapt.Rotary(cos, sin, torch.tensor([1], device=device), first_channel=1)
    assert rapt.rotate(x, rotary).flatten().tolist() == [1, -4, 3, 2, 5, 6]
    assert rapt.rotate(x, replace(rotary, interleaved=True)).flatten().tolist() == [1, -3, 2, 4, 5, 6]


@over(SHAPES, "dim, pairs, first_channel")
@pytest.mark.parametrize("views", ["strided", "unaligned"])
def test_bits_do_not_depend_on_the_layout_or_on_working_in_place(device, views, dim, pairs, first_channel):
    x, norm = normal(device, 40, 3, dim), rapt.Norm(normal(device, dim))
    rotary = new_rotary(device, len(x), pairs, first_channel=first_channel)
    want, view = rapt.rotate(x, rotary, norm=norm), as_view(x, views)
    assert rapt.rotate(view, rotary, norm=norm, out=view) is view
    assert_same_bits(view, want)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float16, BF16], ids=str)
def test_the_result_is_scaled_and_saturated(device, dtype):
    x, rotary = normal(device, ROWS, 3, 64), new_rotary(device, ROWS, 32)
    scale = torch.tensor([1e-3, 0.37, 5.0], device=device)
    out = rapt.rotate(x, rotary, out=poisoned(x.shape, dtype, device), scale=scale)
    largest = torch.finfo(dtype).max
    assert_same_bits(out, (rapt.rotate(x, rotary).float() / scale[:, None]).clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize("rows, heads, dim", [(5000, 2, 32), (5000, 2, 20), (1500, 24, 128)])
def test_more_rows_than_a_launch_has_blocks(device, rows, heads, dim):
    q, (k, v) = normal(device, rows, heads, dim), normal(device, 2, rows, 2, dim)
    rotary, norm, caches = new_rotary(device, rows, dim // 2), rapt.Norm(), poisoned((2, rows, 2, dim), BF16, device)
    out = rapt.rotate_and_append(q, k, v, *caches, torch.arange(rows, device=device).flip(0), rotary, q_norm=norm)
    assert_rows_close(out, rotated(q, rotary, norm), BF16)
    assert_rows_close(caches[0].flip(0), rotated(k, rotary), BF16)
    assert_same_bits(caches[1].flip(0), v)


@pytest.mark.parametrize("shape", [(0, 2, 64), (ROWS, 0, 64)])
def test_nothing_to_rotate(device, shape):
    assert rapt.rotate(normal(device, *shape), new_rotary(device, shape[0], 32)).shape == shape


def layer(device, dim=64, heads=(4, 2, 2), dtype=BF16, cache_dtype=BF16):
    """The arguments of `rotate_and_append`. Q, K and V are slices of one projection."""
    q, k, v = normal(device, ROWS, sum(heads), dim, dtype=dtype).split(heads, dim=1)
    k_cache, v_cache = poisoned((2, 5, 3, heads[1], dim), cache_dtype, device)
    slots, rotary = torch.tensor(SLOTS, device=device), new_rotary(device, ROWS, dim // 2)
    return {"q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots, "rotary": rotary}


def separately(q, k, v, k_cache, v_cache, slots, rotary, *, q_norm=None, k_norm=None, v_norm=None, **options):
    """What the fused call must leave in Q, K and the caches."""
    q_out = poisoned(q.shape, options.pop("q_out", q).dtype, q.device)
    q = rapt.rotate(q, rotary, norm=q_norm, out=q_out, scale=options.pop("q_scale", 1.0))
    k, v = rapt.rotate(k, rotary, norm=k_norm), rapt.rotate(v, None, norm=v_norm)
    caches = k_cache.clone(), v_cache.clone()
    options.pop("k_out", None)
    rapt.append(k, v, *caches, slots, **options)
    return q, k, *caches


def assert_equals_separate_calls(arguments, call=rapt.rotate_and_append):
    q, k, k_cache, v_cache = separately(**arguments)
    assert_same_bits(call(**arguments), q)
    assert_same_bits(arguments["k_cache"], k_cache)
    assert_same_bits(arguments["v_cache"], v_cache)
    if "k_out" in arguments:
        assert_same_bits(arguments["k_out"], k)


@pytest.mark.parametrize("seed", range(120))
def test_one_launch_gives_the_bits_of_the_separate_calls(device, seed):
    draw = random.Random(seed).choice
    torch.manual_seed(seed)
    (dim, pairs, first_channel), kv_heads, dtype = draw(list(SHAPES.values())), draw([1, 2, 5]), draw([BF16, *WIDE])
    arguments = layer(
        device, dim, (draw([1, 3, 8]) * kv_heads, kv_heads, kv_heads), dtype, draw([dtype, dtype, E4M3, E5M2])
    )
    options = {"interleaved": draw([False, True]), "first_channel": first_channel}
    rotary = new_rotary(device, ROWS, pairs, draw([dtype, torch.float32]), **options)
    arguments["rotary"] = draw([rotary, rotary, rotary, None])
    v_dim = draw([dim, dim, dim // 2, 0])
    arguments["v"], arguments["v_cache"] = arguments["v"][..., :v_dim], arguments["v_cache"][..., :v_dim]
    arguments["slots"] = arguments["slots"][: draw([ROWS, ROWS, 4])].to(draw([torch.int32, torch.int64]))
    for name in "qkv":
        x = arguments[name]
        arguments[f"{name}_norm"] = draw([None, rapt.Norm(), rapt.Norm(normal(device, x.shape[2], dtype=dtype), 0.1)])
        if (
            name != "v"
            and (out := draw([None, x, poisoned(x.shape, E4M3 if name == "q" else dtype, device)])) is not None
        ):
            arguments[f"{name}_out"] = out
        if arguments.get("q_out" if name == "q" else "k_cache", x).dtype != dtype or draw(range(8)) == 0:
            arguments[f"{name}_scale"] = draw([0.3, torch.linspace(0.01, 2, x.shape[1], device=device)])
    if draw([False, True]):
        arguments |= {name: arguments[name].transpose(1, 2) for name in ("k_cache", "v_cache")} | {"kv_layout": "HND"}
    assert_equals_separate_calls(arguments)


def test_the_cache_against_float64(device):
    arguments = layer(device) | {"k_norm": rapt.Norm(normal(device, 64)), "v_norm": rapt.Norm()}
    q, k, v, k_cache, v_cache, slots, rotary, k_norm, v_norm = arguments.values()
    assert_rows_close(rapt.rotate_and_append(**arguments), rotated(q, rotary), BF16)
    rows = slots >= 0
    for cache, want in ((k_cache, rotated(k, rotary, k_norm)), (v_cache, rotated(v, None, v_norm))):
        assert_rows_close(cache.flatten(0, 1)[slots[rows]], want[rows], BF16)
        assert is_poisoned(cache.flatten(0, 1)[[slot for slot in range(15) if slot not in SLOTS]])


def test_latents_beside_their_rotary_channels(device):
    """MLA: the key's rotary part is `k`, and the latent is `v`."""
    q, k, cache = normal(device, ROWS, 16, 576), normal(device, ROWS, 1, 576), poisoned((ROWS, 1, 1, 576), BF16, device)
    rotary, slots = new_rotary(device, ROWS, 32, interleaved=True), torch.arange(ROWS, device=device)
    want_q, want_k = (rotated(x, replace(rotary, first_channel=512)) for x in (q, k))
    parts = (q[..., 512:], k[..., 512:], k[..., :512], cache[..., 512:], cache[..., :512])
    rapt.rotate_and_append(*parts, slots, rotary, q_out=parts[0])
    assert_rows_close(q, want_q, BF16)
    assert_rows_close(cache[:, 0], want_k, BF16)


@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("position", [-1, POSITIONS, 2**32 + 1])
def test_a_position_outside_the_table_is_reported(device, position, dim):
    arguments = layer(device, dim)
    q, rotary, q_out = arguments["q"], arguments["rotary"], poisoned(arguments["q"].shape, BF16, device)
    want = rotated(q, rotary)
    rotary.positions[2] = position
    for call in (lambda: rapt.rotate(q, rotary, out=q_out), lambda: rapt.rotate_and_append(**arguments, q_out=q_out)):
        with pytest.raises(ValueError, match=rf"rotary\.positions: row 2 has position {position},"):
            call()
            rapt.check()
        if device == "cpu":
            assert is_poisoned(q_out) and is_poisoned(arguments["k_cache"])
        else:
            assert q_out[2].isnan().all()
            assert_rows_close(q_out[3:], want[3:], BF16)


@pytest.mark.parametrize("dim", [64, 20])
def test_a_row_that_is_not_stored_may_have_any_position(device, dim):
    arguments = layer(device, dim)
    want = rotated(arguments["q"], arguments["rotary"])
    arguments["rotary"].positions[1] = -1
    q = rapt.rotate_and_append(**arguments)
    rapt.check()
    assert q[1].isnan().all()
    assert_rows_close(q[2:], want[2:], BF16)  # row 5 is not stored either, as on another rank


@pytest.mark.parametrize("dim", [64, 20])
def test_a_bad_slot_is_reported_and_not_written(device, dim):
    arguments = layer(device, dim)
    arguments["slots"][:] = torch.tensor([-1, -1, 15, -1, -1, -1, -1])
    with pytest.raises(ValueError, match=r"slots: .* row 2 has 15"):
        rapt.rotate_and_append(**arguments)
        rapt.check()
    assert is_poisoned(arguments["k_cache"]) and is_poisoned(arguments["v_cache"])


def with_rotary(**changes):
    return lambda given: {
        "rotary": replace(given["rotary"], **{n: f(getattr(given["rotary"], n)) for n, f in changes.items()})
    }


@over(
    {
        "FP8 queries": ("q", lambda given: {"q": given["q"].to(E4M3)}, TypeError),
        "rows of q": ("k", lambda given: {"q": given["q"][1:]}, ValueError),
        "type of q": ("k", lambda given: {"q": given["q"].half()}, TypeError),
        "too few channels": ("q", lambda given: {"q": given["q"][..., :32]}, ValueError),
        "shape of q_out": ("q_out", lambda given: {"q_out": torch.empty_like(given["k"])}, ValueError),
        "type of k_out": ("k_out", lambda given: {"k_out": given["k"].half()}, TypeError),
        "q_out on k": ("q_out", lambda given: {"q": given["v"].clone(), "q_out": given["k"]}, ValueError),
        "q_out beside q": ("q_out", lambda given: {"q": given["q"][:, :3], "q_out": given["q"][:, 1:]}, ValueError),
        "k_out on v": ("k_out", lambda given: {"v": given["k"], "k_out": given["k"]}, ValueError),
        "V within K": ("k_cache", lambda given: {"v": given["k"], "v_cache": given["k_cache"]}, ValueError),
        "Rope": ("rotary", lambda _: {"rotary": rapt.Rope()}, TypeError),
        "shape of sin": (r"rotary\.sin", with_rotary(sin=lambda sin: sin[1:]), ValueError),
        "type of sin": (r"rotary\.sin", with_rotary(sin=lambda sin: sin.half()), TypeError),
        "positions": (r"rotary\.positions", with_rotary(positions=lambda positions: positions[1:]), ValueError),
        "first channel": (r"rotary\.first_channel", with_rotary(first_channel=lambda _: -2), ValueError),
        "pairs past the end": ("q", with_rotary(first_channel=lambda _: 2), ValueError),
        "a bare weight": ("k_norm", lambda given: {"k_norm": given["k"][0, 0]}, TypeError),
        "weight per head": (r"k_norm\.weight", lambda given: {"k_norm": rapt.Norm(given["k"][0])}, ValueError),
        "epsilon": (r"v_norm\.epsilon", lambda _: {"v_norm": rapt.Norm(epsilon=-1.0)}, ValueError),
        "scale of 0": ("q_scale", lambda _: {"q_scale": 0.0}, ValueError),
    },
    "name, spoil, error",
)
def test_bad_arguments_are_named_and_nothing_is_written(device, name, spoil, error):
    arguments = layer(device)
    with pytest.raises(error, match=rf"^{name}: "):
        rapt.rotate_and_append(**arguments | spoil(arguments))
    assert is_poisoned(arguments["k_cache"]) and is_poisoned(arguments["v_cache"])


@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_compiled_code_rotates_once(device, is_in_place, backend_name):
    def step(qkv, cache, slots, rotary, weight):
        q, k, v = (qkv * 2).split((4, 2, 2), dim=1)
        outs = {"q_out": q, "k_out": k} if is_in_place else {}
        q = rapt.rotate_and_append(q, k, v, cache, None, slots, rotary, k_norm=rapt.Norm(weight), **outs)
        return q + 0, rapt.rotate(k, rotary)

    qkv, caches = normal(device, ROWS, 8, 64), [poisoned((5, 2, 3, 2, 64), BF16, device) for _ in range(2)]
    others = (torch.tensor(SLOTS, device=device), new_rotary(device, ROWS, 32), normal(device, 64))
    results = zip(compiled(step, backend_name)(qkv, caches[0], *others), step(qkv, caches[1], *others), strict=True)
    for got, want in (*results, caches):
        assert_same_bits(got, want)


@pytest.mark.gpu
def test_a_graph_follows_the_positions_and_slots():
    arguments = layer("cuda")
    arguments["q_out"] = torch.empty_like(arguments["q"])
    rapt.rotate_and_append(**arguments)
    graph = captured(lambda: rapt.rotate_and_append(**arguments))
    arguments["rotary"].positions.random_(POSITIONS)
    arguments["slots"].copy_(torch.arange(ROWS))
    assert_equals_separate_calls(arguments, lambda q_out, **_: graph.replay() or q_out)
