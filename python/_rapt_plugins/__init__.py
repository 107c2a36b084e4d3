"""The entry points through which engines find Rapt.

An engine runs them in each of its processes, whichever back end it uses. They are outside the package `rapt`, so that
they load nothing of it.
"""

import logging
from importlib.metadata import version

_VLLM_BACKENDS = {
    "RAPT": "rapt.vllm.RaptBackend",
    "RAPT_MLA": "rapt.vllm.RaptMLABackend",
    "RAPT_MLA_SPARSE": "rapt.vllm.RaptSparseMLABackend",
}


def vllm_problem() -> str | None:
    """Why Rapt cannot serve the installed vLLM."""
    installed = version("vllm")
    return None if installed.startswith("0.36.") else f"Rapt's back end needs vLLM 0.36, but this is vLLM {installed}"


def _vllm_backend(name: str) -> object:
    """vLLM's member for one of Rapt's back ends, registered if need be."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if name not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(name, _VLLM_BACKENDS[name])
        # A spawned process unpickles its configuration before it runs any entry point.
        member.__reduce_ex__ = lambda _protocol: (_vllm_backend, (name,))
    return AttentionBackendEnum[name]


def register_with_vllm() -> None:
    try:
        for name in _VLLM_BACKENDS:
            _vllm_backend(name)
    except Exception:
        # A release that takes no new names says only that it does not know RAPT.
        if (problem := vllm_problem()) is None:
            raise
        logging.getLogger("vllm.rapt").warning(problem)
