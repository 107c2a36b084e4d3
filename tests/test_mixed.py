"""Batches of decodes and prompts. The mixed kernel regroups requests by kind, and gives each kind its own blocks.

With 7 query heads per KV head, a request of up to 4 tokens is a decode.
"""

import functools

import pytest
import torch

import rapt
from cases import E4M3, E5M2, WILD_ID, Case, Problem, captured, is_poisoned, over, poisoned, uneven
from compat import extend_calls, flashinfer_calls
from reference import assert_same_bits
from staging import Stage
from traces import blocks_of, new_buffer, slices_of

# The kinds take turns, so no request keeps its place. It is just large enough for a plan to choose the mixed kernel.
MIX = Case(
    q_lengths=(1, 17, 0, 1, 4, 5, 1, 0, 70, 2),
    key_lengths=(600, 1500, 40, 0, 129, 5, 1700, 0, 333, 1),
    kv_heads=4,
    group=7,
    page_size=1,
    causal=True,
)
PAGES = MIX.but(page_size=16)
DECODES = MIX.but(q_lengths=(1, 2, 0, 1, 4, 3, 1, 0, 1, 2))
PROMPTS = MIX.but(q_lengths=(9, 17, 0, 6, 40, 5, 5, 0, 70, 0))
ONE_PROMPT = MIX.but(q_lengths=(1, 1, 1, 1, 1, 1, 90, 1, 1, 1))
ONE_DECODE = MIX.but(q_lengths=(9, 1, 8, 6, 40, 5, 5, 20, 30, 7))
CROWD = MIX.but(q_lengths=(1, 1, 0, 9, 1, 3) * 50, key_lengths=uneven(300, 200), kv_heads=1)

forced_only = pytest.mark.parametrize(
    "mixed_backend", ["cpu", pytest.param("mixed", marks=pytest.mark.gpu)], indirect=True
)
on_gpu_only = pytest.mark.parametrize("mixed_backend", ["mixed", "default"], indirect=True)


def draw(case: Case, backend: str) -> Problem:
    return Problem(case, "cpu" if backend == "cpu" else "cuda")


def both_calls(problem: Problem, **resources):
    """In one call and through a plan, each taking the options of `run`."""
    plan = problem.plan(**resources)
    return functools.partial(problem.attention, **resources), functools.partial(problem.run, plan)


@over(
    {
        "pages of 1": MIX,
        "pages of 16 in a table": PAGES.but(key_form="table", layout="HND", index_place="host"),
        "ragged, not causal": MIX.but(key_form="gaps", q_form="gaps", causal=False, views="strided"),
        "only decodes": DECODES,
        "only prompts": PROMPTS,
        "no queries": MIX.but(q_lengths=(0,) * 10),
        "one prompt among decodes": MIX.but(q_lengths=(1,) * 30 + (90,) + (1,) * 30, key_lengths=(150,) * 61),
        "one decode among prompts": MIX.but(q_lengths=(20,) * 15 + (1,) + (20,) * 15, key_lengths=(150,) * 31),
        "dim 64, float16": PAGES.but(dim=64, dtype=torch.float16),
        "dim 256": MIX.but(dim=256, kv_heads=2),
        "e4m3, scales by request": PAGES.but(kv_dtype=E4M3, kv_scales="request"),
        "e5m2 at dim 64, float16": MIX.but(kv_dtype=E5M2, kv_scales="request", dim=64, dtype=torch.float16),
        "masks and first keys": MIX.but(
            mask="bits", mask_columns=range(10), first_keys=(7, 900, 0, 0, 64, 1, 33, 0, 200, 0), kv_scales="request"
        ),
        "fresh keys": MIX.but(fresh_lengths=MIX.q_lengths),
        "window and sinks": PAGES.but(window_left=100, sinks=torch.float32, alibi_slopes=torch.float32),
        "300 requests": CROWD.but(kv_dtype=E4M3, kv_scales="request"),
    }
)
def test_batches(mixed_backend, case):
    problem = draw(case, mixed_backend)
    for call in both_calls(problem):
        problem.verify(call())


