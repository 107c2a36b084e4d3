"""Whether torch must see a call. It cannot see a native one, which reads and writes through addresses.

Every call uses the private names here, so a torch without one of them fails at once.
"""

from torch._C import (
    DispatchKey,
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _get_dispatch_mode,
    _is_tracing,
    _len_torch_dispatch_stack,
    _TorchDispatchModeKey,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

NO_BACKWARD = "Rapt has no backward pass: call it under torch.no_grad(), or on detached tensors, to go without one"

_TRACING_MODES = (_TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FUNCTIONAL)


def is_traced() -> bool:
    """True under any of torch's tracers, fake tensors, forward-mode gradients and the transforms of `torch.func`."""
    if is_dynamo_compiling():
        return True
    # Every eager call comes here, so the quick tests go first. A mode before dispatch is not on the stack.
    if (_len_torch_dispatch_stack() or _python_dispatch._is_in_torch_dispatch_mode) and builds_graph():
        return True
    return _is_tracing() or _are_functorch_transforms_active() or forward_ad._current_level >= 0


def builds_graph() -> bool:
    """True under `make_fx`, `torch.export`, `torch.jit.trace` and fake tensors."""
    return (
        _is_tracing()
        or any(_get_dispatch_mode(mode) is not None for mode in _TRACING_MODES)
        or _dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
    )


def refuse_transforms() -> None:
    if _are_functorch_transforms_active():
        raise NotImplementedError("Rapt has no rules for the transforms of torch.func: call it outside them")


def has_dual_level() -> bool:
    """Whether any tensor may have a forward-mode gradient."""
    return forward_ad._current_level >= 0
