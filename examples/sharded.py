"""A causal prompt whose keys are sharded over all ranks, compared with attention over the whole of it.

Start it with `torchrun --nproc-per-node 2 examples/sharded.py`. It uses GPUs if there is one for each rank.
"""

import os

import torch
import torch.distributed as dist

import rapt
import rapt.distributed

TOKENS, HEADS, KV_HEADS, DIM = 300, 8, 2, 64


def attend(device: str) -> None:
    torch.manual_seed(0)  # all ranks draw the same request
    q, k, v = (torch.randn(TOKENS, heads, DIM).to(device, torch.bfloat16) for heads in (HEADS, KV_HEADS, KV_HEADS))
    k_shard, v_shard = (side.tensor_split(dist.get_world_size())[dist.get_rank()] for side in (k, v))

    plan = rapt.distributed.Plan(
        rapt.Uniform(1, TOKENS),
        rapt.Uniform(1, len(k_shard)),
        num_q_heads=HEADS,
        num_kv_heads=KV_HEADS,
        head_dim=DIM,
        dtype=q.dtype,
        device=device,
        causal=True,
    )
    out = plan.run(q, k_shard, v_shard)

    whole = rapt.attention(q, k, v, causal=True, out_dtype=torch.float32)
    error = float(((out - whole).norm(dim=-1) / whole.norm(dim=-1)).max())
    print(f"rank {dist.get_rank()} holds {len(k_shard)} of {TOKENS} keys on {device}: worst row error {error:.1e}")
    if not error <= 1e-2:
        raise SystemExit("the results differ")


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    attend("cuda" if on_gpus else "cpu")
    dist.destroy_process_group()
