"""Block-sparse attention. Each row of blocks is a request over its blocks' keys, so `causal` aligns to those."""

from typing import Any

import torch
from torch import Tensor

from rapt import PageList
from rapt.compat._refusals import require_shape
from rapt.compat.flashinfer._arguments import DataType
from rapt.compat.flashinfer._bits import starts_of
from rapt.compat.flashinfer._masks import batch_mask
from rapt.compat.flashinfer._refusals import missing_names, refuse, screen
from rapt.compat.flashinfer._score import Score
from rapt.compat.flashinfer._wrapper import WorkspaceWrapper

__all__ = ["BlockSparseAttentionWrapper", "VariableBlockSparseAttentionWrapper"]
__getattr__ = missing_names(__name__)

# Of FlashInfer's back ends for video models.
_SCALES = dict.fromkeys(["q_scale", "k_scale", "v_scale"])
_PLAN_KEYWORDS = _SCALES | dict.fromkeys(
    ["block_mask", "kv_block_lens", "q2k_indices", "q2k_num", "kv_splits", "use_clc"]
)


class _SparseWrapper(WorkspaceWrapper):
    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        super().__init__(float_workspace_buffer, "NHD", None)


class BlockSparseAttentionWrapper(_SparseWrapper):
    """Blocks of `R` queries by `C` keys, the same for all heads."""

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType = "float16",
        non_blocking: bool = True,
        **options: object,
    ) -> None:
        self._current = None  # until all has gone well
        screen(options, _PLAN_KEYWORDS)
        if min(R, C) < 1 or N % C != 0:
            raise ValueError(f"R and C must be positive, and C must divide N, but they are {R}, {C} and {N}")
        queries = torch.arange(0, M + R, R).clamp(max=M)
        if indptr.shape != queries.shape:
            raise ValueError(f"indptr must have ceil(M / R) + 1 = {len(queries)} elements, not {list(indptr.shape)}")
        keys = PageList(indptr, indices, indptr.diff() * C, C)
        if mask is not None and packed_mask is None:
            require_shape("mask", mask, (len(indices), R, C))
            mask = _row_by_row(mask, indptr.to(mask.device).long())
        self._pages = (N // C, C)
        self._plan(
            queries,
            M,
            keys,
            batch_mask(mask, packed_mask, queries, keys),
            (num_qo_heads, num_kv_heads, head_dim, None),
            (q_data_type, kv_data_type, o_data_type),
            (causal, -1),
            Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta),
        )

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        if self._current is not None:
            pages, page_size = self._pages
            if not len(k) == len(v) == pages * page_size:
                raise ValueError(f"k and v must have N = {pages * page_size} rows, not {len(k)} and {len(v)}")
            k, v = k.unflatten(0, self._pages), v.unflatten(0, self._pages)
        return self._run(q, k, v, out=out, lse=lse, return_lse=return_lse, head_scales=(scale_q, scale_k, scale_v))

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        self._overwrite_score(Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta))
        return self.run(q, k, v, scale_q, scale_k, scale_v)


