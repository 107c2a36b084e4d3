"""Writing keys into a cache."""

import pytest
import torch

import rapt
from cases import E4M3, E5M2, as_view, is_poisoned, over, poisoned
from reference import assert_same_bits, bits_of

PAGES, PAGE_SIZE, HEADS = 5, 3, 2
SLOTS = [7, -1, 0, 14, 8, -1, 3]


def new_cache(device, dim=64, dtype=torch.bfloat16, heads=HEADS):
    return poisoned((PAGES, PAGE_SIZE, heads, dim), dtype, device)


def new_rows(device, dim=64, dtype=torch.bfloat16, heads=HEADS):
    return torch.randn(len(SLOTS), heads, dim, device=device).to(dtype)


def assert_holds(cache, rows, slots=SLOTS):
    """`cache`, in NHD order, has `rows` in their slots and is untouched elsewhere."""
    want = poisoned(cache.shape, cache.dtype, "cpu")
    for row, slot in zip(bits_of(rows).cpu(), slots, strict=True):
        if slot >= 0:
            bits_of(want).flatten(0, 1)[slot] = row
    assert_same_bits(cache, want)


def new_positions(device):
    """The same places as SLOTS."""
    requests, positions = [1, -1, 0, 1, 1, -1, 0], [1, 99, 3, 5, 2, -5, 0]
    return rapt.Positions(
        *(torch.tensor(values, device=device) for values in (requests, positions, [0, 2, 4], [1, 0, 2, 4]))
    )


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("views", ["contiguous", "strided", "unaligned"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, E4M3], ids=str)
def test_rows_go_to_their_slots(device, dtype, views, layout):
    k, v = (as_view(new_rows(device, dtype=dtype), views) for _ in "kv")
    axes = (1, 2) if layout == "HND" else (1, 1)
    k_cache, v_cache = (as_view(new_cache(device, dtype=dtype).transpose(*axes), views, slack) for slack in (1, 2))
    rapt.append(k, v, k_cache, v_cache, torch.tensor(SLOTS, device=device), kv_layout=layout)
    assert_holds(k_cache.transpose(*axes), k)
    assert_holds(v_cache.transpose(*axes), v)


