"""A short serving run over a paged cache: prefill, decode steps, then a new prompt beside the running requests.

Random tensors stand in for a model. Every output is compared with plain torch attention.
"""

import sys
from itertools import accumulate

import torch
from torch import Tensor

import rapt

LAYERS, HEADS, KV_HEADS, DIM = 2, 28, 4, 128
REQUESTS, PAGES_PER_REQUEST, PAGE_SIZE = 4, 32, 16
DTYPE, TOLERANCE = torch.bfloat16, 1e-2

# How many new tokens each request has. The last request arrives late.
STEPS = [
    ("prefill", [200, 37, 450]),
    ("decode", [1, 1, 1]),
    ("decode", [1, 1, 1]),
    ("decode", [1, 1, 1]),
    ("mixed", [1, 1, 1, 150]),
]


class Server:
    def __init__(self, device: str) -> None:
        pages = REQUESTS * PAGES_PER_REQUEST
        self.caches = torch.empty(LAYERS, 2, pages, PAGE_SIZE, KV_HEADS, DIM, dtype=DTYPE, device=device)
        self.block_table = torch.randperm(pages, device=device).view(REQUESTS, PAGES_PER_REQUEST)
        self.lengths = [0] * REQUESTS
        self.plan: rapt.Plan | None = None

    def begin_step(self, new_tokens: list[int]) -> None:
        """Finds a cache slot for each new token, and plans the step once for all layers."""
        slots = []
        for request, count in enumerate(new_tokens):
            positions = self.lengths[request] + torch.arange(count, device=self.caches.device)
            slots.append(self.block_table[request, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE)
            self.lengths[request] += count
        self.slots = torch.cat(slots)

        running = len(new_tokens)
        queries = torch.tensor([0, *accumulate(new_tokens)])
        keys = rapt.BlockTable(self.block_table[:running], torch.tensor(self.lengths[:running]), PAGE_SIZE)
        if self.plan is None:
            self.plan = rapt.Plan(
                queries, keys, num_q_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=DIM, dtype=DTYPE, causal=True
            )
        else:
            self.plan.update(queries, keys)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k_cache, v_cache = self.caches[layer]
        rapt.append(k, v, k_cache, v_cache, self.slots)
        return self.plan.run(q, k_cache, v_cache)


class PlainServer:
    """The same in float32, with each request's keys in a tensor that grows."""

    def __init__(self, device: str) -> None:
        self.history = [[torch.empty(2, 0, KV_HEADS, DIM, device=device)] * REQUESTS for _ in range(LAYERS)]

    def attend(self, layer: int, new_tokens: list[int], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        history, outputs = self.history[layer], []
        new_keys = torch.stack([k, v]).float().split(new_tokens, dim=1)
        for request, queries in enumerate(q.float().split(new_tokens)):
            history[request] = torch.cat([history[request], new_keys[request]], dim=1)
            keys, values = history[request].repeat_interleave(HEADS // KV_HEADS, dim=2)
            scores = torch.einsum("ihd,jhd->hij", queries, keys) * DIM**-0.5
            scores += torch.full_like(scores[0], -torch.inf).triu(len(keys) - len(queries) + 1)
            outputs.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), values))
        return torch.cat(outputs)


def main() -> None:
    torch.manual_seed(0)
    if problem := rapt._core.driver_problem():
        print(f"running on the CPU, since {problem}")
    device = "cuda" if not problem and torch.cuda.is_available() and rapt._core.cuda_kernels() else "cpu"
    server, plain = Server(device), PlainServer(device)
    print(f"Rapt {rapt.__version__} on {device}: {LAYERS} layers, {HEADS}/{KV_HEADS} heads of {DIM}, {DTYPE}")
    for name, new_tokens in STEPS:
        server.begin_step(new_tokens)
        errors = []
        for layer in range(LAYERS):
            qkv = torch.randn(sum(new_tokens), HEADS + 2 * KV_HEADS, DIM, dtype=DTYPE, device=device)
            q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            out, expected = server.attend(layer, q, k, v), plain.attend(layer, new_tokens, q, k, v)
            errors.append((out - expected).norm(dim=-1) / expected.norm(dim=-1))
        rapt.check()
        worst = torch.stack(errors).max().item()
        print(f"{name:8} new tokens {new_tokens!s:16} worst relative error {worst:.1e}")
        if not worst <= TOLERANCE:  # NaN fails too
            sys.exit(f"That is above the tolerance of {TOLERANCE}.")
    print("Every step matches plain torch attention.")


if __name__ == "__main__":
    main()
