"""Head counts, head sizes and query counts, around the edges of each kernel's tiles."""

import pytest
import torch

from cases import E4M3, E5M2, Case, Problem, over, verify_case

MLA = Case(kv_heads=1, group=16, dim=576, v_dim=512, v_place="in k", causal=True)


@pytest.mark.parametrize("q_lengths", [(1, 1, 1), (2, 5, 1)], ids=["decode", "drafts"])
@pytest.mark.parametrize("group", [1, 4, 7, 8, 16, 64, 128])
def test_groups(backend, group, q_lengths):
    verify_case(Case(q_lengths=q_lengths, key_lengths=(600, 33, 5), group=group, causal=True), backend)


@pytest.mark.parametrize("kv_heads", [1, 3, 8, 12])
def test_kv_heads(backend, kv_heads):
    verify_case(Case(kv_heads=kv_heads, group=2, dim=64, kv_scales="head"), backend)


@pytest.mark.parametrize("kv_dtype", [None, E4M3], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("rows", [8, 9, 24, 32, 33, 64, 65])
def test_packed_rows(backend, rows, dim, kv_dtype):
    case = Case(q_lengths=(rows, rows - 1), key_lengths=(450, 70), q_form="ragged", kv_heads=1, group=1, causal=True)
    verify_case(case.but(dim=dim, kv_dtype=kv_dtype), backend)


@pytest.mark.parametrize("kv_dtype", [None, E5M2], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_key_count_over_two_steps(backend, dim, kv_dtype):
    verify_case(Case(q_lengths=(1,) * 67, key_lengths=range(67), kv_heads=1, dim=dim, kv_dtype=kv_dtype), backend)


@pytest.mark.parametrize("causal", [False, True])
def test_prefill_beside_decode(backend, causal):
    verify_case(Case(q_lengths=(1, 257, 40, 1), key_lengths=(300, 257, 333, 9), group=3, causal=causal), backend)


@pytest.mark.parametrize("max_q_len", [9, 4096])
def test_a_bound_on_the_queries_is_only_a_hint(backend, max_q_len):
    problem = Problem(Case(q_lengths=(1, 9, 1, 2), causal=True), backend)
    problem.batch_options["max_q_len"] = max_q_len
    problem.verify(problem.attention())
    problem.verify(problem.run(problem.plan()))


@pytest.mark.parametrize("dtype, kv_dtype", [(torch.bfloat16, None), (torch.float16, E4M3)], ids=str)
@pytest.mark.parametrize(
    "dim, v_dim", [(17, 17), (30, 17), (64, 128), (72, 72), (192, 128), (224, 224), (257, 40), (576, 512), (576, 576)]
)
def test_odd_head_sizes(tiled_backend, dim, v_dim, dtype, kv_dtype):
    case = Case(q_lengths=(1, 17, 2), key_lengths=(500, 17, 33), causal=True)
    verify_case(case.but(dim=dim, v_dim=v_dim, dtype=dtype, kv_dtype=kv_dtype), tiled_backend)


@pytest.mark.parametrize("types", [{}, {"dtype": torch.float16}, {"kv_dtype": E4M3}, {"kv_dtype": E5M2}], ids=str)
@pytest.mark.parametrize("dim, v_dim", [(72, 72), (80, 80), (96, 96), (112, 112), (48, 32), (160, 96), (192, 128)])
def test_dims_between_the_tiles(every_backend, dim, v_dim, types):
    """As views, whose rows have NaN on either side."""
    case = Case(q_lengths=(1, 150, 2), key_lengths=(2500, 300, 33), causal=True, views="strided", sampled_queries=20)
    for storage in ({}, {"page_size": 1}, {"key_form": "ragged"}):
        verify_case(case.but(dim=dim, v_dim=v_dim, **types, **storage), "cpu" if every_backend == "cpu" else "cuda")


@pytest.mark.parametrize("types", [{}, {"dtype": torch.float16}, {"kv_dtype": E4M3}, {"kv_dtype": E5M2}], ids=str)
@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_grouped_heads_of_512_channels(latent_backend, page_size, types):
    """The last page of each request ends in NaN, within a run of 16 keys or at its end."""
    case = Case(q_lengths=(1, 70, 2, 9), key_lengths=(1501, 330, 33, 80), group=8, dim=512, causal=True)
    case = case.but(page_size=page_size, kv_scales="head", sampled_queries=10, **types)
    verify_case(case, "cpu" if latent_backend == "cpu" else "cuda")


@over(
    {
        "whole": MLA,
        "tails": MLA.but(tail_dim=64),
        "tails, FP8": MLA.but(tail_dim=64, kv_dtype=E4M3, kv_scales="float", page_size=1, slot_axis=False),
        "tails, fresh keys": MLA.but(tail_dim=64, fresh_lengths=(1, 3, 1, 2)),
        "128 heads": MLA.but(group=128, page_size=64, key_form="table", q_lengths=(1, 2), key_lengths=(700, 5)),
        "odd tails, V apart": Case(dim=30, tail_dim=13, v_dim=20, layout="HND"),
        "tails at a tuned size": Case(dim=128, tail_dim=64),
    }
)
def test_split_channels(device, case):
    verify_case(case, device)
