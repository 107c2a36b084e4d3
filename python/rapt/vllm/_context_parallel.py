"""vLLM's decode context parallelism, in which the ranks of a group take turns at holding a request's cached keys."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce
from vllm.v1.kv_cache_interface import AttentionSpec

import rapt
from rapt._serving import Batch, StepPlan


class ContextShard:
    """This rank's share of the keys before a step. Every query of the step sees all of those."""

    def __init__(self, ranks: int, rank: int, spec: AttentionSpec, vllm_config: VllmConfig) -> None:
        config = vllm_config.parallel_config
        self._page_size = spec.block_size
        self._place = (ranks, rank, config.cp_kv_cache_interleave_size)
        self._combine = dcp_a2a_lse_reduce if config.dcp_comm_backend == "a2a" else cp_lse_ag_out_rs

    def batch_of(self, step: Batch, table: Tensor, lengths: Tensor) -> Batch:
        assert isinstance(step.queries, Tensor)
        own_lengths = get_dcp_local_seq_lens((lengths - step.queries.diff()).clamp_(min=0), *self._place)
        keys = rapt.BlockTable(table, own_lengths, self._page_size)
        return Batch(step.queries, keys, {"max_q_len": step.options["max_q_len"]})

    def attend(
        self, plan: StepPlan, batch: Batch, query: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """The output and LSE of this rank's heads, over the shards of all ranks."""
        group = get_dcp_group()
        all_heads = group.all_gather(query.contiguous(), dim=1)
        out, lse = self._combine(*plan.run(batch, all_heads, k, v, return_lse=True, **options), group, return_lse=True)
        return out, lse
