"""Merges loop nests that lie near each other into one launch, and drops the stores that nothing reads any more."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from ferrule.lowering import LogicalBuffer, Nest, Scalar, Step, Store, scalars, volume
from ferrule_simt.kernels.nests import Form, form_of
from ferrule_simt.steps.accesses import LOADS, expressions_of, reads, rewritten_stores, writes
from ferrule_simt.steps.joining import join

_REACH = 16  # Steps. A result that is made earlier than it is needed takes memory meanwhile.
_MOST_TENSORS = 24
_SIDE_BY_SIDE = ({Form.ELEMENT}, {Form.COLUMN})  # These are merged even if they share no tensor.


@dataclass(eq=False)
class _Placed:
    step: Step

    def __post_init__(self) -> None:
        self.reads = reads(self.step)
        self.writes = writes(self.step)
        # An input that the step updates may be its output's memory.
        self.changes = self.writes | set(self.step.updates)
        nest = self.step.kernel
        is_plain = isinstance(nest, Nest) and not (nest.ordered or nest.is_copy or self.step.checks)
        self.form = form_of(nest) if is_plain and isinstance(nest, Nest) and not self.reads & self.writes else None

    def passes(self, others: Sequence[_Placed]) -> bool:
        return not any(x.changes & (self.reads | self.changes) or x.reads & self.changes for x in others)


def merge_nests(steps: Sequence[Step], private: Collection[LogicalBuffer], most_parameters: int) -> list[Step]:
    merger = _Merger(min(_MOST_TENSORS, most_parameters // 4))
    for step in steps:
        merger.placed.append(_Placed(step))
        position: int | None = len(merger.placed) - 1
        while position is not None:
            position = merger.merge(position)
    read = {buffer for x in merger.placed for buffer in x.reads}
    return [
        x.step if x.form is None else _without(x.step, {y for y in x.writes if y in private} - read)
        for x in merger.placed
    ]


class _Merger:
    def __init__(self, most_tensors: int) -> None:
        self.placed: list[_Placed] = []
        self._most_tensors = most_tensors
        self._join = functools.cache(join)

    def merge(self, position: int) -> int | None:
        """With an earlier step. Returns where the two are now."""
        second = self.placed[position]
        earlier = range(position - 1, max(position - _REACH, 0) - 1, -1) if second.form else ()
        for n in sorted(earlier, key=lambda n: not self.placed[n].writes & second.reads):
            first = self.placed[n]
            between = self.placed[n + 1 : position]
            is_related = (first.reads | first.writes) & second.reads or {first.form, second.form} in _SIDE_BY_SIDE
            if first.form is None or not is_related or first.reads & second.writes:
                continue
            rises = second.passes(between)
            merged = self._merged(first, second) if rises or first.passes(between) else None
            if merged is not None:
                self.placed[n : position + 1] = [merged, *between] if rises else [*between, merged]
                return n if rises else position - 1
        return None

    def _merged(self, first: _Placed, second: _Placed) -> _Placed | None:
        a, b = first.step, second.step
        operands = list(dict.fromkeys([*a.operands, *b.operands]))
        if len(operands) > self._most_tensors:
            return None
        nests = [_renumbered(cast(Nest, x.kernel), dict(enumerate(map(operands.index, x.operands)))) for x in (a, b)]
        nest = self._join(*nests, frozenset(slot for slot, (own, _) in enumerate(operands) if own in first.writes))
        if nest is None:
            return None
        updates = {*a.updates, *b.updates}
        if updates:  # Each must still be read only where every output is about to be stored.
            places = {
                (x.address, operands[x.slot][1], x.value.dtype) for x in nest.stores if operands[x.slot][0].is_external
            }
            is_read_elsewhere = any(updates & (x.reads - set(x.step.updates)) for x in (first, second))
            if len(places) > 1 or is_read_elsewhere or len({volume(x.loops) for x in nests}) > 1:
                return None
        nodes = (
            [*b.nodes, *a.nodes]
            if first.form is Form.ELEMENT and second.form is not Form.ELEMENT
            else [*a.nodes, *b.nodes]
        )
        return _Placed(Step(nest, operands, nodes, (), a.flops + b.flops, None, updates))


def _renumbered(nest: Nest, slots: Mapping[int, int]) -> Nest:
    def change(x: Scalar) -> Scalar:
        return scalars.make(x.op, x.dtype, x.args, slots[x.detail]) if x.op in LOADS else x

    return Nest(
        nest.loops, tuple(Store(slots[x.slot], x.address, x.value) for x in rewritten_stores(nest.stores, change))
    )


def _without(step: Step, unread: Collection[LogicalBuffer]) -> Step:
    nest = step.kernel
    assert isinstance(nest, Nest)
    stores = tuple(store for store in nest.stores if step.operands[store.slot][0] not in unread)
    if len(stores) in (0, len(nest.stores)):
        return step
    nest = Nest(nest.loops, stores)
    expressions = expressions_of(nest)
    if nest.loops and all(nest.loops[-1][0] not in x.free for x in expressions):
        nest = Nest(nest.loops[:-1], stores)
    used = sorted({x.detail for x in scalars.walk(expressions) if x.op in LOADS} | {store.slot for store in stores})
    nest = _renumbered(nest, {old: new for new, old in enumerate(used)})
    return replace(step, kernel=nest, operands=[step.operands[slot] for slot in used])
