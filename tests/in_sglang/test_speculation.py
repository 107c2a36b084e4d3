"""Drafting and verifying, as chains and as trees."""

import random

import pytest
import torch

pytest.importorskip("sglang")

from played_scheduler import Token, latent_layer, layer
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.speculative.eagle_info import EagleVerifyInput
from sglang.srt.speculative.eagle_utils import per_step_draft_out_cache_loc

from cases import E4M3, over

MODELS = {
    "windows and sinks": ((layer(window=3, sinks=True), layer(sinks=True), layer(window=40)), {"window_pool": True}),
    "a window in one pool, e4m3": ((layer(window=40, scales=(0.5, 2.0)), layer()), {"kv_dtype": E4M3}),
    "chunks": ((layer(use_irope=True), layer()), {"chunk": 48, "window_pool": True}),
    "MLA": ((latent_layer(),), {}),
}
PROMPTS = {0: 142, 1: 1, 2: 46}  # drafts cross the ends of chunks
TOKENS, STEPS = 7, 4

pytestmark = [
    over(MODELS, "layers, options"),
    pytest.mark.parametrize("page_size", [1, 16]),
    pytest.mark.parametrize("branches", [1, 3]),
]


@pytest.fixture
def scheduler(start, layers, options, page_size, branches):
    speculation = {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": branches}
    scheduler = start(*layers, page_size=page_size, speculative_num_draft_tokens=TOKENS, **speculation, **options)
    scheduler.extend(PROMPTS)
    return scheduler


def child_of(parent, request, slot):
    node = Token(len(request.tokens) if parent is None else parent.position + 1, slot)
    node.ancestors = [*(parent.ancestors if parent else ()), node]
    return node


@pytest.mark.parametrize("in_graph", [False, True])
def test_verifying(scheduler, device, branches, in_graph):
    dice = random.Random(0)
    for numbers in [(0, 1, 2), (2, 0, 1)]:
        requests, trees, mask = [scheduler.requests[number] for number in numbers], [], []
        for request in requests:
            nodes = []
            for nth in range(TOKENS):
                parent = dice.choice(nodes[-branches:]) if nodes else None
                nodes.append(child_of(parent, request, scheduler.slot_at(request, len(request.tokens) + nth)))
            for node in nodes:
                mask += [True] * len(request.tokens) + [any(key is each for each in node.ancestors) for key in nodes]
            trees.append(nodes)
        spec_info = EagleVerifyInput.create_idle_input(branches, STEPS, TOKENS, device)
        spec_info.custom_mask = torch.tensor(mask, device=device)
        batch = scheduler.batch(ForwardMode.TARGET_VERIFY, requests, trees, spec_info=spec_info)
        scheduler.run(batch, requests, trees, in_graph)
        scheduler.extend(dict.fromkeys(numbers, 2), ForwardMode.DRAFT_EXTEND_V2, in_graph)


def test_drafting(scheduler, branches):
    scheduler.runner.draft_attention_backend = None
    steps = DraftBackendFactory(scheduler.runner, branches, STEPS).create_decode_backend()
    requests, trees = scheduler.requests[:3], []
    for request in requests:
        nodes = []
        for nth in range(branches * STEPS):
            slot = scheduler.slot_at(request, len(request.tokens) + nth)
            nodes.append(child_of(nodes[-1] if nth % STEPS else None, request, slot))
        trees.append(nodes)
    batch = scheduler.batch(ForwardMode.DECODE, requests, trees)
    steps.init_forward_metadata(batch)
    slots = per_step_draft_out_cache_loc(batch.out_cache_loc, len(requests), branches, STEPS)
    assert len(steps.attn_backends) == STEPS - 1
    for nth, backend in enumerate(steps.attn_backends):
        batch.out_cache_loc, inputs = slots[nth], scheduler.draw(len(requests) * branches)
        outputs = scheduler.forward(backend, batch, inputs)
        scheduler.check(requests, [nodes[nth::STEPS] for nodes in trees], inputs, outputs, trees)
