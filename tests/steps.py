"""A step of serving, whose new rows are not yet in the cache."""

from dataclasses import replace

import torch

import rapt
from cases import offsets_of, poisoned
from reference import assert_rows_close, assert_same_bits, attend
from rotation import new_rotary

BF16 = torch.bfloat16
PAGE = 16


def normal(device, *shape, dtype=BF16):
    return torch.randn(shape).to(device, dtype)


class Step:
    """Requests with `old` keys each, and `new` tokens. Every slot but those of the old keys holds NaN."""

    def __init__(self, device, old=(700, 15, 0), new=(1, 1, 1), heads=(32, 8), dims=(128, 128), types=(BF16, BF16)):
        self.device, self.old, self.new, (self.dtype, cache_type) = device, old, new, types
        rows, width = sum(new), (max(old) + max(new)) // PAGE + 1
        self.table = torch.randperm(len(old) * width).view(-1, width).to(device, torch.int32)
        self.lengths = torch.tensor([a + b for a, b in zip(old, new, strict=True)], device=device)
        self.queries = torch.tensor(offsets_of(new), device=device)
        self.q, k, v = (
            normal(device, rows, count, dim, dtype=self.dtype)
            for count, dim in zip((*heads, heads[1]), (dims[0], *dims), strict=True)
        )
        self.caches = [poisoned((self.table.numel(), PAGE, heads[1], dim), cache_type, device) for dim in dims]
        filled = torch.cat([self.slots_of(request, 0, count) for request, count in enumerate(old)])
        old_rows = (normal(device, len(filled), heads[1], dim) for dim in dims)
        rapt.append(*old_rows, *self.caches, filled)
        slots = [self.slots_of(request, old[request], old[request] + count) for request, count in enumerate(new)]
        self.append, self.scales = rapt.Append(k, v, torch.cat(slots)), {}

    def slots_of(self, request, begin, end):
        positions = torch.arange(begin, end, device=self.device)
        return self.table[request, positions // PAGE].long() * PAGE + positions % PAGE

    def rotating(self, **changes):
        rotary = new_rotary(self.device, len(self.q), self.q.shape[2] // 2)
        self.append = replace(self.append, **{"rotary": rotary} | changes)
        return self

    @property
    def batch(self):
        return self.queries, rapt.BlockTable(self.table, self.lengths, PAGE)

    def plan(self, **options):
        shape = {"num_q_heads": self.q.shape[1], "num_kv_heads": self.caches[0].shape[2], "dtype": self.q.dtype}
        shape |= {"head_dim": self.q.shape[2], "v_head_dim": self.caches[1].shape[3], "kv_dtype": self.caches[0].dtype}
        return rapt.Plan(*self.batch, causal=True, **shape, **options)

    def attention(self, q, k, v, **options):
        return rapt.attention(q, k, v, *self.batch, causal=True, **options)

    def verify(self, run, fused=None):
        """Against the separate calls by `run`, bit for bit, and against float64 on what those have stored."""
        new, caches, q_before = self.append, [cache.clone() for cache in self.caches], self.q.clone()
        q = rapt.rotate(self.q, new.rotary, norm=new.q_norm) if new.rotary or new.q_norm else self.q
        k, v = rapt.rotate(new.k, new.rotary, norm=new.k_norm), rapt.rotate(new.v, None, norm=new.v_norm)
        rapt.append(k, v, *caches, new.slots, **self.scales)
        out = fused() if fused else run(self.q, *self.caches, append=new, **self.scales)
        pairs = [(out, run(q, *caches, **self.scales)), (self.q, q_before), *zip(self.caches, caches, strict=True)]
        for got, want in pairs:
            assert_same_bits(got, want)
        scales = [torch.as_tensor(self.scales.get(name, 1.0)).to(self.device) for name in ("k_scale", "v_scale")]
        for request, rows in enumerate(torch.arange(len(q)).split(self.new)):
            slots = self.slots_of(request, 0, int(self.lengths[request]))
            keys = (x.flatten(0, 1).double()[slots] * s.reshape(-1, 1) for x, s in zip(caches, scales, strict=True))
            assert_rows_close(out[rows], attend(q.double()[rows], *keys, causal=True)[0], self.dtype)
