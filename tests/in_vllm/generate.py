"""`generate.py JOB.json`: runs vLLM's engine on the job's prompts, and replaces the file with what it generated."""

import json
import os
import sys
from pathlib import Path

from cpu_platform import DEVICE, ENVIRONMENT, WITHOUT_GPU

os.environ |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

from vllm import LLM, SamplingParams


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


def main(path):
    job = json.loads(path.read_text())
    if job["loses_a_page"]:
        lose_a_page()
    engine = LLM(**job["arguments"] | (WITHOUT_GPU if DEVICE == "cpu" else {}), disable_log_stats=False)
    sampling = SamplingParams(temperature=0, max_tokens=job["tokens"], logprobs=5, ignore_eos=True, detokenize=False)
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in job["prompts"]], sampling, use_tqdm=False)
    outputs = [
        {"tokens": output.token_ids, "tops": [[(t, p.logprob) for t, p in top.items()] for top in output.logprobs]}
        for [output] in (result.outputs for result in results)
    ]
    counts = {metric.name: metric.value for metric in engine.get_metrics() if hasattr(metric, "value")}
    path.write_text(json.dumps({"outputs": outputs, "counts": counts}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
