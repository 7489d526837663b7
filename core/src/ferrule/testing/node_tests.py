"""ONNX's own node tests."""

from __future__ import annotations

import functools
import re
import warnings
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import ferrule
from ferrule.errors import FallbackWarning
from ferrule.graph import DType

# These have no one right answer.
_RANDOM = re.compile(r"bernoulli|random|test_training_dropout(_default)?(_mask)?$")
# One unit in the last place, which the tests' own tolerance is below.
_ROUNDING = {DType.BFLOAT16: 2**-6, DType.FLOAT16: 2**-9}


@functools.cache
def node_tests() -> dict[str, Any]:
    """The installed onnx's cases, by name."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if not _RANDOM.search(case.name)}


def run_node_test(name: str, providers: Any) -> ferrule.InferenceSession:
    """Raises AssertionError for a wrong result. The session's `explain` tells which provider did the work."""
    case = node_tests()[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "[0-9]+ of [0-9]+ nodes fall back", FallbackWarning)
        session = ferrule.InferenceSession(case.model, providers=providers)
        check_case(case, session)
    return session


def check_case(case: Any, session: Any) -> None:
    """`session` holds the case's model, in any runtime with onnxruntime's API."""
    for inputs, outputs in case.data_sets:
        feed = {info.name: _plain(value) for info, value in zip(case.model.graph.input, inputs, strict=False)}
        _assert_same(session.run(None, feed), _plain(list(outputs)), case.rtol, max(case.atol, 1e-6))


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value is None else np.asarray(value)


def _assert_same(found: Any, expected: Any, rtol: float, atol: float) -> None:
    if expected is None:
        assert found is None, "expected an empty optional"
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            _assert_same(*pair, rtol, atol)
    else:
        dtype = DType.from_numpy(expected.dtype)
        assert found.shape == expected.shape, f"shape {found.shape}, expected {expected.shape}"
        is_text = dtype is DType.STRING and DType.from_numpy(found.dtype) is dtype
        assert is_text or found.dtype == expected.dtype, f"type {found.dtype}, expected {expected.dtype}"
        if dtype.is_float or expected.dtype.kind == "c":
            wide = np.float64 if dtype.is_float else np.complex128
            np.testing.assert_allclose(
                found.astype(wide), expected.astype(wide), max(rtol, _ROUNDING.get(dtype, 0)), atol
            )
        else:
            assert found.tolist() == expected.tolist(), "the values differ"
