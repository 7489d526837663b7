"""Compiles a model for a host that cannot compile, so every variant that runs will need must be found now."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.errors import FerruleError, InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.declarations import with_shape
from ferrule.formats.model import Declaration, Model, describe, listing
from ferrule.graph import Array, DType, NeedsExample, TensorType, Type, UnknownType, WrongGuess, dims, eq
from ferrule.graph.specialize import up_to_failure
from ferrule.module import Assume, Bind, Call, Copy, Interpreter, Module, ModuleProvider, Operand, Require, guards
from ferrule.plan.compiler import Compiler
from ferrule.plan.declared import refined
from ferrule.plan.probes import Probes
from ferrule.providers.discovery import HOST
from ferrule.providers.selection import OpenProvider, require_provider

MAX_FOUND_VARIANTS = 8  # Besides the usual one and those for examples.
MAX_PROBES = 32  # That are typed, which takes about as long as loading the model.

_ELSEWHERE = "Cut the model before those nodes, or run it with ferrule.InferenceSession."


class AheadCompiler:
    """`sizes` fixes free dimensions by name. Each of `examples` is a feed that must run, whatever its shapes.

    A host tries the `modules` in order, and then the `refusals`, until a prologue does not ask for another variant.
    """

    def __init__(self, model: Model, sizes: Mapping[str, int], examples: Sequence[Mapping[str, Array]]) -> None:
        model.require_known_operators()
        _require_numbers(model)
        self.inputs = _with_sizes(model.inputs, sizes)
        self.outputs = list(model.outputs)  #: `modules` adds what it infers.
        #: Modules of a prologue alone, which words the error for sizes that fit no variant. `modules` finds them.
        self.refusals: list[Module] = []
        self._source = model.extract(types={found.name: found.type for found in self.inputs})
        self._examples = [_in_order(self.inputs, feed) for feed in examples]
        self._needed: list[list[Array] | None] | None = None  # The inputs behind each variant.

    def modules(self, provider: ModuleProvider) -> list[Module]:
        """Each is all of the model, and has no `Call`. The first provider decides which variants there are."""
        compiler = Compiler([OpenProvider(require_provider(HOST).manifest, provider, {})])
        if self._needed is not None:
            return [self._variant(compiler, inputs) for inputs in self._needed]
        found = _Found()
        reason = None
        try:
            found.add(None, self._variant(compiler, None))
        except NeedsExample as error:
            reason = error
        types = [declared.type for declared in self.inputs if isinstance(declared.type, TensorType)]
        probes = Probes(types, found.modules[0].prologue if found.modules else ())
        for inputs in self._examples:
            if not any(Interpreter(module).bind(inputs) is not None for module in found.modules):
                found.add(inputs, self._variant(compiler, inputs))
        if len(types) == len(self.inputs):
            self._explore(compiler, probes, found)
        if not found.modules:
            raise InvalidArgument(
                f"the model cannot be compiled without an example of its inputs: {reason}. "
                "Give one with --example, or fix a free size with --dim."
            )
        self._needed = found.inputs
        usual = found.modules[0]
        # Any other variant's sizes hold only for some inputs.
        is_general = reason is None and not any(isinstance(x, Assume) and x.is_guess for x in usual.statements())
        for position, (declared, result) in enumerate(zip(self.outputs, usual.outputs, strict=True)):
            inferred = result.type if is_general else UnknownType(getattr(result.type, "dtype", None))
            self.outputs[position] = refined(declared, inferred)
        return found.modules

    def _variant(self, compiler: Compiler, inputs: list[Array] | None) -> Module:
        variant = compiler.compile(self._source, inputs, may_guess=True)
        if variant.rest is not None:
            raise Unsupported(
                f"a rank, a type or an axis at {variant.rest_start} depends on computed data, so what follows can "
                f"only be compiled while the model runs. {_ELSEWHERE}"
            )
        _require_native(variant.entry.module)
        return variant.entry.module

    def _explore(self, compiler: Compiler, probes: Probes, found: _Found) -> None:
        """Sizes that the declarations allow get a variant, and those that break a requirement get a refusal."""
        most = len(found.modules) + MAX_FOUND_VARIANTS
        trials = [(inputs, True) for inputs in (probes.usual(), *probes.as_declared())]
        trials += [(inputs, False) for inputs in probes.against_declarations()]
        left = MAX_PROBES
        for inputs, is_declared in trials:
            if not left or any(_decides(module, inputs) for module in (*found.modules, *self.refusals)):
                continue
            left -= 1
            if (refusal := self._refusal(compiler, inputs)) is not None:
                self.refusals.append(refusal)
            elif is_declared and len(found.modules) < most:
                try:
                    module = self._variant(compiler, inputs)
                except FerruleError as error:
                    if found.modules:
                        continue
                    if isinstance(error, Unsupported):
                        raise
                    return
                if not found.modules and _is_for_one_value(module):
                    return  # The probe's numbers are arbitrary, so only the user can say which ones matter.
                if not any(isinstance(x, Bind) and x.content is not None for x in module.prologue):
                    found.add(inputs, module)

    def _refusal(self, compiler: Compiler, inputs: list[Array]) -> Module | None:
        graph = up_to_failure(self._source, compiler.evaluator, inputs)
        if graph is None or graph.constraints.broken is None:
            return None
        condition, guard = graph.constraints.broken
        if graph.constraints.epoch(condition.dim):
            return None
        operands = tuple(Operand(buffer, found) for buffer, found in enumerate(graph.constraints.signature))
        prologue = (*guards.prologue(graph), Require(condition, guard), Assume(eq(0, 1)))
        return Module(graph.name, operands, (), prologue, ())


class _Found:
    def __init__(self) -> None:
        self.inputs: list[list[Array] | None] = []
        self.modules: list[Module] = []

    def add(self, inputs: list[Array] | None, module: Module) -> None:
        self.inputs.append(inputs)
        self.modules.append(module)


def _decides(module: Module, inputs: Sequence[Any]) -> bool:
    """Whether the prologue takes the inputs, or has an error for them."""
    try:
        return Interpreter(module).bind(inputs) is not None
    except (FerruleError, WrongGuess):
        return True


def _is_for_one_value(module: Module) -> bool:
    for statement in module.prologue:
        if isinstance(statement, Assume) and statement.condition.relation == "==":
            atoms = [atom for monomial, _ in dims.terms_of(statement.condition.dim) for atom in monomial]
            if len(atoms) == 1 and isinstance(atoms[0], dims.Symbol):
                return True
    return False


def _is_numeric(found: Type) -> bool:
    return isinstance(found, TensorType | UnknownType) and found.dtype is not DType.STRING


def _require_numbers(model: Model) -> None:
    sides = [("input", found) for found in model.inputs] + [("output", found) for found in model.outputs]
    lines = [f"  {side} '{x.name}' is {describe(x.type)}" for side, x in sides if not _is_numeric(x.type)]
    if lines:
        raise Unsupported(
            "a compiled model takes and gives only tensors of numbers, but:\n" + "\n".join(lines) + "\n"
            "Export it with numbers there: tokens for text, integer labels, and zipmap=False for scikit-learn."
        )


def _require_native(module: Module) -> None:
    nodes: dict[str, dict[str, None]] = {}
    for statement in module.statements():
        if isinstance(statement, Call):
            types = dict.fromkeys(describe(x.type) for x in (*statement.operands[:1], *statement.results[:1]))
            nodes.setdefault(f"{statement.work.op} on {' to '.join(types)}", {})[statement.work.node] = None
    if nodes:
        lines = "".join(f"  {kind}: {listing(names, 3)}\n" for kind, names in nodes.items())
        raise Unsupported(f"these nodes have no native code, and run only in Python:\n{lines}{_ELSEWHERE}")
    for statement in module.statements():
        if isinstance(statement, Copy) and isinstance(statement.source, Operand):
            kind = describe(statement.source.type)
            raise Unsupported(f"'{statement.name}' is {kind}, which native code cannot hold. Cast it to a wider type.")


def _with_sizes(inputs: Sequence[Declaration], sizes: Mapping[str, int]) -> list[Declaration]:
    """A dimension goes by its name, or by INPUT:AXIS."""
    used: dict[str, None] = {}

    def fixed(found: Declaration, axis: int, size: int | str | None) -> int | str | None:
        if isinstance(size, int):
            return size
        place = f"{found.name}:{axis}"
        used.update(dict.fromkeys([size, place] if size else [place]))
        return sizes.get(place, sizes.get(size, size) if size else None)

    def resized(found: Declaration) -> Declaration:
        return with_shape(found, tuple(fixed(found, axis, size) for axis, size in enumerate(found.shape or ())))

    declarations = [resized(found) if found.shape else found for found in inputs]
    for name, size in sizes.items():
        if name not in used:
            raise InvalidArgument(f"the model has no free dimension named {name!r}. Its free ones: {listing(used)}.")
        if not isinstance(size, int) or not 0 <= size < 2**56:
            raise InvalidArgument(f"the dimension '{name}' cannot have the size {size!r}")
    return declarations


def _in_order(inputs: Sequence[Declaration], feed: Mapping[str, Array]) -> list[Array]:
    if set(feed) != {found.name for found in inputs}:
        names = listing(found.name for found in inputs)
        raise InvalidArgument(f"an example holds {listing(feed)}, but the model's inputs are {names}")
    for found in inputs:
        dtype = getattr(found.type, "dtype", None)
        x = feed[found.name]
        if dtype is not None and x.dtype != dtype.numpy:
            raise InvalidArgument(
                f"an example's '{found.name}' is {x.dtype}, but the model expects tensor({dtype}). "
                f"Convert it with .astype('{dtype.numpy.name}')."
            )
        pairs = zip(found.shape or (), x.shape, strict=False)
        if found.shape and (len(found.shape) != x.ndim or any(isinstance(a, int) and a != b for a, b in pairs)):
            raise InvalidArgument(
                f"an example's '{found.name}' has the shape {list(x.shape)}, but the model expects {list(found.shape)}"
            )
    return [feed[found.name] for found in inputs]
