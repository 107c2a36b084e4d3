"""The guard that fails a build on spills and on serialised wgmma, and reports code sizes."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

GUARD = Path(__file__).parents[1] / "src" / "cuda" / "report_ptxas.sh"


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
    result = subprocess.run(["sh", GUARD, *compiler], capture_output=True, text=True, check=False)
    assert (result.returncode == 0) == passes
    assert result.stdout.strip() == ("" if passes else log.strip())


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_code_sizes_are_printed_for_each_gpu(tmp_path):
    source = tmp_path / "chain.cu"
    source.write_text("__global__ void chain(float* x) { float y = *x; " + "y = fmaf(y, y, y); " * 640 + "*x = y; }")
    gpus = [f"--generate-code=arch=compute_{gpu},code=sm_{gpu}" for gpu in ("80", "90a")]
    command = ["sh", GUARD, "nvcc", *gpus, "-c", source, "-o", f"{source}.o"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"code size: chain for sm_(\d+), (\d+) KB", printed) == [("80", "10"), ("90", "10")]
