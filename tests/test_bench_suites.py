import pytest
import torch

from rapt._cli.bench.case import Case
from rapt._cli.bench.suites import SUITES
from rapt._cli.bench.workload import Workload


def find(device, suite, name):
    (case,) = [case for case in SUITES[device][suite] if case.name == name]
    return case


def test_the_gpu_suites_have_271_distinct_cases():
    counts = {suite: len({case.name for case in cases}) for suite, cases in SUITES["cuda"].items()}
    assert (counts.pop("fp8"), counts.pop("sparse"), counts.pop("models")) == (33, 18, 26)
    assert counts == {"decode": 120, "mixed": 7, "prefill": 28, "extend": 8, "extend-v1": 18, "extend-v2": 2, "mla": 11}


@pytest.mark.parametrize(
    ("suite", "name", "bytes_moved", "flops"),
    [
        ("decode", "fp8 512x16384", 8598323200, 137438953472),
        ("mixed", "122x600+8x10000q17", 317452288, 20530757632),
        ("prefill", "d64 full 16x1024", 268435456, 137438953472),
        ("prefill", "gqa ragged24", 381419520, 159012847616),
        ("extend", "4x8192+1024 window128", 47841280, 5410652160),
        ("extend", "1x127+4 d576", 424320, 18034688),
        ("fp8", "d128 causal 16x1024 qkv8", 167772160, 68786585600),
        ("mla", "32x4096 h16 q4", 155451392, 18246926336),
        ("sparse", "mla packed 32x16384 h16 q2", 88211456, 4563402752),
        ("sparse", "mla bf16 1x8192 h64 q4096", 579862528, 1168231104512),
    ],
)
def test_bytes_and_flops(suite, name, bytes_moved, flops):
    case = find("cuda", suite, name)
    assert (case.bytes, case.flops) == (bytes_moved, flops)


@pytest.mark.parametrize("device", SUITES)
def test_extend_and_mla_are_timed_through_the_doors_that_engines_call(device):
    doors = {suite: {case.door for case in SUITES[device][suite]} for suite in ("extend", "mla")}
    assert doors == {"extend": {"v1"}, "mla": {"flash_mla"}}


def test_the_cpu_suites_hold_the_headline_cases():
    decode, prefill = "bf16 32x2048", "fp32 1x2048"
    assert find("cpu", "decode", decode) == Case(decode, 32 * [(1, 2048)], 32, 8, 128, 128, 16, torch.bfloat16)
    assert find("cpu", "prefill", prefill) == Case(prefill, [(2048, 2048)], 32, 8, dtype=torch.float32, causal=True)


def test_inputs_are_shuffled_and_copied_until_no_cache_holds_them(monkeypatch):
    case = Case("", 2 * [(1, 100)], 2, 1, 8, 8, page_size=4)
    monkeypatch.setattr("rapt._cli.bench.workload._COLD_BYTES", 2.5 * case.bytes)
    work = Workload(case, torch.device("cpu"))
    assert len({layer.k.data_ptr() for layer in work.layers}) == 3
    assert sorted(work.page_ids.tolist()) == list(range(50)) != work.page_ids.tolist()
