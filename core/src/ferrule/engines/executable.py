"""Runs a claimed segment: it finds or builds the engine for a run's sizes, and falls back if that fails."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule.engines.builds import engine_for
from ferrule.engines.checks import checks_of
from ferrule.engines.closing import closed
from ferrule.engines.models import SegmentModel
from ferrule.engines.precision import narrow
from ferrule.engines.sizes import SegmentSizes, Span
from ferrule.errors import EPFail, FallbackWarning, FerruleError
from ferrule.graph import Array, DType, Graph, Sizes, dims
from ferrule.graph.dims import Symbol
from ferrule.locks import Lock
from ferrule.providers import EngineProvider, Executable, KernelTime, NodesRefused, ShapeRange, fill, move
from ferrule.providers.selection import OpenProvider

MAX_BUILDS = 16  # In memory, for one segment. The oldest goes first.
MAX_REMEMBERED_SIZES = 64
_LONGEST_CAUSE = 600  # Vendors' messages run to pages.

Runner = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class SessionServices:
    """What a claim has from its session."""

    ranges: Mapping[Symbol, tuple[int, int, int]]  # What the user has said of the model's sizes.
    # Compiles a closed segment, in which this engine may not take the nodes that are named, each with a reason.
    runner: Callable[[Graph, Mapping[str, str]], Runner]
    should_warn: Callable[[], bool]


@dataclass
class _Build:
    span: Span | None  # None for any sizes.
    engine: Any = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    kind: str = "built"
    instead: Runner | None = None  # If the build has failed.
    lock: Lock = field(default_factory=Lock)


@dataclass(frozen=True)
class _Binding:
    """What follows from one run's sizes."""

    sizes: Sizes
    shapes: list[tuple[int, ...]]  # Of the engine's outputs.
    untold: list[Array]  # The last input of a closed segment, if it has one.
    is_empty: bool


