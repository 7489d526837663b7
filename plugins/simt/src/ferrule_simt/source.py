"""Writes one kernel's text. Every name in it is made here, so none comes from a model."""

from __future__ import annotations

import contextlib
import hashlib
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeAlias

from ferrule.graph import Dim, DType, dims
from ferrule.graph.dims import Atom, Operation, Symbol
from ferrule.lowering import Loops
from ferrule_simt.calls import DeviceKernel
from ferrule_simt.target import C_TYPES, SimtTarget

# The C variable that holds each loop counter.
Counters: TypeAlias = Mapping[Symbol, str]


def integer(number: int) -> str:
    """Wraps to 64 bits, as the arithmetic does."""
    if abs(number) < 2**31:
        return str(number) if number >= 0 else f"({number})"
    return f"(i64){number % 2**64:#x}UL"


class Source:
    """A kernel on a flat grid. `lane` is the work-item's number in its group, and `group` the group's."""

    def __init__(self, target: SimtTarget, family: str, group_size: int) -> None:
        self.target = target
        self.family = family
        self.group_size = group_size
        self.known: ChainMap[Hashable, str] = ChainMap()  # What variables of the open blocks hold.
        self.has_checks = False
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._slots: dict[int, DType] = {}
        self._sizes: dict[Symbol, str] = {}
        self._names = 0

    def line(self, text: str) -> None:
        self._lines.append("  " * len(self.known.maps) + text)

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def let(self, ctype: str, text: str, stem: str = "t") -> str:
        name = self.name(stem)
        self.line(f"{ctype} {name} = {text};")
        return name

    def shared(self, ctype: str, count: int, stem: str) -> str:
        name = self.name(stem)
        self._declarations.append(f"  SHARED {ctype} {name}[{count}] __attribute__((aligned(16)));")
        return name

    def barrier(self) -> None:
        self.line("BARRIER();")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.line("}")

    @contextlib.contextmanager
    def loop(self, start: str | int, stop: str | int, step: str | int = 1, ctype: str = "i64") -> Iterator[str]:
        name = self.name("j")
        with self.block(f"for ({ctype} {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name

    def slot(self, number: int, dtype: DType) -> str:
        self._slots[number] = dtype
        return f"s{number}"

    def dim(self, dim: Dim, at: Counters | None = None) -> str:
        terms = []
        for atoms, factor in dims.terms_of(dim):
            factors = [self._atom(atom, at or {}) for atom in atoms]
            if factor != 1 or not factors:
                factors.insert(0, integer(factor))
            terms.append(" * ".join(factors))
        text = " + ".join(terms) or "0"
        return f"({text})" if " " in text else text

    def _atom(self, atom: Atom, at: Counters) -> str:
        if isinstance(atom, Symbol):
            return at[atom] if atom.is_variable else self._sizes.setdefault(atom, f"n{len(self._sizes)}")
        assert isinstance(atom, Operation)
        key = (atom, *(at[symbol] for symbol in atom.symbols if symbol.is_variable))
        if key not in self.known:
            left = self.dim(atom.left, at)
            right = self.dim(atom.right, at)
            is_plain = atom.function == "floordiv" and isinstance(atom.right, int) and dims.is_nonnegative(atom.left)
            text = f"(u64){left} / {right}" if is_plain else f"size_{atom.function}({left}, {right})"
            self.known[key] = self.let("i64", text)
        return self.known[key]

    def decode(self, loops: Loops, position: str) -> dict[Symbol, str]:
        """The counters at a position within the loops' volume."""
        counters = {}
        for counter, extent in reversed(loops[1:]):
            size = self.dim(extent) if extent != 0 else "1"
            outer = self.let("i64", f"(u64){position} / (u64){size}")
            counters[counter] = self.let("i64", f"{position} - {outer} * {size}", "c")
            position = outer
        return counters | {counter: self.let("i64", position, "c") for counter, _ in loops[:1]}

    def finish(self, groups: Dim) -> DeviceKernel:
        slots = sorted(self._slots.items())
        tensors = [f"{C_TYPES[dtype]}, s{number}" for number, dtype in slots]
        numbers = list(self._sizes.values())
        variables = ["  const i32 lane = LANE;", "  const i64 group = GROUP;"]
        if self.has_checks:
            tensors.append("i64, status")
            numbers.append("step_number")
            variables.append("  bool sound = true;")
        parameters = ", ".join([*(f"PARAMETER({x})" for x in tensors), *(f"i64 {name}" for name in numbers)])
        opening = [*self._declarations, *(f"  TENSOR({x});" for x in tensors), *variables]
        body = "\n".join([f"({parameters}) {{", *opening, *self._lines, "}\n"])
        name = f"{self.family}_{hashlib.sha256(f'{self.group_size}{body}'.encode()).hexdigest()[:12]}"
        return DeviceKernel(
            slots=tuple(number for number, _ in slots),
            numbers=tuple(map(dims.of_atom, self._sizes)),
            groups=groups,
            name=name,
            text=f"KERNEL({self.group_size}) {name}{body}",
            group_size=self.group_size,
            has_checks=self.has_checks,
        )
