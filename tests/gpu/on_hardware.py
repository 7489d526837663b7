"""Verify the CUDA provider on a real GPU, and time it. It installs nothing, and uses no network, Ray or pyopencl.

    python tests/gpu/on_hardware.py [--report FILE]

It needs CuPy with NVRTC and cuBLAS, llvmlite, onnx and pytest. PyTorch is the peer, if it is there. Each part runs in
a process of its own, since a fault on the GPU spoils its process, and all parts together get seven minutes.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ["hardware", "kernels", "refinements", "sessions", "contract", "models", "random_graphs", "gradients"]
TEST_SECONDS = 300  # They run side by side, and mostly wait for NVRTC.
BENCHMARK_SECONDS = 120  # It runs alone.
SHOWN_CHARACTERS = 6000  # Of each part's output.


def run(name, arguments, seconds, environment):
    start = time.monotonic()
    command = [sys.executable, *arguments]
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds
        )
        verdict, output = "passed" if done.returncode == 0 else f"FAILED with the status {done.returncode}", done.stdout
    except subprocess.TimeoutExpired as error:
        verdict, output = "FAILED to end in time", error.stdout or b""
    heading = f"{name}: {verdict} ({time.monotonic() - start:.0f} s)"
    print(heading, flush=True)
    return heading, output.decode(errors="replace")[-SHOWN_CHARACTERS:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--rehearse", nargs="+", metavar="PART", choices=TESTS, help="Run these on the stand-in.")
    arguments = parser.parse_args()
    bare = runpy.run_path(str(Path(__file__).with_name("bare.py")))
    missing = bare["missing_modules"]()
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, bare["import_path"](Path(folder)))),
            "FERRULE_TEST_HARDWARE": "0" if arguments.rehearse else "1",
            "FERRULE_TEST_REQUIRE": "cuda,training",
            "FERRULE_TEST_NODES": "5",
        }

        def test(name):
            chosen = "not opencl and not webgpu" + " and not decoding" * ("tokenizers" in missing)
            options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not hub", "-k", chosen]
            return run(name, ["-m", "pytest", *options, f"tests/gpu/test_{name}.py"], TEST_SECONDS, environment)

        names = arguments.rehearse or [*TESTS, *([] if missing else ["training"])]
        with ThreadPoolExecutor(len(names)) as pool:
            parts = list(pool.map(test, names))
        if not arguments.rehearse:
            parts.append(run("benchmark", ["benchmarks/gpu_speed.py"], BENCHMARK_SECONDS, environment))
    headings = [heading for heading, _ in parts]
    notes = [f"The whole trainer was not tried, for want of {', '.join(missing)}."] if missing else []
    arguments.report.write_text(
        "\n".join([*headings, *notes, *(f"\n== {heading}\n{text}" for heading, text in parts)]), "utf-8"
    )
    print(f"The report is in {arguments.report}.")
    return any("FAILED" in heading for heading in headings)


if __name__ == "__main__":
    sys.exit(main())
