"""Attention that stores a step's new rows itself, and that prefetches for what follows."""

import random
from dataclasses import replace

import pytest
import torch

import rapt
from cases import E4M3, E5M2, captured, forcing, is_poisoned, over
from compiling import compiled
from compiling import fresh_compiler as fresh_compiler
from rapt._serving import OutputProjection
from records import FORMATS, Records
from reference import assert_rows_close, assert_same_bits
from rotation import POSITIONS, new_rotary, rotated
from steps import BF16, PAGE, Step, normal

IN_LAUNCH = "storing the new rows"


@pytest.mark.parametrize("seed", range(100))
def test_the_results_are_those_of_the_separate_calls(device, seed):
    draw = random.Random(seed).choice
    torch.manual_seed(seed)
    requests, kv_heads, dtype = draw([1, 1, 2, 3, 7, 12]), draw([1, 2, 3, 8]), draw([BF16, torch.float16])
    dims = draw([(128, 128), (128, 128), (64, 64), (192, 128), (256, 256), (96, 96), (20, 20)])
    most_new = draw([1, 1, 1, 3, 70])
    step = Step(
        device,
        old=[draw([0, 15, 16, 100, 1500]) for _ in range(requests)],
        new=[draw([1, most_new]) for _ in range(requests)],
        heads=(kv_heads * draw([1, 4, 5, 8, 40]), kv_heads),
        dims=dims,
        types=(dtype, draw([dtype, dtype, E4M3, E5M2])),
    )
    if step.caches[0].dtype != dtype:
        step.scales = {
            name: draw([0.3, torch.linspace(0.5, 2, kv_heads, device=device)]) for name in ("k_scale", "v_scale")
        }
    if draw([False, True]):
        pairs, first_channel = draw([(dims[0] // 2, 0), (8, 0), (8, dims[0] - 16)])
        options = {"interleaved": draw([False, True]), "first_channel": first_channel}
        rotary = new_rotary(device, len(step.q), pairs, draw([dtype, torch.float32]), **options)
        norms = {
            f"{name}_norm": draw([None, None, rapt.Norm(), rapt.Norm(normal(device, dim, dtype=dtype), 0.1)])
            for name, dim in zip("qkv", (dims[0], *dims), strict=True)
        }
        step.rotating(rotary=draw([rotary, rotary, None]), **norms)
    step.verify(draw([step.attention, step.plan().run]))


DECODES = {
    "one request": {"old": (1000,), "new": (1,)},
    "blocks with several items": {"old": (40, 3000, 900), "new": (1, 1, 1)},
    "drafts": {"old": (2000,), "new": (3,)},
    "several turns": {"old": (20, 900, 0, 40, 7, 300, 16, 15), "new": (1,) * 8},
    "an FP8 cache": {"types": (BF16, E4M3)},
    "one KV head": {"heads": (8, 1), "dims": (256, 256)},
    "two tiles of heads": {"old": (500,), "new": (1,), "heads": (40, 1), "dims": (64, 64)},
}


@pytest.mark.gpu
@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("shape", DECODES.values(), ids=DECODES)
def test_a_few_rows_take_no_launch_of_their_own(shape, is_planned):
    step = Step("cuda", **shape)
    plan = step.plan(max_sms=8 if len(step.old) > 1 else None)
    with forcing("decode"):
        assert IN_LAUNCH in plan.describe(step.q, *step.caches, append=step.append)
        step.verify(plan.run if is_planned else step.attention)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 200])
def test_many_rows_do_and_so_does_a_rotation(rows):
    step = Step("cuda", old=(30,) * rows, new=(1,) * rows)
    if rows == 1:
        step.rotating()
    assert IN_LAUNCH not in step.plan().describe(step.q, *step.caches, append=step.append)
    step.verify(step.plan().run)


@pytest.mark.parametrize("rotates", [False, True])
def test_a_request_reads_the_page_that_another_completes(device, rotates):
    """As where an engine's prefix cache hits a block in the step that fills it."""
    for _ in range(10):
        step = Step(device, old=(32 * PAGE - 1, 32 * PAGE), new=(1, 1))
        step.table[1, :32] = step.table[0, :32]
        (step.rotating() if rotates else step).verify(step.plan().run)


def test_fp8_queries_beside_new_rows_in_16_bits(device):
    step = Step(device, types=(BF16, E4M3)).rotating(rotary=None, k_norm=rapt.Norm())
    step.q = step.q.to(E4M3)
    step.verify(step.plan().run)


def test_rows_are_stored_even_if_no_query_reads_them(device):
    step = Step(device)
    step.queries.zero_()
    step.plan().run(step.q, *step.caches, append=step.append)
    for cache, rows in zip(step.caches, (step.append.k, step.append.v), strict=True):
        assert_same_bits(cache.flatten(0, 1)[step.append.slots], rows)


def test_positions_for_slots_and_one_tensor_for_both_caches(device):
    step = Step(device).rotating()
    both = torch.stack(step.caches, dim=1).transpose(2, 3).contiguous()
    indptr = torch.arange(4, device=device) * step.table.shape[1]
    places = rapt.Positions(torch.arange(3, device=device), step.lengths - 1, indptr, step.table.flatten())
    out = step.attention(step.q, both, None, append=replace(step.append, slots=places), kv_layout="HND")
    assert_same_bits(out, step.attention(step.q, *step.caches, append=step.append))
    assert_same_bits(both.transpose(2, 3), torch.stack(step.caches, dim=1))


@pytest.mark.parametrize("cache_type", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("changes", ["nothing", "rotary", "rotary and norms"])
@pytest.mark.parametrize("apart", ["nothing", "new rows", "all"])
def test_mla(device, apart, changes, cache_type):
    step = Step(device, heads=(16, 1), dims=(576, 512), types=(BF16, cache_type))
    cache, q, k, slots = step.caches[0], step.q, step.append.k, step.append.slots
    rotary = None if changes == "nothing" else new_rotary(device, 3, 32, interleaved=True, first_channel=512)
    norm = rapt.Norm() if "norms" in changes else None

    def changed(x, is_apart):
        if is_apart:
            x = torch.cat([rapt.rotate(x[..., :512], None, norm=norm), x[..., 512:]], dim=2)
        return rapt.rotate(x, rotary, norm=None if is_apart else norm)

    want = cache.clone()
    stored = changed(k, apart != "nothing")
    scale = 1.0 if cache_type == BF16 else 0.5
    options = {"k_scale": scale, "v_scale": scale}
    rapt.append(stored, stored[..., :512], want, want[..., :512], slots, **options)
    want_out = step.attention(changed(q, apart == "all"), want, want[..., :512], **options)
    new = rapt.Append(k, None, slots, rotary, norm, norm)
    if apart != "nothing":
        new = replace(new, k=k[..., :512], k_tail=k[..., 512:])
    if apart == "all":
        options |= {"q_tail": q[..., 512:], "k_tail": cache[..., 512:]}
    width = 512 if apart == "all" else 576
    assert_same_bits(
        step.attention(q[..., :width], cache[..., :width], cache[..., :512], append=new, **options), want_out
    )
    assert_same_bits(cache, want)


@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize("name, layout", [("v32", "NHD"), ("v32", "HND"), ("v4", "NHD")])
def test_a_packed_cache(device, name, layout, rotates):
    dim = FORMATS[name].dim
    cache = Records.drawn(name, 128, torch.Generator().manual_seed(0)).laid_out(name, 64).to(device)
    q, k, slots = normal(device, 2, 16, dim), normal(device, 2, 1, dim), torch.tensor([70, 3], device=device)
    rotary = new_rotary(device, 2, 32, first_channel=dim - 64) if rotates else None
    lists = rapt.KeyLists(torch.tensor([[70, 1, 2, 3], [3, 90, -1, 70]], device=device))
    want = cache.clone()
    rapt.append(rapt.rotate(k, rotary), None, want, None, slots, kv_format=name)
    view = cache.transpose(1, 2) if layout == "HND" else cache
    out = rapt.attention(
        q, view, kv_format=name, kv_layout=layout, lists=lists, append=rapt.Append(k, None, slots, rotary)
    )
    assert_same_bits(out, rapt.attention(rapt.rotate(q, rotary), want, kv_format=name, lists=lists))
    assert_same_bits(cache, want)


def test_lists_may_name_the_new_keys(device):
    step = Step(device)
    lists = rapt.KeyLists(torch.tensor([[700, 3, 650], [15, -1, 0], [0, -1, -1]], device=device))
    plan, caches = step.plan(listed_keys=3), [cache.clone() for cache in step.caches]
    rapt.append(step.append.k, step.append.v, *caches, step.append.slots)
    assert device == "cpu" or IN_LAUNCH in plan.describe(step.q, *step.caches, lists=lists, append=step.append)
    assert_same_bits(
        plan.run(step.q, *step.caches, lists=lists, append=step.append), plan.run(step.q, *caches, lists=lists)
    )


def test_the_rotation_against_float64(device):
    step = Step(device, old=(300,), new=(1,)).rotating(k_norm=rapt.Norm(normal(device, 128)))
    step.plan().run(step.q, *step.caches, append=step.append)
    stored = step.caches[0].flatten(0, 1)[step.append.slots]
    assert_rows_close(stored, rotated(step.append.k, step.append.rotary, step.append.k_norm), BF16)


def test_a_bad_slot_or_position_is_reported(device):
    step = Step(device).rotating()
    step.append.rotary.positions[1] = POSITIONS
    with pytest.raises(ValueError, match=rf"rotary\.positions: row 1 has position {POSITIONS},"):
        step.plan().run(step.q, *step.caches, append=step.append)
        rapt.check()
    step = Step(device, old=(5,), new=(1,))
    before = step.caches[0].clone()
    step.append.slots[0] = PAGE
    with pytest.raises(ValueError, match=rf"slots: .* row 0 has {PAGE}"):
        step.plan().run(step.q, *step.caches, append=step.append)
        rapt.check()
    assert_same_bits(step.caches[0], before)


def test_on_the_cpu_a_bad_page_id_stops_the_store_too():
    step = Step("cpu")
    step.table[0, 1] = 10_000
    with pytest.raises(ValueError, match="10000"):
        step.attention(step.q, *step.caches, append=step.append)
    assert is_poisoned(step.caches[0].flatten(0, 1)[step.append.slots])


def with_append(**changes):
    return lambda step: {"append": replace(step.append, **{name: f(step) for name, f in changes.items()})}


@over(
    {
        "a tuple": ("append", lambda step: {"append": (step.append.k, step.append.v)}, TypeError),
        "no k": ("append: k", with_append(k=lambda _: None), ValueError),
        "no v": ("append: v", with_append(v=lambda _: None), ValueError),
        "v and a tail": ("append: v", with_append(k_tail=lambda step: step.append.v), ValueError),
        "heads of k": ("append: k", with_append(k=lambda step: step.q), ValueError),
        "rows of k": (
            "append: k",
            with_append(
                k=lambda step: step.append.k[1:],
                v=lambda step: step.append.v[1:],
                slots=lambda step: step.append.slots[1:],
            ),
            ValueError,
        ),
        "a scale per request": (
            "append: k_scale",
            lambda step: {"k_scale": torch.ones(3, 8, device=step.device)},
            ValueError,
        ),
        "out on the new rows": (
            "out",
            lambda step: {"out": step.q, "append": replace(step.append, k=step.q[:, :8])},
            ValueError,
        ),
        "new rows in the cache": ("v", with_append(k=lambda step: step.caches[1][0, :3]), ValueError),
        "sinks in the cache": ("k", lambda step: {"sinks": step.caches[0][0, 0, 0, :32]}, ValueError),
        "a list to prefetch": ("prefetch", lambda step: {"prefetch": [step.lengths]}, TypeError),
    },
    "name, spoil, error",
)
def test_bad_arguments_are_named_and_nothing_is_stored(device, name, spoil, error):
    step = Step(device).rotating()
    with pytest.raises(error, match=rf"^{name}: "):
        step.plan().run(step.q, *step.caches, **{"append": step.append} | spoil(step))
    assert is_poisoned(step.caches[0].flatten(0, 1)[step.append.slots])


def test_ragged_keys_take_no_new_rows(device):
    q, k, v = normal(device, 3, 4, 2, 64)
    with pytest.raises(ValueError, match=r"^append: expected keys in pages"):
        rapt.attention(q, k, v, append=rapt.Append(q, q, torch.arange(4, device=device)))


def test_autograd_learns_that_the_cache_has_changed(device):
    step = Step(device)
    loss = (step.caches[1] * torch.ones((), device=device, requires_grad=True)).sum()
    step.plan().run(step.q, *step.caches, append=step.append)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
@pytest.mark.parametrize("is_planned", [False, True])
def test_compiled_code_stores_the_rows(device, is_planned, backend_name):
    step = Step(device).rotating()
    run, weights = step.plan().run if is_planned else step.attention, normal(device, 64, 4096).requires_grad_()
    layer = compiled(lambda q, k, v, new: run(q * 1, k, v, append=new, prefetch=weights), backend_name)
    step.verify(run, lambda: layer(step.q, *step.caches, step.append))
    assert not step.caches[0].requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("rows, rotates", [(1, False), (1, True), (40, False)])
def test_a_graph_follows_the_batch(rows, rotates):
    step = Step("cuda", old=(400,) * rows, new=(1,) * rows)
    step.rotating(**({} if rotates else {"rotary": None}))
    plan, out = step.plan(), torch.empty_like(step.q)
    plan.run(step.q, *step.caches, append=step.append, out=out)
    graph = captured(lambda: plan.run(step.q, *step.caches, append=step.append, out=out))
    for _ in range(5):
        step.lengths += 1
        step.append.slots += 1
        for tensor in (step.q, step.append.k, step.append.v):
            tensor.normal_()
        if rotates:
            step.append.rotary.positions.random_(POSITIONS)
        plan.update(*step.batch)
        step.verify(plan.run, lambda: graph.replay() or out)


@pytest.mark.parametrize("old", [(5,), (3000, 40, 900)], ids=["idle blocks", "several items"])
def test_a_prefetch_changes_no_bit(device, old):
    step, weights = Step(device, old, (1,) * len(old)), normal(device, 3000, 2048)
    plan = step.plan()
    want = plan.run(step.q, *step.caches, append=step.append)
    assert_same_bits(plan.run(step.q, *step.caches, append=step.append, prefetch=weights), want)
    odd = weights.view(torch.uint8)[1:, 3:-2]
    for matrix in (weights, weights.T, weights[::7, 8:16], odd, odd[:, ::3], weights[:0], weights[:1].expand(9, -1)):
        assert_same_bits(plan.run(step.q, *step.caches, prefetch=matrix), want)


class Wrapped(torch.Tensor):
    """Like torchao's weights, it has a type and a device, but no memory."""

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_the_engines_prefetch_only_weights_in_plain_memory_on_the_device():
    holder = torch.nn.ModuleDict()
    projection, cpu = OutputProjection(holder), torch.device("cpu")
    assert projection.weights(cpu) is None
    holder["o_proj"] = linear = torch.nn.Linear(8, 8, dtype=BF16)
    assert projection.weights(cpu) is linear.weight and projection.weights(torch.device("cuda")) is None
    del linear.weight
    for linear.weight in (torch.Tensor._make_wrapper_subclass(Wrapped, (8, 8), dtype=BF16), torch.ones(8).short()):
        assert projection.weights(cpu) is None
