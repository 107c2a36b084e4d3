from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

from torch import Tensor

from rapt._batch import Keys, Norm, Positions, Rotary, Rows

__version__: str

_Options = Mapping[str, object]
_Visibility = tuple[bool, int, int, int]

class Plan:
    def __init__(
        self,
        queries: Rows,
        keys: Keys,
        options: _Options,
        shape: tuple[object, ...],
        visibility: _Visibility,
        scratch: Tensor | None,
        max_sms: int | None,
        batch_invariant: bool,
    ) -> None: ...
    def update(self, queries: Rows, keys: Keys, options: _Options, visibility: tuple[int | None, ...]) -> None: ...
    def kept_tensors(self) -> tuple[Tensor | None, Tensor | None]:
        """The page ids and the mask's data, each None unless the plan reads them at every run."""
    def is_captured(self) -> bool: ...
    def run(self, q: Tensor, k: Tensor, v: Tensor | None, options: _Options) -> Any: ...
    def run_on(
        self, q: Tensor, k: Tensor, v: Tensor | None, options: _Options, page_ids: Tensor | None, mask: Tensor | None
    ) -> Any:
        """`run`, with stand-ins for the kept tensors. A graph keeps to a stand-in unless it has the planned address."""
    def describe(self, q: Tensor, k: Tensor, v: Tensor | None, options: _Options) -> str: ...

def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    queries: Rows | None,
    keys: Keys | None,
    options: _Options,
    visibility: _Visibility,
    scratch: Tensor | None,
    max_sms: int | None,
    batch_invariant: bool,
) -> Any: ...
def attend_to_latents(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    scale: float | None,
    causal: bool,
) -> tuple[Tensor, Tensor]: ...
def append(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor | Positions,
    k_scale: float | Tensor,
    v_scale: float | Tensor,
    kv_layout: str,
) -> None: ...
def append_packed(
    k: Tensor, k_tail: Tensor | None, k_cache: Tensor, slots: Tensor | Positions, kv_format: str
) -> None: ...
def rotate(out: Tensor, x: Tensor, norm: Norm | None, scale: float | Tensor, rotary: Rotary | None) -> None: ...
def rotate_and_append(*arguments: object) -> None: ...
def merge(
    partials: Sequence[tuple[Tensor, Tensor]],
    out: Tensor | None,
    lse: Tensor | None,
    lse_factor: float,
    rows: Tensor | None,
) -> tuple[Tensor, Tensor]: ...
def check() -> None: ...
def defer_faults(is_on: bool) -> None: ...
def take_fault() -> tuple[str, int, int | None, int | None] | None: ...
def load_tuning(path: str | PathLike[str]) -> str: ...

class Bucket:
    """The calls that share an entry of a tuning table. Equal ones have the same `str`."""

class Choice:
    """One way to run a call. Equal ones have the same `str`."""

class Survey:
    bucket: Bucket
    candidates: list[Choice]
    launch: str  # what ran, in the words of `Plan.describe`

def survey(call: Callable[[], object]) -> Survey:
    """Of the last attention that `call` runs."""

def apply_choice(bucket: Bucket, choice: Choice | None) -> None:
    """Like loading a table that has this entry alone, or none."""

def prepare_table(path: PathLike[str]) -> None:
    """Creates an empty table if there is none. Raises whatever `add_to_table` would."""

def add_to_table(
    path: PathLike[str], bucket: Bucket, choice: Choice | None, cases: list[tuple[str, float, float]]
) -> None:
    """`cases` are (name, microseconds by default, microseconds with the choice). No choice removes the entry."""

def cuda_kernels() -> list[str]:
    """The GPU kernels in this build; none if it was made without nvcc."""

def driver_problem() -> str:
    """Empty unless an NVIDIA driver is installed and is too old for this build."""

def cpu_description() -> str:
    """The vector instructions and thread count that the CPU back end uses here."""

def force_kernel(name: str | None) -> None:
    """For tests and measurements: the kernel, named as in a tuning table, serves every GPU call that it can."""
