"""The named suites. The CPU has small ones of its own."""

from dataclasses import replace

import torch

from rapt._cli.bench.case import Case, Picks
from rapt._cli.usage import UsageError

E4M3 = torch.float8_e4m3fn


def _decode(batch: int, keys: int, kv_heads: int, fp8: torch.dtype | None = None) -> Case:
    return Case(f"{'fp8' if fp8 else 'bf16'} {batch}x{keys}", batch * [(1, keys)], 32, kv_heads, page_size=16, fp8=fp8)


def _mixed(name: str, requests: list[tuple[int, int]], heads: int = 32) -> Case:
    return Case(name, requests, heads, 8, page_size=16)


def _prompts(label: str, batch: int, length: int, heads: int, kv_heads: int, page_size: int = 0) -> Case:
    return Case(f"{label} {batch}x{length}", batch * [(length, length)], heads, kv_heads, page_size=page_size)


def _dense(dim: int, causal: bool, length: int) -> Case:
    """The FlashAttention papers' shapes: 16384 tokens, with 2048 channels over all heads."""
    case = _prompts(f"d{dim} {'causal' if causal else 'full'}", 16384 // length, length, 2048 // dim, 2048 // dim)
    return replace(case, dim=dim, v_dim=dim, causal=causal)


def _extend(batch: int, cached: int, new: int, heads: int, dim: int, v_dim: int) -> Case:
    requests = batch * [(new, cached + new)]
    return Case(f"{batch}x{cached}+{new} d{dim}", requests, heads, 1, dim, v_dim, page_size=1, fresh=True, door="v1")


def _extend_v2(batch: int, cached: int, new: int) -> list[Case]:
    plain = replace(_extend(batch, cached, new, 16, 192, 128), door="v2")
    return [replace(plain, name=f"{plain.name} window128 sinks", kv_heads=2, window=128, sinks=True), plain]


def _mla(batch: int, keys: int, heads: int, queries: int = 1) -> Case:
    name, requests = f"{batch}x{keys} h{heads} q{queries}", batch * [(queries, keys)]
    return Case(name, requests, heads, 1, 576, 512, page_size=64, latent=True, door="flash_mla")


def _sparse_mla(batch: int, keys: int, heads: int, queries: int, packed: bool, picked: int = 2048) -> Case:
    dense = _mla(batch, keys, heads, queries)
    name = f"mla {'packed' if packed else 'bf16'} {dense.name}"
    return replace(dense, name=name, door=None, causal=False, picks=Picks(picked, packed=packed))


def _sparse_beside_dense(model: str, shape: Case, picks: Picks, batch: int, keys: int) -> list[Case]:
    """A decode over the picked keys, and one over as many that are all of their request's."""
    return [
        replace(
            shape, name=f"{model} {label} {batch}x{length}{note}", requests=batch * [(1, length)], fp8=fp8, picks=lists
        )
        for label, fp8 in [("bf16", None), ("fp8", E4M3)]
        for length, lists, note in [(keys, picks, ""), (picks.keys, None, " dense")]
    ]


_QWEN4 = Case("", [], 16, 2, 256, 256, page_size=16, causal=False)
_MINIMAX_M3 = Case("", [], 64, 4, page_size=128, causal=False)


def _steps(layer: Case) -> list[Case]:
    steps = {"1x8192": [(1, 8192)], "32x4096": 32 * [(1, 4096)], "chunk2048/8192": [(2048, 8192)]}
    return [replace(layer, name=f"{layer.name} {step}", requests=each, page_size=16) for step, each in steps.items()]


def _images(dim: int, batch: int, patches: int) -> Case:
    return replace(_prompts(f"vision d{dim}", batch, patches, 16, 16), dim=dim, v_dim=dim, causal=False)


_LAYERS = [
    Case("gpt-oss window", [], 64, 8, 64, 64, window=127),
    Case("gpt-oss", [], 64, 8, 64, 64),
    Case("gemma4 window", [], 32, 16, 256, 256, window=1023),
    Case("gemma4", [], 32, 4, 512, 512),
    Case("qwen3.5", [], 16, 2, 256, 256),
    Case("mimo", [], 64, 4, 192, 128),
    Case("phi3", [], 32, 32, 96, 96),
    Case("llama70b/8", [], 8, 1),
]


def _in_three_types(*shapes: Case) -> list[Case]:
    """Side by side: bf16, an FP8 cache under bf16 queries, and FP8 throughout."""
    return [
        replace(shape, name=f"{shape.name} {label}", dtype=dtype, fp8=fp8, door=None)
        for shape in shapes
        for label, dtype, fp8 in [("bf16", torch.bfloat16, None), ("kv8", torch.bfloat16, E4M3), ("qkv8", E4M3, None)]
    ]


_EXTEND_V1 = [
    _extend(2, 0, 512, 4, 48, 32),
    _extend(3, 0, 333, 5, 30, 17),
    _extend(3, 512, 333, 5, 17, 17),
    _extend(3, 110, 333, 5, 19, 19),
    *(_extend(8, 0, new, 16, 128, 128) for new in (1024, 16324)),
    _extend(2, 64, 32, 1, 192, 128),
    _extend(4, 64, 96, 16, 192, 128),
    *(_extend(1, *keys, 16, 576, 512) for keys in ((0, 7), (7, 4), (32, 4), (64, 3), (127, 4), (255, 15))),
    _extend(3, 452, 16, 16, 576, 512),
    *(_extend(4, *keys, 16, 576, 512) for keys in ((512, 14), (1024, 16), (2048, 13))),
]

_GPU = {
    "decode": [
        _decode(batch, keys, 4, fp8)
        for fp8 in (None, E4M3)
        for batch in (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
        for keys in (512, 1024, 2048, 4096, 8192, 16384)
    ],
    "mixed": [
        Case("122x600+8x10000q17", 122 * [(1, 600)] + 8 * [(17, 10000)], 28, 4, page_size=1),
        _mixed("128x4096+chunk512", 128 * [(1, 4096)] + [(512, 4096)]),
        _mixed("128x4096+chunk2048", 128 * [(1, 4096)] + [(2048, 8192)]),
        _mixed("63x512+1x65536", 63 * [(1, 512)] + [(1, 65536)]),
        _mixed("zipf128", [(1, 32768 // rank) for rank in range(1, 129)]),
        _mixed("verify32x4096q4", 32 * [(4, 4096)]),
        _mixed("verify4x8192q8", 4 * [(8, 8192)], heads=64),
    ],
    "prefill": [
        *(_dense(dim, causal, n) for dim in (64, 128, 256) for causal in (True, False) for n in (1024, 4096, 16384)),
        *(_prompts("gqa", 1, length, 32, 8) for length in (127, 999, 3579)),
        _prompts("gqa", 19, 127, 8, 4),
        _prompts("gqa", 99, 257, 8, 4),
        Case("gqa ragged24", [(37 + step % 1500,) * 2 for step in range(0, 24 * 211, 211)], 32, 8),
        replace(_prompts("d192/128", 4, 4096, 16, 16), dim=192),
        _prompts("page5", 99, 257, 8, 4, page_size=5),
        _prompts("page16", 4, 4096, 32, 8, page_size=16),
        _mixed("page16 chunk2048/32768", [(2048, 32768)]),
    ],
    "extend": [
        replace(_extend(4, 8192, 1024, 16, 192, 128), name="4x8192+1024 window128", kv_heads=2, window=128),
        _extend(4, 8192, 1024, 16, 192, 128),
        _extend(8, 0, 1024, 16, 128, 128),
        _extend(4, 64, 96, 16, 192, 128),
        _extend(2, 0, 512, 4, 48, 32),
        _extend(3, 512, 333, 5, 17, 17),
        _extend(1, 127, 4, 16, 576, 512),
        _extend(4, 2048, 13, 16, 576, 512),
    ],
    "extend-v1": _EXTEND_V1,
    "extend-v2": _extend_v2(4, 8192, 1024),
    "mla": [
        _mla(2, 256, 64),
        _mla(4, 1024, 64),
        _mla(8, 4096, 128),
        _mla(1, 32768, 128),
        _mla(128, 4096, 128),
        _mla(128, 4096, 128, queries=2),
        _mla(128, 4096, 64),
        _mla(1, 8192, 16),
        _mla(16, 4096, 16),
        _mla(128, 4096, 16),
        _mla(32, 4096, 16, queries=4),
    ],
    "models": [*(case for layer in _LAYERS for case in _steps(layer)), _images(72, 8, 1024), _images(80, 2, 4096)],
    "fp8": _in_three_types(
        *(_dense(dim, True, length) for dim, length in [(128, 1024), (128, 4096), (128, 16384), (256, 16384)]),
        _mixed("page16 chunk2048/32768", [(2048, 32768)]),
        _prompts("page16", 4, 4096, 32, 8, page_size=16),
        _mixed("verify32x4096q4", 32 * [(4, 4096)]),
        _mixed("128x4096+chunk512", 128 * [(1, 4096)] + [(512, 4096)]),
        *(_mla(*shape) for shape in [(1, 8192, 16), (128, 4096, 16), (128, 4096, 128)]),
    ),
    "sparse": [
        *(
            _sparse_mla(1, *shape, packed=False)
            for shape in [(32768, 128, 4096), (8192, 64, 4096), (32768, 16, 4096), (32768, 128, 256)]
        ),
        *(
            _sparse_mla(*shape, packed=True)
            for shape in [
                (1, 32768, 16, 1),
                (4, 16384, 8, 1),
                (32, 16384, 8, 1),
                (32, 16384, 16, 2),
                (8, 16384, 64, 1),
                (128, 8192, 128, 2),
            ]
        ),
        *_sparse_beside_dense("qwen4", _QWEN4, Picks(2048, 4), 32, 16384),
        *_sparse_beside_dense("minimax-m3", _MINIMAX_M3, Picks(2048, 128, per_kv_head=True), 32, 16384),
    ],
}

_CPU = {
    "decode": [_decode(1, 8192, 8), _decode(32, 2048, 8), _decode(8, 2048, 8, E4M3)],
    "mixed": [
        _mixed("16x1024+chunk128", 16 * [(1, 1024)] + [(128, 1024)]),
        _mixed("verify8x1024q4", 8 * [(4, 1024)]),
    ],
    "prefill": [replace(_prompts("fp32", 1, 2048, 32, 8), dtype=torch.float32), _prompts("bf16", 4, 512, 32, 8)],
    "extend": [_extend(2, 1024, 128, 16, 128, 128)],
    "extend-v1": [case for case in _EXTEND_V1 if sum(case.q_lens) <= 1024],
    "extend-v2": _extend_v2(2, 1024, 128),
    "mla": [_mla(4, 1024, 16)],
    "models": [_images(72, 1, 256)],
    "fp8": _in_three_types(_mixed("chunk128/1024", [(128, 1024)])),
    "sparse": [
        _sparse_mla(4, 4096, 16, 1, packed=True, picked=512),
        *_sparse_beside_dense("qwen4", _QWEN4, Picks(512, 4), 4, 4096),
    ],
}

SUITES = {"cuda": _GPU, "cpu": _CPU}  # by device type, then by name
NAMES = ", ".join(_GPU)


def select(device_type: str, names: list[str], text: str) -> list[tuple[str, Case]]:
    """(suite, case) for each case with `text` in its name, from these suites or else from all."""
    suites = SUITES[device_type]
    if unknown := [name for name in names if name not in suites]:
        raise UsageError(f"no suite is named {unknown[0]!r}; there are {NAMES}")
    cases = [(name, case) for name in dict.fromkeys(names or suites) for case in suites[name] if text in case.name]
    if not cases:
        raise UsageError(f"--filter: no case has {text!r} in its name")
    return cases
