"""Torch's tracers other than torch.compile. Each takes a function and example inputs, and returns a graph."""

import torch
from functorch.compile import aot_function, nop
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # `torch.jit.trace` in the releases that have it


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, k, v):
        return self.function(k, v)


def exported(function, *examples, strict):
    return torch.export.export(Module(function), examples, strict=strict)


TRACERS = {
    "make_fx": lambda function, *examples: make_fx(function)(*examples),
    "make_fx, symbolic": lambda function, *examples: make_fx(function, tracing_mode="symbolic")(*examples),
    "make_fx, before dispatch": lambda function, *examples: make_fx(function, pre_dispatch=True)(*examples),
    "jit": lambda function, *examples: jit_trace(function, examples),
    "aot_function": lambda function, *examples: aot_function(function, nop),
}
EXPORTS = {
    "export": lambda *arguments: exported(*arguments, strict=False).module(),
    "strict export": lambda *arguments: exported(*arguments, strict=True).module(),
    "functional export": lambda *arguments: exported(*arguments, strict=False).run_decompositions().module(),
}


def operands(*values):
    return torch.zeros(2, 1, 8), torch.tensor(values, dtype=torch.float32).view(2, 1, 1).repeat(1, 1, 8)


def verify(trace, function):
    graph = trace(function, *operands(0, 2))
    for values, mean in [((2, 4), 3), ((4, 10), 7), ((1, 3), 2)]:  # `torch.jit` optimises after the first run
        assert torch.equal(graph(*operands(*values)), torch.full((2, 1, 8), mean))
