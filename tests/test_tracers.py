"""Calls under torch's other tracers, fake tensors and transforms: the result is right, or an error says why not."""

import io

import pytest
import torch
from functorch.compile import aot_function, nop
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import rapt
from cases import over
from compiling import compiled
from compiling import fresh_compiler as fresh_compiler
from rapt.compat import flash_attn, flashinfer
from tracers import EXPORTS, TRACERS, exported, operands, verify

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")

ROWS = rapt.Uniform(1, 2)
SHAPE = {"num_q_heads": 1, "num_kv_heads": 1, "head_dim": 8, "dtype": torch.float32}
PLAN = rapt.Plan(ROWS, ROWS, **SHAPE)


def into_a_slice(k, v):
    out = v.new_zeros(3, 1, 8)
    rapt.attention(k, k, v, out=out[1:])
    return out[1:]


def through_a_cache(k, v):
    cache = v.new_zeros(1, 2, 2, 1, 8)
    rapt.append(k, v, *cache.unbind(1), torch.arange(2))
    return cache[0, 1].mean(0).expand(2, 1, 8)


def with_kvcache(k, v):
    caches = v.new_zeros(2, 1, 2, 1, 8)
    return flash_attn.flash_attn_with_kvcache(k[None], *caches, k[None], v[None], cache_seqlens=0)[0]


# For keys of zero, each gives both rows the mean of the values.
CALLS = {
    "attention": lambda k, v: rapt.attention(k, k, v, scale=0.5, kv_layout="NHD"),
    "sizes": lambda k, v: rapt.attention(k, k, v, rapt.Uniform(1, k.shape[0]), rapt.Uniform(1, v.shape[0])),
    "twice": lambda k, v: rapt.attention(k, k, v * 2) - rapt.attention(k, k, v),
    "out": into_a_slice,
    "append": through_a_cache,
    "merge": lambda k, v: rapt.merge([(v, k[..., 0]), (v.flip(0), k[..., 0])])[0],
    "FlashInfer": lambda k, v: flashinfer.single_prefill_with_kv_cache(k, k, v),
    "FlashAttention": lambda k, v: flash_attn.flash_attn_func(k[None], k[None], v[None])[0],
    "FlashAttention's cache": with_kvcache,
}


def run_plan(k, v):
    return PLAN.run(k, k, v)


@over(TRACERS | EXPORTS, "trace")
@over(CALLS, "function")
def test_a_graph_makes_the_call(trace, function):
    verify(trace, function)


@over(TRACERS, "trace")
def test_a_graph_keeps_an_append_that_nothing_reads(trace):
    def append(v, cache):
        rapt.append(v, v, cache, None, torch.arange(2))
        return v + 1

    cache = torch.zeros(1, 2, 2, 1, 8)
    graph = trace(append, operands(0, 0)[1], cache)
    for value in (1, 2, 3):
        graph(operands(value, value)[1], cache)
        assert (cache == value).all()


@over(TRACERS, "trace")
def test_a_graph_runs_its_plan(trace):
    verify(trace, run_plan)


@pytest.mark.parametrize("name", ["make_fx", "jit"])
def test_a_graph_follows_its_plan_and_says_when_it_is_gone(name):
    (k, v), table, lengths = operands(3, 5), torch.tensor([[0]]), torch.tensor([1])
    plans = [rapt.Plan(ROWS, rapt.BlockTable(table, lengths, 1), **SHAPE)]
    graph = TRACERS[name](lambda k, v: plans[0].run(k, k, v), k, v)
    plans[0].update(ROWS, rapt.BlockTable(table + 1, lengths, 1))
    assert (graph(k, v) == 5).all()
    plans.clear()
    with pytest.raises(RuntimeError, match="no longer exists"):
        graph(k, v)


def test_a_saved_program_makes_the_call():
    def saved_and_loaded(function, *examples):
        file = io.BytesIO()
        torch.export.save(exported(function, *examples, strict=False), file)
        return torch.export.load(io.BytesIO(file.getvalue())).module()

    verify(saved_and_loaded, CALLS["attention"])


def test_a_compiled_graph_writes_the_layer_that_it_is_given():
    cache, slots = torch.zeros(3, 1, 2, 2, 1, 8), torch.arange(2)
    graph = make_fx(lambda k, v, *caches: rapt.append(k, v, *caches, slots))(*operands(0, 0), *cache[0].unbind(1))
    function = compiled(graph)
    for layer in range(3):
        function(*operands(layer + 1, layer + 1), *cache[layer].unbind(1))
    assert cache[:, 0, 1].mean(dim=(1, 2, 3)).tolist() == [1, 2, 3]


@over(EXPORTS, "trace")
def test_a_plan_cannot_be_exported(trace):
    with pytest.raises(RuntimeError, match="cannot be exported"):
        trace(run_plan, *operands(0, 2))


def test_a_graph_that_could_put_off_a_write_to_the_page_ids_is_refused():
    plan = rapt.Plan(ROWS, rapt.BlockTable(torch.tensor([[0]]), torch.tensor([1]), 1), **SHAPE)
    with pytest.raises(RuntimeError, match="reads the plan's page ids"):
        aot_function(lambda k, v: plan.run(k, k, v), nop)(*operands(0, 2))


@over(TRACERS, "trace")
@over({"Plan": lambda: rapt.Plan(ROWS, ROWS, **SHAPE), "update": lambda: PLAN.update(ROWS, ROWS)}, "plan")
def test_planning_in_a_trace_is_refused(trace, plan):
    with pytest.raises(RuntimeError, match="plan outside"):
        verify(trace, lambda k, v: (plan(), run_plan(k, v))[1])


@over(CALLS | {"run": run_plan}, "function")
def test_fake_tensors_get_a_fake_result(function):
    with FakeTensorMode() as mode:
        out = function(torch.empty(2, 1, 8), torch.empty(2, 1, 8))
    assert out.fake_mode is mode and out.shape == (2, 1, 8)


def test_the_meta_device_is_refused():
    with pytest.raises(ValueError, match="expected device cpu or cuda"):
        CALLS["attention"](*(tensor.to("meta") for tensor in operands(0, 2)))


def test_a_mode_that_does_not_trace_changes_nothing():
    k, v = operands(2, 4)
    with FlopCounterMode(display=False):
        assert (rapt.Plan(ROWS, ROWS, **SHAPE).run(k, k, v) == 3).all()


TRANSFORMS = {
    "vmap": lambda function, v: torch.func.vmap(function)(v[None]),
    "grad": lambda function, v: torch.func.grad(lambda v: (v + function(v)).sum())(v),
    "jvp": lambda function, v: torch.func.jvp(function, (v,), (v,)),
    "functionalize": lambda function, v: torch.func.functionalize(function)(v),
}


@over(TRANSFORMS, "transform")
@pytest.mark.parametrize("name", ["attention", "append", "merge"])
def test_transforms_are_refused(transform, name):
    k, v = operands(0, 2)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(lambda v: CALLS[name](k, v), v)


@pytest.mark.parametrize("name", ["vmap", "grad", "jvp"])
def test_compiled_transforms_are_refused(name):
    k, v = operands(0, 2)
    with pytest.raises(Exception, match=r"no rules for the transforms of torch\.func"):
        compiled(lambda v: TRANSFORMS[name](lambda v: rapt.attention(k, k, v), v))(v)
