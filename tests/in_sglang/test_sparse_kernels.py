"""SGLang's sparse back end on Rapt's kernels. Its indexer needs kernels of its own, so the test picks the keys."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang")

from played_scheduler import BF16, SLOTS, latent_layer
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool

from cases import E4M3
from rapt.sglang import replace_sparse_kernels
from records import Records
from reference import assert_rows_close, attend

COUNTS = (128, 1, 77)


@pytest.fixture
def backend(start):
    """With what its decode reads."""
    scheduler = start(latent_layer())
    replace_sparse_kernels()
    backend = object.__new__(DeepseekSparseAttnBackend)
    unused = dict.fromkeys(["hisparse_coordinator", "dsa_shards_index_k"])
    vars(backend).update(unused, use_fused_topk=True, dsa_index_kpool=1, flashmla_kv_format="V32")
    backend.layer, backend.dsa_topk_backend = scheduler.layers[0], SimpleNamespace(is_sgl_kernel=lambda: True)
    return backend


@pytest.mark.parametrize("kernel", ["fa3", "flashmla_sparse", "flashmla_kv"])
def test_a_decode(backend, device, kernel):
    records = Records.drawn("v32", SLOTS + 64, torch.Generator().manual_seed(0))
    keys = records.values()[:, None]
    is_packed = backend.dsa_kv_cache_store_fp8 = kernel == "flashmla_kv"
    width = {"override_kv_cache_dim": 656, "use_dsa": True} if is_packed else {}
    pool = MLATokenToKVPool(SLOTS, 64, E4M3 if is_packed else BF16, 512, 64, 1, device, False, **width)
    cache = pool.layer_router.read(0).key()
    cache.copy_(records.laid_out("v32", 1)[:, 0].view(E4M3) if is_packed else keys)
    picks = torch.stack([torch.randperm(SLOTS)[:128] for _ in COUNTS]).int()
    picks[torch.arange(128) >= torch.tensor(COUNTS)[:, None]] = -1
    offsets = dict.fromkeys(["dsa_cu_seqlens_q", "dsa_cu_seqlens_k", "dsa_max_seqlen_q"])
    backend.forward_metadata = SimpleNamespace(dsa_cache_seqlens_int32=torch.tensor(COUNTS, device=device), **offsets)
    backend.token_to_kv_pool, backend.dsa_decode_impl = pool, kernel
    q = torch.randn(len(COUNTS), 16, 576, dtype=BF16)
    sinks = torch.randn(16) + 3 if kernel == "flashmla_sparse" else None
    options = {"topk_indices": picks.to(device), "attn_sink": None if sinks is None else sinks.to(device)}
    q_nope, q_rope = (part.to(device) for part in q.split([512, 64], dim=2))
    out = backend.forward_decode(q_nope, None, None, backend.layer, None, q_rope=q_rope, **options)
    for row, count in enumerate(COUNTS):
        own = keys[picks[row, :count]]
        assert_rows_close(out[row, None].cpu(), attend(q[row, None], own, own[..., :512], sinks=sinks)[0], BF16)


def test_a_short_prompt(backend, device):
    q, k, v = (torch.randn(rows, 4, dim, device=device, dtype=BF16) for rows, dim in [(9, 192), (30, 192), (30, 128)])
    offsets = torch.tensor([[0, 9], [0, 30]], device=device)
    metadata = SimpleNamespace(cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], max_seq_len_q=9)
    layer = RadixAttention(4, 192, 0.1, 4, 0, v_head_dim=128)
    out = backend._forward_standard_mha(q=q, k=k, v=v, layer=layer, forward_batch=None, metadata=metadata)
    assert_rows_close(out, attend(q, k, v, causal=True, scale=0.1)[0], BF16)
