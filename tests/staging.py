"""What tests of graphs and streams need on a GPU."""

import copy

import torch

import rapt
from cases import Problem, captured, offsets_of, poisoned
from forced_kernel import falling_back
from problems import assert_same_results
from reference import bits_of


class Stage:
    """Fixed tensors that take on the contents of each of several problems, as a server's do under CUDA graphs.

    They all lie in one buffer, so that a single kernel can write them.
    """

    def __init__(self, cases):
        self.problems = [Problem(case, "cuda") for case in cases]
        tensors = [(p.q, p.k, p.v, p.queries, p.keys.indptr, p.keys.indices, p.keys.lengths) for p in self.problems]
        self._largest = [max(alike, key=len) for alike in zip(*tensors, strict=True)]
        self._offsets = offsets_of([-(-tensor.nbytes // 512) * 512 for tensor in self._largest])
        self.buffer, *self.images = (poisoned((self._offsets[-1],), torch.uint8, "cuda") for _ in range(len(cases) + 1))
        for image, contents in zip(self.images, tensors, strict=True):
            for view, content in zip(self._views(image), contents, strict=True):
                view[: len(content)] = content

        self.fixed = fixed = copy.copy(max(self.problems, key=lambda problem: len(problem.q)))
        fixed.q, fixed.k, fixed.v, fixed.queries, *pages = self._views(self.buffer)
        if fixed.case.v_place == "in k":
            fixed.v = fixed.k[..., : fixed.v_dim]
        fixed.keys = rapt.PageList(*pages, page_size=fixed.case.page_size)
        self.load(0)

    def _views(self, buffer):
        return [
            buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for offset, tensor in zip(self._offsets, self._largest, strict=False)
        ]

    def load(self, step):
        torch.bitwise_or(self.images[step], 0, out=self.buffer)  # a kernel, which `copy_` is not

    def verify_replays(self, graph, result, before_replay=lambda step: None):
        for step in [*range(len(self.problems)), 0]:
            self.load(step)
            for part in result:
                bits_of(part).fill_(-1)
            before_replay(step)
            graph.replay()
            self.problems[step].verify(result)


def occupy_stream(tenths: int = 1) -> torch.cuda.Event:
    """Queues work for about so many tenths of a second, and returns the event of its end."""
    torch.cuda._sleep(tenths * 200_000_000)
    return torch.cuda.current_stream().record_event()


def verify_on_streams(problems: list[Problem], streams: list[torch.cuda.Stream]) -> None:
    """Each problem runs ten times on its own stream, and all calls are queued before any starts."""
    results = [[problem.new_result() for _ in range(10)] for problem in problems]
    problems[0].attention()  # CUDA loads a kernel at its first launch, and that synchronises
    start = occupy_stream()
    for problem, stream, own_results in zip(problems, streams, results, strict=True):
        stream.wait_event(start)
        with torch.cuda.stream(stream):
            for result in own_results:
                problem.attention(result, scratch=None)
    torch.cuda.synchronize()
    for problem, own_results in zip(problems, results, strict=True):
        for result in own_results:
            problem.verify(result)


def verify_while_most_sms_are_held(problem: Problem, blocks_per_sm: int) -> None:
    """The blocks that merge a unit together cannot all be resident, and the bits must not depend on which are.

    `blocks_per_sm` of the kernel that serves the dims of MLA, forced or not, fill an SM.
    """
    scratch, results = problem.new_scratch(), [problem.new_result() for _ in range(4)]
    alone = problem.attention(scratch=scratch)
    problem.verify(alone)

    # Requests that cannot be split, each of which keeps one block busy for tens of milliseconds.
    requests, pages = torch.cuda.get_device_properties(0).multi_processor_count - 8, 2**14
    q, k = problem.q.new_zeros(requests, 16, 576), problem.k.new_zeros(1, 64, 1, 576)
    keys = rapt.BlockTable(problem.index([[0] * pages]).repeat(requests, 1), problem.index([64 * pages] * requests), 64)
    torch.cuda.synchronize()
    for _ in range(blocks_per_sm):
        with torch.cuda.stream(torch.cuda.Stream()), falling_back():
            rapt.attention(q, k, k[..., :512], rapt.Uniform(requests, 1), keys, scratch=scratch[:0])
    for result in results:
        problem.attention(result, scratch=scratch)
    torch.cuda.synchronize()
    for result in results:
        assert_same_results(result, alone)


def verify_repeats_and_replays(problem: Problem, planned: bool) -> None:
    """Calls back to back, eager and from a graph, all give the bits of the first."""
    plan, scratch = problem.plan(), problem.new_scratch()

    def call(result):
        return problem.run(plan, result) if planned else problem.attention(result, scratch=scratch)

    first, *repeats = [problem.new_result() for _ in range(6)]
    problem.verify(call(first))

    def back_to_back():
        for result in repeats:
            call(result)

    graph = captured(back_to_back)
    for launch in (back_to_back, graph.replay, graph.replay) * 4:
        launch()
        for result in repeats:
            assert_same_results(result, first)
            for part in result:
                bits_of(part).fill_(-1)
