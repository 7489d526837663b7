"""Time a decoder's steps with its cache in place, at several depths.

    python benchmarks/decode.py FOLDER [--gguf FILE] [--threads 1 2] [--depths 0 256 2048]

FOLDER comes from onnxruntime-genai's builder, as the zoo's smollm2_q4 does. With --gguf, llama.cpp takes turns with
Ferrule on that file; `pip install llama-cpp-python` builds it for this machine. The share of the bandwidth counts the
weights and the cache, each read once.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import limits
import numpy as np

import ferrule
from ferrule.generation import Generator
from ferrule.generation.text import TextFiles

STEPS = 8  # In a turn.
PROMPT_PIECE = 256
SETTLE_SECONDS = 0.1  # Lets the other runtime's spinning threads fall asleep.

Step = Callable[[list[int]], object]


def ferrule_steps(folder: Path, threads: int) -> Step:
    return Generator(folder, ferrule.SessionOptions(intra_op_num_threads=threads))._decoder.start().read


def llama_steps(file: Path, threads: int, capacity: int) -> Step:
    llama = importlib.import_module("llama_cpp").Llama
    step: Step = llama(str(file), n_ctx=capacity, n_threads=threads, n_threads_batch=threads, verbose=False).eval
    return step


def turn(step: Step) -> float:
    time.sleep(SETTLE_SECONDS)
    times = []
    for token in range(STEPS):
        start = time.perf_counter()
        step([token])
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 256, 2048])
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    shape = TextFiles(args.folder / "model.onnx").settings["decoder"]
    token_bytes = 2 * 4 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_size"]
    weight_bytes = sum(path.stat().st_size for path in args.folder.glob("model.onnx*"))
    capacity = max(args.depths) + (args.turns + 1) * STEPS * len(args.depths)
    for threads in args.threads:
        bandwidth = limits.measure(threads)[1]
        runtimes = [ferrule_steps(args.folder, threads)]
        runtimes += [llama_steps(args.gguf, threads, capacity)] if args.gguf else []
        length = 0
        for depth in sorted(args.depths):
            while length < depth:
                piece = list(range(min(depth - length, PROMPT_PIECE)))
                length += len(piece)
                for step in runtimes:
                    step(piece)
            times = np.array([[turn(step) for step in runtimes] for _ in range(args.turns + 1)])[1:]
            length += (args.turns + 1) * STEPS
            seconds = np.median(times[:, 0])
            share = (weight_bytes + depth * token_bytes) / seconds / bandwidth
            peer = f", {np.median(times[:, 1] / times[:, 0]):.2f} times llama.cpp's speed" if args.gguf else ""
            print(
                f"{threads} threads, depth {depth:5}: {1 / seconds:.1f} tokens a second, "
                f"{share:.0%} of {bandwidth / 1e9:.1f} GB/s{peer}",
                flush=True,
            )


if __name__ == "__main__":
    main()
