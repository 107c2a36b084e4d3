"""Where SGLang has no registry. These hooks are set only in a process that uses Rapt, since each imports its target."""

import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from _rapt_plugins import SGLANG_BACKEND as NAME
from _rapt_plugins._sglang_options import has_bidirectional_images
from rapt.sglang._backend import RaptBackend, RaptDraftSteps
from rapt.sglang._served import require_served_model
from rapt.sglang._sparse import REPLACEMENTS


@cache
def _hook(path: str, hook: Callable[..., Any], kind: HookType) -> None:
    """SGLang only logs a hook that it cannot apply, and passes over a target that another plug-in has."""
    target = f"sglang.srt.{path}"
    before = pkgutil.resolve_name(target)
    HookRegistry.register(target, hook, kind)
    HookRegistry.apply_hooks()
    if pkgutil.resolve_name(target) is before:
        raise RuntimeError(f"Rapt could not hook {target}")


def create_backend(runner: Any) -> RaptBackend:
    require_served_model(runner)
    if runner.use_mla_backend:
        _choose_forms_of_mla(runner.model_config.hf_text_config)
    if runner.spec_algorithm.is_speculative():
        _hook("speculative.draft_utils.DraftBackendFactory._create_backend", _with_rapt_drafts, HookType.AROUND)
        _hook("speculative.eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs", _capture_extend, HookType.AFTER)
    if has_bidirectional_images(runner.model_config) and runner.model_config.hf_config.model_type != "gemma3":
        _hook("models.gemma4_mm.Gemma4ForConditionalGeneration.prepare_attn_masks", _unless_rapt, HookType.AROUND)
    return RaptBackend(runner)


def replace_sparse_kernels() -> None:
    for method, replacement in REPLACEMENTS.items():
        _hook(f"layers.attention.dsa_backend.DeepseekSparseAttnBackend.{method}", replacement, HookType.REPLACE)


def _choose_forms_of_mla(config: Any) -> None:
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS as with_tails

    AttentionBackendRegistry.register(NAME, AttentionBackendRegistry.get_handler("fa3"))
    # SGLang scales Mistral Large 3's queries only where it joins their two parts.
    if NAME not in with_tails and not getattr(config, "llama_4_scaling", None):
        with_tails.append(NAME)


def _with_rapt_drafts(
    create: Callable[..., Any],
    factory: Any,
    field: str,
    makers: dict[str, Any],
    message: str,
    stamps_children: bool = False,
) -> Any:
    def make() -> tuple[str, object]:
        runner = factory.draft_model_runner
        if stamps_children:
            return NAME, RaptDraftSteps(runner, factory.topk, factory.speculative_num_steps)
        return NAME, create_backend(runner)

    return create(factory, field, makers | {NAME: make}, message, stamps_children)


def _capture_extend(_result: None, worker: Any) -> None:
    """SGLang captures the draft model's extend only for a fixed list of classes."""
    from sglang.srt.environ import envs
    from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
    from sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner import EAGLEDraftExtendCudaGraphRunner

    if (
        isinstance(worker.draft_extend_attn_backend, RaptBackend)
        and worker.target_worker.device == "cuda"
        and not check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED)
        and not envs.SGLANG_DISABLE_DRAFT_EXTEND_CUDA_GRAPH.get()
    ):
        worker.cuda_graph_runner_for_draft_extend = EAGLEDraftExtendCudaGraphRunner(worker)


def _unless_rapt(prepare: Callable[..., None], model: Any, batch: Any, *arguments: Any, **options: Any) -> None:
    """Gemma 4 would warn that its images stay causal, whereas Rapt finds them in the batch."""
    from sglang.srt.model_executor.forward_context import get_attn_backend

    if not isinstance(get_attn_backend().resolve(batch.forward_mode), RaptBackend):
        prepare(model, batch, *arguments, **options)
