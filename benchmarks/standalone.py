"""Compile the zoo's models to C libraries, and hold them against the Python session.

    python benchmarks/standalone.py ZOO [MODEL[:CASE] ...] [--threads 1] [--target linux-aarch64] [--start]

A C program and the session take turns. Another target's library runs under qemu or wine, and is not timed.
--start times a process from its start to its first answer: the C program, and onnxruntime in Python.
Needs: threadpoolctl and gcc; for the other targets, qemu-user and libc6-arm64-cross, or wine.
"""

import argparse
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from race import LOOSE_TOLERANCE, SETTLE_SECONDS, TOLERANCE, TURN_SECONDS, error
from threadpoolctl import threadpool_limits

import ferrule
from ferrule_standalone import compile_model

Runner = runpy.run_path(str(Path(__file__).parents[1] / "tests/standalone/harness.py"))["Runner"]

FROM_ONNXRUNTIME = """import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))"""


def timed(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def speeds(session: ferrule.InferenceSession, runner: Any, feed: dict[str, Any], options: Any) -> str:
    runs = max(3, round(TURN_SECONDS / timed(lambda: session.run(None, feed))))
    in_python = []
    in_c = []
    for _ in range(options.turns):
        in_python.append(statistics.median(timed(lambda: session.run(None, feed)) for _ in range(runs)))
        time.sleep(SETTLE_SECONDS)
        in_c.append(statistics.median(runner.run(feed, threads=options.threads, timed_runs=runs).seconds))
    python, c = min(in_python), min(in_c)
    return f"Python {1e3 * python:8.3f} ms  C {1e3 * c:8.3f} ms  speed {python / c:.2f}"


def starts(runner: Any, feed: dict[str, Any], model: Path, feeds_file: Path) -> str:
    runner.prepare(feed)
    command = [sys.executable, "-c", FROM_ONNXRUNTIME, model, feeds_file]
    c = statistics.median(timed(runner.start) for _ in range(7))
    peer = statistics.median(timed(lambda: subprocess.run(command, check=True)) for _ in range(7))
    return f"start: C {1e3 * c:.1f} ms  onnxruntime {1e3 * peer:.0f} ms  share {c / peer:.3f}"


def measure(name: str, case: str, work: Path, options: Any) -> bool:
    """Whether every answer is right."""
    model = options.zoo / name / "model.onnx"
    with tempfile.TemporaryDirectory(dir=work) as folder:
        try:
            seconds = timed(lambda: compile_model(model, folder, target=options.target))
        except ferrule.errors.NotImplemented as problem:
            print(f"{name}: refused: {' '.join(str(problem).split())[:200]}")
            return "only tensors of numbers" in str(problem)
        (library,) = (path for path in Path(folder).iterdir() if path.suffix in (".so", ".dll"))
        weights = Path(folder, "model.weights").stat().st_size
        print(f"{name}: {library.stat().st_size / 1e3:.0f} kB, weights {weights / 1e6:.0f} MB, in {seconds:.0f} s")
        runner = Runner(folder, work / "wine")
        session = ferrule.InferenceSession(model, ferrule.SessionOptions(intra_op_num_threads=options.threads))
        tolerance = next((loose for part, loose in LOOSE_TOLERANCE.items() if part in name), TOLERANCE)
        is_right = True
        for feeds_file in sorted(model.parent.glob(f"feeds_{case or '*'}.npz")):
            feed = dict(np.load(feeds_file))
            outcome = runner.run(feed, threads=options.threads)
            worst = max(map(error, outcome.outputs, session.run(None, feed)))
            is_right &= worst <= tolerance
            figures = ""
            if options.start:
                figures = starts(runner, feed, model, feeds_file)
            elif options.target is None:
                figures = speeds(session, runner, feed, options)
            verdict = "" if worst <= tolerance else "  WRONG"
            print(f"  {feeds_file.stem[6:]:12} {outcome.cpu:12} error {worst:.0e}  {figures}{verdict}", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL[:CASE]")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--target")
    parser.add_argument("--start", action="store_true")
    options = parser.parse_intermixed_args()
    names = options.models or sorted(path.parent.name for path in options.zoo.glob("*/model.onnx"))
    # The session leaves float64 products to NumPy, whose own threads must be no more than the C program's.
    with tempfile.TemporaryDirectory() as work, threadpool_limits(options.threads):
        verdicts = [measure(*name.partition(":")[::2], Path(work), options) for name in names]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
