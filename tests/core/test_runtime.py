"""Graphs that run without a session, and update their inputs in place."""

import numpy as np
import onnx
import pytest

from ferrule.formats import read_model
from ferrule.runtime import Runtime


@pytest.mark.parametrize(
    ("body", "expected", "is_in_place"),
    [
        ("y = Add(a, b)", lambda a, b: a + b, True),
        ("p = MatMul(b, b) y = Add(a, p)", lambda a, b: a + b @ b, True),
        ("p = MatMul(a, b) y = Add(a, p)", lambda a, b: a + a @ b, False),
        ("p = Transpose(a) y = Add(a, p)", lambda a, b: a + a.T, False),
        ("p = ReduceMax(a) y = Add(a, p)", lambda a, b: a + a.max(), True),
        ("p = Softmax(a) y = Add(a, p)", lambda a, b: a + np.exp(a) / np.exp(a).sum(1, keepdims=True), False),
    ],
)
def test_a_target_may_be_an_input(body, expected, is_in_place, rng):
    text = f'<ir_version: 10, opset_import: ["" : 21]> g (float[n,n] a, float[n,n] b) => (float[n,n] y) {{ {body} }}'
    function = Runtime().compile(read_model(onnx.parser.parse_model(text)).graph)
    a, b = rng.normal(size=(2, 301, 301)).astype(np.float32)
    wanted = expected(a, b)
    assert function([a, b], [a])[0] is a
    np.testing.assert_allclose(a, wanted, atol=1e-4)
    assert (0 in function._program.variants[0].entry.module.given[0]) == is_in_place
