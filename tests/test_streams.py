"""Work that overlaps a call on the GPU: other runs of its plan, writers of its lengths, and tenants of its SMs."""

import pytest
import torch

import rapt
from cases import Case, captured
from problems import assert_same_results
from routes import GPU_KERNELS, PLANS, along, on_gpu
from staging import occupy_stream

pytestmark = pytest.mark.gpu

SPLIT = Case(q_lengths=(1, 1, 9), key_lengths=(8000, 300, 5000), kv_heads=1, key_form="table", padding_rows=0)


@pytest.mark.parametrize("is_captured", [False, True], ids=["eager", "graphs"])
@along(on_gpu(PLANS))
def test_one_plan_may_run_on_two_streams_at_once(route, is_captured):
    problem = route.draw(SPLIT)
    plan, values = problem.plan(scratch=None), (1, 2)

    def runs_over(value):
        k = torch.full_like(problem.k, value)
        outs = [problem.new_result().out for _ in range(20)]

        def work():
            for out in outs:
                plan.run(problem.q, k, k[..., : problem.v_dim], out=out)

        work()  # CUDA loads a kernel at its first launch, and that synchronises
        return captured(work).replay if is_captured else work, outs, k

    tenants = [runs_over(value) for value in values]
    start = occupy_stream()
    for launch, *_ in tenants:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_event(start)
            launch()
    torch.cuda.synchronize()
    for value, (_, outs, _) in zip(values, tenants, strict=True):
        assert ((torch.stack(outs) - value).abs() <= 2**-7 * value).all()


@along(GPU_KERNELS)
def test_lengths_that_change_during_a_call_spoil_no_later_one(route):
    problem = route.draw(SPLIT.but(key_lengths=(8000,) * 3))
    lengths, scratch = problem.keys.lengths, problem.new_scratch()
    flip = lengths ^ problem.index([700, 8000, 100])
    expected, raced = problem.attention(scratch=scratch), problem.new_result()
    problem.verify(expected)
    writer, side = captured(lambda: [lengths.bitwise_xor_(flip) for _ in range(400)]), torch.cuda.Stream()
    for _ in range(30):
        with torch.cuda.stream(side):
            writer.replay()
        for _ in range(20):
            problem.attention(raced, scratch=scratch)
        torch.cuda.synchronize()
        assert_same_results(problem.attention(scratch=scratch), expected)


@along(GPU_KERNELS)
def test_a_green_context_limits_a_call_as_max_sms_does(route):
    problem = route.draw(SPLIT)
    whole, few = problem.plan(), problem.plan(max_sms=16)
    expected = problem.run(whole), problem.run(few)
    torch.cuda.synchronize()
    green = torch.cuda.green_contexts.GreenContext.create(16, 0)
    with torch.cuda.stream(green.Stream()):
        assert problem.describe(problem.plan()) == problem.describe(few)
        results = problem.run(whole), problem.attention()
        torch.cuda.current_stream().synchronize()
        rapt.check()
    for result, wanted in zip(results, expected, strict=True):
        assert_same_results(result, wanted)
