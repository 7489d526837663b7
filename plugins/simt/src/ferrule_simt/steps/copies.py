"""Drops the copies that are left over once a tensor and its cast have one type."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from ferrule.graph import dims
from ferrule.lowering import LogicalBuffer, Nest, Step, scalars
from ferrule_simt.steps.accesses import users_of, writes


def without_copies(steps: Sequence[Step], private: Collection[LogicalBuffer]) -> list[Step]:
    """The readers of a plain copy read its source instead."""
    users = users_of(steps)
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
    ((counter, extent),) = nest.loops
    (store,) = nest.stores
    target, start = step.operands[store.slot]
    address = scalars.index(dims.of_atom(counter))
    is_copy = store.value.op == "load" and store.value.args == (address,) and store.address is address
    return (store.value.detail, store.slot) if is_copy and (start, extent) == (0, target.size) else None
