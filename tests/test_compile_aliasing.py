"""Compiled functions that write an input whose memory another input or a plan shares.

K is zero throughout, so a result is the mean of the visible values.
"""

import contextlib
import itertools
import operator

import pytest
import torch

import rapt
from cases import over
from compiling import UNCOMPILED, compiled, one_trace
from compiling import fresh_compiler as fresh_compiler
from rapt._compile import operators
from rapt._compile.overlap import may_overlap, place_of
from rapt.compat import flash_attn, flashinfer

BACKENDS = ["eager", "aot_eager", "inductor"]
ONE = rapt.Uniform(1, 1)
Q = torch.zeros(1, 1, 8)
every_way = pytest.mark.parametrize("backend, dynamic", list(itertools.product(BACKENDS, [False, True])))


def append_and_read(k, k_cache, v_cache, slots):
    rapt.append(k, -k, k_cache, v_cache, slots)
    return v_cache.sum()


@every_way
def test_each_of_100_layers_gets_its_own_keys(backend, dynamic):
    cache, slots = torch.zeros(100, 3, 2, 4, 2, 8), torch.tensor([5, 6])
    function, want = compiled(append_and_read, backend, dynamic=dynamic), cache.clone()
    for layer in range(100):
        k = torch.full((2, 2, 8), layer + 1.0)
        assert function(k, *cache[layer].unbind(1), slots) == -k.sum()
        want[layer, 1, :, 1:3] = torch.stack([k, -k])
    assert torch.equal(cache, want)


def append_to_halves(memory):
    halves = (memory * 2).view(2, 3, 1, 8)
    rapt.append(Q + 5, Q + 7, *halves, torch.tensor([1]))
    return halves + 0


def attend_into_halves(memory):
    halves = memory * 2
    rapt.attention(Q, Q, Q + 5, out=halves[8:16].view(1, 1, 8), lse=halves[30:31].view(1, 1))
    return halves + 0


@every_way
@pytest.mark.parametrize("function", [append_to_halves, attend_into_halves])
def test_a_call_writes_two_views_of_one_intermediate(function, backend, dynamic):
    memory = torch.ones(48)
    assert torch.equal(compiled(function, backend, dynamic=dynamic)(memory), function(memory))


