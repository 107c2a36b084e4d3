"""A pretrained model from the hub generates the same text through Rapt. Without the hub, these tests skip."""

import functools
import http.server
import runpy
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch
from tiny_models import (
    generate_batch,
    transformers,
)

import rapt
from hub import huggingface_hub, skip_without_hub, why_unreachable

PRETRAINED = "openai-community/gpt2"


@pytest.fixture(scope="module")
def hub():
    skip_without_hub(PRETRAINED)


@pytest.fixture(scope="module")
def pretrained(hub):
    """The model with Rapt, a batch padded on the left, and the tokens that eager attention adds to it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        PRETRAINED, dtype=torch.float32, attn_implementation="rapt"
    )
    texts = [
        "The capital of France is",
        "def fibonacci(n):",
        "A lighthouse keeper rowed to the mainland every spring to buy oil, rope, flour and a year's supply of books, "
        "but this year, when he reached the harbour, he found that",
    ]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    model.set_attn_implementation("eager")
    tokens = model.generate(**batch, max_new_tokens=12, do_sample=False)[:, -12:].tolist()
    model.set_attn_implementation("rapt")
    return model, batch, tokens


def test_pretrained_model_generates_the_same_tokens_for_a_padded_batch(pretrained, calls):
    model, batch, want = pretrained
    assert model.generate(**batch, max_new_tokens=12, do_sample=False)[:, -12:].tolist() == want
    assert len(calls) == 12 * model.config.num_hidden_layers


def test_pretrained_model_generates_the_same_tokens_under_continuous_batching(pretrained, calls):
    model, batch, want = pretrained
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)]
    assert [result.generated_tokens for result in generate_batch(model, prompts, 12)] == want
    assert sum(isinstance(call.keys, rapt.PageList) for call in calls) >= 11 * model.config.num_hidden_layers
    assert model.config._attn_implementation == "rapt"


@pytest.mark.parametrize(
    ("chat_template", "text"), [(None, " 6, 7,"), ("{{ messages[0].content }} 6, 7,", " 8, 9,")], ids=["plain", "chat"]
)
def test_example_prints_text_and_speed(chat_template, text, hub, monkeypatch, capsys, calls):
    load_tokenizer = functools.partial(transformers.AutoTokenizer.from_pretrained, chat_template=chat_template)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load_tokenizer)
    monkeypatch.setattr(sys, "argv", ["generate.py", "1, 2, 3, 4, 5,", "--model", PRETRAINED, "--tokens", "4"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.splitlines()[0] == text and "tokens/s" in printed and calls


@pytest.fixture
def online(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()  # a session reads the proxies once
    yield
    huggingface_hub.close_session()


@pytest.mark.parametrize(("listens", "cause"), [(False, "ConnectError"), (True, "ReadTimeout")])
def test_a_hub_that_is_down_or_silent_is_a_reason_to_skip(listens, cause, online):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        assert cause in why_unreachable(f"http://127.0.0.1:{server.getsockname()[1]}", seconds=0.2)


def test_a_hub_that_answers_with_an_error_is_no_reason_to_skip(online):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:  # answers 501
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert why_unreachable(f"http://127.0.0.1:{server.server_port}", seconds=10) is None
