"""Cache writes and the helpers that address them."""

import pytest
import torch

from cases import E4M3, poisoned
from rapt.compat import flashinfer
from reference import assert_same_bits, bits_of

# Pages of 4. Three requests of 10, 0 and 5 keys, the last 3, 0 and 2 of them new. Two more rows are surplus.
INDPTR, INDICES, LAST_PAGE, LENGTHS, APPEND_INDPTR = [0, 3, 3, 5], [4, 0, 6, 2, 5], [2, 0, 1], [10, 0, 5], [0, 3, 3, 5]
REQUESTS, POSITIONS = [0, 0, 0, 2, 2, -1, -1], [7, 8, 9, 3, 4, 0, 0]
PAGES_AND_SLOTS = ([0, 6, 6, 2, 5], [3, 0, 1, 3, 0])


def indices(device, *lists, dtype=torch.int32):
    return [torch.tensor(values, dtype=dtype, device=device) for values in lists]


def assert_only_new_rows_written(cache, rows):
    want = poisoned(cache.shape, cache.dtype, cache.device)
    bits_of(want)[PAGES_AND_SLOTS] = bits_of(rows)[:5]
    assert_same_bits(cache, want)


def test_get_seq_lens(device):
    lengths = flashinfer.get_seq_lens(*indices(device, INDPTR, LAST_PAGE), 4)
    assert (lengths.tolist(), lengths.dtype, lengths.device.type) == (LENGTHS, torch.int32, device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("in_place", [False, True])
def test_get_batch_indices_positions(dtype, in_place, device):
    targets = indices(device, [9] * 7, [9] * 7) if in_place else []
    results = flashinfer.get_batch_indices_positions(*indices(device, APPEND_INDPTR, LENGTHS, dtype=dtype), 7, *targets)
    assert [result.tolist() for result in results] == [REQUESTS, POSITIONS]
    assert all(result.dtype == torch.int32 for result in results)
    assert all(result is target for result, target in zip(results, targets, strict=False))


def test_get_batch_indices_positions_checks_sizes():
    append_indptr, lengths = indices("cpu", APPEND_INDPTR, LENGTHS)
    with pytest.raises(ValueError, match="seq_lens"):
        flashinfer.get_batch_indices_positions(append_indptr, lengths[:1], 7)
    with pytest.raises(ValueError, match="positions"):
        flashinfer.get_batch_indices_positions(append_indptr, lengths, 7, positions=lengths)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("is_pair", [False, True])
@pytest.mark.parametrize(("dtype", "index_dtype"), [(torch.bfloat16, torch.int32), (E4M3, torch.int64)])
def test_append(layout, is_pair, dtype, index_dtype, device):
    new = torch.randn(2, 7, 3, 64, device=device).to(dtype)
    cache = poisoned((8, 2, 4, 3, 64) if layout == "NHD" else (8, 2, 3, 4, 64), dtype, device)
    requests, positions, *pages = indices(device, REQUESTS, POSITIONS, INDICES, INDPTR, LAST_PAGE, dtype=index_dtype)
    flashinfer.append_paged_kv_cache(*new, requests, positions, cache.unbind(1) if is_pair else cache, *pages, layout)
    for side, rows in zip(cache.unbind(1), new, strict=True):
        assert_only_new_rows_written(side if layout == "NHD" else side.transpose(1, 2), rows)


def test_append_needs_a_position_for_every_row():
    new, cache = torch.randn(2, 8, 3, 64).bfloat16(), poisoned((8, 2, 4, 3, 64), torch.bfloat16, "cpu")
    requests, positions, *pages = indices("cpu", REQUESTS, POSITIONS, INDICES, INDPTR, LAST_PAGE)
    with pytest.raises(ValueError, match=r"positions must have the shape \[8\], not \[7\]"):
        flashinfer.append_paged_kv_cache(*new, requests, positions, cache, *pages)
    with pytest.raises(ValueError, match="positions must have"):
        flashinfer.append_paged_mla_kv_cache(*new[:, :, 0], requests, positions, *cache[:, :, :, 0].unbind(1), *pages)


def test_append_mla(device):
    new = torch.randn(7, 576, device=device).bfloat16()
    cache = poisoned((8, 4, 576), torch.bfloat16, device)
    requests, positions, *pages = indices(device, REQUESTS, POSITIONS, INDICES, INDPTR, LAST_PAGE)
    flashinfer.append_paged_mla_kv_cache(*new.split(512, -1), requests, positions, *cache.split(512, -1), *pages)
    assert_only_new_rows_written(cache, new)


def test_positions_from_unsigned_lengths(device):
    offsets, lengths = (torch.tensor(values, dtype=torch.int32, device=device) for values in ([0, 2, 3], [7, 4]))
    requests, positions = flashinfer.get_batch_indices_positions(offsets, lengths.view(torch.uint32), 3)
    assert (requests.tolist(), positions.tolist()) == ([0, 0, 1], [5, 6, 3])
