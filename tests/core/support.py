"""Small models from text, and plugins that are installed into a folder."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import ferrule

ROOT = Path(__file__).parents[2]


def model(text, opset=21, functions="", **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1, "ai.onnx.ml" : 3]>'
    found = onnx.parser.parse_model(f"{header} main {text} {functions}")
    found.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return found


def session(source, providers=None, entries=None, **settings):
    options = ferrule.SessionOptions(**settings)
    for key, value in (entries or {}).items():
        options.add_session_config_entry(key, value)
    return ferrule.InferenceSession(model(source) if "=>" in str(source)[:2000] else source, options, providers)


def run_options(**entries):
    options = ferrule.RunOptions()
    for key, value in entries.items():
        options.add_run_config_entry(key, str(value))
    return options


def oracle(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(data, options)


def assert_agrees(ours, theirs, feed):
    for found, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


def floats(*numbers):
    return np.array(numbers, np.float32)


def python(*arguments, path=(), status=0, cwd=None, **variables):
    """What a new interpreter prints, with `path` in front of its own."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(site, package, manifest, code=""):
    """Lay a distribution out in `site`, as an installer does."""
    (site / package).mkdir(parents=True)
    (site / package / "__init__.py").write_text(code)
    if manifest is not None:
        (site / package / "ferrule.toml").write_text(manifest)
    info = site / f"{package}-2.5.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 2.5\n")
    (info / "entry_points.txt").write_text(f"[ferrule]\n{package} = {package}\n")
