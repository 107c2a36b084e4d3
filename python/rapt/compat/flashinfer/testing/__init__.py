"""Tools for benchmarks."""

from rapt.compat.flashinfer._refusals import missing_names
from rapt.compat.flashinfer.testing import utils
from rapt.compat.flashinfer.testing.utils import bench_gpu_time

__all__ = ["bench_gpu_time", "utils"]
__getattr__ = missing_names(__name__)
