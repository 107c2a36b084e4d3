"""`vllm serve`, as the README shows it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

pytest.importorskip("vllm")

from cpu_platform import DEVICE, ENVIRONMENT, WITHOUT_GPU
from vllm.utils.network_utils import get_open_port

from hub import skip_without_hub

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"max_model_len": 512, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.1}


def post(port, path, body):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return json.load(connection.getresponse())


@pytest.fixture
def ask(device):
    if device != DEVICE:
        pytest.skip(f"vLLM's platform here is {DEVICE}")
    skip_without_hub(PRETRAINED)
    port = get_open_port()
    command = [sys.executable, Path(__file__).with_name("command.py"), "serve", PRETRAINED]
    command += ["--attention-backend", "RAPT", "--host", "127.0.0.1", "--port", str(port)]
    for name, value in (SETTINGS | (WITHOUT_GPU if DEVICE == "cpu" else {})).items():
        text = value if isinstance(value, str) else json.dumps(value)
        command.append(f"--{name}" if value is True else f"--{name}={text}")

    def once_it_is_up(**request):
        while server.poll() is None:
            with contextlib.suppress(ConnectionRefusedError):
                return post(port, "/v1/chat/completions", request)
            time.sleep(1)
        pytest.fail("the server has ended")

    with subprocess.Popen(command, env=os.environ | ENVIRONMENT) as server:
        yield once_it_is_up
        server.terminate()


def test_a_pretrained_model_answers(ask):
    reply = ask(messages=[{"role": "user", "content": "What is the capital of France?"}], temperature=0, max_tokens=7)
    assert reply["choices"][0]["message"]["content"] == "The capital of France is Paris."
