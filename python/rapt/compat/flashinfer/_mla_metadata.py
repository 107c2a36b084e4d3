"""The ways to give the MLA wrapper its batch."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class MLAPlanMetadata:
    """A page list, a block table, or both for one batch."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls, cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None
    ) -> "MLAPlanMetadata":
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(cls, *csr: Tensor, **others: Tensor) -> "MLAPlanMetadata":
        return cls(*csr, **others)  # type: ignore[arg-type]


def as_page_list(batch: MLAPlanMetadata) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The offsets of queries and of pages, the page ids, and the lengths."""
    if not (batch.qo_indptr is None or batch.kv_indptr is None or batch.kv_indices is None or batch.kv_len_arr is None):
        return batch.qo_indptr, batch.kv_indptr, batch.kv_indices, batch.kv_len_arr
    queries, table, lengths = batch.cum_seq_lens_q, batch.block_tables, batch.seq_lens
    if queries is None or table is None or lengths is None:
        raise ValueError(
            "plan needs qo_indptr, kv_indptr, kv_indices and kv_len_arr, or cum_seq_lens_q, block_tables and seq_lens"
        )
    return queries, torch.arange(len(table) + 1, device=table.device) * table.shape[1], table.flatten(), lengths
