"""Decode context parallelism, with a process for each of two ranks. Each holds every other key."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("vllm")

from cpu_platform import DEVICE

RANKS = 2


def test_two_ranks(tmp_path):
    if DEVICE == "cuda" and torch.cuda.device_count() < RANKS:
        pytest.skip("needs two GPUs")
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(here), *sys.path])}
    command = [sys.executable, here / "sharded_rank.py", tmp_path]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(RANKS)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
