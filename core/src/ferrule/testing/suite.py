"""The provider contract, as tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule import errors
from ferrule.graph import Array, DType
from ferrule.providers.selection import open_providers, require_provider
from ferrule.testing.node_tests import node_tests, run_node_test

WIDTH = 7
_WEIGHT = np.linspace(-1, 1, WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH)


@dataclass(frozen=True)
class Sample:
    """A node from `x`, a float matrix of WIDTH columns, to `y`. It may also read the square constant `w`."""

    inputs: tuple[str, ...]
    oracle: Callable[[Array], Array]


_SAMPLES = {
    "MatMul": Sample(("x", "w"), lambda x: x @ _WEIGHT),
    "Add": Sample(("x", "x"), lambda x: x + x),
    "Mul": Sample(("x", "x"), lambda x: x * x),
    "Relu": Sample(("x",), lambda x: np.maximum(x, 0)),
    "Neg": Sample(("x",), np.negative),
    "Abs": Sample(("x",), np.abs),
    "Exp": Sample(("x",), np.exp),
    "Tanh": Sample(("x",), np.tanh),
    "Sigmoid": Sample(("x",), lambda x: 1 / (1 + np.exp(-x))),
    "Softmax": Sample(("x",), lambda x: np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)),
    "Transpose": Sample(("x",), np.transpose),
}


class ProviderSuite:
    """Subclass this in a pytest file, under a name that starts with `Test`, and set `provider`."""

    provider: str
    options: Mapping[str, Any] = MappingProxyType({})
    # By default only the node tests run whose operators are all in the manifest.
    all_node_tests = False
    # Node tests that are known to fail, each with the reason.
    known_failures: Mapping[str, str] = MappingProxyType({})

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "node_test" in metafunc.fixturenames:
            metafunc.parametrize("node_test", self.node_test_names())

    def node_test_names(self) -> list[str]:
        kernels = ferrule.get_manifest(self.provider).kernels
        return [
            name
            for name, case in node_tests().items()
            if self.all_node_tests
            or all(f"{n.domain}.{n.op_type}".lstrip(".") in kernels for n in case.model.graph.node)
        ]

    def session(self, model: onnx.ModelProto, **entries: str) -> ferrule.InferenceSession:
        """A session in which this provider does all the work."""
        options = ferrule.SessionOptions()
        for key, value in {"session.disable_cpu_ep_fallback": "1", **entries}.items():
            options.add_session_config_entry(key, value)
        return ferrule.InferenceSession(model, options, [(self.provider, self.options)])

    @pytest.fixture
    def sample(self) -> tuple[onnx.ModelProto, Callable[[Array], Array]]:
        """A model of one operator that the provider has, and its oracle. Override it if it has none of these."""
        for op, sample in _SAMPLES.items():
            if ferrule.has_kernel(self.provider, op, types=["float"]):
                return _model(op, sample.inputs, DType.FLOAT), sample.oracle
        pytest.skip(f"override the fixture `sample`: the provider has none of {', '.join(_SAMPLES)}")

    def test_node(self, node_test: str) -> None:
        if node_test in self.known_failures:
            pytest.xfail(self.known_failures[node_test])
        manifest = ferrule.get_manifest(self.provider)
        segments = run_node_test(node_test, [(self.provider, self.options)]).explain().segments
        taken = {node.op for segment in segments if segment.provider == manifest.name for node in segment.nodes}
        assert taken <= manifest.kernels.keys(), "the provider took an operator that its manifest lacks"

    def test_plugin_is_usable(self) -> None:
        plugin = require_provider(self.provider)
        assert plugin.is_usable, plugin.problem

    def test_manifest_lists_the_kernels(self) -> None:
        plugin = require_provider(self.provider)
        listed = plugin.provider_class().kernel_list()
        if listed is None:
            pytest.skip("the provider has no kernel_list()")
        assert dict(listed) == plugin.manifest.kernels, f"run `ferrule ops -p {plugin.name} --update-manifest`"

    def test_listed_kernels_are_accepted(self) -> None:
        for op, sample in _SAMPLES.items():
            for dtype in (DType.FLOAT, DType.DOUBLE, DType.FLOAT16):
                if ferrule.has_kernel(self.provider, op, types=[dtype]):
                    x = _matrix(3).astype(dtype.numpy)
                    (y,) = self.session(_model(op, sample.inputs, dtype)).run(None, {"x": x})
                    tolerance = 1e-2 if dtype is DType.FLOAT16 else 1e-4
                    assert y.dtype == x.dtype
                    assert_allclose(y, sample.oracle(x.astype(np.float64)), tolerance, tolerance, err_msg=op)

    def test_sizes_bind_at_run_time(self, sample: Any) -> None:
        session = self.session(sample[0])
        for rows in (5, 1, 0, 131, 5):
            _assert_right(session.run(None, {"x": _matrix(rows)})[0], sample[1](_matrix(rows)))
        assert session.compilations == 1

    def test_inputs_stay_and_results_belong_to_the_caller(self, sample: Any) -> None:
        session = self.session(sample[0])
        x = _matrix(4)
        (first,) = session.run(None, {"x": x})
        session.run(None, {"x": x + 1})
        assert_array_equal(x, _matrix(4))
        _assert_right(first, sample[1](x))
        assert first.flags.carray and not np.shares_memory(first, x)

    def test_read_only_and_strided_inputs(self, sample: Any) -> None:
        session = self.session(sample[0])
        frozen = _matrix(6)
        frozen.flags.writeable = False
        for x in (frozen, frozen[::-2], np.asfortranarray(frozen)):
            _assert_right(session.run(None, {"x": x})[0], sample[1](x))

    def test_buffers_round_trip(self) -> None:
        device = open_providers([(self.provider, self.options)], strict=True)[0].provider.device
        if device is None:
            pytest.skip("the provider works in host memory")
        for array in (_matrix(3), _matrix(0), np.array(7, np.int64), np.array([True, False])):
            buffer = device.upload(array)
            copy = device.upload(buffer)
            device.write(buffer, np.zeros_like(array))
            assert (buffer.device, buffer.shape, buffer.dtype) == (device, array.shape, array.dtype)
            assert_array_equal(device.download(copy), array, strict=True)
            assert not device.download(buffer).any()

    def test_writes_into_the_callers_output(self, sample: Any) -> None:
        session = self.session(sample[0])
        x = _matrix(3)
        name = ferrule.get_manifest(self.provider).name
        y = ferrule.OrtValue.ortvalue_from_numpy(np.full(sample[1](x).shape, np.nan, np.float32), name)
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", ferrule.OrtValue.ortvalue_from_numpy(x, name))
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
        _assert_right(y.numpy(), sample[1](x))

    def test_an_index_out_of_range_is_an_error(self) -> None:
        if not ferrule.has_kernel(self.provider, "Gather", types=["float"]):
            pytest.skip("the provider has no Gather")
        session = self.session(_model("Gather", ("w", "x"), DType.FLOAT, DType.INT64))
        for index in (WIDTH, -WIDTH - 1, 2**40):
            with pytest.raises(errors.FerruleError, match="sample"):
                session.run(None, {"x": np.full((2, WIDTH), index)})
        assert_array_equal(session.run(None, {"x": np.full((1, WIDTH), -1)})[0][0, 0], _WEIGHT[-1])

    def test_works_after_an_error(self, sample: Any) -> None:
        session = self.session(sample[0])
        with pytest.raises(errors.InvalidArgument):
            session.run(None, {"x": np.zeros((2, WIDTH + 1), np.float32)})
        _assert_right(session.run(None, {"x": _matrix(2)})[0], sample[1](_matrix(2)))

    def test_threads_share_a_session(self, sample: Any) -> None:
        session = self.session(sample[0])
        feeds = [_matrix(1 + call % 37) + call % 3 for call in range(300)]
        with ThreadPoolExecutor(4) as pool:
            for x, (y,) in zip(feeds, pool.map(lambda x: session.run(None, {"x": x}), feeds), strict=True):
                _assert_right(y, sample[1](x))

    def test_capture(self, sample: Any) -> None:
        manifest = ferrule.get_manifest(self.provider)
        entries = {f"ep.{manifest.name}.enable_graph_capture": "1"}
        if "graph_capture" not in manifest.features:
            with pytest.raises(errors.NotImplemented, match="capture"):
                self.session(sample[0], **entries)
            return
        session = self.session(sample[0], **entries)
        kept = []
        for shift in range(3):
            for number in (1, 2):
                options = ferrule.RunOptions()
                x = _matrix(number) + shift
                options.add_run_config_entry("gpu_graph_id", str(number))
                kept.append((session.run(None, {"x": x}, options)[0], sample[1](x)))
        for y, expected in kept:
            _assert_right(y, expected)
        with pytest.raises(errors.InvalidArgument, match="captured"):
            session.run(None, {"x": _matrix(5)}, options)
        session.release_captured_graph(2)
        _assert_right(session.run(None, {"x": _matrix(5)}, options)[0], sample[1](_matrix(5)))


def _matrix(rows: int) -> Array:
    return np.random.default_rng(rows).standard_normal((rows, WIDTH), np.float32)


def _assert_right(found: Array, expected: Array) -> None:
    assert (found.dtype, found.shape) == (np.dtype(np.float32), expected.shape)
    assert_allclose(found, expected, 1e-4, 1e-5)


def _model(op: str, inputs: tuple[str, ...], dtype: DType, x_type: DType | None = None) -> onnx.ModelProto:
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, inputs, ["y"], "sample")],
        "sample",
        [onnx.helper.make_tensor_value_info("x", x_type or dtype, ["rows", WIDTH])],
        [onnx.helper.make_tensor_value_info("y", dtype, None)],
        [onnx.numpy_helper.from_array(_WEIGHT.astype(dtype.numpy), "w")],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
