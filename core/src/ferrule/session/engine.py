"""A model on a set of providers: the programs that feeds and output names have asked for, and their recordings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.declarations import with_shape
from ferrule.formats.model import Declaration, Model
from ferrule.graph import UNKNOWN, Constant, Graph, NeedsExample, Type
from ferrule.plan import Compiler, Program
from ferrule.plan.capture import FEATURE, Recording, require_capturable
from ferrule.plan.locks import Lock
from ferrule.plan.steps import Launch
from ferrule.providers.selection import OpenProvider, Request, open_providers
from ferrule.session.feeds import Feeds
from ferrule.session.options import RunOptions, SessionOptions, is_on

# Each set of intermediate values or overridden initializers is a program of its own.
MAX_ROUTES = 8


@dataclass(frozen=True, slots=True)
class Route:
    feeds: Feeds
    program: Program
    positions: dict[str, int]  # Of the program's results.


class Engine:
    def __init__(self, model: Model, options: SessionOptions, asked: Sequence[Request]) -> None:
        level, threads = options.graph_optimization_level, options.intra_op_num_threads
        if level not in (0, 1, 2, 3, 99):
            raise InvalidArgument(f"graph_optimization_level is {level!r}, but must be a GraphOptimizationLevel")
        if not hasattr(threads, "__index__"):
            raise InvalidArgument(f"intra_op_num_threads is {threads!r}, but must be an integer")
        strict = is_on(options._entries.get("session.disable_cpu_ep_fallback"))
        self.model = model
        self.providers = open_providers(asked, max(int(threads), 0), int(level), strict=strict)
        self.compiler = Compiler(self.providers, int(level), strict=strict)
        self.capturer = _capturer(self.providers, options)
        self.inputs = [_overridden(found, options) for found in model.inputs]
        self.output_types: list[Type] = [UNKNOWN] * len(model.outputs)
        self.recordings: dict[int, Recording] = {}
        self._constants = _replacements(model, options._initializers)
        self._routes: dict[tuple[tuple[str, ...], tuple[str, ...]], Route] = {}
        self._lock = Lock()
        self.main = self._new_route((), ())

    def prepare(self) -> None:
        """Compile now if the declared inputs allow it, so that an invalid model fails at load."""
        try:
            variant = self.main.program.prepare()
        except NeedsExample:
            return
        if variant.rest is None:
            self.output_types = variant.types
        if self.capturer is not None:
            require_capturable(variant, self.main.program, self.capturer)

    def positions(self, names: Sequence[str]) -> list[int] | None:
        """Where the main program returns these values, if they are distinct outputs of the model."""
        try:
            positions = [self.main.positions[name] for name in names]
        except (KeyError, TypeError):
            return None
        is_plain = type(names) is list and (len(positions) == 1 or len(set(positions)) == len(positions))
        return positions if is_plain else None

    def route(self, outputs: Sequence[str], feed: Mapping[str, Any]) -> Route:
        extra = tuple(dict.fromkeys(name for name in outputs if name not in self.main.positions))
        parameters = tuple(found.name for found in self.model.overridable if feed.get(found.name) is not None)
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
        inputs = self.inputs + [found for found in self.model.overridable if found.name in parameters]
        outputs = [*(found.name for found in self.model.outputs), *extra]
        graph = self.extract(outputs, parameters)
        feeds = Feeds(inputs, has_devices=self.compiler.has_devices)
        program = Program(self.compiler, graph, validate=feeds.check_shapes)
        return Route(feeds, program, {name: position for position, name in enumerate(outputs)})

    def recording(self, program: Program, inputs: list[Any], options: RunOptions | None) -> Recording | None:
        """What this run replays, unless capture is off for it."""
        text = "0" if options is None else options._entries.get("gpu_graph_id", "0")
        if self.capturer is None or text == "-1":
            return None
        if not text.isdecimal() or len(text) > 18:
            raise InvalidArgument(f"gpu_graph_id is {text!r}, but must be -1, 0 or a positive integer")
        number = int(text)
        if (recording := self.recordings.get(number)) is None:
            recording = self.recordings.setdefault(number, Recording(program, self.capturer, inputs, number))
        recording.check(program, inputs)
        return recording

    def release_memory(self) -> None:
        for route in (self.main, *self._routes.values()):
            for step in (step for plan in route.program.plans() for step in plan.steps):
                if isinstance(step.action, Launch):
                    step.action.executable.release_memory()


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
