"""Numbers a schedule's buffers and sizes, which makes it a table for the runner."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ferrule.graph import Array, Value, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Buffer, Schedule, Step, assign_slots
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.runtime.layout import Frame
from ferrule_ep_cpu.runtime.table import Check, StepTable, TableStep


def make_table(
    schedule: Schedule, inputs: Sequence[Value], outputs: Sequence[Value], functions: Mapping[Hashable, Kernel],
    constants: Mapping[Buffer, Array], code: bytes, routines: dict[str, bytes],
) -> StepTable:  # fmt: skip
    slots, externals = assign_slots(schedule.steps), [*schedule.inputs, *schedule.outputs]
    symbols = list(dict.fromkeys(symbol for k in functions.values() for symbol in k.symbols))
    buffers = (buffer for step in schedule.steps for buffer, _ in step.operands)
    symbolic = {buffer: buffer.known for buffer in buffers if buffer.known is not None and buffer not in constants}
    first_slot = Frame.HEADER + len(externals)
    position: dict[Buffer | Symbol, int] = {buffer: Frame.HEADER + n for n, buffer in enumerate(externals)}
    position |= {buffer: first_slot + n for buffer, n in slots.number.items()}
    others: list[Buffer | Symbol] = [*symbols, *symbolic, *constants]
    position |= {key: n for n, key in enumerate(others, first_slot + len(slots.sizes))}

    operands, steps, numbers = list[tuple[int, int]](), [], {value: n for n, value in enumerate(inputs)}
    for step in schedule.steps:
        k = functions[step.kernel]
        operands += [(position[symbol], 0) for symbol in reversed(list(k.symbols))]
        steps.append(_describe(step, k.name, len(operands), numbers))
        for buffer, start in step.operands:  # Only an empty view starts further off than an address reaches.
            operands.append((position[buffer], start * buffer.dtype.itemsize if abs(start) < 2**56 else 0))
    return StepTable(
        inputs=[value.tensor for value in inputs],
        outputs=[value.tensor for value in outputs],
        slots=[list(sizes) for sizes in slots.sizes],
        symbols=symbols,
        symbolic=[Value(value.name, value.type, symbolic=value.symbolic) for value in symbolic.values()],
        constants=list(constants.values()),
        steps=steps,
        operands=np.array(operands, np.int64),
        scratch=list(dict.fromkeys(k.scratch_bytes for k in functions.values())),
        flops=dims.from_terms(term for step in schedule.steps for term in dims.terms_of(step.flops)),
        overwrites=[sorted(sources) for sources in schedule.overwrites().values()],
        code=code,
        routines=routines,
    )


def _describe(step: Step, function: str, first_operand: int, inputs: Mapping[Value, int]) -> TableStep:
    origins = list(dict.fromkeys(name for node in step.nodes for name in node.origins))
    buffers = [buffer.size * buffer.dtype.itemsize for buffer in dict(step.operands)]
    checks = [Check(node.op, node.name, node.operands[1].name, inputs.get(node.operands[1])) for node in step.checks]
    return TableStep(
        function, first_operand, step.nodes[0].name, step.nodes[0].op, origins, step.flops, buffers, checks
    )
