"""`run_engine.py JOB.json`: runs SGLang's engine on the job's prompts, and replaces the file with what it generated.

The engine's processes import this file too.
"""

import json
import os
import sys
from pathlib import Path

from without_gpu import DEVICE

sys.path.append(str(Path(__file__).parents[1]))


def forget_images():
    """A planted fault: images are causal."""
    import rapt

    rapt.Spans = lambda *_: None


if os.environ.get("PLANTED_FAULT"):
    forget_images()


def generate(engine, prompts, tokens):
    from small_models import IMAGE, random_image

    images = [[random_image(place) for place, token in enumerate(prompt) if token == IMAGE] for prompt in prompts]
    marked = {IMAGE: [IMAGE + 1, IMAGE, IMAGE + 2]}  # SGLang adds no marks round an image in a prompt of ids
    results = engine.generate(
        input_ids=[[part for token in prompt for part in marked.get(token, [token])] for prompt in prompts],
        image_data=images if any(images) else None,
        sampling_params={"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True},
        return_logprob=True,
        top_logprobs_num=5,
    )
    return [
        {
            "tokens": result["output_ids"],
            "tops": [
                [(token, logprob) for logprob, token, _ in top] for top in result["meta_info"]["output_top_logprobs"]
            ],
            "cached": result["meta_info"]["cached_tokens"],
            "verifications": result["meta_info"].get("spec_verify_ct", 0),
        }
        for result in results
    ]


def main(path):
    import sglang

    job = json.loads(path.read_text())
    # The default listens on every address.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{path.with_suffix('.store')}"
    engine = sglang.Engine(device=DEVICE, **job["arguments"])
    rounds = [generate(engine, prompts, job["tokens"]) for prompts in job["rounds"]]
    engine.shutdown()
    path.write_text(json.dumps([output for outputs in rounds for output in outputs]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
