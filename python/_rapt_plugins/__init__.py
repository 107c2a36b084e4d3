"""The entry points through which engines find Rapt.

An engine runs them in each of its processes, whichever back end it uses. They are outside the package `rapt`, so that
they load nothing of it.
"""

import logging
from importlib.metadata import version
from typing import Any

SGLANG_BACKEND = "rapt"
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


def _require_sglang() -> None:
    if not (installed := version("sglang")).startswith("1.0."):
        raise ImportError(f"Rapt's back end needs SGLang 1.0, but this is SGLang {installed}")


def register_with_sglang() -> None:
    """SGLang only logs a failure here. So the name is registered even then, and raises it once it is used."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS, register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    failure = None

    @register_attention_backend(SGLANG_BACKEND)  # type: ignore[untyped-decorator]
    def create(runner: Any) -> object:
        if failure is not None:
            raise RuntimeError(f"Rapt could not register with SGLang: {failure}") from failure
        from rapt.sglang import create_backend

        return create_backend(runner)

    def create_sparse(runner: Any) -> object:
        if _sglang_options.is_named(runner.server_args):
            from rapt.sglang import replace_sparse_kernels

            replace_sparse_kernels()
        return create_own_sparse(runner)

    add_attention_backend_choices([SGLANG_BACKEND])
    try:
        _require_sglang()
        from _rapt_plugins import _sglang_options

        create_own_sparse = ATTENTION_BACKENDS["dsa"]
        register_attention_backend("dsa")(create_sparse)
        _sglang_options.register()
    except Exception as error:
        failure = error
        raise
