"""Separate plans, and calls without one, from several threads at once, each on a stream of its own."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import doors
from cases import E4M3, Case, Problem, Result
from problems import assert_same_results
from routes import ROUTES, Route, along, taking
from staging import occupy_stream

SPLIT = Case(q_lengths=(1, 1, 1), key_lengths=(5000, 17, 1200), kv_heads=1, group=8, causal=True)
CALLS_PER_THREAD = 8


def verify_at_once(problems: list[Problem], calls: list[Callable[[Problem], Result]]) -> None:
    """On a GPU the streams are held back at first, so that kernels overlap however slowly the threads queue them."""
    is_gpu, barrier = problems[0].device == "cuda", threading.Barrier(len(problems), timeout=60)
    start = occupy_stream() if is_gpu else None

    def work(problem, call):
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
