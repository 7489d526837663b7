"""Writes two loop nests as one. What the second loads of the first's results, it computes instead."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ferrule.graph import Dim, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Loops, Nest, Scalar, Store, scalars, volume
from ferrule_simt.kernels.nests import Form, form_of, reductions_of
from ferrule_simt.steps.accesses import expressions_of, rewritten_stores

(_COLUMN,) = dims.symbols(dims.variable("column"))
_MOST_OPERATIONS = 600  # Bounds a kernel's registers, and the time that it takes to compile.


def join(first: Nest, second: Nest, written: Collection[int]) -> Nest | None:
    """Both number their slots alike. `written` are the slots of every buffer that `first` writes."""
    first, second = _renamed(first, "a"), _renamed(second, "b")
    for a, b, form in _alignments(first, second):
        common = _with_one_set_of_loops(a, b)
        joined = common and _inlined(*common, written, form)
        if joined and form_of(joined) is form and len(list(scalars.walk(expressions_of(joined)))) <= _MOST_OPERATIONS:
            rows = [x.loops[-1][1] for x in (a, b) if form is Form.ROW and form_of(x) is Form.ROW]
            if all(length == joined.loops[-1][1] for length in rows):
                return joined
    return None


def _alignments(first: Nest, second: Nest) -> Iterator[tuple[Nest, Nest, Form]]:
    """A nest with one result for each row gets a loop along the row, which its stores do not use."""
    forms = form_of(first), form_of(second)
    special = set(forms) - {Form.ELEMENT}
    if len(special) <= 1:
        yield first, second, next(iter(special), Form.ELEMENT)
    if special and special <= {Form.ROW, Form.RUN}:
        for short, other in ((first, second), (second, first)):
            lengths = {volume(x.detail[1]) for x in reductions_of(short)}
            lengths |= {other.loops[-1][1]} if form_of(other) is Form.ROW else set()
            if len(lengths) == 1 and form_of(short) is not Form.ROW and form_of(other) is not Form.RUN:
                longer = replace(short, loops=(*short.loops, (_COLUMN, lengths.pop())))
                yield (longer, other, Form.ROW) if short is first else (other, longer, Form.ROW)


def _with_one_set_of_loops(a: Nest, b: Nest) -> tuple[Nest, Nest] | None:
    for coarse, fine in ((b, a), (a, b)):
        counters = _spelled(coarse.loops, fine.loops)
        if counters is not None:
            moved = Nest(fine.loops, _substituted(coarse.stores, counters))
            return (fine, moved) if fine is a else (moved, fine)
    return None


def _spelled(coarse: Loops, fine: Loops) -> dict[Symbol, Dim] | None:
    """Each counter of `coarse`, if it counts the turns of some neighbouring loops of `fine`."""
    counters = {}
    rest = list(fine)
    for counter, extent in reversed(coarse):
        position: Dim = 0
        covered: Dim = 1
        while covered != extent:
            if not rest:
                return None
            inner, length = rest.pop()
            position += covered * dims.of_atom(inner)
            covered *= length
        counters[counter] = position
    return None if rest else counters


def _substituted(stores: Sequence[Store], counters: Mapping[Symbol, Dim]) -> tuple[Store, ...]:
    return tuple(Store(x.slot, *scalars.substitute([x.address, x.value], counters)) for x in stores)


def _inlined(first: Nest, second: Nest, written: Collection[int], form: Form) -> Nest | None:
    known = list(first.stores)
    if form is Form.ROW and first.loops:  # A sum along the row may use any of its elements.
        last, length = first.loops[-1]
        for x in reductions_of(second):
            (counter, extent), *others = x.detail[1]
            known += (
                _substituted(first.stores, {last: dims.of_atom(counter)}) if extent == length and not others else ()
            )
    values: dict[tuple[int, tuple[Scalar, ...]], Scalar] = {
        (store.slot, (store.address,)): store.value for store in known
    }
    stores = rewritten_stores(second.stores, lambda x: values.get((x.detail, x.args), x) if x.op == "load" else x)
    joined = Nest(first.loops, (*first.stores, *stores))
    loads = (x for x in scalars.walk(expressions_of(joined)) if x.op == "load")
    return None if any(x.detail in written for x in loads) else joined


def _renamed(nest: Nest, stem: str) -> Nest:
    """Every variable gets a new name, in the order of its use, so that identical layers still give one kernel."""
    names: dict[Symbol, Symbol] = {}

    def name(old: Symbol) -> Symbol:
        (new,) = dims.symbols(dims.variable(f"{stem}{len(names)}"))
        return names.setdefault(old, new)

    def loops(old: Loops) -> Loops:
        return tuple((name(counter), extent) for counter, extent in old)

    def change(x: Scalar) -> Scalar:
        if x.op == "index":
            dim, bound = x.detail
            variables = sorted((s for s in dims.symbols(dim) if s.is_variable), key=lambda s: s.order)
            dim = dims.substitute(dim, {old: dims.of_atom(name(old)) for old in variables})
            return scalars.make(x.op, x.dtype, x.args, (dim, tuple(map(name, bound))))
        return scalars.make(x.op, x.dtype, x.args, (x.detail[0], loops(x.detail[1]))) if x.op == "reduce" else x

    return Nest(loops(nest.loops), rewritten_stores(nest.stores, change))