@pytest.mark.parametrize("k_dim, v_dim, heads", [(512, 64, 1), (576, 512, 1), (17, 30, 3), (128, 128, 8)])
def test_k_and_v_have_sizes_of_their_own(device, k_dim, v_dim, heads):
    k, v = (new_rows(device, dim, heads=heads) for dim in (k_dim, v_dim))
    k_cache, v_cache = (new_cache(device, dim, heads=heads) for dim in (k_dim, v_dim))
    slots = torch.tensor(SLOTS, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    rapt.append(k, v, k_cache, v_cache, slots)
    assert_holds(k_cache, k)
    assert_holds(v_cache, v)


def test_positions_in_a_combined_cache(device):
    k, v, cache = new_rows(device), new_rows(device), poisoned((PAGES, 2, PAGE_SIZE, HEADS, 64), torch.bfloat16, device)
    rapt.append(k, v, cache, None, new_positions(device))
    assert_holds(cache[:, 0], k)
    assert_holds(cache[:, 1], v)


def test_a_cache_without_the_axis_of_slots(device):
    k, v, k_cache, v_cache = new_rows(device), new_rows(device), new_cache(device), new_cache(device)
    rapt.append(k, v, k_cache.flatten(0, 1), v_cache.flatten(0, 1), torch.tensor(SLOTS, device=device))
    assert_holds(k_cache, k)
    assert_holds(v_cache, v)


def test_no_rows(device):
    rows, cache = new_rows(device)[:0], new_cache(device)
    rapt.append(rows, rows, cache, cache, torch.tensor(SLOTS, device=device)[:0])
    assert is_poisoned(cache)


def append_every_code(device, dtype, cache_dtype, **scales):
    rows = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 2, 128)
    cache = poisoned((len(rows), 2, 2, 128), cache_dtype, device)
    rapt.append(rows.to(device), rows.to(device), cache, None, torch.arange(len(rows), device=device), **scales)
    return rows, cache.cpu().unbind(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_equal_types_copy_every_bit(device, dtype):
    rows, caches = append_every_code(device, dtype, dtype)
    for cache in caches:
        assert_same_bits(cache, rows)


@pytest.mark.parametrize("scales", [(1.0, 0.25), (0.37, 64.0)], ids=str)
@pytest.mark.parametrize("cache_dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp8_rounds_to_nearest_and_saturates(device, dtype, cache_dtype, scales):
    rows, caches = append_every_code(device, dtype, cache_dtype, k_scale=scales[0], v_scale=scales[1])
    largest = torch.finfo(cache_dtype).max
    for cache, scale in zip(caches, scales, strict=True):
        want = (rows.float() / scale).clamp(-largest, largest).to(cache_dtype)
        torch.testing.assert_close(cache.float(), want.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cache_dtype", [E4M3, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scales", [[0.25, 8.0], [[0.5]], 0.5], ids=str)
def test_scales_may_be_tensors(device, cache_dtype, scales):
    rows, caches = new_rows(device), [new_cache(device, dtype=cache_dtype) for _ in "kv"]
    k_scale = torch.tensor(scales, device=device)
    v_scale = torch.tensor([2.0, 0, 0.125, 0], device=device)[::2]
    rapt.append(rows, rows, *caches, torch.tensor(SLOTS, device=device), k_scale=k_scale, v_scale=v_scale)
    for cache, scale in zip(caches, (k_scale, v_scale), strict=True):
        assert_holds(cache, (rows.float() / scale.view(-1, 1)).to(cache_dtype))


@pytest.mark.parametrize("views", ["contiguous", "strided", "unaligned"])
@pytest.mark.parametrize("k_dim, v_dim, heads", [(128, 128, 9), (36, 72, 3), (5, 8, 1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_quantising_rows_of_any_size(device, dtype, k_dim, v_dim, heads, views):
    k, v = (as_view(new_rows(device, dim, dtype, heads), views) for dim in (k_dim, v_dim))
    k_cache, v_cache = (as_view(new_cache(device, dim, E4M3, heads), views) for dim in (k_dim, v_dim))
    scales = torch.linspace(0.03, 0.7, heads, device=device)
    rapt.append(k, v, k_cache, v_cache, torch.tensor(SLOTS, device=device), k_scale=scales, v_scale=0.25)
    assert_holds(k_cache, (k.float() / scales[:, None]).to(E4M3))
    assert_holds(v_cache, (v.float() * 4).to(E4M3))


def test_more_rows_than_a_launch_has_blocks(device):
    k, v = (torch.randn(10_000, 5, 128, device=device).bfloat16() for _ in "kv")
    cache, slots = poisoned((len(k), 2, 1, 5, 128), torch.bfloat16, device), torch.randperm(len(k), device=device)
    rapt.append(k, v, cache, None, slots)
    assert_same_bits(cache[slots, :, 0], torch.stack([k, v], dim=1))


def test_rows_past_the_last_slot_are_padding(device):
    rows, positions = new_rows(device), new_positions(device)
    fewer = rapt.Positions(positions.requests[:4], positions.positions[:4], positions.indptr, positions.indices)
    for slots in (torch.tensor(SLOTS[:4], device=device), fewer):
        k_cache, v_cache = new_cache(device), new_cache(device)
        rapt.append(rows, rows, k_cache, v_cache, slots)
        assert_holds(k_cache, rows[:4], SLOTS[:4])
        assert_holds(v_cache, rows[:4], SLOTS[:4])


def test_a_scale_applies_between_equal_types(device):
    rows, k_cache, v_cache = new_rows(device), new_cache(device), new_cache(device)
    rapt.append(rows, rows, k_cache, v_cache, torch.tensor(SLOTS, device=device), v_scale=4.0)
    assert_holds(k_cache, rows)
    assert_holds(v_cache, rows / 4)


@over(
    {
        "slot beyond the pool": (None, 0, PAGES * PAGE_SIZE, [0]),
        "negative slot": (None, 3, -2, [3]),
        "slot beyond 32 bits": (None, 0, 2**32 + 1, [0]),
        "request": ("requests", 2, 2, [2]),
        "position beyond the pages": ("positions", 3, 6, [3]),
        "negative position": ("positions", 0, -1, [0]),
        "page id": ("indices", 2, PAGES, [0, 4]),
    },
    "field, index, value, lost_rows",
)
def test_bad_slots_are_reported_and_not_written(device, field, index, value, lost_rows):
    slots = new_positions(device) if field else torch.tensor(SLOTS, device=device)
    (getattr(slots, field) if field else slots)[index] = value
    rows, k_cache, v_cache = new_rows(device), new_cache(device), new_cache(device)
    with pytest.raises(ValueError, match=f"slots.{field}" if field else "slots"):
        rapt.append(rows, rows, k_cache, v_cache, slots)
        rapt.check()
    if device == "cuda":
        assert_holds(k_cache, rows, [-1 if row in lost_rows else slot for row, slot in enumerate(SLOTS)])


@over(
    {
        "rows of v": ("v", lambda v: v[1:], ValueError),
        "type of v": ("v", lambda v: v.half(), TypeError),
        "integer k": ("k", lambda k: k.int(), TypeError),
        "heads of k": ("k", lambda k: k[:, :1], ValueError),
        "size of v": ("v", lambda v: v[..., :32], ValueError),
        "pages of the cache": ("v_cache", lambda cache: cache[1:], ValueError),
        "broadcast cache": ("k_cache", lambda cache: cache[:1].expand_as(cache), ValueError),
        "number of slots": ("slots", lambda slots: slots.repeat(2), ValueError),
        "float slots": ("slots", lambda slots: slots.float(), TypeError),
        "scale of 0": ("k_scale", lambda _: 0.0, ValueError),
        "number of scales": ("v_scale", lambda _: torch.ones(HEADS + 1), ValueError),
        "layout": ("kv_layout", lambda _: "DHN", ValueError),
    },
    "name, spoil, error",
)
def test_bad_arguments(device, name, spoil, error):
    arguments = {
        "k": new_rows(device),
        "v": new_rows(device),
        "k_cache": new_cache(device),
        "v_cache": new_cache(device),
    }
    arguments["slots"] = torch.tensor(SLOTS, device=device)
    with pytest.raises(error, match=rf"\b{name}\b"):
        rapt.append(**arguments | {name: spoil(arguments.get(name))})
