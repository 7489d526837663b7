"""Runs a model in two ways, and finds the first node at which they part."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ferrule.errors import Fail, InvalidArgument
from ferrule.formats import Model
from ferrule.formats.model import listing
from ferrule.graph import DType, Node, Value

# Computes the named values for one feed.
Runner: TypeAlias = Callable[[Sequence[str]], list[Any]]


@dataclass(frozen=True)
class Finding:
    value: str
    node: Node | None  # None for an input or an initializer.
    detail: str

    def __str__(self) -> str:
        return f"{self.node}, in '{self.value}': {self.detail}" if self.node else f"'{self.value}': {self.detail}"


@dataclass(frozen=True)
class Comparison:
    outputs: dict[str, str | None]  # How each output differs, or None.
    distances: dict[str, str]  # How large the difference of each output is, if it holds floats.
    first_difference: Finding | None
    first_nans: tuple[Finding | None, Finding | None]


def compare(
    model: Model, a: Runner, b: Runner, rtol: float = 1e-3, atol: float = 1e-4, other: Model | None = None
) -> Comparison:
    """If `b` runs an `other` model, the values that have the same name in both are compared."""
    shared = (other or model).values
    names = [found.name for found in model.outputs if found.name in shared]
    if not names:
        raise InvalidArgument(f"the models share no output's name: {listing(x.name for x in model.outputs)}")
    inner = [value for node in model.graph.nodes for value in node.outputs if model.values.get(value.name) is value]
    inner = [value for value in inner if value.name in shared]
    results = list(zip(names, a(names), b(names), strict=True))
    outputs = {name: difference(x, y, rtol, atol) for name, x, y in results}
    distances = {name: found for name, x, y in results if (found := distance(x, y))}
    everything = [run([value.name for value in inner]) if inner else [] for run in (a, b)]
    first = None
    if any(outputs.values()):
        details = (difference(x, y, rtol, atol) for x, y in zip(*everything, strict=True))
        first = _first(inner, details)
        if first is None:
            # Asking for every value keeps nodes from being fused, so the fault lies in a fusion. Ask for one at a time.
            def differs(value: Value) -> str | None:
                return difference(a([value.name])[0], b([value.name])[0], rtol, atol)

            last = next((i for i, value in enumerate(inner) if outputs.get(value.name)), len(inner) - 1)
            position = bisect.bisect_left(inner, True, hi=max(last, 0), key=lambda value: differs(value) is not None)
            first = _first(inner[position : position + 1], map(differs, inner[position : position + 1]))
    nans = [_first(inner, map(_nan, results)) for results in everything]
    return Comparison(outputs, distances, first, (nans[0], nans[1]))


def _first(values: Sequence[Value], details: Any) -> Finding | None:
    return next(
        (Finding(v.name, v.producer, detail) for v, detail in zip(values, details, strict=True) if detail), None
    )


def _nan(x: Any) -> str | None:
    if not isinstance(x, np.ndarray) or not DType.from_numpy(x.dtype).is_float or not (found := np.isnan(x)).any():
        return None
    return f"{found.sum()} of {x.size} elements are NaN, the first at {np.argwhere(found)[0].tolist()}"


def distance(a: Any, b: Any) -> str | None:
    """Over the elements that are finite in both."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape):
        return None
    if (
        not all(DType.from_numpy(x.dtype).is_float for x in (a, b))
        or not (both := np.isfinite(a) & np.isfinite(b)).any()
    ):
        return None
    x = a[both].astype(np.float64)
    y = b[both].astype(np.float64)
    relative = np.linalg.norm(x - y) / (np.linalg.norm(x) or np.linalg.norm(y) or 1)
    return f"largest difference {np.abs(x - y).max():.3g}, relative error {relative:.3g}"


def difference(a: Any, b: Any, rtol: float, atol: float) -> str | None:
    """`rtol` is relative to each element of `b`, or to their median size where that is larger."""
    if isinstance(a, list) and isinstance(b, list):
        if len(a) != len(b):
            return f"{len(a)} items against {len(b)}"
        return next(filter(None, (difference(x, y, rtol, atol) for x, y in zip(a, b, strict=True))), None)
    if isinstance(a, dict) and isinstance(b, dict):
        if a.keys() != b.keys():
            return "the keys differ"
        a, b = np.array(list(a.values())), np.array([b[key] for key in a])
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return None if a is b else f"{type(a).__name__} against {type(b).__name__}"
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"{a.dtype}{list(a.shape)} against {b.dtype}{list(b.shape)}"
    if DType.from_numpy(a.dtype).is_float:
        x = a.astype(np.float64)
        y = b.astype(np.float64)
        sizes = np.where(np.isfinite(y), np.abs(y), 0)
        with np.errstate(all="ignore"):
            close = np.abs(x - y) <= atol + rtol * np.maximum(sizes, np.median(sizes) if y.size else 0)
        wrong = ~(close | (x == y) | (np.isnan(x) & np.isnan(y)))
    else:
        wrong = np.asarray(a != b)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {a.size} elements differ, the first at {list(at)}: {a[at]!s} against {b[at]!s}"


def onnxruntime_runner(path: str, feed: Mapping[str, Any]) -> Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime  # type: ignore[import-untyped,import-not-found,unused-ignore]
    except ImportError:
        raise InvalidArgument("onnxruntime is not installed, so there is nothing to compare with") from None
    import onnx

    onnxruntime.disable_telemetry_events()

    def run(names: Sequence[str]) -> list[Any]:
        model = onnx.load(path, load_external_data=False)
        present = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        folder = os.path.dirname(os.path.abspath(path))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            return session.run(list(names), dict(feed))
        except Exception as error:
            raise Fail(f"onnxruntime failed: {error}") from None

    return run