@forced_only
def test_little_scratch_or_none_is_enough(mixed_backend):
    problem = draw(MIX, mixed_backend)
    for size in (0, 16, 300_000, 3 << 20):
        memory = poisoned((size + (32 << 20),), torch.uint8, problem.device)
        for call in both_calls(problem, scratch=memory[:size]):
            problem.verify(call())
        assert is_poisoned(memory[size:])
    for call in both_calls(problem, scratch=None):
        problem.verify(call())


@forced_only
@pytest.mark.parametrize("faulty", [6, 8], ids=["decode", "prompt"])
@pytest.mark.parametrize("entry", ["page id", "length"])
def test_a_bad_index_is_blamed_on_its_own_request(mixed_backend, entry, faulty):
    problem = draw(MIX, mixed_backend)
    if entry == "length":
        problem.keys.lengths[faulty] += 2
    else:
        problem.keys.indices[problem.keys.indptr[faulty]] = WILD_ID
    for call in (problem.attention, lambda result: problem.run(problem.plan(), result)):
        result = problem.new_result()
        with pytest.raises(ValueError, match=rf"^keys.* request {faulty}\b"):
            call(result)  # the CPU raises here
            rapt.check()
        if problem.device == "cuda":
            problem.verify(result, faulty=[faulty])


def test_repeats_give_the_same_bits(mixed_backend):
    problem = draw(MIX, mixed_backend)
    for call in both_calls(problem):
        first, *repeats = (call() for _ in range(8))
        for out, lse in repeats:
            assert_same_bits(out, first.out)
            assert_same_bits(lse, first.lse)


STEPS = [
    case.but(key_lengths=case.key_lengths[seed:] + case.key_lengths[:seed], seed=seed)
    for seed, case in enumerate([MIX, DECODES, PROMPTS, ONE_PROMPT, ONE_DECODE])
]


@pytest.mark.gpu
@on_gpu_only
def test_a_graph_of_update_and_run_serves_any_mix(hopper, mixed_backend):
    stage = Stage(STEPS)
    assert stage.fixed.kernel() == "mixed"
    plan, result = stage.fixed.plan(), stage.fixed.new_result()

    def step():
        stage.fixed.update(plan)
        stage.fixed.run(plan, result)

    stage.verify_replays(captured(step), result)


@pytest.mark.gpu
@on_gpu_only
def test_a_graph_of_run_follows_eager_updates_to_any_mix(hopper, mixed_backend):
    stage = Stage([*STEPS, CROWD.but(kv_heads=MIX.kv_heads)])
    assert stage.problems[0].kernel() == "mixed"
    plan, result = stage.problems[0].plan(), stage.fixed.new_result()
    graph = captured(lambda: stage.fixed.run(plan, result))
    stage.verify_replays(graph, result, before_replay=lambda step: stage.problems[step].update(plan))


@pytest.mark.gpu
def test_a_graph_of_a_dummy_batch_serves_the_prompts_that_its_hint_allows(hopper):
    small = [case.but(key_lengths=(200,) * len(case.q_lengths)) for case in STEPS]
    stage = Stage([small[0].but(q_lengths=(1,) * len(MIX.q_lengths)), *small])
    plan, result = stage.problems[0].plan(max_q_len=4096), stage.fixed.new_result()
    graphs = []
    survey = rapt._core.survey(lambda: graphs.append(captured(lambda: stage.fixed.run(plan, result))))
    assert survey.launch.startswith("mixed:")
    stage.verify_replays(graphs[0], result, before_replay=lambda step: stage.problems[step].update(plan))


