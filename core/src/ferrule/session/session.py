"""`InferenceSession`, with onnxruntime's signatures."""

from __future__ import annotations

import copy
import functools
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ferrule.errors import Fail, FerruleError, InvalidArgument
from ferrule.formats import Model, read_model
from ferrule.formats.files import DESCRIPTION, ModelSource
from ferrule.locks import no_fork
from ferrule.module import Run, stopped
from ferrule.providers.devices import duplicate, move
from ferrule.providers.discovery import load_domain
from ferrule.providers.selection import overridden, requests
from ferrule.session.absent import with_advice
from ferrule.session.binding import IOBinding
from ferrule.session.compiled import CompiledEngine, CompiledRoute
from ferrule.session.engine import Engine, Route
from ferrule.session.metadata import ModelMetadata, NodeArg
from ferrule.session.options import RunOptions, SessionOptions
from ferrule.session.profile import Profiler
from ferrule.session.values import OrtValue
from ferrule.terminal import make_printable

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ferrule.diagnosis.explain import Explanation

logger = logging.getLogger("ferrule")
logger.addFilter(make_printable)

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SHRINK = "memory.enable_memory_arena_shrinkage"


def load_model(source: Any, data_folder: str | os.PathLike[str] | None = None) -> Model:
    """Read a path, bytes or an `onnx.ModelProto`, with the operators that installed plugins define."""
    return read_model(source, data_folder, load_domain)


