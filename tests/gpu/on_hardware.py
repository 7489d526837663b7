"""Verify the CUDA provider on a real GPU, and time it.

    python tests/gpu/on_hardware.py

It runs the provider test kit, the kernel and model comparisons, capture, DLPack, training steps and the benchmark.
It needs pytest, ferrule-ep-cuda with its extra, and ferrule-ep-training; it uses no network, Ray or pyopencl.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = ["contract", "kernels", "sessions", "models", "random_graphs", "training", "hardware"]


def main():
    from ferrule.errors import EPFail
    from ferrule.runtime import Runtime

    try:
        Runtime(["cuda"])
    except EPFail as error:
        return f"Nothing was verified: {error}"
    settings = {"FERRULE_TEST_HARDWARE": "1", "FERRULE_TEST_REQUIRE": "cuda,training", "FERRULE_TEST_NODES": "5"}
    tests = ["-m", "pytest", "-q", "-k", "(cuda or hardware or bfloat16_products) and not opencl and not webgpu"]
    tests += [f"tests/gpu/test_{name}.py" for name in FILES]
    status = subprocess.run([sys.executable, *tests], cwd=ROOT, env=settings | dict(os.environ)).returncode
    return subprocess.run([sys.executable, "benchmarks/cuda.py"], cwd=ROOT).returncode or status


if __name__ == "__main__":
    sys.exit(main())
