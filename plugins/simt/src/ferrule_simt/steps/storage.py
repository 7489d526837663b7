"""Keeps float32 tensors in 16 bits where that loses nothing that the model asks for, and drops the copies left over."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from dataclasses import replace

from ferrule.graph import DType, dims
from ferrule.lowering import ROW_OPERATORS, Attention, LogicalBuffer, Nest, Product, Scalar, Step, scalars
from ferrule.ops import HALVES
from ferrule.passes import stated_precision, wants_narrow
from ferrule_simt.halves import HalfMatrix, before_rounding, before_widening, rounded
from ferrule_simt.steps.accesses import (
    LOADS,
    expressions_of,
    fixed_slots,
    reads,
    rewritten,
    rewritten_stores,
    stores_of,
    with_stores,
    writes,
)

_MATRICES = ("query", "key", "value", "output")


def narrow_buffers(steps: Sequence[Step], private: Collection[LogicalBuffer]) -> None:
    """`private` are the buffers that only steps see."""
    for buffer, users in _users(steps).items():
        if buffer not in private or buffer.dtype is not DType.FLOAT:
            continue
        if any(_slots(step, buffer) & fixed_slots(step) for step in users):
            continue
        written = {_written_as(step, buffer) for step in users if buffer in writes(step)}
        read = {_read_as(step, buffer) for step in users if buffer in reads(step)}
        dtype = next((x for found in (written, read) if len(found) == 1 for x in found if x in HALVES), None)
        if dtype is not None:
            buffer.dtype = dtype
            for step in users:
                _retype(step, _slots(step, buffer), dtype)


def _users(steps: Sequence[Step]) -> dict[LogicalBuffer, list[Step]]:
    users = collections.defaultdict(list)
    for step in steps:
        for buffer in dict(step.operands):
            users[buffer].append(step)
    return users


def _slots(step: Step, buffer: LogicalBuffer) -> set[int]:
    return {slot for slot, (own, _) in enumerate(step.operands) if own is buffer}


def _written_as(step: Step, buffer: LogicalBuffer) -> DType:
    slots = _slots(step, buffer)
    sources = [before_widening(store.value) for store in stores_of(step.kernel) if store.slot in slots]
    if len(sources) == 1 and sources[0] is not None:
        return sources[0].dtype
    # Sums, powers and the parts of an operator keep float32, as they may overflow on the way to a result that fits.
    first, *others = step.nodes
    if isinstance(step.kernel, Product):
        dtype = step.kernel.dtype
    elif isinstance(step.kernel, Attention):
        return stated_precision(first) or DType.FLOAT
    elif first.op in ROW_OPERATORS and "Softmax" not in first.op:
        dtype = stated_precision(first) or DType.FLOAT
    else:
        return DType.FLOAT
    rest = [node for node in others if node.op != "Cast"]
    return (
        dtype
        if all(stated_precision(node) is dtype and wants_narrow(node.op, [True]) for node in rest)
        else DType.FLOAT
    )


def _read_as(step: Step, buffer: LogicalBuffer) -> DType:
    if isinstance(step.kernel, Attention):
        return DType.FLOAT
    slots = _slots(step, buffer)
    dtypes = set()

    def without_rounded_loads(x: Scalar) -> Scalar:
        source = before_rounding(x)
        if source is None or source.op != "load" or source.detail not in slots:
            return x
        dtypes.add(x.dtype)
        return scalars.const(0, x.dtype)

    rest = scalars.walk(rewritten(expressions_of(step.kernel), without_rounded_loads))
    is_rounded = not any(x.op in LOADS and x.detail in slots for x in rest)
    return dtypes.pop() if is_rounded and len(dtypes) == 1 else DType.FLOAT


def _retype(step: Step, slots: set[int], dtype: DType) -> None:
    def change(x: Scalar) -> Scalar:
        if x.op in LOADS and x.detail in slots:
            return scalars.convert(scalars.make(x.op, dtype, x.args, x.detail), DType.FLOAT)
        source = before_rounding(x)
        return x if source is None else rounded(source, x.dtype)

    kernel = step.kernel
    if isinstance(kernel, Attention):
        matrices = {name: getattr(kernel, name) for name in _MATRICES}
        narrow = {
            name: HalfMatrix(m.slot, m.offset, m.strides, dtype)
            for name, m in matrices.items()
            if m and m.slot in slots
        }
        score, *offset = rewritten(expressions_of(kernel), change)
        step.kernel = replace(kernel, score=score, causal_offset=offset[0] if offset else None, **narrow)  # type: ignore[arg-type]
    else:
        assert isinstance(kernel, Nest | Product)
        stores = rewritten_stores(stores_of(kernel), change)
        step.kernel = with_stores(
            kernel, [replace(x, value=rounded(x.value, dtype)) if x.slot in slots else x for x in stores]
        )


def without_copies(steps: Sequence[Step], private: Collection[LogicalBuffer]) -> list[Step]:
    """The readers of a plain copy read its source instead."""
    users = _users(steps)
    writers = collections.defaultdict(list)
    for position, step in enumerate(steps):
        for buffer in writes(step):
            writers[buffer].append(position)
    kept = []
    for position, step in enumerate(steps):
        slots = _copied(step)
        if slots is not None:
            (source, start), (target, _) = (step.operands[slot] for slot in slots)
            if target in private and writers[target] == [position] and max(writers[source], default=-1) < position:
                for user in users[target]:
                    user.operands = [(source, start + at) if own is target else (own, at) for own, at in user.operands]
                    user.updates = set(user.updates) - {source}
                continue
        kept.append(step)
    return kept


def _copied(step: Step) -> tuple[int, int] | None:
    """The slots of the source and the target, if the step fills a buffer with a run of another."""
    nest = step.kernel
    if not isinstance(nest, Nest) or nest.ordered or len(nest.loops) != 1 or len(nest.stores) != 1:
        return None
    ((counter, extent),), (store,) = nest.loops, nest.stores
    target, start = step.operands[store.slot]
    address = scalars.index(dims.of_atom(counter))
    is_copy = store.value.op == "load" and store.value.args == (address,) and store.address is address
    return (store.value.detail, store.slot) if is_copy and (start, extent) == (0, target.size) else None
