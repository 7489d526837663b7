"""Run the kernel tests in Oclgrind, and fail on anything that it reports.

    python tests/gpu/oclgrind.py [PYTEST ARGUMENTS]

The simulator finds data races, barrier divergence and accesses out of bounds, which a CPU driver hides. It exits
with 0 whatever it finds, so this reads its log. A kernel with a known race first shows that the log works.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
RACE = """
import pyopencl as cl
from ferrule_ep_opencl.discovery import choose
context = choose(0, "")
assert "Oclgrind" in context.name, context.name
kernel = cl.Kernel(context.build("__kernel void race(__global int* x) { x[0] = get_global_id(0); }", None), "race")
kernel(context.queue, (2,), (2,), cl.Buffer(context.handle, cl.mem_flags.READ_WRITE, 4)).wait()
cl.Context(context.handle.devices)  # The report must outlast a later context.
"""


def simulate(*arguments):
    """Python's exit status, and what the simulator reported."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as reader:
        log = Path(folder, "log")
        os.mkfifo(log)  # Each new OpenCL context would empty a file.
        report = reader.submit(log.read_text, errors="replace")
        command = ["oclgrind", "--data-races", "--uniform-writes", "--log", log, sys.executable, *arguments]
        environment = os.environ | {"FERRULE_TEST_REQUIRE": "opencl", "FERRULE_DEBUG": "verify,poison"}
        with log.open("w"):  # Keeps the pipe open between contexts.
            status = subprocess.run(command, env=environment).returncode
        return status, report.result()


def main():
    if shutil.which("oclgrind") is None:
        return "Oclgrind is not installed. Debian's package is oclgrind."
    status, report = simulate("-c", RACE)
    if status or "data race" not in report:
        return "Oclgrind did not report a known race, so its silence would prove nothing."
    files = [HERE / "test_kernels.py", HERE / "test_training.py", HERE / "test_refinements.py"]
    chosen = sys.argv[1:] or [
        "-k",
        "(opencl or work_groups) and not twenty and not language and not decoding and not agree",
        *files,
    ]
    status, report = simulate("-m", "pytest", "-q", *chosen)
    return report[:20000] or status


if __name__ == "__main__":
    sys.exit(main())
