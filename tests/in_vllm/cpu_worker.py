"""vLLM's GPU worker and model runner on the CPU, without graphs. Triton's interpreter runs their kernels."""

from contextlib import nullcontext

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (vLLM's own stand-ins for streams and events)
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

for name in ("reset_peak_memory_stats", "memory_reserved", "memory_allocated", "current_device_index"):
    setattr(torch.accelerator, name, lambda *_: 0)
torch.accelerator.memory_stats = lambda *_: {}
gpu_worker.kernel_warmup = GPUModelRunner._dummy_sampler_run = lambda *_, **__: None


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        place = (self.rank, self.distributed_init_method, self.local_rank)
        gpu_worker.init_worker_distributed_environment(self.vllm_config, *place, "gloo")
        self.init_snapshot = gpu_worker.MemorySnapshot(device=self.device)
        self.requested_memory = self.init_snapshot.free_memory
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()
