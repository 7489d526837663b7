"""Builds small models, and runs them in Ferrule and in its oracle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ferrule

BACKENDS = ("native", "numpy")


@dataclass
class Fixed:
    """An input that the model holds as an initializer."""

    data: Any


def normal(*shape: int, seed: int = 0, dtype: Any = np.float32) -> np.ndarray:
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def integers(low: int, high: int, *shape: int, dtype: Any = np.int64) -> np.ndarray:
    return np.asarray(np.random.default_rng(shape).integers(low, high, shape), dtype)


def as_array(data: Any) -> np.ndarray:
    """Python's floats become float32."""
    array = np.asarray(data)
    if isinstance(data, np.ndarray | np.generic):
        return array
    return array.astype({"f": np.float32, "U": object}.get(array.dtype.kind, array.dtype))


def declare(name: str, array: np.ndarray, dynamic: bool) -> onnx.ValueInfoProto:
    shape = [None] * array.ndim if dynamic else array.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def make_model(nodes: Sequence[Any], inputs: Any, outputs: Sequence[str], initializers: Any, opset: int) -> bytes:
    graph = helper.make_graph(nodes, "test", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], initializers)
    ml = 5 if any(node.op_type == "TreeEnsemble" for node in nodes) else 4
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), ("com.microsoft", 1), ("ai.onnx.ml", ml))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def one_node(
    op: str, *inputs: Any, outputs: int = 1, opset: int = 23, dynamic: bool = False, **attributes: Any
) -> tuple[bytes, dict[str, np.ndarray]]:
    """A model of one node named "it", and its feeds."""
    domain, _, name = op.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = {n: x for n, x in zip(names, inputs, strict=True) if n}
    feeds = {n: as_array(x) for n, x in given.items() if not isinstance(x, Fixed)}
    fixed = [numpy_helper.from_array(as_array(x.data), n) for n, x in given.items() if isinstance(x, Fixed)]
    results = [f"y{i}" for i in range(outputs)]
    attributes |= attributes.pop("attributes", {})  # For names that clash with the parameters.
    node = helper.make_node(name, names, results, "it", domain=domain, **attributes)
    return make_model([node], [declare(n, x, dynamic) for n, x in feeds.items()], results, fixed, opset), feeds


def parse(text: str, opset: int = 23) -> bytes:
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 4]> test '
    return onnx.parser.parse_model(header + text).SerializeToString()


def session(model: bytes, backend: str = "native", optimize: bool = True, threads: int = 1, **settings: str) -> Any:
    options = ferrule.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = ferrule.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings |= {"native": "0"} if backend == "numpy" else {}
    return ferrule.InferenceSession(model, options, providers=[("CPUExecutionProvider", settings)])


def oracle(model: bytes) -> Any:
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def assert_same(got: Any, expected: Any, tolerance: float = 2e-5) -> None:
    """Integers must be equal unless `tolerance` is 1 or more."""
    if isinstance(expected, dict):
        assert got == pytest.approx(expected, abs=tolerance)
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
        elif tolerance >= 1:
            np.testing.assert_allclose(got.astype(int), expected.astype(int), rtol=0, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, expected)


def agrees(op: str, *inputs: Any, tolerance: float = 2e-5, expected: Any = None, **settings: Any) -> None:
    """One node gives `expected`, or else what onnxruntime gives, with fixed sizes and with symbolic ones."""
    model, feeds = one_node(op, *inputs, **settings)
    expected = oracle(model).run(None, feeds) if expected is None else [as_array(x) for x in expected]
    assert_same(session(model, "numpy").run(None, feeds), expected, tolerance)
    model, feeds = one_node(op, *inputs, dynamic=True, **settings)
    assert_same(session(model, "native").run(None, feeds), expected, tolerance)


def run(op: str, *inputs: Any, **settings: Any) -> list[Any]:
    model, feeds = one_node(op, *inputs, **settings)
    return session(model).run(None, feeds)
