"""What the tests of torch.compile share. Tracing needs no code generator, so most do without inductor."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

import rapt
from cases import Case, Result

UNCOMPILED = "a function that calls Rapt runs uncompiled"
SMALL = Case(dim=64, causal=True, padding_rows=0)
SAME_SHAPES = [
    SMALL.but(q_lengths=q_lengths, key_lengths=key_lengths, key_form="table", seed=seed)
    for seed, (q_lengths, key_lengths) in enumerate([((1, 5), (900, 30)), ((4, 2), (17, 905)), ((3, 3), (911, 20))])
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    rapt._plan_numbers.drop_spares()
    with warnings.catch_warnings(), torch._inductor.config.patch(compile_threads=1):  # a pool is slow to start
        warnings.filterwarnings("error", UNCOMPILED)  # or a test would pass without the compiler
        yield


def one_trace():
    return torch._dynamo.config.patch(error_on_recompile=True)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def graphed(function):
    return compiled(function, "inductor", mode="reduce-overhead")


def attend_with(function, problem):
    options = problem.visibility | problem.batch_options | problem.run_options
    return Result(*function(problem.q, problem.k, problem.v, problem.queries, problem.keys, return_lse=True, **options))


def run_plan(plan, q, k, v):
    return plan.run(q, k, v, return_lse=True)


def run_with(function, plan, problem):
    return Result(*function(plan, problem.q, problem.k, problem.v))


def recordings() -> int:
    """The number of CUDA graphs that torch holds."""
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    return sum(1 + root.num_descendants() for root in manager.get_roots()) if manager else 0


def run_in_new_process(code):
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=300)
