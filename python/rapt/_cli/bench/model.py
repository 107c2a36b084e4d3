"""What runs before and after attention in a transformer's layer."""

import ctypes

import torch
from torch import Tensor
from torch.nn.functional import linear

from rapt._cli.bench.workload import Call, Layer

_TOKENS, _HIDDEN = 16, 4096  # so few tokens that the products are bound by memory, and do not heat the card
_WEIGHTS_OVER_L2 = 3
_WIDTH_STEP = 2048  # widths that models have, and for which cuBLAS has its usual kernels
_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38


def l2_bytes() -> int:
    """Of the current GPU. It comes from the driver, since torch 2.4 does not tell."""
    index, size = torch.cuda.current_device(), ctypes.c_int()
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver.cuDeviceGetAttribute(ctypes.byref(size), _CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, index):
        raise RuntimeError(f"cannot read the size of L2: CUDA driver error {status}")
    return size.value


class Model:
    """Two matrix products, whose weights push a call's data and code out of L2."""

    def __init__(self, device: torch.device, l2_bytes: int) -> None:
        rows = _WEIGHTS_OVER_L2 * l2_bytes / (_HIDDEN * torch.bfloat16.itemsize)
        width = max(round(rows / _WIDTH_STEP) * _WIDTH_STEP - _HIDDEN, _HIDDEN)
        self._hidden, self._before, self._after = (
            torch.randn(count, _HIDDEN, dtype=torch.bfloat16, device=device) for count in (_TOKENS, width, _HIDDEN)
        )

    def around(self, attend: Call) -> Call:
        """A whole layer, which returns the attention's output."""

        def run(layer: Layer) -> Tensor:
            linear(self._hidden, self._before)
            q = layer.q.view(torch.uint8) if layer.q.itemsize == 1 else layer.q  # torch cannot multiply FP8
            q.mul_(1)  # as the rotary embedding does, this leaves Q in L2
            out = attend(layer)
            linear(self._hidden, self._after)
            return out

        return run
