"""Compile the zoo's models for browsers, and race them against onnxruntime-web in the same Chromium.

    npm install --prefix peer onnxruntime-web
    python benchmarks/browser.py ZOO [MODEL[:CASE,...] ...] --peer peer [--threads 1 2] [--keep DIR]

Without --peer it times nothing, and holds the answers of Chromium and Node against the Python session's.
With --target webgpu, Chromium and the WebGPU provider must run the whole model on a GPU.
Needs: playwright, chromium and node.
"""

import argparse
import json
import runpy
import statistics
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from race import LOOSE_TOLERANCE, TOLERANCE, error

import ferrule
from ferrule_standalone import compile_model

engines = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "tests/web/engines.py")))

MODELS = ["minilm:1x16,1x128", "minilm_int8", "mobilenet", "ssdlite", "lstm_loop", "smollm2_q4:decode", "lightgbm"]
TURN_MILLISECONDS = 600


def prepare(root: Path, name: str, wanted: str, options: Any) -> dict[str, Any]:
    """Returns the cases by name: those that are wanted, or else the first."""
    source = (options.zoo / name).absolute()
    if not (root / name / "ferrule.json").exists():
        compile_model(source / "model.onnx", root / name, target=options.target)
        (root / f"{name}.source").symlink_to(source)
    session = ferrule.InferenceSession(source / "model.onnx", ferrule.SessionOptions(intra_op_num_threads=1))
    names = wanted.split(",") if wanted else [min(source.glob("feeds_*.npz")).stem.removeprefix("feeds_")]
    feeds = {case: dict(np.load(source / f"feeds_{case}.npz")) for case in names}
    return {case: engines.save_case(root, f"{name}.{case}", session, feed) for case, feed in feeds.items()}


def code_bytes(folder: Path) -> int:
    """All that a page downloads for WebAssembly, but the weights."""
    largest = max(module["bytes"] for module in json.loads((folder / "ferrule.json").read_text())["wasm"]["modules"])
    return int(largest) + sum((folder / name).stat().st_size for name in ("ferrule.mjs", "ferrule.json"))


def check(page: Any, name: str, cases: dict[str, Any], options: Any) -> list[float]:
    errors = []
    in_page = {"executionProviders": ["webgpu"]} if options.target == "webgpu" else {}
    for engine, settings in ((page, in_page), (engines.Node(page.root), {})):
        found = engine.call("tensors.compare", folder=name, cases=list(cases.values()), options=settings)
        listed = "  ".join(f"{case} {x:.0e}" for case, x in zip(cases, found["errors"], strict=True))
        print(f"  {type(engine).__name__:5} {found['backend'].get('cpu', 'webgpu'):13} errors: {listed}", flush=True)
        errors += found["errors"]
    return errors


def check_provider(source: Path, cases: Iterable[str]) -> list[float]:
    """The same kernels, outside the browser."""
    strict = ferrule.SessionOptions()
    strict.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    on_gpu = ferrule.InferenceSession(source / "model.onnx", strict, ["webgpu"])
    on_cpu = ferrule.InferenceSession(source / "model.onnx", ferrule.SessionOptions(intra_op_num_threads=1))
    feeds = {case: dict(np.load(source / f"feeds_{case}.npz")) for case in cases}
    errors = {case: error(on_gpu.run(None, feed), on_cpu.run(None, feed)) for case, feed in feeds.items()}
    print(f"  {'the provider':19} errors: " + "  ".join(f"{case} {x:.0e}" for case, x in errors.items()), flush=True)
    return list(errors.values())


def race(page: Any, name: str, cases: dict[str, Any], threads: int, speeds: list[float]) -> list[float]:
    def measure(runtime: str, folder: str, *patterns: str) -> Any:
        files = [path.name for pattern in patterns for path in (page.root / folder).glob(pattern)]
        request = {"files": files, "cases": list(cases.values()), "threads": threads, "milliseconds": TURN_MILLISECONDS}
        return page.call("race.measure", runtime=runtime, folder=folder, **request)

    own = measure("ferrule", name, "*.json", "*.wasm", "model.weights")
    peer = measure("onnxruntime", f"{name}.source", "model.onnx*")
    share = own["first"] / peer["first"]
    print(f"  {threads} thread(s): first answer {own['first']:.0f} ms against {peer['first']:.0f}, share {share:.2f}")
    for case, ours, theirs in zip(cases, own["cases"], peer["cases"], strict=True):
        speeds.append(theirs["median"] / ours["median"])
        times = f"{ours['median']:9.3f} ms against {theirs['median']:9.3f}"
        print(f"    {case:10} {times}  speed {speeds[-1]:.2f}  error {ours['error']:.0e}", flush=True)
    return [found["error"] for found in own["cases"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL[:CASE,...]", default=MODELS)
    parser.add_argument("--peer", type=Path, help="a folder whose node_modules holds onnxruntime-web")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--target", choices=["wasm32", "webgpu"], default="wasm32")
    parser.add_argument("--keep", type=Path, help="keep the compiled models here, and use those that are")
    options = parser.parse_intermixed_args()
    speeds: dict[int, list[float]] = {threads: [] for threads in options.threads}
    is_right = True
    with tempfile.TemporaryDirectory() as work:
        root = (options.keep or Path(work)).absolute()
        root.mkdir(exist_ok=True)
        if options.peer and not (root / "ort").exists():
            (root / "ort").symlink_to((options.peer / "node_modules/onnxruntime-web/dist").resolve(strict=True))
        with engines.serving(root) as url, engines.chromium() as browser:
            page = engines.Page(browser, root, url)
            for name, _, wanted in (model.partition(":") for model in options.models):
                cases = prepare(root, name, wanted, options)
                print(f"{name}: {code_bytes(root / name) / 1e3:.0f} kB of code", flush=True)
                if options.peer:
                    errors = [x for threads, found in speeds.items() for x in race(page, name, cases, threads, found)]
                else:
                    errors = check(page, name, cases, options)
                    if options.target == "webgpu":
                        errors += check_provider(options.zoo / name, cases)
                if max(errors) > next((loose for part, loose in LOOSE_TOLERANCE.items() if part in name), TOLERANCE):
                    print("  WRONG")
                    is_right = False
    for threads, found in speeds.items():
        if found:
            print(f"{threads} thread(s): geometric mean {statistics.geometric_mean(found):.2f}, least {min(found):.2f}")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
