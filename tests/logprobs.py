"""How an engine's runs are judged. A run has `prompts`, and `outputs` with their `tokens` and top logprobs."""

import random
from itertools import chain
from statistics import mean

import torch
from transformers import AutoModelForCausalLM, AutoProcessor

from small_models import IMAGE, VOCABULARY, random_image


def draw_prompts(*lengths):
    """And one more, which begins as the first does."""
    tokens = random.Random(0)
    prompts = [tokens.choices(range(3, VOCABULARY), k=length) for length in lengths]
    return [*prompts, prompts[0][:100] + prompts[1][:5]]


def inputs_of(folder, tokens):
    """As the engines' processors make them."""
    images = [random_image(place) for place, token in enumerate(tokens) if token == IMAGE]
    if not images:
        return {"input_ids": torch.tensor([tokens])}
    pixels = AutoProcessor.from_pretrained(folder).image_processor(images, return_tensors="pt")
    rows = iter(pixels.pop("num_soft_tokens_per_image"))
    parts = ([IMAGE + 1, *[IMAGE] * next(rows), IMAGE + 2] if token == IMAGE else [token] for token in tokens)
    ids = torch.tensor([list(chain.from_iterable(parts))])
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).long(), **pixels}


@torch.no_grad()
def error_over_plain_attention(folder, run):
    """The largest ratio, over the requests, of the engine's mean error to that of transformers in bfloat16."""
    exact, plain = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager", use_kernels=False)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ratios = []
    for prompt, output in zip(run["prompts"], run["outputs"], strict=True):
        inputs = inputs_of(folder, prompt + output["tokens"][:-1])
        tokens, got = torch.tensor([top[:5] for top in output["tops"]]).unbind(-1)
        want, usual = (
            model(**inputs).logits[0, -len(tokens) :].float().log_softmax(-1).gather(1, tokens.long())
            for model in (exact, plain)
        )
        ratios.append(float((got - want).abs().mean() / (usual - want).abs().mean()))
    return max(ratios)


def gap(first, second):
    """The mean difference of the logprobs that two runs share, until their tokens part."""
    differences = []
    for a, b in zip(first["outputs"], second["outputs"], strict=True):
        for step, tops in enumerate(zip(a["tops"], b["tops"], strict=True)):
            ours, theirs = map(dict, tops)
            differences += [abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys()]
            if a["tokens"][step] != b["tokens"][step]:
                break
    return mean(differences)
