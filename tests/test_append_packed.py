"""Appending to packed caches, judged by bytes that are laid out apart from Rapt."""

import pytest
import torch

import rapt
from compiling import compiled, fresh_compiler  # noqa: F401
from records import FORMATS, Records
from reference import assert_same_bits
from sparse_cases import moved

PAGES, PAGE_SIZE = 5, 3
SLOTS = torch.tensor([7, 0, -1, 14, 2, 9, 5])


def draw(name, dtype=torch.bfloat16):
    """Rows, an empty cache, and that cache with the rows."""
    dim = FORMATS[name].dim
    k = torch.randn(len(SLOTS) + 1, dim) * torch.randint(-18, 9, (len(SLOTS) + 1, dim // 32)).exp2().repeat_interleave(
        32, dim=1
    )
    k[0, :128], k[1, 5], k[3, 5] = 0, -448 * 32, 450 * 32
    k = k.to(dtype)
    in_slots, is_empty = k.new_zeros(PAGES * PAGE_SIZE, dim), torch.ones(PAGES * PAGE_SIZE, dtype=torch.bool)
    in_slots[SLOTS[SLOTS >= 0]], is_empty[SLOTS[SLOTS >= 0]] = k[:-1][SLOTS >= 0], False
    records = Records.quantised(name, in_slots)
    return k[:, None], *(
        records.laid_out(name, PAGE_SIZE, unused, padding=32) for unused in (is_empty | True, is_empty)
    )


def assert_same_memory(got, want):
    assert_same_bits(*(torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage().cpu()) for x in (got, want)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", FORMATS)
def test_every_byte(device, name, dtype):
    k, cache, want = draw(name, dtype)
    cache = moved(cache, device)
    rapt.append(k.to(device), None, cache, None, SLOTS.to(device), kv_format=name)
    assert_same_memory(cache, want)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_tail_and_positions(device, wrap):
    k, cache, want = draw("v32")
    k, cache, want = k.to(device), cache.contiguous().to(device), want.contiguous()
    parts = (SLOTS.clamp(max=0), SLOTS, torch.tensor([0, PAGES]), torch.arange(PAGES))
    slots = rapt.Positions(*(part.to(device) for part in parts))
    wrap(lambda *tensors: rapt.append(*tensors, None, slots, kv_format="v32"))(
        k[..., :512], k[..., 512:].clone(), cache
    )
    assert_same_bits(cache, want)


def test_nan_stays_nan_and_spares_its_group(device):
    k = torch.ones(1, 1, 512, dtype=torch.bfloat16)
    k[0, 0, 3] = torch.nan
    cache = torch.zeros(1, 1, 1, 528, dtype=torch.uint8, device=device)
    rapt.append(k.to(device), None, cache, None, torch.tensor([0], device=device), kv_format="v41")
    codes, exponents = cache.cpu().flatten().split([512, 16])
    values = codes.view(torch.float8_e4m3fn).float() * (exponents - 127.0).exp2().repeat_interleave(32)
    torch.testing.assert_close(values, k.flatten().float(), rtol=0, atol=0, equal_nan=True)


def test_a_bad_slot_is_reported(device):
    k, cache, _ = draw("v4")
    with pytest.raises(ValueError, match="appended row 0 has 15"):
        rapt.append(k.to(device), None, moved(cache, device), None, torch.tensor([15], device=device), kv_format="v4")
        rapt.check()


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda k, cache: {"k": k[..., :512]}, r"k: expected shape \[rows, 1, dim\]"),
        (lambda k, cache: {"v": k}, "k_tail: expected shape"),
        (lambda k, cache: {"v_cache": cache}, "v_cache, k_scale"),
        (lambda k, cache: {"k_scale": 2.0}, "v_cache, k_scale"),
        (lambda k, cache: {"v_scale": torch.ones(2)}, "v_cache, k_scale"),
        (lambda k, cache: {"kv_format": "v41"}, "k_cache: expected shape"),
        (lambda k, cache: {"k_cache": cache.float()}, "k_cache: expected dtype"),
    ],
)
def test_bad_arguments_are_refused(spoil, message):
    k, cache, _ = draw("v32")
    arguments = {"k": k, "v": None, "k_cache": cache, "v_cache": None, "slots": SLOTS, "kv_format": "v32"}
    with pytest.raises((ValueError, TypeError), match=message):
        rapt.append(**arguments | spoil(k, cache))
    assert (cache == 255).all()
