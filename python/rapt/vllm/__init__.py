"""The classes behind vLLM's `--attention-backend RAPT` and `RAPT_MLA`. vLLM imports this once one is selected."""

from _rapt_plugins import vllm_problem

if problem := vllm_problem():
    raise ImportError(problem)

from rapt.vllm._backends import RaptBackend, RaptMLABackend

__all__ = ["RaptBackend", "RaptMLABackend"]