# 66 MB of keys, which is enough without a plan too. Any other kernel would start on the leading decodes.
LARGE = Case(
    q_lengths=((1,) * 19 + (100,)) * 2,
    key_lengths=(400,) * 40,
    kv_heads=8,
    causal=True,
    padding_rows=0,
    sampled_queries=8,
)
TYPES = {"q_data_type": LARGE.dtype, "kv_data_type": LARGE.dtype, "causal": True}
LARGE_CALLS = {
    "attention": (LARGE, Problem.attention),
    "plan": (LARGE, lambda problem: problem.run(problem.plan())),
    "BatchAttention": (LARGE, functools.partial(flashinfer_calls.mixed, **TYPES)),
    "paged prefill": (LARGE.but(key_form="last page"), functools.partial(flashinfer_calls.paged, **TYPES)),
    "extend": (
        extend_calls.extend_case(LARGE.q_lengths, LARGE.key_lengths, kv_heads=8, sampled_queries=8),
        extend_calls.SGLANG.run,
    ),
}


def is_divided_by_kind(buffer: torch.Tensor) -> bool:
    slices = slices_of(buffer)
    prefill, decode = ({piece.block for piece in slices if piece.name == name} for name in ("prefill", "decode"))
    assert prefill and decode
    return prefill.isdisjoint(decode)


@pytest.mark.gpu
@over(LARGE_CALLS, "case, call")
def test_every_door_chooses_the_mixed_kernel_for_a_large_batch(hopper, monkeypatch, case, call):
    problem, buffer = Problem(case, "cuda"), new_buffer("cuda")
    monkeypatch.setattr(rapt, "attention", functools.partial(rapt.attention, trace=buffer))
    monkeypatch.setattr(rapt.Plan, "run", functools.partialmethod(rapt.Plan.run, trace=buffer))
    result = call(problem)
    problem.verify((result[0] if isinstance(result, tuple) else result, None))
    assert is_divided_by_kind(buffer)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["prefill", "decode"], indirect=True)
def test_other_kernels_do_not_divide_their_blocks_by_kind(hopper, kernel):
    buffer = new_buffer("cuda")
    Problem(LARGE, "cuda").attention(trace=buffer)
    assert not is_divided_by_kind(buffer)


@pytest.mark.gpu
@over(
    {
        "decodes": DECODES.but(q_lengths=(1,) * 10, padding_rows=0),
        "small": MIX.but(key_lengths=(70,) * 10),
        "long drafts": LARGE.but(q_lengths=(8, 8, 8, 7), key_lengths=(4000,) * 4, group=8),
    }
)
def test_other_batches_get_other_kernels(hopper, case):
    assert Problem(case, "cuda").kernel() != "mixed"


SPLIT_DECODE = Case(q_lengths=(1, 1), key_lengths=(9000, 700), dim=64)


@pytest.mark.parametrize("max_sms", [1, 8, 131])
@over({"split decode": SPLIT_DECODE, "mixed": MIX})
def test_max_sms(several_threads, device, case, max_sms):
    problem = Problem(case, device)
    for call in both_calls(problem, max_sms=max_sms):
        buffer = new_buffer(device)
        problem.verify(call(trace=buffer))
        assert len({piece.sm for piece in slices_of(buffer)}) <= blocks_of(buffer) <= max_sms


@pytest.mark.gpu
@over({"split decode": SPLIT_DECODE, "mixed": MIX})
def test_while_another_stream_fills_the_gpu(case):
    problem, matrix = Problem(case, "cuda"), torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    calls = [call for max_sms in (1, 8, 131, None) for call in both_calls(problem, max_sms=max_sms, scratch=None)]
    for call in calls:
        call()  # CUDA loads a kernel at its first launch, and that synchronises
    results, product, side = [problem.new_result() for _ in calls], matrix @ matrix, torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(200):
            torch.matmul(matrix, matrix, out=product)
    for call, result in zip(calls, results, strict=True):
        call(result)
    torch.cuda.synchronize()
    for result in results:
        problem.verify(result)
