"""Each door's own way of asking for batch invariance turns it on, and its way of not asking leaves it off."""

import torch

import doors
from cases import Case
from routes import DOORS, along

CASE = Case(q_lengths=(1, 1), key_lengths=(9001, 9001), causal=True, scale=0.07, padding_rows=0)
FLASHINFER = {
    "on": [{"fixed_split_size": 64}, {"fixed_split_size": -1, "disable_split_kv": True}],
    "off": [{"fixed_split_size": -1}, {"fixed_split_size": 0}],
}
FLASH_ATTENTION = {"on": [{"num_splits": 1}], "off": [{"num_splits": 0}, {"num_splits": 32}]}
WAYS = {
    **dict.fromkeys([doors.DECODE, doors.PAGED, doors.RAGGED], FLASHINFER),
    **dict.fromkeys([doors.FLASH_ATTN, doors.FLASH_ATTN_VARLEN, doors.FLASH_ATTN_CACHE], FLASH_ATTENTION),
    doors.FLASH_ATTN_MLA: FLASH_ATTENTION,
    doors.FLASH_MLA: {
        "on": [{"schedule": torch.zeros(1, 8, dtype=torch.int32)}, {"enable_batch_invariant": True}],
        "off": [{"schedule": torch.zeros(132, 8, dtype=torch.int32)}],
    },
    doors.SGLANG_DECODE: {"on": [{"stop_at_request_splits": True}], "off": [{"stop_at_request_splits": False}]},
}


def have_same_bits(a, b):
    return torch.equal(a.out, b.out) and (a.lse is None or torch.equal(a.lse, b.lse))


@along(route for route in DOORS if route.door in WAYS)
def test_on_and_off(route, monkeypatch):
    """16 bits of output would hide the order of the CPU's sums."""
    problem = route.draw(CASE.but(dtype=torch.float32 if route.device == "cpu" else torch.bfloat16))
    monkeypatch.setenv("RAPT_BATCH_INVARIANT", "1")
    want = {"on": route.call(problem)}
    monkeypatch.delenv("RAPT_BATCH_INVARIANT")
    want["off"] = route.call(problem)
    assert not have_same_bits(want["on"], want["off"])
    for state, ways in WAYS[route.door].items():
        for options in ways:
            result = route.open()(problem, **options)
            problem.verify(result)
            assert have_same_bits(result, want[state]), options
