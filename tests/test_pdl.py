"""Which kernels of a captured graph may start before their predecessors have ended."""

import ctypes

import pytest
import torch

import rapt
from cases import Case, Problem
from reference import bits_of

triton = pytest.importorskip("triton")

# Only sm_90 code has PDL, and a build that has the prefill kernel for this GPU is such.
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernel", ["prefill"], indirect=True)]


@triton.jit
def idle(rows):
    pass


def programmatic_edges(graph: torch.cuda.CUDAGraph) -> int:
    most = 64
    sources, targets, count = (ctypes.c_void_p * most)(), (ctypes.c_void_p * most)(), ctypes.c_size_t(most)
    edges = (ctypes.c_ubyte * 8 * most)()  # of CUgraphEdgeData: two ports, then the type
    get_edges = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2
    assert get_edges(ctypes.c_void_p(graph.raw_cuda_graph()), sources, targets, edges, ctypes.byref(count)) == 0
    return sum(edge[2] == 1 for edge in edges[: count.value])


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        ("torch run", 0),
        ("torch update run", 0),
        ("torch run run run", 2),
        ("run torch run", 0),
        ("torch append run", 1),
        ("torch foreign run", 0),
        ("torch foreign_with_pdl run", 2),
    ],
)
def test_a_graph_has_pdl_only_after_a_kernel_that_triggers_early(kernel, sequence, expected):
    problem = Problem(Case(causal=True, q_lengths=(40, 1), key_lengths=(300, 70)), "cuda")
    plan, result = problem.plan(), problem.new_result()
    rows, cache = problem.q.new_zeros(1, 1, 128), problem.q.new_zeros(1, 16, 1, 128)
    other_cache, slots = cache.clone(), problem.index([0])
    steps = {
        "torch": rows.neg_,
        "update": lambda: problem.update(plan),
        "run": lambda: problem.run(plan, result),
        "append": lambda: rapt.append(rows, rows, cache, other_cache, slots),
        "foreign": lambda: idle[(1,)](rows),
        "foreign_with_pdl": lambda: idle[(1,)](rows, launch_pdl=True),
    }
    chosen = [steps[name] for name in sequence.split()]
    for step in chosen:  # CUDA loads a kernel at its first launch
        step()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        for step in chosen:
            step()
    assert programmatic_edges(graph) == expected
    bits_of(result.out).fill_(-1)
    graph.replay()
    problem.verify(result)
