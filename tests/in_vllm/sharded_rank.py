"""`sharded_rank.py FOLDER RANK`: one of two ranks, which have the same keys and query heads of their own."""

import sys
from pathlib import Path

import pytest
import torch
from cpu_platform import DEVICE

# isort: split
from checked_layers import Grouped, Latent
from played_engine import DEEPSEEK, LLAMA, PlayedEngine, configure, join_ranks

FOLDER, RANK = Path(sys.argv[1]), int(sys.argv[2])
ONE_KV_HEAD = LLAMA | {"num_key_value_heads": 1}
PARALLEL = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "distributed_executor_backend": "mp"}


class ShardedEngine(PlayedEngine):
    def slot_of(self, pages, position, page_size):
        slot = super().slot_of(pages, position // 2, page_size)
        return slot if position % 2 == RANK else -1

    def build(self, tokens, *padding, **settings):
        own_lengths = (self.lengths + 1 - RANK) // 2
        return super().build(tokens, *padding, dcp_local_seq_lens=own_lengths, **settings)

    def draw(self):
        super().draw()
        for layer in self.layers:
            layer.inputs[0].copy_(layer.inputs[0].roll(RANK, 0))


def main():
    folder = FOLDER / str(RANK)
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK)
    torch.manual_seed(0)
    join_ranks(configure(folder, ONE_KV_HEAD, **PARALLEL), FOLDER, RANK)

    layers = [Grouped(2, 1, sinks=True, soft_cap=2.0), Grouped(2, 1)]
    engine = ShardedEngine(folder, layers, model=ONE_KV_HEAD, **PARALLEL)
    engine.step({"a": 37, "b": 1})
    engine.step({"a": 1, "b": 1, "c": 2}, requests=4, rows=6)
    engine.step({"a": 5, "b": 3})

    engine = ShardedEngine(folder, [Latent(2)], model=DEEPSEEK, **PARALLEL)
    engine.step({"b": 1, "a": 37})
    engine.step({"a": 1, "b": 1})
    with pytest.raises(NotImplementedError, match="speculation"):
        drafts = {"method": "ngram", "num_speculative_tokens": 2}
        ShardedEngine(folder, [Latent(2)], model=DEEPSEEK, speculative_config=drafts, **PARALLEL)


with torch.inference_mode():
    main()
