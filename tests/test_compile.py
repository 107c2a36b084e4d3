"""Calls under torch.compile."""

import dataclasses
import math

import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.utils import counters

import doors
import rapt
from cases import E4M3, Problem, Result, is_poisoned, over, poisoned
from compat import extend_calls, flashinfer_calls
from compiling import (
    SAME_SHAPES,
    SMALL,
    attend_with,
    compiled,
    one_trace,
    recordings,
    run_in_new_process,
    run_plan,
)
from compiling import fresh_compiler as fresh_compiler
from manual import PAGES, examples
from rapt._compile import operators
from rapt.compat import flash_attn, flash_mla, flashinfer, sglang
from reference import assert_rows_close, assert_same_bits, attend, bits_of
from routes import Route
from traces import new_buffer, slices_of

# No size is 0 or 1, for which torch would trace anew.
GROWING = [SMALL.but(q_lengths=(3, 1, 2) * n, key_lengths=(37 * n, 5, 90) * n, seed=n) for n in (1, 2, 3)]


EVERY_OPTION = {
    "pages": SMALL.but(window_left=20, sinks=torch.float32, soft_cap=5.0, scale=0.2, first_keys=(3, 0, 0, 9)),
    "FP8": SMALL.but(kv_dtype=E4M3, kv_scales="head", key_form="table", layout="HND", v_place="combined"),
    "fresh keys": SMALL.but(fresh_lengths=(1, 3, 1, 2), mask="bits", kv_scales="float", key_form="gaps"),
    "latent": SMALL.but(kv_heads=1, dim=576, v_dim=512, tail_dim=64, v_place="in k", end_keys=(30, 99, 1, 64)),
    "positions": SMALL.but(q_form="uniform", q_lengths=(2,) * 4, rope=rapt.Rope(500.0), alibi_slopes=torch.float32),
}


@over(EVERY_OPTION)
def test_attention_takes_every_option(case):
    problem = Problem(case, "cpu")
    problem.verify(attend_with(compiled(rapt.attention), problem))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_given_results_are_written_where_they_lie(device, backend):
    problem = Problem(SMALL.but(views="strided", padding_rows=2, out_dtype=torch.float32), device)
    plan, result, trace = problem.plan(), problem.new_result(), new_buffer(device)
    compiled(plan.run, backend)(problem.q, problem.k, problem.v, **result._asdict(), trace=trace)
    problem.verify(result)
    assert slices_of(trace)


