"""Generates text with a Hugging Face model whose attention Rapt computes, and prints the speed.

Needs the `transformers` extra. The model is downloaded on first use.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rapt.transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument("--attention", default="rapt", help="sdpa or eager, to compare")
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available() and rapt._core.cuda_kernels()
    device, dtype = ("cuda", torch.bfloat16) if has_gpu else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation=args.attention, dtype=dtype).to(device)
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": args.prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    inputs = inputs.to(device)

    model.generate(**inputs, max_new_tokens=2, do_sample=False).tolist()  # warms up
    start = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[0].tolist()
    seconds = time.perf_counter() - start

    new_tokens = tokens[inputs["input_ids"].shape[1] :]
    print(tokenizer.decode(new_tokens, skip_special_tokens=True))
    print(f"\n{len(new_tokens)} tokens, {len(new_tokens) / seconds:.1f} tokens/s: {args.attention}, {device}, {dtype}")


if __name__ == "__main__":
    main()
