"""Merging states, and attention over levels of shared keys."""

import math

import pytest
import torch
from flashinfer_calls import workspace

from cases import offsets_of
from rapt.compat import flashinfer
from reference import assert_lse_close, assert_rows_close, assert_same_bits, attend

HEADS, KV_HEADS, DIM, PAGE = 6, 2, 64, 4
DTYPE = torch.float16


def normal(device, *shape):
    return torch.randn(shape, device=device).to(DTYPE)


def states(device, key_counts):
    """The base-2 state over each part of some keys, and the reference over all of them."""
    q = normal(device, 5, HEADS, DIM)
    k, v = (normal(device, sum(key_counts), KV_HEADS, DIM) for _ in range(2))
    parts = [attend(q, *part) for part in zip(k.split(key_counts), v.split(key_counts), strict=True)]
    return [(out.to(DTYPE).contiguous(), (lse / math.log(2)).float().contiguous()) for out, lse in parts], attend(
        q, k, v
    )


def assert_state_close(got, want):
    assert (got[0].dtype, got[1].dtype) == (DTYPE, torch.float32)
    assert_rows_close(got[0], want[0], DTYPE)
    assert_lse_close(got[1] * math.log(2), want[1], DTYPE)


@pytest.mark.parametrize("key_counts", [(40, 7), (0, 7), (0, 0)])
def test_merge_state(key_counts, device):
    (a, b), want = states(device, key_counts)
    assert_state_close(flashinfer.merge_state(*a, *b), want)
    assert flashinfer.merge_state_in_place(*a, *b) is None
    assert_state_close(a, want)


def test_merge_in_place_keeps_masked_rows(device):
    (a, b), want = states(device, (40, 7))
    before = [part.clone() for part in a]
    mask = torch.tensor([True, False, False, True, True], device=device)
    flashinfer.merge_state_in_place(*a, *b, mask)
    assert_state_close([part[mask] for part in a], [part[mask] for part in want])
    for part, old in zip(a, before, strict=True):
        assert_same_bits(part[~mask], old[~mask])


def test_merge_states(device):
    parts, want = states(device, [9, 0, *range(1, 20)])
    v, s = (torch.stack(tensors, dim=1) for tensors in zip(*parts, strict=True))
    assert_state_close(flashinfer.merge_states(v, s), want)


class Tree:
    """Three requests share a prefix, and the first two a second one. A node is (query rows, keys)."""

    LEVELS = (((9, 22),), ((5, 9), (4, 0)), ((2, 7), (3, 3), (4, 13)))
    PATHS = ((0, 0, 0), (0, 0, 1), (0, 1, 2))

    def __init__(self, device):
        self.q, self.cache = normal(device, 9, HEADS, DIM), normal(device, 20, 2, PAGE, KV_HEADS, DIM)
        free = iter(torch.randperm(len(self.cache)).tolist())
        self._pages = [[[next(free) for _ in range(0, keys, PAGE)] for _, keys in nodes] for nodes in self.LEVELS]
        lists = [
            (
                offsets_of([rows for rows, _ in nodes]),
                offsets_of(list(map(len, pages))),
                [page for node in pages for page in node],
                [keys and (keys - 1) % PAGE + 1 for _, keys in nodes],
            )
            for nodes, pages in zip(self.LEVELS, self._pages, strict=True)
        ]
        self.arrays = [
            [torch.tensor(values, dtype=torch.int32, device=device) for values in array]
            for array in zip(*lists, strict=True)
        ]

    def _keys(self, level, node):
        pages = torch.tensor(self._pages[level][node], dtype=torch.int64, device=self.cache.device)
        return self.cache[pages].transpose(0, 1).flatten(1, 2)[:, : self.LEVELS[level][node][1]]

    def reference(self, **options):
        joined = [torch.cat([self._keys(*place) for place in enumerate(path)], dim=1) for path in self.PATHS]
        queries = self.q.split([rows for rows, _ in self.LEVELS[-1]])
        return torch.cat([attend(q, *kv, **options)[0] for q, kv in zip(queries, joined, strict=True)])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("graph_mode", [False, True])
def test_levels_give_attention_over_the_joined_keys(causal, graph_mode, device):
    tree = Tree(device)
    buffers = [[torch.zeros_like(tensor) for tensor in array] for array in tree.arrays] if graph_mode else []
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(3, workspace(device), "NHD", graph_mode, *buffers)
    wrapper.plan(*tree.arrays, HEADS, KV_HEADS, DIM, PAGE, causal=causal)
    assert_rows_close(wrapper.run(tree.q, tree.cache), tree.reference(causal=causal), DTYPE)

    wrapper.reset_workspace_buffer(workspace(device), [workspace(device, 16)] * 3)
    wrapper.begin_forward(*tree.arrays, HEADS, KV_HEADS, DIM, PAGE, causal=causal, sm_scale=0.2, logits_soft_cap=2.0)
    assert_rows_close(wrapper.forward(tree.q, tree.cache), tree.reference(causal=causal, scale=0.2, soft_cap=2), DTYPE)
    wrapper.end_forward()


@pytest.mark.parametrize(
    ("name", "value"), [("window_left", 0), ("pos_encoding_mode", "ROPE_LLAMA"), ("pos_encoding_mode", "ALIBI")]
)
def test_positions_over_several_levels_are_refused(name, value):
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(3, workspace("cpu"))
    with pytest.raises(ValueError, match=f"{name} over several levels"):
        wrapper.plan(*Tree("cpu").arrays, HEADS, KV_HEADS, DIM, PAGE, **{name: value})


def test_levels_must_number_as_declared():
    with pytest.raises(ValueError, match="num_levels"):
        flashinfer.MultiLevelCascadeAttentionWrapper(0, workspace("cpu"))
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace("cpu"))
    with pytest.raises(ValueError, match="qo_indptr_arr must have a tensor for each of the 2 levels, not 3"):
        wrapper.plan(*Tree("cpu").arrays, HEADS, KV_HEADS, DIM, PAGE)
