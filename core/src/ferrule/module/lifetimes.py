"""When each buffer of a module is last needed, and which buffers can therefore share memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from ferrule.graph import Dim, dims
from ferrule.module import statements as s

_CANDIDATES = 32  # Free slots that a buffer chooses among.
# Fixed sizes from here on keep to slots of their own. Estimates cannot rank them among sizes that vary, so an unpacked
# weight would make one slot after another as large as itself.
_LARGE_BYTES = 1 << 22


def last_uses(module: s.Module) -> dict[int, list[int]]:
    """By the `id` of a statement, the buffers that nothing needs once it has run, with its regions."""
    last: dict[int, s.Statement] = {}

    def visit(block: s.Block) -> set[int]:
        """Returns the buffers that the block uses and does not make."""
        made: set[int] = set()
        used: set[int] = set()
        for statement in block:
            touched = set(s.buffers_of(statement))
            outer = set().union(*map(visit, s.regions(statement)))
            if isinstance(statement, s.While):  # The next turn needs these again.
                made.update(result for _, result in statement.buffers)
                last.update(dict.fromkeys(outer, statement))
            last.update(dict.fromkeys(touched, statement))
            used |= touched | outer
            made.update(_made_by(statement))
        return used - made

    visit(module.body)
    found = defaultdict(list)
    for buffer in last.keys() - {operand.buffer for operand in module.outputs} - module.constants.keys():
        found[id(last[buffer])].append(buffer)
    return dict(found)


def _made_by(statement: s.Statement) -> list[int]:
    match statement:
        case s.Alloc(buffer, _, False) | s.Copy(s.Operand(buffer)):
            return [buffer]
        case s.Call():
            return [result.buffer for result in statement.results]
        case s.If(_, (first, _)):
            return [buffer for inner in first for buffer in _made_by(inner)]
    return []


@dataclass
class Slots:
    """A slot is memory that buffers take in turn. It is sized anew for each *run* of statements that define no size."""

    number: dict[int, int] = field(default_factory=dict)  # For each buffer.
    count: int = 0
    # By the `id` of a run's first `Alloc`: the slots that the run takes, each with sizes of which it needs the largest.
    sizes: dict[int, dict[int, dict[Dim, None]]] = field(default_factory=dict)


def assign_slots(module: s.Module) -> Slots:
    slots = Slots()
    dying = last_uses(module)
    some_vary = any(isinstance(x, s.Alloc) and not isinstance(x.size, int) for x in module.statements())
    estimates: list[int] = []
    fixed: set[int] = set()
    free: list[int] = []
    waiting: list[int] = []  # Held a buffer of an earlier run, so sizing them at this run's start would lose it.
    current: dict[int, dict[Dim, None]] = {}

    def take(size: Dim) -> int:
        need = dims.estimate(size)
        is_fixed = some_vary and isinstance(size, int) and size >= _LARGE_BYTES
        # Among equal fits, the one freed last is still in the cache.
        recent = [n for n in range(len(free))[: -_CANDIDATES - 1 : -1] if (free[n] in fixed) == is_fixed]
        if not recent:
            estimates.append(need)
            if is_fixed:
                fixed.add(len(estimates) - 1)
            return len(estimates) - 1
        slot = free.pop(min(recent, key=lambda n: (estimates[free[n]] < need, abs(estimates[free[n]] - need))))
        estimates[slot] = max(estimates[slot], need)
        return slot

    def end_run() -> None:
        nonlocal current
        current = {}
        free.extend(waiting)
        waiting.clear()

    def visit(block: s.Block) -> None:
        for statement in block:
            if isinstance(statement, s.Alloc) and not statement.grows:
                if statement.buffer not in slots.number:
                    slots.number[statement.buffer] = take(statement.size)
                if not current:
                    slots.sizes[id(statement)] = current
                current.setdefault(slots.number[statement.buffer], {})[statement.size] = None
            elif ends_run(statement):
                end_run()
            for region in s.regions(statement):
                visit(region)
                end_run()
            for buffer in dying.get(id(statement), ()):
                if (slot := slots.number.get(buffer)) is not None:
                    (free if slot in current else waiting).append(slot)

    visit(module.body)
    slots.count = len(estimates)
    return slots


def ends_run(statement: s.Statement) -> bool:
    """Whether the sizes that follow it may not be evaluated, or trusted, before it."""
    if isinstance(statement, s.Call):
        return bool(statement.defines)
    return not isinstance(statement, s.Alloc | s.Launch | s.Copy)
