"""A backward through Rapt raises. Inference without `torch.no_grad` works, and holds on to no earlier step."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # `torch.jit.trace` in the releases that have it

import rapt
from cases import over
from compiling import compiled
from compiling import fresh_compiler as fresh_compiler
from rapt._compile import operators
from rapt.compat import flash_mla, flashinfer

ONE = rapt.Uniform(1, 1)
PLAN = rapt.Plan(ONE, ONE, num_q_heads=1, num_kv_heads=1, head_dim=8, dtype=torch.float32)
ZERO = torch.zeros(1, 1, 8)
SLOT = torch.tensor([0])


def refused():
    return pytest.raises(NotImplementedError, match="Rapt has no backward pass")


def given_out(x, memory):
    rapt.attention(ZERO, ZERO, x, out=memory[0, 1, :1])
    return memory[0, 1, :1] * 1


def cached(x, memory):
    rapt.append(ZERO, x, *memory.unbind(1), SLOT)
    return rapt.attention(ZERO, memory[0, 0], memory[0, 1], ONE, ONE)


def cache_read_by_torch(x, memory):
    rapt.append(ZERO, x, *memory.unbind(1), SLOT)
    return memory.sum(dim=(0, 1, 2))[None]


def out_on_q(x, memory):
    q, k, v = torch.stack([x, x, x]).unbind()
    rapt.attention(q, k, v, out=q)
    return q + (k - v)


# Each returns the value of x, which is one row, and may write a cache of zeros.
CALLS = {
    "attention": lambda x, memory: rapt.attention(x, x, x),
    "run": lambda x, memory: PLAN.run(x, x, x),
    "merge": lambda x, memory: rapt.merge([(x, ZERO[..., 0])])[0],
    "lse": lambda x, memory: rapt.attention(x, ZERO + 1, ZERO, scale=1 / 8, return_lse=True)[1].expand(1, 1, 8) * 1,
    "out": given_out,
    "out on q": out_on_q,
    "rotate": lambda x, memory: rapt.rotate(x, None),
    "rotate and append": lambda x, memory: rapt.rotate_and_append(x, ZERO, ZERO, memory, None, SLOT, None),
    "append": cached,
    "append, read by torch": cache_read_by_torch,
    "FlashInfer": lambda x, memory: flashinfer.single_prefill_with_kv_cache(x, x, x),
    "FlashMLA": lambda x, memory: flash_mla.flash_mla_with_kvcache(x[None], x[None], SLOT[None], SLOT + 1, 8, None)[0][
        0
    ],
}


def new_cache(*layers):
    return torch.zeros(*layers, 1, 2, 4, 1, 8)


def verify_refusal(function):
    leaf = torch.ones(1, 1, 8, requires_grad=True)
    x = leaf * 3
    y = function(x, new_cache())
    assert y.flatten().tolist() == [6] * 8
    for target in (x, leaf):
        with refused():
            torch.autograd.grad(y.sum(), target, retain_graph=True)
    with refused():
        y.sum().backward()


def with_residual(call):
    return lambda x, memory: x + call(x, memory)


@over(CALLS, "call")
def test_a_backward_raises(call):
    verify_refusal(with_residual(call))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@over(CALLS, "call")
def test_a_compiled_backward_raises(call, backend):
    verify_refusal(compiled(with_residual(call), backend))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["attention", "append"])
def test_inductors_backward_raises(name, dynamic):
    verify_refusal(compiled(with_residual(CALLS[name]), "inductor", dynamic=dynamic))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@over({"make_fx": lambda function, inputs: make_fx(function)(*inputs), "jit": jit_trace}, "trace")
@pytest.mark.parametrize("name", ["attention", "out", "append"])
def test_a_backward_through_a_graph_traced_without_gradients_raises(trace, name):
    verify_refusal(trace(with_residual(CALLS[name]), (ZERO + 1, new_cache())))


WAYS = {"eager": lambda function: function, "compiled": compiled}


@over(WAYS, "way")
def test_a_backward_through_what_an_earlier_call_wrote_raises(way):
    first, second = (torch.ones(1, 1, 8, requires_grad=True) for _ in range(2))
    cache, append = new_cache(), way(rapt.append)
    for slot, v in enumerate([first, second, second]):
        append(ZERO, v * 2, *cache.unbind(1), SLOT + slot)
    assert cache.sum() == 48
    for v in (first, second):
        with refused():
            torch.autograd.grad(v.sum() + cache.sum(), v)


@over(WAYS, "way")
def test_gradients_that_pass_by_are_right(way):
    def step(x):
        with torch.no_grad():
            constant = rapt.attention(x, x, x)
        return x * constant + rapt.attention(x, x, x).detach(), rapt.attention(x, x, x)

    x = torch.full((1, 1, 8), 3.0, requires_grad=True)
    way(step)(x)[0].sum().backward()
    assert x.grad.flatten().tolist() == [3] * 8


WRITES = {
    "attention": lambda memory: rapt.attention(ZERO, ZERO, ZERO + 1, out=memory[0, 0, :1]),
    "run": lambda memory: PLAN.run(ZERO, ZERO, ZERO, lse=memory[0, 0, :1, :, 0]),
    "merge": lambda memory: rapt.merge([(ZERO + 1, ZERO[..., 0])], out=memory[0, 0, :1]),
    "append": lambda memory: rapt.append(ZERO, ZERO + 1, memory, None, SLOT),
}


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "inductor"])
@over(WRITES, "write")
def test_a_write_to_a_saved_tensor_is_noticed(write, backend):
    memory = new_cache()
    loss = (torch.ones((), requires_grad=True) * memory).sum()
    (compiled(write, backend) if backend else write)(memory)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def kept_views(cache):
    views = [layer.unbind(1) for layer in cache]
    return lambda: views


def views_made_without_gradients(cache):
    with torch.no_grad():
        views = [(cache[layer, :, 0], cache[layer, :, 1]) for layer in range(len(cache))]
    return lambda: views


LAYERS = {
    "kept views": kept_views,
    "views from no_grad": views_made_without_gradients,
    "indexed": lambda cache: lambda: (cache[layer].unbind(1) for layer in range(len(cache))),
    "iterated": lambda cache: lambda: ((layer[:, 0], layer[:, 1]) for layer in cache),
}


def graph_size(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return len(seen)


@over(WAYS, "way")
@over(LAYERS, "layers_of")
def test_inference_without_no_grad_works_and_holds_no_old_step(way, layers_of):
    """Each layer reads its cache before it appends, so that every write depends on the one before."""

    @way
    def layer(x, k_cache, v_cache):
        rapt.attention(ZERO, k_cache[0], v_cache[0], ONE, ONE, out=out)
        rapt.append(ZERO, x * weight, k_cache, v_cache, SLOT)
        return x + out

    cache, out, weight = new_cache(2), ZERO.clone(), torch.ones((), requires_grad=True)
    layers, sizes, inputs = layers_of(cache), [], []
    for step in range(6):
        x = torch.ones(1, 1, 8, requires_grad=True)
        inputs.append(weakref.ref(x))
        for caches in layers():
            x = layer(x, *caches)
        assert x.flatten().tolist() == [[1, 3, 4][min(step, 2)]] * 8
        cache[:, :, :, 3] = 0  # the caller's own writes go on working
        sizes.append(graph_size(x))
    gc.collect()
    assert sizes[-1] == sizes[-2] and inputs[2]() is None
    with refused():
        x.sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_writes_the_layers_of_one_cache_without_no_grad(dynamic):
    def model(x):
        for k_cache, v_cache in layers:
            rapt.append(ZERO, x, k_cache, v_cache, SLOT)
            x = 2 * rapt.attention(ZERO, k_cache[0], v_cache[0], ONE, ONE)
        return x, x.detach()

    layers, function = [layer.unbind(1) for layer in new_cache(3)], compiled(model, dynamic=dynamic)
    for value in (1.0, 2.0, 3.0):
        x = torch.full((1, 1, 8), value, requires_grad=True)
        y, detached = function(x)
        assert (y == 8 * value).all() and not detached.requires_grad
        with refused():
            torch.autograd.grad((x + y).sum(), x)


def test_inductor_copies_no_cache_for_keys_that_require_grad(monkeypatch):
    addresses, append = [], operators._CALLS["append"]
    monkeypatch.setitem(
        operators._CALLS, "append", lambda *given: (addresses.append(given[2].data_ptr()), append(*given))
    )
    function, cache = compiled(cached, "inductor"), new_cache()
    for _ in range(2):
        assert function(torch.ones(1, 1, 8, requires_grad=True), cache).sum() == 8
    assert addresses == [cache.data_ptr()] * 2


@over(
    {"a leaf": lambda: ZERO.clone().requires_grad_(), "an inference tensor": torch.inference_mode()(ZERO.clone)}, "make"
)
def test_a_write_that_autograd_cannot_follow_is_refused(make):
    x = torch.ones(1, 1, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="autograd cannot follow a write"):
        rapt.attention(x, x, x, out=make())


@pytest.mark.parametrize("name", ["attention", "run", "merge", "append"])
def test_forward_mode_gradients_are_refused(name):
    x = ZERO + 3
    with forward_ad.dual_level():
        assert torch.equal(CALLS[name](x, new_cache()), x)
        with pytest.raises(NotImplementedError, match="no forward-mode gradients"):
            CALLS[name](forward_ad.make_dual(x, x), new_cache())