def _row_by_row(blocks: Tensor, indptr: Tensor) -> Tensor:
    """From [blocks, R, C] to each row of blocks' [R, its keys]."""
    count, rows, _ = blocks.shape
    runs = torch.arange(count * rows, device=blocks.device)
    # Clamped because a stray index in torch would end the CUDA context.
    row = torch.searchsorted(indptr[1:], runs // rows, right=True).clamp(max=len(indptr) - 2)
    first, width = indptr[row], (indptr[row + 1] - indptr[row]).clamp(min=1)
    within = runs - first * rows
    return blocks[(first + within % width).clamp(0, count - 1), (within // width).clamp(0, rows - 1)]


class VariableBlockSparseAttentionWrapper(_SparseWrapper):
    """Each KV head has blocks of its own, of any sizes. Tensors are [heads, tokens, dim]."""

    def plan(
        self,
        block_mask_map: Tensor,
        block_row_sz: Tensor,
        block_col_sz: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        **options: object,
    ) -> None:
        """It waits for the GPU if the tensors are there, to learn how many keys they list."""
        self._current = None  # until all has gone well
        screen(options, _SCALES)
        _refuse_alibi(pos_encoding_mode)
        shape = (num_kv_heads, block_row_sz.shape[-1], block_col_sz.shape[-1])
        if (block_mask_map.shape, block_row_sz.shape, block_col_sz.shape) != (shape, shape[:2], shape[::2]):
            raise ValueError(
                f"block_mask_map, block_row_sz and block_col_sz must have the shapes {list(shape)}, "
                f"{list(shape[:2])} and {list(shape[::2])}"
            )
        if num_qo_heads % num_kv_heads != 0:
            raise ValueError(f"num_qo_heads must be a multiple of num_kv_heads, {num_kv_heads}, not {num_qo_heads}")
        tokens = (_tokens_of("block_row_sz", block_row_sz), _tokens_of("block_col_sz", block_col_sz))
        self._shapes = [(num_qo_heads, tokens[0], head_dim), *[(num_kv_heads, tokens[1], head_dim)] * 2]
        self._plan(
            starts_of(block_row_sz.flatten()),
            num_kv_heads * tokens[0],
            _listed_tokens(block_mask_map.bool(), block_col_sz.to(block_mask_map.device).long()),
            None,
            (num_qo_heads // num_kv_heads, 1, head_dim, None),
            (q_data_type, kv_data_type, None),
            (causal, -1),
            Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta),
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """A given `out` is [KV heads * tokens, group, dim], as in FlashInfer, and `lse` has its first two axes."""
        if self._current is None:
            return self._run(q, k, v)
        for name, tensor, shape in zip("qkv", (q, k, v), self._shapes, strict=True):
            if tensor.shape != shape:
                raise ValueError(f"{name} must have the planned shape {list(shape)}, not {list(tensor.shape)}")
        heads = len(k)
        rows = q.unflatten(0, (heads, -1)).transpose(1, 2).flatten(0, 1)
        k, v = (side.flatten(0, 1)[:, None] for side in (k, v))
        result = self._run(rows, k, v, out=out, lse=lse, return_lse=return_lse)

        def heads_first(part: Tensor) -> Tensor:
            return torch.unflatten(part, 0, (heads, -1)).transpose(1, 2).flatten(0, 1)

        return tuple(map(heads_first, result)) if return_lse else heads_first(result)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        _refuse_alibi(pos_encoding_mode)
        self._overwrite_score(Score(pos_encoding_mode, sm_scale, logits_soft_cap, rope_scale, rope_theta))
        return self.run(q, k, v)


def _refuse_alibi(pos_encoding_mode: str) -> None:
    if pos_encoding_mode == "ALIBI":
        refuse("pos_encoding_mode='ALIBI' with variable blocks")


def _tokens_of(name: str, sizes: Tensor) -> int:
    totals = sizes.sum(dim=1).unique().tolist()
    if len(totals) != 1 or bool((sizes < 0).any()):
        raise ValueError(f"{name} must have no negative size, and the same sum for all heads, but those are {totals}")
    return int(totals[0])


def _listed_tokens(is_kept: Tensor, sizes: Tensor) -> PageList:
    """Pages of one key, numbered through all heads."""
    kept_sizes = (is_kept * sizes[:, None]).flatten()
    block_starts = starts_of(sizes.flatten())[:-1].view_as(sizes)[:, None].expand_as(is_kept).flatten()
    list_starts = starts_of(kept_sizes)
    shifts = (block_starts - list_starts[:-1]).int().repeat_interleave(kept_sizes)
    indptr = starts_of(kept_sizes.view(is_kept.shape).sum(dim=2).flatten())
    return PageList(indptr, shifts + torch.arange(len(shifts), dtype=torch.int32, device=shifts.device))
