"""Builds models from text, and runs them as generated code and through their oracle, the NumPy kernels."""

import numpy as np
import onnx
import pytest

import ferrule
from ferrule_ep_cpu.target import can_run, targets

# The matrix unit changes only large products, and has its own tests.
RUNNABLE = [name for name, target in targets().items() if can_run(target) and not target.has_matrix_unit]
RUNNABLE += [] if "avx512" in RUNNABLE else ["avx512-split"]
each_target = pytest.mark.parametrize("target", RUNNABLE)


def model(text, opset=23, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> test '
    proto = onnx.parser.parse_model(header + text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    for node in proto.graph.node:
        node.name = node.name or node.output[0]
    return proto.SerializeToString()


def open_session(data, level=99, threads=2, **settings):
    options = ferrule.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = ferrule.GraphOptimizationLevel(level)
    return ferrule.InferenceSession(data, options, providers=[("cpu", settings)])


def floats(rng, *shape):
    return np.asarray(rng.standard_normal(shape), np.float32)


class Pair:
    """One model in generated code, and unoptimized in NumPy."""

    def __init__(self, data, target="", **settings):
        self.native, self.oracle = open_session(data, target=target, **settings), open_session(data, 0, native=False)

    def check(self, tolerance=1e-5, **feeds):
        """Floats must agree within `tolerance` of the largest finite magnitude."""
        results = self.native.run(None, feeds)
        for got, expected in zip(results, self.oracle.run(None, feeds), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            if got.dtype.kind == "f":
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(got, expected)
        return results

    def kernels(self):
        """The operator that leads each kernel. All must be native."""
        found = self.native._engine.main.program.variants[0].entry.kernels()
        assert {kernel.kind for kernel in found} == {"native"}
        return [kernel.op.removeprefix("ferrule.") for kernel in found]
