"""The prefill kernel at the edges of its own design: tile shapes, ways of loading, the queue, and lazy rescaling.

A tile is 128 packed rows (192 at dim 64) in warpgroups of 64, and a step is 128 keys (96 at dim 64, 80 at 256).
"""

import pytest
import torch

import rapt
from cases import E4M3, E5M2, WILD_ID, Case, Problem, over, uneven, verify_case
from reference import assert_lse_close, assert_rows_close, attend
from staging import verify_repeats_and_replays

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("hopper", "kernel"),
    pytest.mark.parametrize("kernel", ["prefill", "prefill-64"], indirect=True),
]

TILE_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]
every_tile = pytest.mark.parametrize("dim, v_dim", TILE_DIMS)
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)

CHUNKS = Case(q_lengths=(193, 1, 65, 130), key_lengths=(700, 129, 65, 321), group=3, causal=True)
MANY_TILES = Case(q_lengths=(1100, 700, 0, 1300, 515), key_lengths=(1100, 1500, 9, 1333, 515), kv_heads=8, causal=True)
FEW_TILES = Case(q_lengths=(50,), key_lengths=(20_001,), kv_heads=1, causal=True)


def crowd(requests: int) -> Case:
    q_lengths = uneven(requests, 200)
    key_lengths = [new + cached for new, cached in zip(q_lengths, uneven(requests, 500, seed=1), strict=True)]
    return Case(q_lengths, key_lengths, causal=True)


@over(
    {
        "ragged": CHUNKS.but(key_form="gaps"),
        "pages of 16": CHUNKS,
        "pages of 48, HND": CHUNKS.but(page_size=48, layout="HND", key_form="table", first_keys=(37, 0, 16, 200)),
        "pages of 5": CHUNKS.but(page_size=5),
        "e4m3 pages": CHUNKS.but(kv_dtype=E4M3, kv_scales="request"),
        "e5m2 rows": CHUNKS.but(kv_dtype=E5M2, key_form="ragged"),
        "slots, then fresh keys": CHUNKS.but(page_size=1, fresh_lengths=CHUNKS.q_lengths, views="strided"),
    }
)
@both_types
@pytest.mark.parametrize("dim, v_dim", [*TILE_DIMS, (48, 32), (208, 144)])
def test_every_tile_and_way_of_loading(dim, v_dim, dtype, case):
    verify_case(case.but(dim=dim, v_dim=v_dim, dtype=dtype), "cuda")


@pytest.mark.parametrize("key_form", ["gaps", "page list"])
@pytest.mark.parametrize("dim, v_dim", [(8, 16), (40, 56), (72, 72), (136, 104), (192, 192), (248, 248)])
def test_channels_beyond_the_head_count_as_zero(dim, v_dim, key_form):
    """In strided views, NaN follows each head."""
    verify_case(CHUNKS.but(dim=dim, v_dim=v_dim, key_form=key_form, views="strided"), "cuda")


@pytest.mark.parametrize("causal", [False, True])
@every_tile
def test_lengths_around_warpgroups_tiles_and_steps(dim, v_dim, causal):
    q_lengths = [edge + beyond for edge in (64, 128, 192, 384) for beyond in (-1, 0, 1)]
    key_lengths = [edge + beyond for edge in (80, 256, 128, 400) for beyond in (1, 0, -1)]
    verify_case(Case(q_lengths, key_lengths, group=1, dim=dim, v_dim=v_dim, q_form="gaps", causal=causal), "cuda")


@over(
    {
        "causal": MANY_TILES,
        "full, ragged": MANY_TILES.but(causal=False, key_form="ragged", group=3),
        "window, FP8, sinks": MANY_TILES.but(window_left=200, kv_dtype=E4M3, kv_scales="head", sinks=torch.float32),
        "tiles without keys": MANY_TILES.but(key_lengths=(300, 0, 9, 1333, 1), page_size=5),
    }
)
@every_tile
def test_many_tiles_per_block(dim, v_dim, case):
    verify_case(case.but(dim=dim, v_dim=v_dim), "cuda")


# `rapt.attention` plans up to 256 requests inside the kernel.
@over(
    {
        "200": crowd(200).but(dim=256, page_size=1),
        "256": crowd(256).but(key_form="ragged"),
        "257": crowd(257).but(dim=64, group=7, key_form="table"),
        "600": crowd(600).but(dim=192, v_dim=128, fresh_lengths=uneven(600, 200)),
    }
)
def test_hundreds_of_uneven_requests(case):
    verify_case(case, "cuda")


@over({"all SMs": {}, "3 SMs": {"max_sms": 3}, "in chunks": {"batch_invariant": True}}, "options")
@pytest.mark.parametrize("faulty", [30, 31, 32, 135, 199])
def test_the_queue_among_empty_and_faulty_requests(options, faulty):
    """A block holds 32 of the queue's requests at a time, and passes over 70 without queries."""
    q_lengths = (40,) * 65 + (0,) * 70 + (33,) * 65
    key_lengths = [400 + more for more in uneven(200, 100)]
    problem = Problem(Case(q_lengths, key_lengths, kv_heads=2, group=4, dim=64, key_form="table", causal=True), "cuda")
    problem.keys.lengths[faulty] = -1
    for call in (lambda: problem.attention(**options), lambda: problem.run(problem.plan(**options))):
        result = call()
        with pytest.raises(ValueError, match=f"request {faulty}"):
            rapt.check()
        problem.verify(result, faulty=[faulty])


