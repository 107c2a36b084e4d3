"""The backward of a traced call. Only a trace imports this."""

import torch
from torch import Tensor

from rapt._tracing import NO_BACKWARD


@torch.library.custom_op("rapt::refuse_gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def refuse_gradient(gradient: Tensor) -> Tensor:
    """A compiled backward runs whole, with zeros for the outputs that take no part. For those, 0 is right."""
    if gradient.float().any():
        raise NotImplementedError(NO_BACKWARD)
    return gradient.new_zeros(())


refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))
