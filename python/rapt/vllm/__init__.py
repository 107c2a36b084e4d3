"""The classes behind vLLM's `--attention-backend RAPT` and its two for MLA, imported once one is selected."""

from _rapt_plugins import vllm_problem

if problem := vllm_problem():
    raise ImportError(problem)

from rapt.vllm._backends import RaptBackend, RaptMLABackend, RaptSparseMLABackend

__all__ = ["RaptBackend", "RaptMLABackend", "RaptSparseMLABackend"]
