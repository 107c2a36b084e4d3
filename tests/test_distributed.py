"""Two gloo ranks on loopback. Each runs this file as a program and saves its results, which the tests then judge."""

import math
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import rapt
import rapt.distributed
from cases import offsets_of
from reference import assert_lse_close, assert_rows_close, assert_same_bits, attend

RANKS, HEADS, KV_HEADS, DIM, PAGE_SIZE, PADDING_ROWS = 2, 6, 2, 32, 4, 1
SHAPE = {"num_q_heads": HEADS, "num_kv_heads": KV_HEADS, "head_dim": DIM, "device": "cpu"}
# Each request's keys on either rank. Requests 1 to 3 have none on one rank, or on both.
SHARDS = ((21, 14), (0, 9), (12, 0), (0, 0), (30, 3), (5, 40))


class Sharded(NamedTuple):
    q_lengths: tuple[int, ...]
    causal: bool
    key_form: str = "table"
    dtype: torch.dtype = torch.float32
    scored: bool = False  # with sinks, a scale and a soft cap
    shards: tuple[tuple[int, int], ...] = SHARDS
    updated: bool = False


# Whole prompts, chunks that straddle the shards or lie in the last, and more queries than keys.
DECODE, PREFILL = (1,) * len(SHARDS), (35, 9, 7, 2, 10, 6)
CASES = {
    "decode": Sharded(DECODE, False),
    "causal decode": Sharded(DECODE, True, "page list"),
    "decode with sinks": Sharded(DECODE, False, scored=True, updated=True),
    "prefill": Sharded(PREFILL, True),
    "prefill with sinks": Sharded(PREFILL, True, "ragged", scored=True),
    "prefill in bfloat16": Sharded(PREFILL, True, dtype=torch.bfloat16),
    "prefill after an update": Sharded((3, 0, 12, 0, 33, 41), True, "last page", updated=True),
    "prefill over full pages": Sharded((20, 20), True, "full pages", shards=((16, 8), (24, 0))),
    "prefill with an empty rank": Sharded((5, 2), True, "ragged", shards=((7, 0), (2, 0))),
    "prefill that is not causal": Sharded(PREFILL, False),
}


def draw(case: Sharded):
    """Q, each request's K and V as [keys, 2, KV heads, dim], and the options of the score."""
    torch.manual_seed(0)
    q = torch.randn(sum(case.q_lengths) + PADDING_ROWS, HEADS, DIM).to(case.dtype)
    requests = [torch.randn(sum(shards), 2, KV_HEADS, DIM).to(case.dtype) for shards in case.shards]
    return q, requests, {"sinks": torch.randn(HEADS) + 2, "scale": 0.3, "soft_cap": 5.0} if case.scored else {}


def store(shards: list[torch.Tensor], form: str):
    """The description of one rank's keys, and its K and V."""
    lengths = torch.tensor([len(shard) for shard in shards])
    if form == "ragged":
        return rapt.Ragged(torch.tensor(offsets_of(lengths.tolist()))), *torch.cat(shards).unbind(1)
    pages = (lengths + PAGE_SIZE - 1) // PAGE_SIZE
    table = torch.randperm(len(shards) * int(pages.max())).view(len(shards), -1)
    cache = torch.full((table.numel(), PAGE_SIZE, 2, KV_HEADS, DIM), math.nan, dtype=shards[0].dtype)
    for ids, shard in zip(table, shards, strict=True):
        places = torch.arange(len(shard))
        cache[ids[places // PAGE_SIZE], places % PAGE_SIZE] = shard
    listed = torch.tensor(offsets_of(pages.tolist())), table[torch.arange(table.shape[1]) < pages[:, None]]
    keys = {
        "table": rapt.BlockTable(table, lengths.int(), PAGE_SIZE),
        "page list": rapt.PageList(*listed, lengths, PAGE_SIZE),
        "last page": rapt.PageList(*listed, None, PAGE_SIZE, (lengths - 1) % PAGE_SIZE + 1),
        "full pages": rapt.PageList(*listed, None, PAGE_SIZE),
    }
    return keys[form], *cache.unbind(2)


def run_case(case: Sharded, rank: int):
    q, requests, score = draw(case)
    shards = [kv.split(sizes)[rank] for kv, sizes in zip(requests, case.shards, strict=True)]
    keys, k, v = store(shards, case.key_form)
    ones = rapt.Uniform(len(shards), 1)
    queries = ones if case.q_lengths == DECODE else torch.tensor(offsets_of(case.q_lengths))
    first = (ones, store(shards[::-1], case.key_form)[0]) if case.updated else (queries, keys)
    plan = rapt.distributed.Plan(*first, **SHAPE, dtype=case.dtype, causal=case.causal)
    if case.updated:
        plan.update(queries, keys)
    return plan.run(q, k, v, return_lse=True, **score)


def run_rank(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    torch.save({name: run_case(case, rank) for name, case in CASES.items()}, folder / f"{rank}.pt")
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sharded.py"))["attend"]("cpu")
    dist.barrier()  # neither rank closes its sockets while the other reads
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment) for rank in range(RANKS)]
    try:
        for process in ranks:
            assert process.wait(timeout=120) == 0
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(RANKS)]


