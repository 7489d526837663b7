"""`Constraints.bind` as straight-line Python, for models that meet a new shape on every run.

The source that is written here holds only integers and numbered variables, never a name from the model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule.graph import Dim, Expr, Sizes, TensorType, dims
from ferrule.graph.constraints import Constraints
from ferrule.graph.dims import Atom, Call, Symbol

# Returns None for any run that does not fit, without saying why.
Binder: TypeAlias = Callable[[Sequence[Any], Sizes], dict[Symbol, int] | None]

_CALLS = {
    "floordiv": "{0} // {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{1} if {0} < {1} else {0}",
}


def make_binder(constraints: Constraints, earlier: Sizes) -> Binder | None:
    """None if an input is no tensor, or is pinned to its content."""
    if constraints.pinned or not all(isinstance(found, TensorType) for found in constraints.signature):
        return None
    writer = _Writer()
    for symbol in earlier:
        writer.define(symbol, f"earlier[{writer.refer(symbol)}]")
    for position, expected in enumerate(constraints.signature):
        assert isinstance(expected, TensorType)
        writer.lines.append(f"x = inputs[{position}]; shape = x.shape")
        writer.insist(f"x.dtype == {writer.refer(expected.dtype.numpy)} and len(shape) == {len(expected.shape)}")
        for axis, dim in enumerate(expected.shape):
            found = dims.as_symbol(dim)
            if found is not None and found not in writer.names:
                writer.define(found, f"shape[{axis}]")
            elif found is not None or not isinstance(dim, Expr):
                writer.insist(f"shape[{axis}] == {writer.expression(dim)}")
    for position, symbols in constraints.contents.items():
        writer.lines.append(f"numbers = {writer.refer(np.asarray)}(inputs[{position}]).reshape(-1).tolist()")
        writer.insist(f"len(numbers) == {len(symbols)}")
        for index, symbol in enumerate(symbols):
            writer.define(symbol, f"int(numbers[{index}])")
    for symbol, dim in constraints.definitions.items():
        writer.define(symbol, writer.expression(dim))
    for condition in constraints.conditions:
        writer.insist(f"{writer.expression(condition.dim)} {condition.relation} 0")
    entries = [f"{writer.refer(atom)}: {name}" for atom, name in writer.names.items() if isinstance(atom, Symbol)]
    source = "\n    ".join(["def bind(inputs, earlier):", *writer.lines, f"return {{{', '.join(entries)}}}"])
    exec(compile(source, "<ferrule sizes>", "exec"), writer.objects)
    return writer.objects.pop("bind")


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Atom, str] = {}
        self.objects: dict[str, Any] = {}

    def refer(self, item: object) -> str:
        name = f"o{len(self.objects)}"
        self.objects[name] = item
        return name

    def assign(self, source: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {source}")
        return name

    def define(self, atom: Atom, source: str) -> None:
        self.names[atom] = self.assign(source)

    def insist(self, source: str) -> None:
        self.lines.append(f"if not ({source}): return None")

    def expression(self, dim: Dim) -> str:
        terms = [" * ".join([f"{factor:d}", *map(self._atom, atoms)]) for atoms, factor in dims.terms_of(dim)]
        return " + ".join(terms) or "0"

    def _atom(self, atom: Atom) -> str:
        if atom not in self.names and isinstance(atom, Call):
            left, right = self.assign(self.expression(atom.left)), self.assign(self.expression(atom.right))
            self.define(atom, _CALLS[atom.function].format(left, right))
        return self.names[atom]
