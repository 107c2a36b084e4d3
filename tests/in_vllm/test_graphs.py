"""Full CUDA graphs, captured on a dummy batch as vLLM does."""

import pytest

pytest.importorskip("vllm")

from checked_layers import Grouped, Latent
from played_engine import DEEPSEEK, LONGEST

from staging import captured

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"])]


def verify_replays(engine, dummy, most_queries, steps):
    requests, rows, outputs = len(dummy), sum(dummy.values()), []
    engine.schedule(dummy)
    engine.slots.fill_(-1)
    engine.draw()
    metadata = engine.build(dummy, for_cudagraph_capture=True, max_query_len=most_queries, max_seq_len=LONGEST)
    engine.forward(metadata, rows)  # as vLLM does: it compiles its quantisation of the queries on first use
    graph = captured(lambda: outputs.append(engine.forward(metadata, rows)))
    for tokens in steps:
        engine.schedule(tokens)
        engine.draw()
        engine.build(tokens, requests, rows)
        graph.replay()
        engine.verify(tokens, outputs[-1])


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_one_graph_serves_any_mix(start, cache):
    engine = start(Grouped(dim=128), Grouped(dim=128, window=40, sinks=True), kv_cache_dtype=cache)
    steps = [{"a": 128}, {"a": 1, "b": 100, "c": 4}, {"a": 1, "b": 1, "c": 1}]
    verify_replays(engine, dict.fromkeys(range(16), 8), 128, steps)


@pytest.mark.parametrize("layer, model", [(Grouped, {}), (Latent, {"model": DEEPSEEK})])
def test_a_graph_of_decodes_outlives_eager_prompts(start, layer, model):
    engine = start(layer(), **model)
    engine.step({"b": 10, "a": 600})
    verify_replays(engine, dict.fromkeys(range(4), 1), 1, [{"a": 1, "b": 1}, {"b": 1}])