def test_a_new_output_has_the_type_asked_for():
    q, k, v = torch.randn(3, 16, 2, 64, dtype=torch.bfloat16)
    out = compiled(rapt.attention)(q, k, v, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_rows_close(out, attend(q, k, v)[0], q.dtype)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_results_have_no_unwritten_rows(backend):
    q, k, v = torch.zeros(64, 1, 8), torch.zeros(1, 1, 8), torch.full((1, 1, 8), 3.0)
    one, rows = rapt.Uniform(1, 1), torch.arange(64) == 0
    plan = rapt.Plan(one, one, num_q_heads=1, num_kv_heads=1, head_dim=8, dtype=q.dtype)

    def step():
        parts = [rapt.attention(q, k, v, one, one, return_lse=True), plan.run(q, k, v, return_lse=True)]
        return *parts, rapt.merge([(v.expand(64, 1, 8), q[..., 0])], rows=rows)

    for out, lse in compiled(step, backend)():
        assert out[:, 0].tolist() == [[3] * 8] + [[0] * 8] * 63
        assert lse[:, 0].tolist() == [0] + [-math.inf] * 63


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@one_trace()
def test_one_trace_serves_every_size(backend):
    function = compiled(rapt.attention, backend, dynamic=True)
    for case in GROWING:
        problem = Problem(case.but(kv_heads=7, group=3, page_size=23), "cpu")  # torch would tie equal sizes together
        problem.verify(attend_with(function, problem))


@pytest.mark.parametrize("dynamic", [None, True])
def test_each_call_gets_its_own_scale(dynamic):
    q, k, v = torch.randn(3, 9, 2, 64)
    function = compiled(lambda scale: rapt.attention(q, k, v, scale=scale), "inductor", dynamic=dynamic)
    for scale in (0.1, 0.2, 0.3):
        assert_rows_close(function(scale), attend(q, k, v, scale=scale)[0], q.dtype)


class Layer(torch.nn.Module):
    """Torch makes a constant of every int that it finds in a module."""

    def forward(self, q, k, v):
        return self.plan.run(q, k, v, return_lse=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@one_trace()
def test_one_trace_serves_every_plan_and_update(backend):
    layer = Layer()
    function, problems = compiled(layer, backend, dynamic=False), [Problem(case, "cpu") for case in SAME_SHAPES]
    for first, second in zip(problems, problems[::-1], strict=True):
        layer.plan = first.plan()
        first.verify(Result(*function(first.q, first.k, first.v)))
        second.update(layer.plan)
        second.verify(Result(*function(second.q, second.k, second.v)))


PLANNING = {"Plan": lambda problem, plan: problem.plan(), "update": lambda problem, plan: problem.update(plan) or plan}


@over(PLANNING, "make_plan")
def test_planning_breaks_the_graph_and_says_why(make_plan):
    problem, plan = Problem(GROWING[0], "cpu"), Problem(SMALL, "cpu").plan()

    def step():
        return run_plan(make_plan(problem, plan), problem.q, problem.k, problem.v)

    with pytest.raises(Unsupported, match="plan outside the compiled function"):
        compiled(step)()
    problem.verify(Result(*torch.compile(step, backend="aot_eager")()))


def test_bad_arguments_get_the_usual_errors():
    q = torch.zeros(4, 2, 8)
    with pytest.raises(ValueError, match=r"^kv_layout: expected 'NHD' or 'HND', got 'None'"):
        compiled(rapt.attention)(q, q, q, kv_layout="None")
    with pytest.raises(TypeError, match=r"^softcap: not an option"):
        compiled(rapt.attention)(q, q, q, softcap=1.0)


def append_and_attend(q, k, v, cache, slots, keys, out):
    rapt.append(k, v, cache[0], cache[1], slots)
    rapt.attention(q, cache[0], cache[1][..., :32], None, keys, out=out[2:])


def verify_layers(function, device, as_argument):
    """Each layer's cache and output are slices of larger tensors, which must not change anywhere else."""
    q, k, v = torch.randn(3, 9, 2, 64, device=device).to(E4M3).bfloat16()
    slots = torch.arange(32, 41, device=device)
    keys = rapt.BlockTable(torch.tensor([[2]], device=device), torch.tensor([9], device=device), 16)
    # With spare layers, since inductor's copy of a slice reads beyond it.
    caches = torch.randn(5, 2, 3, 16, 2, 64, device=device).to(E4M3)
    want, outs = caches.clone(), poisoned((3, 11, 2, 32), q.dtype, device)
    for layer in (1, 0, 2):
        function(q, k, v, as_argument(caches[layer]), slots, keys, outs[layer])
        assert_rows_close(outs[layer, 2:], attend(q, k, v[..., :32])[0], q.dtype)
        bits_of(want)[layer, :, 2, :9] = bits_of(torch.stack([k, v]).to(E4M3))
        assert_same_bits(caches, want)
    assert is_poisoned(outs[:, :2])
    return caches


@over({"one input": torch.Tensor.contiguous, "two inputs": torch.unbind}, "as_argument")
def test_inductor_writes_slices_in_place_and_copies_no_cache(device, as_argument, monkeypatch):
    storages = set()
    for name, caches in {"append": slice(2, 4), "attention": slice(1, 3)}.items():

        def spy(*arguments, call=operators._CALLS[name], caches=caches):
            storages.update(tensor.untyped_storage().data_ptr() for tensor in arguments[caches])
            call(*arguments)

        monkeypatch.setitem(operators._CALLS, name, spy)
    caches = verify_layers(compiled(append_and_attend, "inductor"), device, as_argument)
    assert storages == {caches.data_ptr()}


def test_a_slice_that_inductor_copies_keeps_its_other_keys():
    def on_bytes(q, k, v, cache, *more):
        append_and_attend(q, k, v, cache.view(E4M3), *more)

    verify_layers(compiled(on_bytes, "inductor"), "cpu", bits_of)


@pytest.mark.parametrize("backend, in_place", [("aot_eager", False), ("aot_eager", True), ("inductor", True)])
def test_halves_merge_into_the_whole(backend, in_place):
    problem = Problem(SMALL, "cpu")
    middle = problem.keys.lengths // 2

    def step(q, k, v, *batch):
        options = {"causal": True, "return_lse": True}
        parts = [rapt.attention(q, k, v, *batch, **options, **{bound: middle}) for bound in ("end_keys", "first_keys")]
        return rapt.merge(parts, out=parts[0][0], lse=parts[0][1]) if in_place else rapt.merge(parts)

    problem.verify(Result(*compiled(step, backend)(problem.q, problem.k, problem.v, problem.queries, problem.keys)))


@pytest.mark.parametrize("call", flashinfer_calls.CALLS, ids=flashinfer_calls.name_of)
def test_flashinfers_calls(call):
    problem = flashinfer_calls.draw(call, "cpu")
    if isinstance(call, flashinfer_calls.Single):
        result = dataclasses.replace(call, function=compiled(call.function))(problem)
    else:
        result = compiled(call.planned(problem).run)(*call.operands(problem))
    flashinfer_calls.verify(problem, result)


@pytest.mark.parametrize("method", ["run", "forward"])
@one_trace()
def test_one_trace_serves_every_plan_of_a_wrapper(method):
    call, layer = flashinfer_calls.paged, torch.nn.Module()
    layer.wrapper = call.new("cpu")
    function = compiled(lambda *operands: getattr(layer.wrapper, method)(*operands), dynamic=True)
    for case in GROWING:
        lengths = {"q_lengths": (7, *case.q_lengths), "key_lengths": (99, *case.key_lengths)}
        problem = flashinfer_calls.draw(call, "cpu", **lengths)
        call.plan(layer.wrapper, problem, logits_soft_cap=2.0)
        flashinfer_calls.verify(problem, function(*call.operands(problem)), soft_cap=2.0)


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("encoding", ["ALIBI", "ROPE_LLAMA"])
def test_flashinfers_encodings(encoding):
    call = flashinfer_calls.single_prefill
    problem, traced = flashinfer_calls.draw(call, "cpu"), compiled(call.function, dynamic=True)
    got = dataclasses.replace(call, function=traced)(problem, pos_encoding_mode=encoding)
    assert_same_bits(got, call(problem, pos_encoding_mode=encoding))


@over(extend_calls.DOORS, "door")
def test_extend_calls(door):
    problem = Problem(extend_calls.extend_case((3, 5), (20, 9), mask="bool", kv_dtype=E4M3, kv_scales="element"), "cpu")
    problem.verify(door._replace(function=compiled(door.function)).run(problem))


OTHER_DOORS = [
    (doors.MLA_WRAPPER, flashinfer.BatchMLAPagedAttentionWrapper, "run"),
    (doors.FLASH_MLA, flash_mla, "flash_mla_with_kvcache"),
    (doors.VARLEN, flash_mla, "flash_attn_varlen_func"),
    (doors.SGLANG_DECODE, sglang, "decode_attention_fwd"),
    (doors.FLASH_ATTN, flash_attn, "flash_attn_func"),
    (doors.FLASH_ATTN_VARLEN, flash_attn, "flash_attn_varlen_func"),
    (doors.FLASH_ATTN_CACHE, flash_attn, "flash_attn_with_kvcache"),
    (doors.FLASH_ATTN_MLA, flash_attn, "flash_attn_with_kvcache"),
]


@pytest.mark.parametrize("door, owner, name", OTHER_DOORS, ids=[door.name for door, _, _ in OTHER_DOORS])
def test_other_doors(door, owner, name, monkeypatch):
    route = Route(door, "cpu", is_mla=door in (doors.MLA_WRAPPER, doors.FLASH_MLA, doors.FLASH_ATTN_MLA))
    cases = (SMALL.but(q_lengths=(2, 2), key_lengths=(40, 1)), SMALL.but(q_lengths=(1, 1), key_lengths=(40, 40)))
    problem = route.draw(next(case for case in cases if route.fit(case)))
    monkeypatch.setattr(owner, name, compiled(getattr(owner, name), dynamic=True))
    problem.verify(route.call(problem))
    assert counters["stats"]["unique_graphs"] == 1


def test_flash_attention_appends_to_its_cache():
    q, k, v = torch.randn(3, 2, 9, 2, 64)
    k_cache, v_cache = (torch.cat([side[:, :6], poisoned((2, 5, 2, 64), q.dtype, "cpu")], dim=1) for side in (k, v))
    function = compiled(flash_attn.flash_attn_with_kvcache)
    out = function(q[:, 6:], k_cache, v_cache, k[:, 6:], v[:, 6:], cache_seqlens=6, causal=True)
    assert torch.equal(k_cache[:, :9], k) and torch.equal(v_cache[:, :9], v)
    for request in range(2):
        assert_rows_close(out[request], attend(q[request, 6:], k[request], v[request], causal=True)[0], q.dtype)


def test_the_manuals_example(device):
    names = {"__name__": "__main__"}
    with torch.device(device):
        exec(examples(PAGES["compile.md"])[0].code, names)
    for request in range(2):
        q, k, v = (names[name][:, request] for name in "qkv")
        assert_rows_close(names["out"][request : request + 1], attend(q[-1:], k, v)[0], q.dtype)
    if device == "cuda":
        assert recordings() == 1


def test_only_a_trace_imports_the_compiler():
    run_in_new_process(
        """
import sys, torch, rapt
from rapt.compat import aiter, flash_attn, flash_mla, flashinfer, sglang
q, rows = torch.randn(4, 2, 8), rapt.Uniform(1, 4)
plan = rapt.Plan(rows, rows, num_q_heads=2, num_kv_heads=2, head_dim=8, dtype=q.dtype)
eager = plan.run(q, q, q)
assert "torch._dynamo" not in sys.modules
with torch.inference_mode():
    assert torch.equal(torch.compile(plan.run, backend="eager", fullgraph=True)(q, q, q), eager)
"""
    )
