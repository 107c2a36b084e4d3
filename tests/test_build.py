"""What the build does with each kernel: it guards against slow code, prints its size, and tells it where it lies."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / "src" / "cuda" / "tools"
CHAIN = "float y = *x; " + "y = fmaf(y, y, y); " * 640 + "*x = y;"


def report(arch, spilled_bytes):
    return (
        f"ptxas info    : Compiling entry function 'kernel' for '{arch}'\n"
        f"    8 bytes stack frame, {spilled_bytes} bytes spill stores, {spilled_bytes} bytes spill loads\n"
    )


@pytest.mark.parametrize(
    "log, status, passes",
    [
        (report("sm_90a", 0), 0, True),
        (report("sm_80", 40) + report("sm_90a", 0), 0, True),
        (report("sm_90a", 40) + report("sm_80", 0), 0, False),
        ("ptxas info    : (C7512) Potential Performance Loss\n" + report("sm_90a", 0), 0, False),
        ("kernel.cuh(1): error: expected a declaration\n", 2, False),
    ],
)
def test_guard(log, status, passes):
    compiler = ["sh", "-c", 'printf %s "$0" >&2; exit "$1"', log, str(status)]
    result = subprocess.run(
        ["sh", TOOLS / "compile_kernel.sh", "true", *compiler], capture_output=True, text=True, check=False
    )
    assert (result.returncode == 0) == passes
    assert result.stdout.strip() == ("" if passes else log.strip())


@pytest.fixture(scope="module")
def compile_kernel(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("kernels")
    finish = folder / "finish_kernel"
    subprocess.run(["c++", "-std=c++20", TOOLS / "finish_kernel.cc", "-o", finish], check=True)

    def run(name, text, gpus=("90a",)):
        source = folder / f"{name}.cu"
        source.write_text(f'#include "cuda/ptx/copy.cuh"\nusing rapt::gpu::ptx::own_code;\n{text}')
        targets = [f"--generate-code=arch=compute_{gpu},code=sm_{gpu}" for gpu in gpus]
        nvcc = ["nvcc", "-std=c++20", f"-I{ROOT / 'src'}", *targets, "-c", source, "-o", f"{source}.o"]
        command = ["sh", TOOLS / "compile_kernel.sh", finish, *nvcc]
        return subprocess.run(command, capture_output=True, text=True, check=False), Path(f"{source}.o")

    return run


def test_code_sizes_are_printed_for_each_gpu(compile_kernel):
    result, _ = compile_kernel("chain", f"__global__ void chain(float* x) {{ {CHAIN} }}", gpus=("80", "90a"))
    assert re.findall(r"code size: chain for sm_(\d+), (\d+) KB", result.stdout) == [("80", "10"), ("90", "10")]


def test_a_range_of_code_that_is_only_half_filled_in_fails_the_build(compile_kernel):
    result, _ = compile_kernel("half", "__global__ void k(const char** to) { *to = own_code().begin; }")
    assert result.returncode != 0
    assert "both reads of ptx::own_code" in result.stderr


@pytest.mark.gpu
def test_a_kernel_finds_its_own_code(compile_kernel, hopper):
    result, built = compile_kernel(
        "mirror",
        f"""
        #include <cstdio>
        __global__ void mirror(float* x, char* copy, size_t* size) {{
          const auto [begin, end] = own_code();
          for (const char* at = begin; at < end; ++at) copy[(*size)++] = *at;
          {CHAIN}
        }}
        int main() {{
          struct {{ float x; size_t size; char copy[1 << 16]; }}* seen;
          cudaMallocHost(&seen, sizeof *seen);
          seen->size = 0;
          mirror<<<1, 1>>>(&seen->x, seen->copy, &seen->size);
          if (cudaDeviceSynchronize() != cudaSuccess) return 1;
          fwrite(seen->copy, 1, seen->size, stdout);
        }}""",
    )
    program = built.with_suffix(".out")
    subprocess.run(["nvcc", "-arch=sm_90a", built, "-o", program], check=True)
    code = subprocess.run([program], capture_output=True, check=True).stdout
    assert len(code) / 1024 == pytest.approx(int(re.search(r"(\d+) KB", result.stdout)[1]), abs=0.75)
    assert code in built.read_bytes()
