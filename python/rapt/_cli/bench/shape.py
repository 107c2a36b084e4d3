"""The flags that describe one case."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

import torch

from rapt._cli.bench.case import Case
from rapt._cli.usage import UsageError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "e4m3": torch.float8_e4m3fn}
_FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_MLA_DIMS = (576, 512)
_DEFAULTS = {
    "batch": [1],
    "q_len": [1],
    "kv_len": None,
    "heads": (32, 8),
    "dim": (128, 128),
    "page_size": 16,
    "dtype": "bf16",
    "kv_dtype": None,
    "non_causal": False,
}


def add_arguments(parser: ArgumentParser) -> None:
    flags = parser.add_argument_group(
        "one shape, in place of suites",
        "Lists make a mixed batch: --batch 128,1 --q-len 1,512 --kv-len 4096 is 128 decodes and a chunk of a prompt.",
    )
    flags.add_argument("--batch", type=_list, metavar="N,...", help="requests (default 1)")
    flags.add_argument("--q-len", type=_list, metavar="N,...", help="queries per request (default 1)")
    flags.add_argument("--kv-len", type=_list, metavar="N,...", help="keys per request, the queries' own included")
    flags.add_argument("--heads", type=_pair, metavar="Q[/KV]", help="default 32/8")
    flags.add_argument("--dim", type=_pair, metavar="QK[/V]", help="default 128; 576/512 is MLA, with V a view of K")
    flags.add_argument("--page-size", type=_count, metavar="N", help="default 16; 0 for ragged keys")
    flags.add_argument("--dtype", choices=_DTYPES, help="default bf16")
    flags.add_argument("--kv-dtype", choices=_FP8_DTYPES, help="an FP8 cache")
    flags.add_argument("--non-causal", action="store_true", default=None, help="every query sees every key")


def parse(args: Namespace) -> Case | None:
    """The case, if any of its flags was given."""
    given = {flag: value for flag in _DEFAULTS if (value := getattr(args, flag)) is not None}
    if not given:
        return None
    shape = Namespace(**_DEFAULTS | given)
    (heads, kv_heads), (dim, v_dim) = shape.heads, shape.dim
    if shape.kv_len is None:
        raise UsageError("a shape needs --kv-len")
    groups = _request_groups(shape.batch, shape.q_len, shape.kv_len)
    for _, queries, keys in groups:
        if queries > keys and not shape.non_causal:
            raise UsageError(f"--q-len {queries} exceeds --kv-len {keys}, which counts the queries' own keys")
    if heads % kv_heads:
        raise UsageError(f"--heads: {heads} query heads cannot be shared out over {kv_heads} KV heads")
    lengths = " + ".join(f"{count}x{keys} q{queries}" for count, queries, keys in groups)
    return Case(
        f"{shape.kv_dtype or shape.dtype} {lengths} h{heads}/{kv_heads} d{dim}",
        [(queries, keys) for count, queries, keys in groups for _ in range(count)],
        heads,
        kv_heads,
        dim,
        v_dim,
        page_size=shape.page_size,
        dtype=_DTYPES[shape.dtype],
        fp8=_FP8_DTYPES.get(shape.kv_dtype),
        causal=not shape.non_causal,
        latent=shape.dim == _MLA_DIMS,
    )


def _request_groups(*lists: list[int]) -> list[tuple[int, ...]]:
    """A single value stands for all groups."""
    size = max(map(len, lists))
    if any(len(values) not in (1, size) for values in lists):
        raise UsageError(f"--batch, --q-len and --kv-len must each have 1 value or {size}")
    return list(zip(*(values * (size // len(values)) for values in lists), strict=True))


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"expected a whole number of at least {least}, got {text!r}")
    return int(text)


def positive(text: str) -> int:
    return _count(text, least=1)


def _list(text: str) -> list[int]:
    return [positive(value) for value in text.split(",")]


def _pair(text: str) -> tuple[int, int]:
    first, slash, second = text.partition("/")
    return positive(first), positive(second if slash else first)
