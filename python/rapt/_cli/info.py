"""Show the version, the devices and the kernels in this build."""

from argparse import ArgumentParser, Namespace

import torch

from rapt import _core


def add_arguments(parser: ArgumentParser) -> None:
    pass


def execute(args: Namespace) -> int:
    sections: dict[str, list[str]] = {
        "rapt": [_core.__version__],
        "torch": [torch.__version__],
        "CPU": [_core.cpu_description()],
        "GPU": _describe_gpus(),
        "kernels": _core.cuda_kernels() or ["none: built without CUDA"],
    }
    for title, lines in sections.items():
        print(f"{title:9}" + f"\n{'':9}".join(lines))
    return 0


def _describe_gpus() -> list[str]:
    if problem := _core.driver_problem():
        return [f"none usable: {problem}"]
    return [_describe_gpu(index) for index in range(torch.cuda.device_count())] or ["none"]


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    return f"cuda:{index} {gpu.name}, sm_{gpu.major}{gpu.minor}, {size}"
