"""The other libraries that `rapt bench` times."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import Any

from rapt._cli.bench.peers import flash, flashinfer, sdpa
from rapt._cli.bench.workload import Call, Workload
from rapt._cli.doors import DOORS

Setting = Callable[[Any, Workload], Call | None]  # plans with the imported module; None if it cannot serve the case


@dataclass(frozen=True)
class Peer:
    name: str
    module: str
    settings: list[Setting]  # the fastest counts, among all the builds that share the name
    takes_fp8_queries: bool = False
    is_sparse: bool = False

    def prepare(self, setting: Setting, work: Workload) -> Call | None:
        if (work.case.has_fp8_queries and not self.takes_fp8_queries) or bool(work.lists) != self.is_sparse:
            return None
        module = import_module(self.module)
        if module.__name__ != self.module:
            raise ImportError(f"{self.module} is Rapt itself under `rapt run`")
        return setting(module, work)


def _is_installed(library: str) -> bool:
    """Under `rapt run` the name leads to a door: by its origin before the first import, by its name after."""
    spec = find_spec(library)
    return spec is not None and DOORS[library] not in (spec.origin, spec.name)


def _all_peers(device_type: str) -> Iterator[Peer]:
    if device_type == "cpu":
        choices = product([False, True], repeat=2)
        yield Peer("torch", "torch", [partial(sdpa.gathered, fold=fold, batch=batch) for fold, batch in choices])
        return
    prefills = [partial(flashinfer.prefill, backend=backend) for backend in ("fa2", "fa3")]
    yield Peer("flashinfer", "flashinfer", [flashinfer.decode, *prefills, flashinfer.mla])
    yield Peer("xqa", "flashinfer", [flashinfer.xqa])
    yield Peer("batch_attention", "flashinfer", [flashinfer.batch_attention])
    if _is_installed("flash_attn_interface"):
        paged = [partial(flash.fa3_paged, splits=splits) for splits in (0, 1)]
        yield Peer("fa3", "flash_attn_interface", [flash.fa3_ragged, *paged], takes_fp8_queries=True)
    # A build without paging, which may be the faster one.
    yield Peer("fa3", "fa3_fwd_interface", [flash.fa3_ragged], takes_fp8_queries=True)
    yield Peer("flashmla", "flash_mla", [flash.flash_mla])
    yield Peer("flashmla", "flash_mla", [flash.sparse_flash_mla], is_sparse=True)
    yield Peer("cudnn", "torch", [sdpa.cudnn])


def installed_peers(device_type: str) -> list[Peer]:
    return [peer for peer in _all_peers(device_type) if find_spec(peer.module)]
