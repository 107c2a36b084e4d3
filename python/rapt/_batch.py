"""Which rows and keys belong to which request.

Index tensors are int32 or int64. For a GPU call each may be on that GPU, where it is read without synchronising, or on
the CPU, where it is checked and copied.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class Ragged:
    """Request b has the rows from `indptr[b]` to `indptr[b + 1]`, or only the first `lengths[b]` of them."""

    indptr: Tensor
    lengths: Tensor | None = None


@dataclass(slots=True)
class Uniform:
    """Every request has `length` rows, back to back."""

    requests: int
    length: int


@dataclass(slots=True)
class PageList:
    """Request b owns the pages `indices[indptr[b] : indptr[b + 1]]`.

    It has `lengths[b]` keys, or `last_page_lengths[b]` in its last page. Without either, its pages are full.
    """

    indptr: Tensor
    indices: Tensor
    lengths: Tensor | None = None
    page_size: int = 1
    last_page_lengths: Tensor | None = None


@dataclass(slots=True)
class BlockTable:
    """Request b has `lengths[b]` keys in the leading pages of `table[b]`, or of `table[rows[b]]`.

    Later entries are never read.
    """

    table: Tensor
    lengths: Tensor
    page_size: int
    rows: Tensor | None = None


@dataclass(slots=True)
class Pool:
    """For `KeyLists` whose entries are slots of the whole cache, page * page size + slot. Those have no positions."""


@dataclass(slots=True)
class KeyLists:
    """The keys that each query attends to, by their numbers in its request, or with `Pool` by their slots.

    `indices` is [rows, entries] or [rows, KV heads, entries], on the call's device. -1 is none, and so is any entry
    from `lengths[row]` on. Entry e stands for `block_size` keys from `e * block_size` on, as far as there are any. One
    that is out of range is a fault, or with `skip_invalid` none. A key that is listed twice counts twice.
    """

    indices: Tensor
    lengths: Tensor | None = None
    block_size: int = 1
    skip_invalid: bool = False


@dataclass(slots=True)
class Mask:
    """A row-major [queries, keys] block per request, shared by all heads. It replaces `causal`, but not the window.

    `data` is 1-D bool or uint8, and a set entry is visible. Block b starts at byte `offsets[b]`, which a single request
    may leave out. `packed` data has eight entries to a byte, lowest bit first. Each row starts with `column_offsets[b]`
    unused columns. With `fresh_only`, cached keys are visible whatever their columns hold.
    """

    data: Tensor
    offsets: Tensor | None = None
    packed: bool = False
    column_offsets: Tensor | None = None
    fresh_only: bool = False


@dataclass(slots=True)
class Spans:
    """Stretches of a request whose tokens see each other both ways, such as an image or a prefix.

    `bounds` is [spans, 2]: the first position, and the one after the last. Request b has those from `indptr[b]` to
    `indptr[b + 1]`, which a single request may leave out. They ascend and do not overlap. A query at p sees the keys of
    its span on top of its others, but unless `window_left` is negative, none before `p - window_left`.
    """

    bounds: Tensor
    indptr: Tensor | None = None
    window_left: int = -1


@dataclass(slots=True)
class Rope:
    """Rotates channel t with channel t + dim / 2, in Q and K, by `position * theta ** (-2 * t / dim) / scale`."""

    theta: float = 1e4
    scale: float = 1.0


@dataclass(slots=True)
class Rotary:
    """A rotary embedding by a table: `cos` and `sin` are [positions, pairs], and row t takes their row `positions[t]`.

    From `first_channel` on, a pair is two channels that are `pairs` apart, or if `interleaved`, two neighbours. Such an
    (a, b) becomes (a cos - b sin, b cos + a sin). Other channels stay as they are.
    """

    cos: Tensor
    sin: Tensor
    positions: Tensor
    interleaved: bool = False
    first_channel: int = 0


@dataclass(slots=True)
class Norm:
    """An RMS norm: a head is divided by sqrt(mean square + `epsilon`), and multiplied by any `weight`, of [dim]."""

    weight: Tensor | None = None
    epsilon: float = 1e-6


@dataclass(slots=True)
class Positions:
    """Row t becomes key `positions[t]` of request `requests[t]`, whose pages are as in `PageList`. -1 skips the row."""

    requests: Tensor
    positions: Tensor
    indptr: Tensor
    indices: Tensor


@dataclass(slots=True)
class Append:
    """New rows that attention stores in its cache before it reads that, with the results of `rotate_and_append`.

    The batch's lengths count these keys too, and Q stays as it is. Where V is a part of K, `v` is None, and `k_tail`
    may hold the channels that follow those of `k`. `rotary` numbers channels on through a tail, and the norms leave
    tails out.
    """

    k: Tensor
    v: Tensor | None
    slots: Tensor | Positions
    rotary: Rotary | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    k_tail: Tensor | None = None


Rows = Tensor | Ragged | Uniform  # a tensor is an indptr
Keys = PageList | BlockTable | Ragged | Uniform | Pool