class EngineExecutable(Executable):
    """If there are `symbols`, its first input holds their values, on the host."""

    def __init__(self, entry: OpenProvider, segment: Graph, context: SessionServices, *, may_store: bool) -> None:
        assert isinstance(entry.provider, EngineProvider)
        self.entry = entry
        self.nodes = segment.nodes
        self._provider = entry.provider
        self._context = context
        self._may_store = may_store
        self._segment = segment
        self._count = len(segment.outputs)
        self._checks = checks_of(segment)
        computed = [check.value for check in self._checks if check.value.producer is not None]
        segment.set_outputs(dict.fromkeys([*segment.outputs, *computed]))
        self._dtypes = [value.dtype.numpy for value in segment.outputs]
        self._sizes = SegmentSizes(segment)
        self.symbols = self._sizes.symbols
        # Engines get empty tensors wrong. Only joining one, such as a cache before the first token, is usual.
        read = [x for node in self.nodes if node.op != "Concat" for x in node.operands if not x.is_known]
        written = [y for node in self.nodes for y in node.outputs]
        self._never_empty = {dim for value in (*read, *written) for dim in value.shape}
        self._builds: tuple[_Build, ...] = ()
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._elsewhere: Runner | None = None
        self._lock = Lock()

    def prepare(self) -> None:
        """Build now, unless that takes a run's sizes. Raises `EPFail`."""
        if not self.symbols or self._provider.sizes == "free":
            self._builds = (self._build(None),)
        elif self._provider.sizes == "range" and (span := self._sizes.stated(self._context.ranges)) is not None:
            self._builds = (self._build(span),)

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        numbers = tuple(inputs[0].tolist()) if self.symbols else ()
        tensors = list(inputs[1:] if self.symbols else inputs)
        binding = self._bindings.get(numbers) or self._bind(numbers)
        if binding.is_empty and all(0 in shape for shape in binding.shapes):
            return fill(outputs, self._allocated(binding, ())[: self._count])
        build = None if binding.is_empty else self._build_for(numbers)
        if build is None or build.instead is not None:
            results = self._run_elsewhere(build.instead if build else None, tensors + binding.untold)
        else:
            results = self._run_engine(build, binding, tensors, outputs or ())
        return fill(outputs, results[: self._count])

    def _run_engine(self, build: _Build, binding: _Binding, tensors: list[Any], given: Sequence[Any]) -> list[Any]:
        segment = self._segment
        for check in self._checks:
            if check.value in segment.inputs:
                check.verify(move(tensors[segment.inputs.index(check.value)], None), binding.sizes)
        device = self._provider.device
        made = self._allocated(binding, given)
        untold = [move(x, device) for x in binding.untold] if len(build.inputs) > len(tensors) else []
        inputs = dict(zip(build.inputs, tensors + untold, strict=True))
        outputs = dict(zip(build.outputs, made, strict=True))
        try:
            with contextlib.nullcontext() if self._provider.is_thread_safe else build.lock.held:
                results = list(self._provider.run(build.engine, inputs, outputs))
        except MemoryError:
            raise
        except Exception as error:
            problem = f"the provider '{self.entry.name}' failed to run {self._subject()}: {_cause(error)}"
            results = self._run_elsewhere(None, tensors + binding.untold, problem)
            self._warn(problem)  # Only now is it clear that the inputs are not at fault.
            return results
        if len(results) != len(made):
            raise EPFail(f"the provider '{self.entry.name}' returned {len(results)} results, not {len(made)}")
        for check in self._checks:
            if check.value.is_output:
                check.verify(move(results[segment.outputs.index(check.value)], None), binding.sizes)
        return results

    def _allocated(self, binding: _Binding, given: Sequence[Any]) -> list[Any]:
        allocate = np.empty if self._provider.device is None else self._provider.device.allocate
        targets = [*given, *[None] * (len(self._dtypes) - len(given))]
        triples = zip(targets, binding.shapes, self._dtypes, strict=True)
        return [allocate(shape, dtype) if target is None else target for target, shape, dtype in triples]

    def _run_elsewhere(self, runner: Runner | None, tensors: list[Any], reason: str = "a tensor is empty") -> list[Any]:
        with self._lock.held:
            if runner is None:
                runner = self._elsewhere = self._elsewhere or self._runner_without(None, reason)
        return [move(result, self._provider.device) for result in runner(tensors)]

    def _runner_without(self, refused: Mapping[str, str] | None, reason: str) -> Runner:
        graph = closed(self._segment, self._sizes, {})
        named = refused or {}
        culprits = {node.name: named[name] for node in graph.nodes for name in node.origins if name in named}
        return self._context.runner(graph, culprits or {node.name: reason for node in graph.nodes})

    def _bind(self, numbers: tuple[int, ...]) -> _Binding:
        sizes = self._sizes.bound(numbers)
        for check in self._checks:
            if check.value.is_known:
                check.verify(check.value.read(sizes), sizes)
        shapes = [dims.evaluate_shape(value.shape, sizes) for value in self._segment.outputs]
        untold = [np.array(dims.evaluate_shape(self._sizes.untold, sizes), np.int64)] if self._sizes.untold else []
        is_empty = 0 in dims.evaluate_shape(self._never_empty, sizes)
        if len(self._bindings) >= MAX_REMEMBERED_SIZES:
            self._bindings = {}
        binding = self._bindings[numbers] = _Binding(sizes, shapes, untold, is_empty)
        return binding

    def _find(self, numbers: tuple[int, ...]) -> _Build | None:
        return next((build for build in self._builds if build.span is None or build.span.holds(numbers)), None)

    def _build_for(self, numbers: tuple[int, ...]) -> _Build:
        if (build := self._find(numbers)) is not None:
            return build
        with self._lock.held:
            if (build := self._find(numbers)) is not None:
                return build
            span = Span(numbers, numbers, numbers)
            if self._provider.sizes == "range":
                span = self._sizes.grown(self._builds[0].span if self._builds else None, numbers)
            try:
                build = self._build(span)
            except NodesRefused as refusal:
                build = _Build(span, instead=self._runner_without(refusal.reasons, str(refusal)))
            except EPFail as error:
                build = _Build(span, instead=self._runner_without(None, str(error)))
                self._warn(str(error))
            self._builds = (build, *self._builds[: MAX_BUILDS - 1])
            return build

    def _build(self, span: Span | None) -> _Build:
        pinned: Sizes = {}
        if span is not None:
            triples = zip(self.symbols, span.lowest, span.highest, strict=True)
            pinned = self._sizes.bound({symbol: low for symbol, low, high in triples if low == high})
        graph = closed(self._segment, self._sizes, pinned)
        if self._provider.float_type is not DType.FLOAT:
            narrow(graph, self._provider.float_type)
        ranges = {}
        for original, value in zip(self._segment.inputs, graph.inputs, strict=False):
            if span is not None and not value.tensor.is_static:
                corners = (self._sizes.bound(numbers) for numbers in (span.lowest, span.usual, span.highest))
                ranges[value] = ShapeRange(*(dims.evaluate_shape(original.shape, sizes) for sizes in corners))
        try:
            model = SegmentModel(graph, self._provider.opset, ranges)
            engine, kind = engine_for(self.entry, model, may_store=self._may_store)
        except NodesRefused:
            raise
        except Exception as error:
            problem = f"the provider '{self.entry.name}' failed to build {self._subject()}: {_cause(error)}"
            raise EPFail(problem) from error
        return _Build(span, engine, model.inputs, model.outputs, kind)

    def _warn(self, problem: str) -> None:
        if self._context.should_warn():
            warnings.warn(f"{problem}. The next provider takes its place.", FallbackWarning, stacklevel=2)

    def _subject(self) -> str:
        first = self.nodes[0]
        last = self.nodes[-1]
        return str(first) if first is last else f"the nodes '{first.name}' to '{last.name}'"

    def kernels(self) -> list[KernelTime]:
        return [self._kernel_time(0.0)]

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        start = time.perf_counter()
        results = self.run(inputs, sizes)
        if (device := self._provider.device) is not None:
            device.synchronize()
        return results, [self._kernel_time(time.perf_counter() - start)]

    def _kernel_time(self, seconds: float) -> KernelTime:
        state = "unbuilt"
        if builds := self._builds:
            state = "failed" if builds[0].instead else builds[0].kind
        origins = tuple(dict.fromkeys(name for node in self.nodes for name in node.origins))
        return KernelTime(self.nodes[0].name, "Engine", origins, f"{state} engine", seconds)


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    text = text if isinstance(error, FerruleError) else f"{type(error).__name__}: {text}"
    return (text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]} ...").rstrip(".")
