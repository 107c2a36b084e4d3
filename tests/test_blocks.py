"""Spans, attention chunks and the bias by distance, over prompts of many tiles and through a plan's life."""

import re

import pytest
import torch

import rapt
from cases import E4M3, Case, Problem, captured, over, verify_case
from reference import attend

PROMPT = Case(q_lengths=(700, 1, 300), key_lengths=(1500, 900, 300), kv_heads=1, group=3, causal=True, dim=64)
PROMPT = PROMPT.but(sampled_queries=64)
IMAGES = (((0, 256), (790, 1046), (1050, 1306), (1400, 1656)), ((600, 856),), ((0, 290),))
BLOCKS = {
    "images": {"spans": IMAGES},
    "images wider than their window": {"spans": IMAGES, "window_left": 100, "span_window_left": 100},
    "images beside a window": {"spans": IMAGES, "window_left": 100},
    "many short spans": {"spans": (tuple((first, first + 4) for first in range(0, 1500, 4)),) * 3},
    "a window that begins inside a page": {"window_left": 333, "page_size": 32},
    "attention chunks": {"attention_chunk": 500},
    "short attention chunks, both ways": {"attention_chunk": 24, "causal": False},
}
BIAS = PROMPT.but(distance_bias=torch.bfloat16, distances=300)


@over(BLOCKS, "options")
def test_prompts_of_many_tiles(every_backend, options):
    case = PROMPT.but(**options)
    if every_backend.startswith(("latent", "striped")):
        case = case.but(group=4, dim=512, v_dim=512)
    verify_case(case, "cpu" if every_backend == "cpu" else "cuda")


@over(
    {
        "64": BIAS,
        "128, a window": BIAS.but(dim=128, window_left=299),
        "256, float16": BIAS.but(dim=256, dtype=torch.float16, distance_bias=torch.float16),
        "FP8 queries": BIAS.but(dim=128, dtype=E4M3, q_scales="query head", kv_scales="head"),
        "unaligned rows of it": BIAS.but(distances=301),
    }
)
def test_a_bias_ends_among_the_steps(backend, case):
    verify_case(case, backend)


def test_the_reference_on_numbers_worked_by_hand():
    """Equal logits, so a row is the mean of the positions that it sees."""
    q, v = torch.zeros(6, 1, 1), torch.arange(6.0).view(6, 1, 1)

    def means(**options):
        return attend(q, q, v, causal=True, **options)[0].flatten().tolist()

    assert means(attention_chunk=4) == pytest.approx([0, 0.5, 1, 1.5, 4, 4.5])
    assert means(attention_chunk=2, first_key=1) == pytest.approx([0, 1, 1.5, 3, 3.5, 5])
    assert means(spans=[(1, 5)], window_left=1) == pytest.approx([0, 2, 2.5, 2.5, 2.5, 4.5])
    assert means(spans=[(1, 5)], window_left=1, span_window_left=1) == pytest.approx([0, 2, 2.5, 3, 3.5, 4.5])
    threefold = torch.tensor([1.0, 3.0]).log().expand(6, 1, 2)
    assert means(distance_bias=threefold)[:3] == pytest.approx([0, 1 / 4, 5 / 5])


def test_a_plan_copies_its_spans_and_keeps_its_chunk(device):
    problem = Problem(PROMPT.but(spans=IMAGES, attention_chunk=400), device)
    plan = problem.plan()
    problem.batch_options["spans"].bounds.fill_(-1)
    problem.verify(problem.run(plan))
    without = Problem(PROMPT.but(attention_chunk=400), device)
    without.update(plan)
    without.verify(without.run(plan))


@pytest.mark.gpu
def test_describe_walks_a_batch_with_spans(kernel):
    problem = Problem(PROMPT.but(spans=IMAGES), "cuda")
    assert re.search(r"[1-9]\d* prefill, [1-9]\d* decode", problem.describe(problem.plan()))


@pytest.mark.gpu
def test_a_graph_meets_spans_and_chunks_that_come_later(kernel):
    plain = Problem(PROMPT, "cuda")
    plan, result = plain.plan(), plain.new_result()
    plain.run(plan, result)
    graph = captured(lambda: plain.run(plan, result))
    later = Problem(PROMPT.but(spans=IMAGES, attention_chunk=800), "cuda")
    plan.update(plain.queries, plain.keys, attention_chunk=800, **later.batch_options)
    graph.replay()
    later.verify(result)


def test_under_torch_compile(device):
    problem = Problem(BIAS.but(spans=IMAGES, attention_chunk=400), device)
    options = problem.visibility | problem.batch_options | problem.run_options

    def call(out, lse):
        rapt.attention(problem.q, problem.k, problem.v, problem.queries, problem.keys, out=out, lse=lse, **options)

    result = problem.new_result()
    torch.compile(call, fullgraph=True, backend="aot_eager")(*result)
    problem.verify(result)


ONE = torch.zeros(1, 2, dtype=torch.int32)


@over(
    {
        "a negative chunk": ({"attention_chunk": -1}, "attention_chunk: expected 0"),
        "flat bounds": ({"spans": rapt.Spans(ONE[0])}, r"spans.bounds: expected .*\[spans, 2\]"),
        "no offsets": ({"spans": rapt.Spans(ONE)}, "spans.indptr"),
        "offsets past the spans": (
            {"spans": rapt.Spans(ONE, torch.tensor([0, 0, 1, 2]))},
            "spans.indptr: .* request 2",
        ),
        "overlapping spans": (
            {"spans": rapt.Spans(torch.tensor([[0, 9], [8, 12]]), torch.tensor([0, 0, 2, 2]))},
            "spans.bounds: .* request 1 fall to 8",
        ),
        "a bias for too few rows": ({"distance_bias": torch.zeros(5, 3, 8)}, "distance_bias: expected"),
    },
    "change, message",
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        Problem(PROMPT, "cpu").attention(**change)


def test_spans_are_refused_beside_a_mask():
    with pytest.raises(ValueError, match="spans: expected none beside a mask"):
        Problem(Case(mask="bool", spans=((),) * 4), "cpu").attention()