@with_advice
class InferenceSession:
    """A model that is ready to run. Several threads may call `run` at once.

    It also opens a folder that `ferrule compile` wrote, which needs no provider.

    Pickling keeps the model's path, or its bytes if it was given as bytes.
    """

    def __init__(
        self, path_or_bytes: Any, sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a ferrule.SessionOptions, not {type(sess_options).__name__}")
        start = time.perf_counter()
        self._options = options = copy.deepcopy(sess_options) or SessionOptions()
        self._profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        if hasattr(path_or_bytes, "SerializeToString"):
            path_or_bytes = path_or_bytes.SerializeToString()
        elif isinstance(path_or_bytes, bytearray | memoryview):
            path_or_bytes = bytes(path_or_bytes)
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._source = os.path.abspath(path_or_bytes) if is_path else path_or_bytes
        self._files: ModelSource | None = None
        if is_path and os.path.isfile(os.path.join(os.fsdecode(path_or_bytes), DESCRIPTION)):
            self._open(requests(providers, provider_options) or options._providers)
        else:
            self._load(path_or_bytes, requests(providers, provider_options) or options._providers)
        if self._profiler is not None:
            self._profiler.record("session_initialization", self._profiler.origin)
            weakref.finalize(self, self._profiler.save_if_forgotten)
        name = f"'{path_or_bytes}'" if self._files is None else self._files.name
        logger.info("loaded %s in %.2f s", name, time.perf_counter() - start)

    def _load(self, source: Any, asked: Any) -> None:
        options = self._options
        self._files = ModelSource(source, options._entries.get(_DATA_FOLDER), load_domain, options._initializers)
        # A graph has cycles, so its file or bytes would otherwise wait for the garbage collector.
        weakref.finalize(self, self._files.close).atexit = False
        for name in options._external_names:
            self._files.model.value(name)  # Refuses a name that the model lacks.
        self._open(asked)
        if options.optimized_model_filepath:
            with no_fork:
                from ferrule.session.saving import save_optimized

            assert isinstance(self._engine, Engine)
            save_optimized(self._engine, self._source, options.optimized_model_filepath)

    def _open(self, asked: Any) -> None:
        engine: Engine | CompiledEngine
        try:
            if self._files is None:
                engine = CompiledEngine(self._source, self._options, asked)
            else:
                engine = Engine(self._files, self._options, overridden(asked))
        except MemoryError as error:
            raise _out_of_memory(error) from None
        self._asked = asked
        self._engine = engine

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named values, which may be any of the main graph's. None or [] names the model's outputs."""
        engine = self._engine
        if output_names is not None and type(output_names) is not list:
            output_names = _listed(output_names)
        inputs = engine.main.feeds.take_as_is(input_feed)
        positions = _positions(engine.main.positions, output_names) if output_names else ()
        if inputs is None or positions is None or engine.has_devices:
            return [move(result, None) for result in self._run(output_names, input_feed, run_options)]
        results = self._execute(engine, engine.main, inputs, run_options)
        return [results[position] for position in positions] if positions else results

    def _run(
        self, names: Iterable[str] | None, feed: Mapping[str, Any], options: RunOptions | None,
        binding: IOBinding | None = None,
    ) -> list[Any]:  # fmt: skip
        """The general way, for any names and any feed."""
        engine = self._engine
        names = _listed(names) or [found.name for found in engine.interface.outputs]
        if not isinstance(feed, Mapping):
            raise TypeError(f"input_feed must be a dict from input names to arrays, not a {type(feed).__name__}")
        route = engine.route(names, feed)
        positions = [route.positions[name] for name in names]
        try:
            inputs = route.feeds.take_as_is(feed) or route.feeds.convert(feed)
        except MemoryError as error:
            raise _out_of_memory(error) from None
        targets = None if binding is None else binding._targets(positions)
        results = self._execute(engine, route, inputs, options, targets)
        last = {position: index for index, position in enumerate(positions)}
        return [results[p] if last[p] == index else duplicate(results[p]) for index, p in enumerate(positions)]

    def _execute(
        self, engine: Engine | CompiledEngine, route: Route | CompiledRoute, inputs: list[Any],
        options: RunOptions | None, targets: list[Any] | None = None,
    ) -> list[Any]:  # fmt: skip
        profiler = self._profiler
        run = None
        start = 0.0
        if options is not None or profiler is not None:
            if options is not None and not isinstance(options, RunOptions):
                raise TypeError(f"run_options must be a ferrule.RunOptions, not a {type(options).__name__}")
            run = Run(0 if options is None else vars(options)["_stop_address"], None if profiler is None else [])
            start = time.perf_counter()
            if options is not None and options.terminate:
                raise stopped()
        try:
            runner = route.program.run
            if engine.capturer is not None:
                assert isinstance(engine, Engine) and isinstance(route, Route)
                if (recording := engine.recording(route, inputs, options)) is not None:
                    runner = recording.replay
            results = runner(inputs, run, targets)
        except MemoryError as error:
            raise _out_of_memory(error) from None
        if profiler is not None and run is not None:
            profiler.record("model_run", start, run.events or ())
        engine.keep_plan()
        if not self._options.enable_cpu_mem_arena or (options is not None and options._entries.get(_SHRINK)):
            engine.release_memory()
        return results

    def run_with_ort_values(
        self, output_names: Iterable[str] | None, input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:  # fmt: skip
        """`run`, with results left on the device that made them."""
        return [OrtValue(result) for result in self._run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None], user_data: Any, run_options: RunOptions | None = None,
    ) -> None:  # fmt: skip
        """Run in another thread, and then call `callback(results, user_data, error)`. `error` is "" on success."""
        names = _listed(output_names)
        feed = dict(input_feed)

        def work() -> None:
            try:
                results = self.run(names, feed, run_options)
                problem = ""
            except (FerruleError, TypeError) as error:
                results = []
                problem = str(error)
            try:
                callback(results, user_data, problem)
            except Exception:
                logger.exception("the callback of run_async raised")

        _background(os.getpid()).submit(work)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding.outputs:
            raise InvalidArgument("the binding has no outputs. Call bind_output first.")
        iobinding._deliver(self._run(list(iobinding.outputs), iobinding.inputs, run_options, iobinding))

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Free one recording. The next run with this `gpu_graph_id` captures anew."""
        self._engine.recordings.pop(int(graph_annotation_id), None)

    def explain(self, input_feed: Mapping[str, Any] | None = None) -> Explanation:
        """What was fused, where each node runs and why, and each copy. A feed reveals what depends on data."""
        with no_fork:
            from ferrule.diagnosis.explain import explain

        if not isinstance(self._engine, Engine):
            raise self._engine.lacks("graph to explain")
        if input_feed is not None:
            self.run(None, input_feed)
        return explain(self._engine.model, self._engine.main.program, self._engine.cache_report)

    @property
    def compilations(self) -> int:
        """How many variants of the graph, its later stages and its bodies were compiled, or read from the cache."""
        return self._engine.compilations

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg._of(found) for found in self._engine.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg._of, self._engine.interface.outputs, self._engine.output_types))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg._of(found) for found in self._engine.interface.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._engine.interface.metadata)

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Each provider's options, as strings."""
        if not isinstance(self._engine, Engine):
            return self._engine.provider_options
        return {
            entry.manifest.long_name: {
                key: str(int(value) if isinstance(value, bool) else value)
                for key, value in entry.provider.settings.options.items()
            }
            for entry in self._engine.providers
        }

    def set_providers(
        self, providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:  # fmt: skip
        self._open(requests(providers, provider_options))

    def disable_fallback(self) -> None:
        """Changes nothing: Ferrule never repeats a failed run on another provider."""

    def enable_fallback(self) -> None:
        """Changes nothing: Ferrule never repeats a failed run on another provider."""

    def end_profiling(self) -> str:
        """Write the profile, and return its path. Without `enable_profiling`, that is ""."""
        profiler = self._profiler
        self._profiler = None
        return "" if profiler is None else profiler.save()

    def get_profiling_start_time_ns(self) -> int:
        return 0 if self._profiler is None else self._profiler.start_time_ns

    def __getstate__(self) -> dict[str, Any]:
        options = copy.copy(self._options)
        options.optimized_model_filepath = ""
        rebuilt = ("_options", "_profiler", "_source", "_files", "_asked", "_engine")
        others = {key: value for key, value in vars(self).items() if key not in rebuilt}
        return {"format": 1, "arguments": (self._source, options, self._asked), "others": others}

    def __setstate__(self, state: dict[str, Any]) -> None:
        InferenceSession.__init__(self, *state["arguments"])
        vars(self).update(state["others"])


def _positions(known: Mapping[str, int], names: Sequence[str]) -> list[int] | None:
    """Where the main program returns these values, if they are distinct outputs of the model."""
    try:
        positions = [known[name] for name in names]
    except (KeyError, TypeError):
        return None
    return positions if len(positions) == 1 or len(set(positions)) == len(positions) else None


def _listed(names: Iterable[str] | None) -> list[str]:
    """Any collection of names, such as a set or a dict's keys, in its own order."""
    if names is None:
        return []
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes) else None
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"output_names must be a list of names or None, not {names!r}")
    return listed


def _out_of_memory(error: MemoryError) -> Fail:
    return Fail(f"the model needs more memory than this machine gives. {error}".strip())


@functools.cache
def _background(process: int) -> Executor:
    """A pool for each process, since threads do not survive a fork."""
    with no_fork:
        from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="ferrule")
