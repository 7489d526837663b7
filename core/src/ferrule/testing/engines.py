"""What an engine provider must do besides, as tests."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import pytest
from numpy.testing import assert_allclose

import ferrule
from ferrule.errors import FallbackWarning
from ferrule.graph import Array
from ferrule.providers import EngineProvider
from ferrule.providers.selection import require_provider
from ferrule.testing.suite import ProviderSuite

_WEIGHT = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
_CHAIN = "(float[n, 4] x) => (y) { [first] a = MatMul(x, w) [middle] b = Relu(a) [last] y = MatMul(b, w) }"


def _chain(x: Array) -> Array:
    return np.maximum(x @ _WEIGHT, 0) @ _WEIGHT


class EngineSuite(ProviderSuite):
    """For an `EngineProvider` that takes MatMul, Relu and Reshape on floats, and the integer operators on shapes."""

    @pytest.fixture(autouse=True)
    def engine_class(self, monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> type[EngineProvider]:
        """With an empty cache, and with every claim kept, since the tests' models are tiny."""
        found = require_provider(self.provider).provider_class()
        assert issubclass(found, EngineProvider), "this suite is for subclasses of EngineProvider"
        monkeypatch.setattr(found, "copy_cost", 0)
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
        return found

    @pytest.fixture
    def load(self, tmp_path: Path) -> Callable[[str], ferrule.InferenceSession]:
        """A session on the engine and the CPU, from the text of a graph that may read the square weight `w`."""

        def session(text: str) -> ferrule.InferenceSession:
            model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> sample {text}')
            model.graph.initializer.append(onnx.numpy_helper.from_array(_WEIGHT, "w"))
            onnx.save(model, tmp_path / "model.onnx")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "[0-9]+ of [0-9]+ nodes fall back", FallbackWarning)
                return ferrule.InferenceSession(tmp_path / "model.onnx", providers=[(self.provider, self.options)])

        return session

    @pytest.fixture
    def refuse(self, engine_class: type[EngineProvider], monkeypatch: pytest.MonkeyPatch) -> Callable[[str], None]:
        """Makes the engine refuse the node of a name."""
        supports = engine_class.supports

        def patch(name: str) -> None:
            monkeypatch.setattr(
                engine_class, "supports", lambda own, node: "a test" if node.name == name else supports(own, node)
            )

        return patch

    def engine_states(self, session: ferrule.InferenceSession) -> list[str]:
        """For each of the provider's segments: "built", "cached", "failed" or "unbuilt"."""
        name = ferrule.get_manifest(self.provider).name
        segments = [segment for segment in session.explain().segments if segment.provider == name]
        return [kernel.kind.split()[0] for segment in segments for kernel in segment.kernels]

    def test_a_split_graph_gives_two_engines(self, load: Any, refuse: Any) -> None:
        refuse("middle")
        session = load(_CHAIN)
        _check(session, _chain, (3, 1, 70))
        assert self.engine_states(session) == ["built", "built"]

    def test_sizes_that_come_from_outside_a_segment(self, load: Any, refuse: Any) -> None:
        refuse("outside")
        session = load("""(float[n, 4] x) => (y) <int64[1] flat = {-1}> {
            shape = Shape(x)
            [outside] a = Reshape(x, flat)
            b = Reshape(a, shape)
            y = MatMul(b, w) }""")
        _check(session, lambda x: x @ _WEIGHT, (2, 5, 2))
        assert self.engine_states(session) == ["built"]

    def test_the_body_of_a_loop_runs_on_the_engine(self, load: Any) -> None:
        session = load("""(float[n, 4] x) => (y) <int64 turns = {3}, bool go = {1}> {
            y = Loop(turns, go, x) <body = turn (int64 i, bool on, float[n, 4] h) => (bool still, float[n, 4] next) {
                still = Identity(on)
                next = MatMul(h, w) }> }""")
        _check(session, lambda x: x @ _WEIGHT @ _WEIGHT @ _WEIGHT, (2, 9))
        assert self.engine_states(session) == ["built"]

    def test_only_the_branch_that_is_taken_counts(self, load: Any) -> None:
        session = load("""(float[n, 4] x, bool c) => (y) {
            y = If(c) <then_branch = yes () => (float[n, 4] a) { a = MatMul(x, w) },
                       else_branch = no () => (float[n, 4] b) { b = Relu(x) }> }""")
        _check(session, lambda x: x @ _WEIGHT, (3,), c=np.array(True))
        _check(session, lambda x: np.maximum(x, 0), (3,), c=np.array(False))
        assert self.engine_states(session) == ["built", "built"]

    @pytest.mark.parametrize(
        "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"?", lambda _: b""]
    )
    def test_the_cache_is_used_unless_it_is_damaged(
        self, load: Any, engine_class: type[EngineProvider], tmp_path: Path, damage: Callable[[bytes], bytes]
    ) -> None:
        if engine_class.save is EngineProvider.save:
            pytest.skip("the provider saves no engines")

        def state() -> list[str]:
            session = load(_CHAIN)
            _check(session, _chain, (3,))
            return self.engine_states(session)

        assert (state(), state()) == (["built"], ["cached"])
        for path in (tmp_path / "cache" / ferrule.get_manifest(self.provider).name).glob("*.o"):
            path.write_bytes(damage(path.read_bytes()))
        assert (state(), state()) == (["built"], ["cached"])

    @pytest.mark.parametrize("step", ["build", "run"])
    def test_a_failure_falls_back_with_one_warning(
        self, load: Any, refuse: Any, engine_class: type[EngineProvider], monkeypatch: pytest.MonkeyPatch, step: str
    ) -> None:
        def fail(*_: object) -> None:
            raise RuntimeError("the licence has expired")

        refuse("middle")
        monkeypatch.setattr(engine_class, step, fail)
        with pytest.warns(FallbackWarning) as caught:
            _check(load(_CHAIN), _chain, (3, 8))
        messages = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
        assert len(messages) == 1 and "the licence has expired" in messages[0] and "'first'" in messages[0]


def _check(session: ferrule.InferenceSession, oracle: Callable[[Array], Array], rows: Any, **others: Array) -> None:
    for count in rows:
        x = np.random.default_rng(count).standard_normal((count, 4), np.float32)
        assert_allclose(session.run(None, {"x": x, **others})[0], oracle(x), 1e-4, 1e-5, strict=True)
