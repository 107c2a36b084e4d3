"""`generate.py JOB.json`: runs vLLM's engine on the job's prompts, and replaces the file with what it generated."""

import json
import os
import sys
from pathlib import Path

from cpu_platform import DEVICE, ENVIRONMENT, WITHOUT_GPU

os.environ |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
sys.path.append(str(Path(__file__).parents[1]))

from vllm import LLM, SamplingParams

from small_models import IMAGE, random_image


def lose_a_page():
    """A planted fault: every request reads its first page in place of its second."""
    from rapt.vllm import RaptBackend

    builder = RaptBackend.get_builder_cls()
    build = builder.build

    def build_with_fault(self, common_prefix_len, common_attn_metadata, fast_build=False):
        table = common_attn_metadata.block_table_tensor.clone()
        table[:, 1] = table[:, 0]
        return build(self, common_prefix_len, common_attn_metadata.replace(block_table_tensor=table), fast_build)

    builder.build = build_with_fault


def forget_invariance():
    """Another: vLLM's own kernels are batch-invariant, and Rapt's are not."""
    import rapt

    plan = rapt.Plan
    rapt.Plan = lambda *batch, **options: plan(*batch, **options | {"batch_invariant": False})


def forget_spans():
    """And another: images are causal."""
    import rapt

    rapt.Spans = lambda *_: None


def request_of(prompt):
    images = [random_image(place) for place, token in enumerate(prompt) if token == IMAGE]
    return {"prompt_token_ids": prompt} | ({"multi_modal_data": {"image": images}} if images else {})


def generate(engine, prompts, tokens):
    sampling = SamplingParams(temperature=0, max_tokens=tokens, logprobs=5, ignore_eos=True, detokenize=False)
    results = engine.generate([request_of(prompt) for prompt in prompts], sampling, use_tqdm=False)
    return [
        {"tokens": output.token_ids, "tops": [[(t, p.logprob) for t, p in top.items()] for top in output.logprobs]}
        for [output] in (result.outputs for result in results)
    ]


def under_other_loads(engine, prompts, outputs):
    """Each request alone; and all together, with the first half of what they have decoded as part of their prompts."""
    tokens = len(outputs[0]["tokens"])
    longer = [prompt + output["tokens"][: tokens // 2] for prompt, output in zip(prompts, outputs, strict=True)]
    alone = [generate(engine, [prompt], tokens)[0] for prompt in prompts]
    return {"alone": alone, "resumed": generate(engine, longer, tokens - tokens // 2)}


def main(path):
    job = json.loads(path.read_text())
    if job["fault"]:
        {"a lost page": lose_a_page, "no invariance": forget_invariance, "no spans": forget_spans}[job["fault"]]()
    engine = LLM(**job["arguments"] | (WITHOUT_GPU if DEVICE == "cpu" else {}), disable_log_stats=False)
    result = {"outputs": generate(engine, job["prompts"], job["tokens"])}
    if job["varies_load"]:
        result |= under_other_loads(engine, job["prompts"], result["outputs"])
    counts = {metric.name: metric.value for metric in engine.get_metrics() if hasattr(metric, "value")}
    path.write_text(json.dumps(result | {"counts": counts}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
