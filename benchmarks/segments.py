"""Hold engines against the zoo.

    python benchmarks/segments.py ZOO cuts [MODEL ...] [--seeds 1]
    python benchmarks/segments.py ZOO openvino [MODEL ...]

`cuts` splits each model at seeded random places. Each segment must pass ONNX's checker, and with onnxruntime running
them all, the model must give the CPU provider's answers. `openvino` runs each model with OpenVINO first and the CPU
second, and races it against OpenVINO alone, in turns, at one thread.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from race import LOOSE_TOLERANCE, TOLERANCE, Feeds, error, open_model

import ferrule
from ferrule.errors import FallbackWarning

sys.path.append(str(Path(__file__).parent.parent / "tests"))

RACE_SECONDS = 4


def first_feeds(folder: Path) -> Feeds:
    smallest = min(folder.glob("feeds_*.npz"), key=lambda path: path.stat().st_size)
    return {k: v.astype(object) if v.dtype.kind == "U" else v for k, v in np.load(smallest).items()}


def load(folder: Path, provider: str) -> ferrule.InferenceSession:
    options = ferrule.SessionOptions()
    options.intra_op_num_threads = 1
    return ferrule.InferenceSession(folder / "model.onnx", options, providers=[provider, "cpu"])


def cuts(folder: Path, feeds: Feeds, seeds: int) -> tuple[list[list[Any]], str]:
    from engines.oracle import OracleEngine

    ferrule.register_provider(OracleEngine, "oracle")
    OracleEngine.cuts = 8
    OracleEngine.models.clear()
    results = []
    for OracleEngine.seed in range(seeds):
        results.append(load(folder, "oracle").run(None, feeds))
    return results, f"{len(OracleEngine.models)} segments"


def speed_ratio(ours: Callable[[], object], peer: Callable[[], object]) -> float:
    ratios: list[float] = []
    end = time.perf_counter() + RACE_SECONDS
    while time.perf_counter() < end or len(ratios) < 5:
        start = time.perf_counter()
        ours()
        middle = time.perf_counter()
        peer()
        ratios.append((time.perf_counter() - middle) / (middle - start))
    return statistics.median(ratios)


def openvino(folder: Path, feeds: Feeds) -> tuple[list[list[Any]], str]:
    results = []
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        session = load(folder, "openvino")
        results.append(session.run(None, feeds))
        seconds.append(time.perf_counter() - start)
    segments = session.explain().segments
    states = [kernel.kind for segment in segments if segment.provider == "openvino" for kernel in segment.kernels]
    report = (
        f"{states.count('cached engine')} of {len(states)} engines cached, loads {seconds[0]:.1f} s, {seconds[1]:.1f} s"
    )
    try:
        peer = open_model("openvino", folder / "model.onnx", 1)
        peer(feeds)
    except RuntimeError:
        return results, f"{report}; OpenVINO alone refuses it"
    ratio = speed_ratio(lambda: session.run(None, feeds), lambda: peer(feeds))
    return results, f"{report}; {'whole' if len(segments) == len(states) else 'split'}, {ratio:.2f} of OpenVINO's speed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("job", choices=["cuts", "openvino"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("error", FallbackWarning)
    warnings.filterwarnings("ignore", "[0-9]+ of [0-9]+ nodes fall back")
    wrong = []
    for name in arguments.models or sorted(path.parent.name for path in arguments.zoo.glob("*/model.onnx")):
        folder = arguments.zoo / name
        feeds = first_feeds(folder)
        with tempfile.TemporaryDirectory() as os.environ["FERRULE_CACHE_DIR"]:
            right = ferrule.InferenceSession(folder / "model.onnx", providers=[("cpu", {"store_plans": False})])
            expected = right.run(None, feeds)
            results, report = (
                cuts(folder, feeds, arguments.seeds) if arguments.job == "cuts" else openvino(folder, feeds)
            )
        gap = max(error(found, expected) for found in results)
        print(f"{name:18} error {gap:.1e}; {report}", flush=True)
        if gap > next((bound for word, bound in LOOSE_TOLERANCE.items() if word in name), TOLERANCE):
            wrong.append(name)
    sys.exit(f"wrong: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
