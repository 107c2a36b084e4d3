"""Several threads at once: with plans and streams of their own, or all on one plan."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import doors
import rapt
from cases import E4M3, Case, Problem, Result
from problems import assert_same_results
from reference import assert_rows_close
from routes import ROUTES, Route, along, taking
from staging import occupy_stream

SPLIT = Case(q_lengths=(1, 1, 1), key_lengths=(5000, 17, 1200), kv_heads=1, group=8, causal=True)
CALLS_PER_THREAD = 8

pytestmark = pytest.mark.usefixtures("several_threads")


def verify_at_once(problems: list[Problem], calls: list[Callable[[Problem], Result]]) -> None:
    """On a GPU the streams are held back at first, so that kernels overlap however slowly the threads queue them."""
    is_gpu, barrier = problems[0].device == "cuda", threading.Barrier(len(problems), timeout=60)
    start = occupy_stream() if is_gpu else None

    def work(problem, call):
        torch.get_num_threads()  # which gives a new thread torch's count now, and not between two calls
        with torch.cuda.stream(torch.cuda.Stream()) if is_gpu else contextlib.nullcontext():
            if is_gpu:
                start.wait()
            barrier.wait()
            return [call(problem) for _ in range(CALLS_PER_THREAD)]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(work, problems, calls))
    if is_gpu:
        torch.cuda.synchronize()
    for problem, (first, *repeats) in zip(problems, results, strict=True):
        problem.verify(first)
        for result in repeats:
            assert_same_results(result, first)
    if is_gpu:
        torch.cuda.empty_cache()  # torch would keep each stream's scratch for that stream alone


@along(taking(SPLIT, ROUTES))
def test_threads_on_one_kernel(route):
    cases = [SPLIT.but(key_lengths=(5000 - 900 * seed, 17, 1200 + seed), seed=seed) for seed in range(4)]
    verify_at_once([route.draw(case) for case in cases], [route.open() for _ in cases])


@along(Route(door, kernel) for door in (doors.ATTENTION, doors.PLAN) for kernel in ("cpu", "default"))
def test_threads_on_different_kernels(route):
    cases = [
        SPLIT,
        SPLIT.but(kv_dtype=E4M3, dim=256),
        SPLIT.but(q_lengths=(50, 17, 9), dim=192, v_dim=128),
        SPLIT.but(q_lengths=(1, 17, 40), kv_heads=4),
        SPLIT.but(dim=576, v_dim=512, v_place="in k"),
        SPLIT.but(dim=68),
    ]
    verify_at_once([route.draw(case) for case in cases], [route.open() for _ in cases])


def use_while_another_thread_updates(device: str, method: str) -> None:
    """Each plan grows several times. Whichever batch a run meets, its first request is the same."""
    problem = Problem(Case((1,) * 1024, (16,) * 1024, q_form="uniform", key_form="table", dim=64), device)
    table, lengths = problem.keys.table, problem.keys.lengths
    steps = [(rapt.Uniform(n, 1), rapt.BlockTable(table[:n], lengths[:n], 16)) for n in (1, 8, 64, 1024, 2)]
    plans, want = [problem.plan(scratch=None)], problem.expected.out[:1]
    assert_rows_close(problem.run(plans[0]).out[:1], want, problem.q.dtype)
    sys.setswitchinterval(1e-5)
    end = time.monotonic() + 2

    def use():
        for uses in itertools.count():
            if time.monotonic() > end:
                return uses
            if method == "describe":
                assert "items" in problem.describe(plans[0])
            else:
                assert_rows_close(plans[0].run(problem.q, problem.k, problem.v)[:1], want, problem.q.dtype)

    with ThreadPoolExecutor(2) as pool:
        users = [pool.submit(use) for _ in range(2)]
        while time.monotonic() < end:
            plans[0] = problem.plan(queries=steps[0][0], keys=steps[0][1], scratch=None)
            for step in steps * 3:
                plans[0].update(*step)
        assert all(user.result() > 1 for user in users)


def describe_while_another_thread_replaces_a_large_batch() -> None:
    """Both calls then take milliseconds, so they meet."""
    q, cache = torch.zeros(300_000, 1, 8), torch.zeros(1, 16, 1, 8)
    table, lengths = torch.zeros(len(q), 1, dtype=torch.int32), torch.full((len(q),), 16)
    steps = [(rapt.Uniform(n, 1), rapt.BlockTable(table[:n], lengths[:n], 16)) for n in (len(q), len(q) // 2)]
    plans = [rapt.Plan(*step, num_q_heads=1, num_kv_heads=1, head_dim=8, dtype=q.dtype) for step in steps]
    descriptions = {plan.describe(q, cache, cache) for plan in plans}

    def update():
        for step in steps * 50:
            plans[0].update(*step)

    with ThreadPoolExecutor(1) as pool:
        updates = pool.submit(update)
        while not updates.done():
            assert plans[0].describe(q, cache, cache) in descriptions
        updates.result()


def run_apart(call: str, **variables: str) -> None:
    """In a process of its own, since the failures are a crash and a deadlock that holds the interpreter's lock."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    code = f"import test_threads; test_threads.{call}"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=90)


@pytest.mark.parametrize("method", ["run", "describe"])
def test_one_plan_may_be_used_while_another_thread_updates_it(device, method):
    run_apart(f"use_while_another_thread_updates({device!r}, {method!r})")


def test_describe_never_reads_a_batch_that_an_update_has_freed():
    """With these settings glibc unmaps or overwrites what is freed."""
    call = "describe_while_another_thread_replaces_a_large_batch()"
    run_apart(call, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_PERTURB_="165")