@over(
    {
        "one request": FEW_TILES,
        "ragged, with sinks": FEW_TILES.but(key_form="ragged", sinks=torch.float32, dtype=torch.float16),
        "in a window": FEW_TILES.but(window_left=9000, temperature_length=512),
        "under a mask": FEW_TILES.but(mask="bits", page_size=1),
        "beside short ones": FEW_TILES.but(
            q_lengths=(3, 0, 70, 33),
            key_lengths=(0, 500, 15_000, 6001),
            fresh_lengths=(3, 0, 70, 33),
            kv_dtype=E4M3,
            kv_scales="request",
        ),
    }
)
@every_tile
def test_few_tiles_over_long_keys(dim, v_dim, case):
    verify_case(case.but(dim=dim, v_dim=v_dim), "cuda")


@over(
    {
        "rising too slowly to rescale at each step": lambda along: 24 * along,
        "rising fast": lambda along: 400 * along,
        "falling": lambda along: -60 * along,
        "ever higher peaks": lambda along: 40 * along * (torch.arange(len(along), device=along.device) % 397 == 5),
        "rising beyond 1000": lambda along: 2000 * along,
        "rising from below -1000": lambda along: 2000 * (along - 1),
    },
    "trend",
)
@both_types
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_scores_that_move_along_a_row(dim, dtype, trend):
    """Channel 0 adds the trend to the logits, times a gain that differs between neighbouring rows.

    Q and K hold eighths, so that even the largest dot products are exact in float32.
    """
    q, k, v = (torch.randn(rows, 1, dim, device="cuda").mul(8).round().div(8) for rows in (200, 4000, 4000))
    q[:, 0, 0] = torch.arange(len(q), device="cuda") % 9 / 8
    k[:, 0, 0] = (8 * trend(torch.linspace(0, 1, len(k), device="cuda"))).round()
    q, k, v = (tensor.to(dtype) for tensor in (q, k, v))
    want_out, want_lse = attend(q, k, v, causal=True, scale=1 / 8)
    too_small_to_split = torch.empty(16, dtype=torch.uint8, device="cuda")
    for scratch in (too_small_to_split, None):
        out, lse = rapt.attention(q, k, v, causal=True, scale=1 / 8, return_lse=True, scratch=scratch)
        assert_rows_close(out, want_out, dtype)
        assert_lse_close(lse, want_lse, dtype)


@pytest.mark.parametrize("kv_dtype, dtype", [(torch.bfloat16,) * 2, (E4M3, torch.bfloat16), (E4M3, E4M3)], ids=str)
@every_tile
def test_single_warps_outgrow_their_references(dim, v_dim, kv_dtype, dtype):
    """Each leaves the loop of plain steps alone: in neighbouring steps, before the last plain one, and in that."""
    q, k, v = (torch.randn(rows, 1, size, device="cuda") for rows, size in ((384, dim), (3000, dim), (3000, v_dim)))
    q[..., -4:] = k[..., -4:] = 0
    for warp, keys in enumerate([(300, 400, 500), (130, 2500, 2600), (2700, 2800, 2900, 2990)]):
        q[16 * warp + 3 :: 64, 0, -1 - warp] = 8
        k[keys, 0, -1 - warp] = 32 * torch.arange(1.0, len(keys) + 1, device="cuda")
    q, k, v = q.to(dtype), k.to(kv_dtype), v.to(kv_dtype)
    want, _ = attend(q.float(), k.float(), v.float(), scale=1 / 8)
    too_small_to_split = torch.empty(16, dtype=torch.uint8, device="cuda")
    assert_rows_close(rapt.attention(q, k, v, scale=1 / 8, scratch=too_small_to_split), want, torch.bfloat16)


@pytest.mark.parametrize("page_id", ["just outside", -1, WILD_ID, 2**32])
@over(
    {
        "queued": MANY_TILES.but(kv_heads=4),
        "split, pages of 64": FEW_TILES.but(q_lengths=(9, 50, 40), key_lengths=(99, 9000, 700), page_size=64),
    }
)
def test_a_bad_id_among_whole_pages_spoils_only_its_request(case, page_id):
    problem = Problem(case.but(index_dtype=torch.int64), "cuda")
    seen_by_every_row = problem.keys.indptr[1] + 3
    problem.keys.indices[seen_by_every_row] = len(problem.k) if page_id == "just outside" else page_id
    for call in (problem.attention, lambda: problem.run(problem.plan())):
        result = call()
        with pytest.raises(ValueError, match="keys: request 1"):
            rapt.check()
        problem.verify(result, faulty=[1])


@pytest.mark.parametrize("planned", [False, True], ids=["one call", "plan"])
@over({"queued": MANY_TILES, "split": FEW_TILES, "300 requests": crowd(300)})
def test_repeats_and_replays_give_the_same_bits(case, planned):
    verify_repeats_and_replays(Problem(case, "cuda"), planned)