PAIRS = {
    "interleaved pages": lambda memory: memory.view(3, 2, 4, 2, 8).unbind(1),
    "interleaved channels": lambda memory: memory.view(3, 4, 2, 2, 8).unbind(3),
    "two storages": lambda memory: [memory.view(3, 2, 4, 2, 8)[:, 0], memory.clone().view(3, 2, 4, 2, 8)[:, 1]],
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("first", PAIRS)
def test_a_trace_holds_nothing_of_its_first_caches(first, mode):
    function, k, slots = compiled(append_and_read), torch.ones(1, 2, 8), torch.tensor([5])
    with mode():
        for layers, name in enumerate([first, *PAIRS], start=2):
            k_cache, v_cache = PAIRS[name](torch.zeros(layers, 384)[-1])
            assert function(k, k_cache, v_cache, slots) == -16
            assert k_cache[1, 1].sum() == k_cache.sum() == 16 and v_cache[1, 1].sum() == -16


@one_trace()
def test_inductor_copies_no_interleaved_cache(monkeypatch):
    addresses, append = [], operators._CALLS["append"]

    def spy(k, v, k_cache, v_cache, *more):
        addresses.append((k_cache.data_ptr(), v_cache.data_ptr()))
        append(k, v, k_cache, v_cache, *more)

    monkeypatch.setitem(operators._CALLS, "append", spy)
    function, layers = compiled(append_and_read, "inductor"), [c.unbind(1) for c in torch.zeros(3, 3, 2, 4, 2, 8)]
    for caches in layers:
        function(torch.ones(2, 2, 8), *caches, torch.tensor([5, 6]))
    assert addresses == [(k_cache.data_ptr(), v_cache.data_ptr()) for k_cache, v_cache in layers]


def two_rows_plan():
    rows = rapt.Uniform(2, 1)
    return rapt.Plan(rows, rows, num_q_heads=2, num_kv_heads=2, head_dim=8, dtype=torch.float32)


# Each gives `out` the values of `v`.
WRITERS = {
    "attention": lambda plan, q, v, out: rapt.attention(q, q, v, *[rapt.Uniform(2, 1)] * 2, out=out),
    "run": lambda plan, q, v, out: plan.run(q, q, v, out=out),
    "merge": lambda plan, q, v, out: rapt.merge([(v, q[..., 0])], out=out),
}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@over(WRITERS, "write")
def test_a_result_between_its_operands(write, backend):
    memory, function, plan = torch.zeros(12, 2, 3, 2, 8), compiled(write, backend), two_rows_plan()
    memory[:, :, 1] = torch.randn(12, 2, 2, 8)
    for layer in memory:
        function(plan, *layer.unbind(1))
    assert torch.equal(memory[:, :, 2], memory[:, :, 1]) and not memory[:, :, 0].any()


def test_flash_attention_appends_to_each_layer():
    cache, function = torch.zeros(12, 1, 4, 2, 1, 8), compiled(flash_attn.flash_attn_with_kvcache)
    for layer in range(12):
        v = torch.full((1, 1, 1, 8), layer + 1.0)
        assert torch.equal(function(Q[None], *cache[layer].unbind(2), Q[None], v, cache_seqlens=0), v)
    assert cache.sum(dim=(1, 2, 3, 4, 5)).tolist() == [8 * layer for layer in range(1, 13)]


@every_way
def test_values_that_are_channels_of_the_keys(backend, dynamic):
    def step(k, k_cache, v_cache):
        rapt.append(k, k[..., :8], k_cache, v_cache, torch.zeros(1, dtype=torch.int32))
        return rapt.attention(torch.zeros_like(k), k_cache[0], v_cache[0], ONE, ONE)

    cache, function = torch.zeros(12, 3, 4, 1, 16), compiled(step, backend, dynamic=dynamic)
    for layer, k in enumerate(torch.randn(12, 1, 1, 16)):
        assert torch.equal(function(k, cache[layer], cache[layer, ..., :8]), k[..., :8])
        assert torch.equal(cache[layer, 0, :1], k) and not cache[layer + 1 :].any()


@pytest.mark.parametrize("overlaps_at_first", [False, True])
def test_any_other_overlap_runs_uncompiled_and_says_so(overlaps_at_first):
    def step(v, cache, read):
        rapt.append(Q, v, cache, None, torch.zeros(1, dtype=torch.int32))
        return rapt.attention(Q, read[0] * 0, read[0], ONE, ONE)

    function, cache = compiled(step), torch.zeros(4, 3, 2, 4, 1, 8)
    if not overlaps_at_first:
        assert not function(Q + 9, cache[0], cache[3, :, 1]).any()
    for layer in range(3):
        with pytest.warns(RuntimeWarning, match=UNCOMPILED):
            assert torch.equal(function(Q + layer + 1, cache[layer], cache[layer, :, 1]), Q + layer + 1)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_inputs_that_are_only_read_may_overlap(mode):
    def step(rows, later_rows, out):
        rapt.attention(Q, rows * 0, later_rows, out=out)

    with mode():
        memory, out = torch.zeros(3, 1, 8).add_(2), Q.clone()
        compiled(step)(memory[:2], memory[1:], out)
    assert (out == 2).all()


def test_no_overlap_goes_unseen():
    memory, proved_apart = torch.arange(400), 0

    def draw():
        shape, strides = torch.randint(1, 4, (3,)), torch.tensor([0, 1, 2, 3, 6, 12, 24, 48])[torch.randint(8, (3,))]
        return memory.as_strided(shape.tolist(), strides.tolist(), torch.randint(30, ()).item())

    for _ in range(2000):
        a, b = draw(), draw()
        if not may_overlap(place_of(a), place_of(b)):
            assert not torch.isin(a.clone().flatten(), b.clone().flatten()).any()
            proved_apart += a.min() < b.max() and b.min() < a.max()
    assert proved_apart > 100


K = torch.zeros(8, 1, 1, 8)
V = K + torch.arange(8.0).view(8, 1, 1, 1)  # page p holds the value p


def plan_over(keys, **options):
    return rapt.Plan(ONE, keys, num_q_heads=1, num_kv_heads=1, head_dim=8, dtype=Q.dtype, **options)


def table_plan(table):
    return plan_over(rapt.BlockTable(table, torch.tensor([2]), 1))


def mean_of(out):
    (value,) = out.unique().tolist()
    return value


@every_way
def test_runs_read_the_page_ids_of_their_moment(backend, dynamic):
    def step(plan, table, new):
        before = plan.run(Q, K, V)
        table.copy_(new)
        between = plan.run(Q, K, V)
        table += 1
        return before, between

    table, function = torch.tensor([[0, 2]]), compiled(step, backend, dynamic=dynamic)
    plan = table_plan(table)
    assert list(map(mean_of, function(plan, table, torch.tensor([[2, 4]])))) == [1, 3]
    assert list(map(mean_of, function(plan, table, torch.tensor([[4, 6]])))) == [4, 5]
    assert table.tolist() == [[5, 7]]


@every_way
def test_a_run_reads_the_mask_just_written(backend, dynamic):
    def step(new):
        mask.copy_(new)
        return plan.run(Q, K[:3, 0], V[:3, 0])

    mask, function = torch.ones(3, dtype=torch.bool), compiled(step, backend, dynamic=dynamic)
    plan = plan_over(rapt.Uniform(1, 3), mask=rapt.Mask(mask))
    for key in (2, 0, 1):
        assert mean_of(function(torch.arange(3) == key)) == key


def write_and_run(plan, written, new):
    written.copy_(new)
    return plan.run(Q, K, V)


# (the plan's table, what the function writes, whether it stays compiled)
VIEWS = {
    "a corner of the buffer": lambda buffer: (buffer[:1, :2], buffer, True),
    "a corner of a corner": lambda buffer: (buffer[:1, :2], buffer[:2, :3], True),
    "a flat view": lambda buffer: (buffer[:1], buffer.view(-1), True),
    "a detached alias": lambda buffer: (buffer[:1], buffer[:1].detach(), True),
    "other rows": lambda buffer: (buffer[:1], buffer[1:], True),
    "a later row of the buffer": lambda buffer: (buffer[1:2], buffer, False),
    "a column": lambda buffer: (buffer[:1], buffer[:, 1], False),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@over(VIEWS, "views")
def test_page_ids_written_through_another_view(views, mode):
    with mode():
        table, written, stays_compiled = views(torch.zeros(3, 4, dtype=torch.int32))
        plan, function = table_plan(table), compiled(write_and_run)
        for page in (2, 6):
            with contextlib.nullcontext() if stays_compiled else pytest.warns(RuntimeWarning, match=UNCOMPILED):
                out = function(plan, written, torch.full_like(written, page))
            assert mean_of(out) == table[0, :2].float().mean()
            assert (written == page).all()


@pytest.mark.parametrize("shares_at_first", [False, True])
@one_trace()
def test_a_plan_that_moves_to_or_from_the_written_table(shares_at_first):
    written, other, function = torch.tensor([[0, 0]]), torch.tensor([[7, 7]]), compiled(write_and_run)
    first, second = (written, other) if shares_at_first else (other, written)
    assert mean_of(function(table_plan(first), written, written + 2)) == (2 if shares_at_first else 7)
    with pytest.warns(RuntimeWarning, match=UNCOMPILED):
        assert mean_of(function(table_plan(second), written, written + 2)) == (7 if shares_at_first else 4)


@torch.compiler.allow_in_graph
def opaque_copy(table, new):
    return table.copy_(new)


TABLE_WRITES = {
    "index": lambda table, new: table.__setitem__(0, new[0]),
    "out": lambda table, new: torch.add(new, 0, out=table),
    "data": lambda table, new: table.data.copy_(new),
    "operator": lambda table, new: operator.iadd(table, 2),
    "aten": lambda table, new: torch.ops.aten.copy_(table, new),
    "opaque": lambda table, new: opaque_copy(table, new),
    "foreach": lambda table, new: torch._foreach_copy_([table], [new]),
}


@over(TABLE_WRITES, "write")
def test_every_kind_of_write_to_the_page_ids_is_seen(write):
    table = torch.tensor([[0, 2]])
    plan = table_plan(table)
    assert mean_of(compiled(lambda new: (write(table, new), plan.run(Q, K, V))[1])(table + 2)) == 3


def test_page_ids_written_by_a_custom_operator():
    with torch.library._scoped_library("rapt_tests", "DEF") as library:
        library.define("advance(Tensor(a!) table) -> ()")
        library.impl("advance", lambda table: table.add_(2).sum().item() and None, "CPU")
        library.impl("advance", lambda table: None, "Meta")

        def step():
            torch.ops.rapt_tests.advance(table)
            return plan.run(Q, K, V)

        table = torch.tensor([[0, 2]])
        plan, function = table_plan(table), compiled(step)
        assert [mean_of(function()) for _ in range(2)] == [3, 5]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@one_trace()
def test_flashinfers_graph_buffer_written_in_the_function(backend):
    indptr, ids, last = (torch.zeros(size, dtype=torch.int32) for size in (2, 4, 1))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        torch.empty(64, dtype=torch.uint8), "NHD", True, False, indptr, ids, last
    )

    def step(new):
        ids.copy_(new)
        return wrapper.run(Q, (K, V))

    function = compiled(step, backend)
    for pages in (1, 2, 3):
        batch = (torch.tensor(values, dtype=torch.int32) for values in ([0, pages], [0] * pages, [1]))
        wrapper.plan(*batch, 1, 1, 8, 1, q_data_type=Q.dtype)
        assert mean_of(function(torch.full_like(ids, pages))) == pages
