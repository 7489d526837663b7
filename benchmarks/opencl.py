"""Time the OpenCL provider's matrix product beside CLBlast's.

    python benchmarks/opencl.py [--device TEXT] [--rounds N]

Needs CLBlast's shared library (Debian: libclblast1). Both sides use one queue, with tensors already on the device.
"""

import argparse
import ctypes
import ctypes.util
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ferrule

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from native import model

# Rows, depth and columns: MiniLM's and BERT's layers at 128 and 512 tokens.
SIZES = [(128, 384, 384), (128, 384, 1536), (128, 1536, 384), (512, 768, 768), (512, 768, 3072)]
ROW_MAJOR, NO_TRANSPOSE = 101, 111


def race(runs: list[Callable[[], Any]], rounds: int, clock: Callable[[], float]) -> list[float]:
    """Each one's median. They take turns, so that a busy moment costs them all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, own in zip(runs, times, strict=True):
            start = clock()
            run()
            own.append(clock() - start)
    return [statistics.median(own[1:]) for own in times]


def bound_run(session: Any, feed: dict[str, Any], output: Any) -> Callable[[], None]:
    binding = session.io_binding()
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, output)
    return lambda: session.run_with_iobinding(binding)


def product(library: Any, device: Any, size: tuple[int, int, int], rounds: int) -> tuple[float, float]:
    """GFLOP/s of Ferrule and of CLBlast."""
    (m, k, n), rng = size, np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
    data = model(f"(float[m, {k}] x) => (float[m, {n}] y) {{ y = MatMul(x, w) }}", w=w)
    session = ferrule.InferenceSession(data, providers=[("opencl", {"device_id": device.index})])
    a, b, ours, theirs = (device.upload(array) for array in (x, w, *[np.zeros((m, n), np.float32)] * 2))
    queue, size_t = ctypes.c_void_p(device.queue.int_ptr), ctypes.c_size_t

    def matrix(buffer: Any) -> tuple[Any, ...]:
        return ctypes.c_void_p(buffer.block.memory.int_ptr), size_t(0), size_t(buffer.shape[1])

    def peer() -> None:
        status = library.CLBlastSgemm(
            ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, size_t(m), size_t(n), size_t(k), ctypes.c_float(1), *matrix(a),
            *matrix(b), ctypes.c_float(0), *matrix(theirs), ctypes.byref(queue), None,
        )  # fmt: skip
        assert status == 0, f"CLBlast failed with the status {status}"
        device.synchronize()

    run = bound_run(session, {"x": ferrule.OrtValue(a)}, ferrule.OrtValue(ours))
    seconds = race([run, peer], rounds, time.perf_counter)
    for result in (ours, theirs):
        np.testing.assert_allclose(np.asarray(result), x @ w, atol=1e-2)
    return 2e-9 * m * n * k / seconds[0], 2e-9 * m * n * k / seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="", help="a part of the device's name")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    from ferrule.runtime import Runtime

    device: Any = Runtime([("opencl", {"device": args.device})]).device
    print(f"{device.context.name} ({device.context.device.platform.version})")
    if (path := ctypes.util.find_library("clblast")) is None:
        sys.exit("CLBlast is not installed, so the products were not timed.")
    print("rows x depth x columns: Ferrule and CLBlast in GFLOP/s, ratio")
    for size in SIZES:
        ours, theirs = product(ctypes.CDLL(path), device, size, args.rounds)
        print(f"{' x '.join(map(str, size)):>18}: {ours:8.1f} {theirs:8.1f} {ours / theirs:6.2f}", flush=True)


if __name__ == "__main__":
    main()
