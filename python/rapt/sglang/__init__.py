"""What lies behind SGLang's `--attention-backend rapt`, imported once that is named."""

from rapt.sglang._backend import RaptBackend
from rapt.sglang._hooks import create_backend, replace_sparse_kernels
from rapt.sglang._served import require_served_options

__all__ = ["RaptBackend", "create_backend", "replace_sparse_kernels", "require_served_options"]
