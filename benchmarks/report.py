"""Race the whole zoo, and write the table in docs/performance.md and the README's chart.

python benchmarks/report.py ZOO
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import re
import statistics
import tempfile
from pathlib import Path

import numpy as np
import race

# Each racer's process imports this file, and must not pay or gain by it. So Ferrule is imported where it is used.

DOCS = Path(__file__).resolve().parent.parent / "docs"
RUNTIMES = ["ferrule", "onnxruntime", "openvino"]
THREADS = (1, 2)
UNBOUNDED = ("lightgbm", "xgboost", "sklearn")  # Neither multiplications nor memory limit these.


def work(feeds_file: Path) -> tuple[int, int]:
    """The FLOP of one run, and the bytes of the model's files."""
    import ferrule
    from ferrule.storage.files import wait_for_writes

    feeds = {k: v.astype(object) if v.dtype.kind == "U" else v for k, v in np.load(feeds_file).items()}
    with tempfile.TemporaryDirectory() as folder:
        options = ferrule.SessionOptions(enable_profiling=True, profile_file_prefix=f"{folder}/profile")
        session = ferrule.InferenceSession(feeds_file.parent / "model.onnx", options, ["cpu"])
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    wait_for_writes()
    flops = sum(event["args"].get("flops", 0) for event in events if event["cat"] == "Node")
    return flops, sum(path.stat().st_size for path in feeds_file.parent.glob("model.onnx*"))


def cold_start(feeds_file: Path) -> float:
    """Seconds to Ferrule's first answer at one thread, in a new process with an empty cache."""
    from unittest import mock

    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FERRULE_CACHE_DIR=folder):
        arguments = (theirs, "ferrule", feeds_file.parent / "model.onnx", feeds_file, 1)
        process = context.Process(target=race.serve, args=arguments)
        process.start()
        theirs.close()
        _, seconds = pipe.recv()
        pipe.send(False)
        process.join()
    return float(seconds)


def chart(speedups: dict[str, float]) -> str:
    left, unit, most = 150, 110, 4
    parts = []
    for n, (name, speedup) in enumerate(speedups.items()):
        y, width = 34 + 20 * n, min(speedup, most) * unit
        parts += [
            f'<text x="{left - 8}" y="{y + 11}" text-anchor="end">{name}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.0f}" height="14" fill="#3b7dd8"/>',
            f'<text x="{left + max(width, unit) + 6:.0f}" y="{y + 11}">{speedup:.2f}</text>',
        ]
    height = 42 + 20 * len(speedups)
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" style="font: 12px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="18" font-weight="bold">Speed as a multiple of onnxruntime\'s (the line)</text>',
        *parts,
        f'<path d="M{left + unit} 28V{height - 8}" stroke="black"/>',
        "</svg>\n",
    ])  # fmt: skip


def processor() -> str:
    from ferrule_ep_cpu.target import find_target

    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return (
        f"{fields.get('model name')} (family {fields.get('cpu family')}, model {fields.get('model')}, {find_target()})"
    )


def main() -> None:
    import limits

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    peak, bandwidth = limits.measure(1)
    rows, by_model = [], dict[str, list[float]]()
    for file in sorted(args.zoo.glob("*/feeds_*.npz")):
        name, (flops, size) = file.parent.name, work(file)  # This also fills the cache.
        one, two = (race.race(file, RUNTIMES, threads, args.turns) for threads in THREADS)
        ours, theirs = one["ferrule"], one["onnxruntime"]
        by_model.setdefault(name, []).extend(results["onnxruntime"].speedup for results in (one, two))
        least, limit = (size / bandwidth, "memory") if "decode" in file.stem else (flops / peak, "FMA")
        cells = [f"{name}:{file.stem.removeprefix('feeds_')}", f"{1e3 * ours.seconds:.3g}".replace("e+03", "e3")]
        cells += [f"{r[peer].speedup:.2f}" if peer in r else "" for peer in RUNTIMES[1:] for r in (one, two)]
        cells += ["" if name.startswith(UNBOUNDED) else f"{least / ours.seconds:.0%} {limit}"]
        cells += [
            f"{cold_start(file):.2f} / {ours.first_answer:.2f} / {theirs.first_answer:.2f}",
            f"{ours.megabytes:.0f} / {theirs.megabytes:.0f}",
        ]
        rows.append(f"| {' | '.join(cells)} |")
    every = [speedup for speedups in by_model.values() for speedup in speedups]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in RUNTIMES[1:])
    table = "\n".join([
        f"{processor()}; {versions}.",
        f"One core's limits: {peak / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.1f} GB/s.",
        f"Against onnxruntime the geometric mean is **{statistics.geometric_mean(every):.2f}**, and the lowest is "
        f"{min(every):.2f}.\n",
        "| Case | ms, 1 thread | onnxruntime, 1 | onnxruntime, 2 | OpenVINO, 1 | OpenVINO, 2 | Share of the limit "
        "| First answer, s: cold, warm, peer | Peak MB |",
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
        *rows,
    ])  # fmt: skip
    page = DOCS / "performance.md"
    head, _, tail = re.split(r"(?s)(?<=<!-- table -->\n)(.*)(?=\n<!-- end -->)", page.read_text())
    page.write_text(head + table + tail)
    (DOCS / "speed.svg").write_text(chart({name: statistics.geometric_mean(s) for name, s in by_model.items()}))


if __name__ == "__main__":
    main()
