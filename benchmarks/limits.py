"""Measure what this machine can do at most: float32 multiply-adds, and reading memory.

python benchmarks/limits.py [THREADS]
"""

import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ferrule_ep_cpu.llvm.ir import IrFunction
from ferrule_ep_cpu.llvm.jit import Library, object_code
from ferrule_ep_cpu.runtime.memory import aligned_zeros
from ferrule_ep_cpu.target import Target, find_target

CHAINS = 12  # Enough independent sums to hide the latency of a multiply-add.
TURNS = 20_000_000
STREAM_BYTES = 512 << 20


def loop(name: str, target: Target, *, reads: bool) -> IrFunction:
    f = IrFunction(name, ["ptr", "i64"], has_fma=target.has_fma)
    memory, turns = f.parameters
    sums = [f.variable(f.load(memory.at(n * target.lanes, "float"), "float", target.lanes)) for n in range(CHAINS)]
    factor = f.load(memory, "float", target.lanes)
    with f.loop(0, turns) as turn:
        for n, total in enumerate(sums):
            x = (
                f.load(memory.at((turn * CHAINS + n) * target.lanes, "float"), "float", target.lanes)
                if reads
                else factor
            )
            total.set(f.fma(x, total.get(), factor))
    for n, total in enumerate(sums):
        f.store(memory.at(n * target.lanes, "float"), total.get())
    return f


def best_seconds(work: Callable[[int], object], threads: int) -> float:
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(9):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)


def measure(threads: int) -> tuple[float, float]:
    """FLOP and bytes a second."""
    target = find_target()
    code = object_code([loop("multiply", target, reads=False), loop("read", target, reads=True)], target, None)
    library = Library(code, ["multiply", "read"])
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    multiply, read = (signature(library.address(name)) for name in ("multiply", "read"))
    blocks = [aligned_zeros(STREAM_BYTES) for _ in range(threads)]
    for block in blocks:
        block[:] = 0  # Pages that were never written would all be one page.
    computing = best_seconds(lambda n: multiply(blocks[n].ctypes.data, TURNS), threads)
    reading = best_seconds(lambda n: read(blocks[n].ctypes.data, STREAM_BYTES // (4 * CHAINS * target.lanes)), threads)
    return threads * 2 * TURNS * CHAINS * target.lanes / computing, threads * STREAM_BYTES / reading


if __name__ == "__main__":
    flops, bandwidth = measure(int(sys.argv[1]) if sys.argv[1:] else 1)
    print(f"{flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s")
