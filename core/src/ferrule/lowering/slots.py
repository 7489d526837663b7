"""Shares memory between buffers that are never needed at the same time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.graph import Dim
from ferrule.lowering.kernels import Step
from ferrule.lowering.memory import Buffer, estimate

_CANDIDATES = 32


@dataclass
class Slots:
    number: dict[Buffer, int]  # For each temporary buffer.
    sizes: list[dict[Dim, None]]  # A slot needs as many bytes as the largest of these.


def assign_slots(steps: Sequence[Step]) -> Slots:
    temporaries = [
        list(dict.fromkeys(b for b, _ in step.operands if b.known is None and not b.is_external)) for step in steps
    ]
    last_use = {buffer: position for position, buffers in enumerate(temporaries) for buffer in buffers}
    slots, estimates, free = Slots({}, []), list[int](), list[int]()
    for position, buffers in enumerate(temporaries):
        for buffer in buffers:
            if buffer in slots.number:
                continue
            size = buffer.size * buffer.dtype.itemsize
            need = estimate(size)
            if free:
                # Among equal fits, the one freed last is still in the cache.
                slot = min(free[: -_CANDIDATES - 1 : -1], key=lambda n: (estimates[n] < need, abs(estimates[n] - need)))
                free.remove(slot)
            else:
                slot = len(estimates)
                estimates.append(0)
                slots.sizes.append({})
            slots.number[buffer], slots.sizes[slot][size], estimates[slot] = slot, None, max(estimates[slot], need)
        free += [slots.number[buffer] for buffer in buffers if last_use[buffer] == position]
    return slots
