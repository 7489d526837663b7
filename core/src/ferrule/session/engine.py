"""A model on a set of providers: the programs that feeds and output names have asked for, and their recordings."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.declarations import with_shape
from ferrule.formats.files import ModelSource
from ferrule.formats.model import Declaration, Model
from ferrule.graph import UNKNOWN, Constant, Graph, NeedsExample, Type
from ferrule.locks import Lock, no_fork
from ferrule.module import ModuleProvider
from ferrule.plan.capture import FEATURE, Recording, require_capturable
from ferrule.plan.program import Program, Variant
from ferrule.plan.stored import restore, store
from ferrule.providers.selection import OpenProvider, Request, open_providers
from ferrule.session.feeds import Feeds
from ferrule.session.metadata import Interface
from ferrule.session.options import RunOptions, SessionOptions, is_on
from ferrule.session.plan_cache import PlanCache

if TYPE_CHECKING:
    from ferrule.plan.compiler import Compiler

# Each set of intermediate values or overridden initializers is a program of its own.
MAX_ROUTES = 8


@dataclass(frozen=True, slots=True)
class Route:
    feeds: Feeds
    program: Program
    names: list[str]  # Of its inputs.
    positions: dict[str, int]  # Of the program's results.


class Engine:
    """It starts from a stored plan if there is one. The model is then parsed only if something needs its graph."""

    def __init__(self, source: ModelSource, options: SessionOptions, asked: Sequence[Request]) -> None:
        level = options.graph_optimization_level
        threads = options.intra_op_num_threads
        if level not in (0, 1, 2, 3, 99):
            raise InvalidArgument(f"graph_optimization_level is {level!r}, but must be a GraphOptimizationLevel")
        if not hasattr(threads, "__index__"):
            raise InvalidArgument(f"intra_op_num_threads is {threads!r}, but must be an integer")
        self._source = source
        self._level = int(level)
        self._strict = is_on(options._entries.get("session.disable_cpu_ep_fallback"))
        self.providers = open_providers(asked, max(int(threads), 0), self._level, strict=self._strict)
        self.has_devices = any(entry.provider.device is not None for entry in self.providers)
        self.capturer = _capturer(self.providers, options)
        self.recordings: dict[int, Recording] = {}
        self._compiler: Compiler | None = None
        self._routes: dict[tuple[tuple[str, ...], tuple[str, ...]], Route] = {}
        self._lock = Lock()
        self._cache = PlanCache(source, self.providers, options, captures=self.capturer is not None)
        self._restored = 0  # Variants that came from the cache,
        self._seen = 0  # and that had been compiled when it was last brought up to date.
        self._kept: weakref.WeakSet[Variant] = weakref.WeakSet()

        stored = self._cache.load()
        self.interface: Interface = stored["interface"] if stored else Interface.of(self.model)
        self.inputs = [_overridden(found, options) for found in self.interface.inputs]
        self.output_types: list[Type] = stored["types"] if stored else [UNKNOWN] * len(self.interface.outputs)
        self._constants = _replacements(self.model, options._initializers) if options._initializers else {}
        self.main = self._restored_route(stored["parts"]) if stored else self._new_route((), ())
        if not stored:
            self._prepare()

    @property
    def model(self) -> Model:
        self._source.model.require_known_operators()
        return self._source.model

    @property
    def compiler(self) -> Compiler:
        with no_fork:
            from ferrule.plan.compiler import Compiler

        with self._lock.held:
            if self._compiler is None:
                in_segments = self.capturer is not None
                self._compiler = Compiler(
                    self.providers,
                    self._level,
                    strict=self._strict,
                    in_segments=in_segments,
                    stores_engines=self._source.path is not None,
                )
            return self._compiler

    @property
    def compilations(self) -> int:
        return self._restored + (0 if self._compiler is None else self._compiler.compilations)

    @property
    def cache_report(self) -> str:
        return self._cache.report

    def _prepare(self) -> None:
        """Compile now if the declared inputs allow it, so that an invalid model fails at load."""
        try:
            variant = self.main.program.prepare()
        except NeedsExample:
            return
        if variant.rest is None and not variant.makes_guesses:
            self.output_types = [operand.type for operand in variant.entry.module.outputs]
        if self.capturer is not None:
            require_capturable(variant, self.main.names, self.capturer)
        if all(part.variants for part in self.main.program.parts()):  # Otherwise the first run adds to it.
            self.keep_plan()

    def _restored_route(self, parts: list[Any]) -> Route:
        feeds = Feeds(self.inputs, has_devices=False)
        engine = weakref.proxy(self)  # A cycle would keep the weights after the session is gone.

        def compile_variant(inputs: Sequence[Any] | None, *, may_guess: bool) -> Variant:
            return engine.compiler.compile(engine.extract(), inputs, may_guess=may_guess)

        program = Program(compile_variant, validate=feeds.check_shapes)
        provider = self.providers[0].provider
        assert isinstance(provider, ModuleProvider)
        restore(program, parts, provider)
        self._kept = weakref.WeakSet(program.all_variants())
        self._restored = len(self._kept)
        positions = {found.name: n for n, found in enumerate(self.interface.outputs)}
        return Route(feeds, program, [found.name for found in self.inputs], positions)

    def keep_plan(self) -> None:
        """Store the main program, if it has variants that it lacked the last time."""
        compiler = self._compiler
        if compiler is None or compiler.compilations == self._seen or not self._cache.is_open:
            return
        self._seen = compiler.compilations
        variants = list(self.main.program.all_variants())
        if not self._kept.issuperset(variants):
            self._kept = weakref.WeakSet(variants)
            self._cache.save(
                lambda: {"interface": self.interface, "types": self.output_types, "parts": store(self.main.program)}
            )

    def route(self, outputs: Sequence[str], feed: Mapping[str, Any]) -> Route:
        extra = tuple(dict.fromkeys(name for name in outputs if name not in self.main.positions))
        parameters = tuple(found.name for found in self.interface.overridable if feed.get(found.name) is not None)
        if not extra and not parameters:
            return self.main
        with self._lock.held:
            route = self._routes.pop((extra, parameters), None) or self._new_route(extra, parameters)
            self._routes[extra, parameters] = route
            if len(self._routes) > MAX_ROUTES:
                del self._routes[next(iter(self._routes))]
            return route

    def extract(self, outputs: Sequence[str] | None = None, parameters: Sequence[str] = ()) -> Graph:
        """`Model.extract`, with the sizes and initializers that the options fix."""
        return self.model.extract(outputs, parameters, {d.name: d.type for d in self.inputs}, self._constants)

    @property
    def declared(self) -> Model:
        return replace(self.model, inputs=self.inputs)

    def _new_route(self, extra: tuple[str, ...], parameters: tuple[str, ...]) -> Route:
        inputs = self.inputs + [found for found in self.interface.overridable if found.name in parameters]
        outputs = [*(found.name for found in self.interface.outputs), *extra]
        graph = self.extract(outputs, parameters)
        feeds = Feeds(inputs, has_devices=self.has_devices)
        program = self.compiler.program(graph, validate=feeds.check_shapes)
        names = [found.name for found in inputs]
        return Route(feeds, program, names, {name: position for position, name in enumerate(outputs)})

    def recording(self, route: Route, inputs: list[Any], options: RunOptions | None) -> Recording | None:
        """What this run replays, unless capture is off for it."""
        text = "0" if options is None else options._entries.get("gpu_graph_id", "0")
        if self.capturer is None or text == "-1":
            return None
        if not text.isdecimal() or len(text) > 18:
            raise InvalidArgument(f"gpu_graph_id is {text!r}, but must be -1, 0 or a positive integer")
        number = int(text)
        if (recording := self.recordings.get(number)) is None:
            recording = Recording(route.program, route.names, self.capturer, inputs, number)
            recording = self.recordings.setdefault(number, recording)
        recording.check(route.program, inputs)
        return recording

    def release_memory(self) -> None:
        for route in (self.main, *self._routes.values()):
            for variant in route.program.all_variants():
                variant.entry.release_memory()


def _overridden(found: Declaration, options: SessionOptions) -> Declaration:
    if not found.shape:
        return found
    shape = []
    for size, denotation in zip(found.shape, found.denotations, strict=True):
        fixed = options._sizes.get(size) if isinstance(size, str) else None
        fixed = options._denoted_sizes.get(denotation.lower(), fixed)
        if isinstance(size, int) and fixed not in (None, size):
            raise InvalidArgument(f"the axis {denotation} of input '{found.name}' has the size {size}, not {fixed}")
        shape.append(size if fixed is None else fixed)
    return with_shape(found, tuple(shape))


def _replacements(model: Model, arrays: Mapping[str, Any]) -> dict[str, Constant]:
    constants = {name: Constant.of(array) for name, array in arrays.items() if name in model.values}
    for name, constant in constants.items():
        original = model.values[name].constant
        if original is None or original.type != constant.type:
            found = "no initializer" if original is None else original.type
            raise InvalidArgument(f"the options replace '{name}' by {constant.type}, but in the model it is {found}")
    return constants


def _capturer(providers: Sequence[OpenProvider], options: SessionOptions) -> OpenProvider | None:
    """The provider for which graph capture is turned on."""
    keys = [key.lower().split(".") for key, value in options._entries.items() if is_on(value)]
    named = {key[1] for key in keys if len(key) == 3 and (key[0], key[2]) == ("ep", "enable_graph_capture")}
    for entry in providers:
        if named & entry.manifest.names or is_on(entry.given.get("enable_cuda_graph")):
            if FEATURE not in entry.manifest.features:
                raise Unsupported(f"graph capture is turned on for '{entry.name}', which does not have that feature")
            return entry
    return None
