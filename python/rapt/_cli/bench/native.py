"""A workload, run through Rapt's own API or a door that needs no plan."""

import torch
from torch import Tensor
from typing_extensions import Unpack

import rapt
from rapt._attention import BatchOptions, RunOptions
from rapt._batch import Keys
from rapt._cli.bench.peers import flash
from rapt._cli.bench.workload import Call, Layer, Workload
from rapt.compat import aiter, flash_mla


def keys(work: Workload) -> Keys:
    if work.case.page_size:
        return rapt.PageList(work.kv_indptr, work.page_ids, work.kv_lens, work.case.page_size)
    return rapt.Ragged(work.kv_indptr)


def plan(work: Workload, cached: Keys, max_sms: int | None = None, **options: Unpack[BatchOptions]) -> rapt.Plan:
    case = work.case
    options["max_q_len"] = max(case.q_lens)
    options["mask"] = _causal_mask(work) if case.mask else None
    return rapt.Plan(
        work.q_indptr,
        cached,
        num_q_heads=case.heads,
        num_kv_heads=case.kv_heads,
        head_dim=case.dim,
        v_head_dim=case.v_dim,
        dtype=case.dtype,
        kv_dtype=case.kv_dtype,
        causal=case.causal,
        window_left=case.window,
        max_sms=max_sms,
        listed_keys=case.picks.keys if case.picks else None,
        **options,
    )


def plan_layers(work: Workload, max_sms: int | None = None) -> tuple[rapt.Plan, list[RunOptions]]:
    """A plan, and the options with which each layer runs on it."""
    score: RunOptions = {"sinks": work.sinks} if work.case.sinks else {}
    if work.case.temperature_length:
        score["temperature_length"] = work.case.temperature_length
    if work.lists:
        score |= {"lists": work.lists, "kv_format": "v32" if work.case.is_packed else None}
    if not work.case.fresh:
        return plan(work, keys(work), max_sms), [score for _ in work.layers]
    prefixes, fresh_k, fresh_v = _split_off_fresh_keys(work)
    planned = plan(work, prefixes, max_sms, fresh=work.q_indptr)
    return planned, [score | {"fresh_k": k, "fresh_v": v} for k, v in zip(fresh_k, fresh_v, strict=True)]


def prepare(work: Workload) -> Call:
    if work.case.door == "flash_mla":
        return flash.attend_to_latents(flash_mla, work)
    if work.case.door:
        return _through_aiter(work, *_split_off_fresh_keys(work))
    planned, options = plan_layers(work)
    return lambda layer: planned.run(layer.q, layer.k, layer.v, **options[layer.number])


def _causal_mask(work: Workload) -> rapt.Mask:
    blocks = [
        torch.ones(queries, keys, dtype=torch.bool, device=work.device).tril(keys - queries).flatten()
        for queries, keys in work.case.requests
    ]
    return rapt.Mask(torch.cat(blocks), work.indptr(map(len, blocks)), fresh_only=work.case.mask == "fresh")


def _split_off_fresh_keys(work: Workload) -> tuple[rapt.PageList, list[Tensor], list[Tensor]]:
    """Each request's last keys are copied out of the cache, and are listed as fresh ones."""
    counts = [count for new, total in work.case.requests for count in (total - new, new)]
    slots = work.page_ids.split_with_sizes(counts)
    cached_slots, fresh_slots = torch.cat(slots[::2]), torch.cat(slots[1::2])
    fresh_k = [layer.k[fresh_slots, 0].to(work.case.dtype) for layer in work.layers]
    if work.case.latent:
        fresh_v = [k[..., : work.case.v_dim] for k in fresh_k]
    else:
        fresh_v = [layer.v[fresh_slots, 0].to(work.case.dtype) for layer in work.layers]
    return rapt.PageList(work.indptr(counts[::2]), cached_slots), fresh_k, fresh_v


def _through_aiter(work: Workload, prefixes: rapt.PageList, fresh_k: list[Tensor], fresh_v: list[Tensor]) -> Call:
    case = work.case
    batch = (work.q_indptr, prefixes.indptr, prefixes.indices, None, case.causal, None, max(case.q_lens))

    def call(layer: Layer) -> Tensor:
        out = layer.q.new_empty(*layer.q.shape[:2], case.v_dim)
        common = (layer.q, fresh_k[layer.number], fresh_v[layer.number], out, layer.k, layer.v, *batch)
        if case.door == "v1":
            aiter.extend_attention_fwd(*common, sliding_window_size=case.window)
        else:
            aiter.extend_attention_fwd_v2(*common, None, 1.0, 1.0, case.window, work.sinks, None, -1, True, 0.0)
        return out

    return call