def check_case(case: Sharded, first, second) -> None:
    q, requests, score = draw(case)
    chunks = q[:-PADDING_ROWS].split(case.q_lengths)
    parts = [
        attend(rows, *kv.unbind(1), causal=case.causal, **score) for rows, kv in zip(chunks, requests, strict=True)
    ]
    padding = torch.zeros(PADDING_ROWS, HEADS, DIM), torch.full((PADDING_ROWS, HEADS), -math.inf)
    want_out, want_lse = map(torch.cat, zip(*parts, padding, strict=True))
    assert first[0].dtype == case.dtype
    assert_rows_close(first[0], want_out, case.dtype)
    assert_lse_close(first[1], want_lse, case.dtype)
    for got, want in zip(second, first, strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_the_reference_and_each_other(results, name):
    check_case(CASES[name], *(result[name] for result in results))


@pytest.fixture
def lone_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_refusals(lone_rank):
    rows, q, k = rapt.Uniform(1, 2), torch.randn(2, HEADS, DIM), torch.randn(2, KV_HEADS, DIM)
    for name, value in {"window_left": 1, "first_keys": torch.tensor([1]), "fresh": rows}.items():
        with pytest.raises(TypeError, match=f"{name}: not supported"):
            rapt.distributed.Plan(rows, rows, **SHAPE, dtype=q.dtype, **{name: value})
    with pytest.raises((TypeError, ValueError), match="Pool"):
        rapt.distributed.Plan(rows, rapt.Pool(), **SHAPE, dtype=q.dtype)
    plan = rapt.distributed.Plan(rows, rows, **SHAPE, dtype=q.dtype, causal=True, mask=None)
    for name, value in {"rope": rapt.Rope(), "alibi_slopes": torch.ones(HEADS), "temperature_length": 2}.items():
        with pytest.raises(TypeError, match=f"{name}: not supported"):
            plan.run(q, k, k, **{name: value})
    with pytest.raises(ValueError, match=r"queries\.lengths"):
        plan.update(rapt.Ragged(torch.tensor([0, 2]), torch.tensor([3])), rows)


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "k_scale"])
def test_backward_is_an_error(lone_rank, name):
    rows, x = rapt.Uniform(1, 1), torch.randn(1, KV_HEADS, DIM)
    plan = rapt.distributed.Plan(rows, rows, **SHAPE | {"num_q_heads": KV_HEADS}, dtype=x.dtype)
    operands = {"q": x, "k": x, "v": x, "sinks": torch.zeros(KV_HEADS), "k_scale": torch.ones(KV_HEADS)}
    want = plan.run(**operands, return_lse=True)
    leaf = operands[name].clone().requires_grad_()
    for got, detached in zip(plan.run(**operands | {name: leaf}, return_lse=True), want, strict=True):
        assert_same_bits(got.detach(), detached)
        with pytest.raises(RuntimeError, match="no backward pass"):
            (leaf.sum() + got.sum()).backward(retain_graph=True)


def test_no_unwritten_memory_goes_to_other_ranks(lone_rank, monkeypatch):
    sent, gather = [], dist.all_gather_into_tensor
    monkeypatch.setattr(
        dist, "all_gather_into_tensor", lambda *tensors, group: (sent.append(tensors[1]), gather(*tensors))
    )
    rows, q, k = rapt.Uniform(1, 1), torch.randn(4, HEADS, DIM), torch.ones(1, KV_HEADS, DIM)
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN
    try:
        out = rapt.distributed.Plan(rows, rows, **SHAPE, dtype=q.dtype).run(q, k, k)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (out[0] == 1).all() and (out[1:] == 0).all()
    assert not sent[0].isnan().any()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
