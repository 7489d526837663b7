"""From a schedule to a module: steps become launches, and each buffer is made just before its first use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ferrule.graph import Array, Constant, Dim, dims
from ferrule.lowering.ir.kernels import Step
from ferrule.lowering.ir.memory import LogicalBuffer
from ferrule.lowering.scheduling.lower import Lowered
from ferrule.lowering.scheduling.schedule import Guards
from ferrule.module import Alloc, Block, Check, Copy, If, Launch, Module, Operand, Statement, While, Work, guards
from ferrule.module.statements import buffers_of
from ferrule.module.verifier import finished, free_symbols


class Arguments(NamedTuple):
    """How a provider launches a step."""

    kernel: int
    sizes: tuple[Dim, ...]
    scratch: Dim = 0


def constants_of(lowered: Lowered) -> dict[int, Constant]:
    """By buffer. Call it once the steps have their final operands."""
    shared = lowered.schedule.shared
    for step in shared.steps:
        for buffer, _ in step.operands:
            shared.number(buffer)
    return {number: buffer.constant for buffer, number in shared.numbers.items() if buffer.constant is not None}


def assemble(
    lowered: Lowered,
    arguments: Callable[[Step], Arguments],
    kernels: Sequence[Any],
    constants: dict[int, Array],
    *,
    is_whole: bool,
) -> Module:
    """A whole graph's module checks its inputs. A segment's takes its sizes as parameters, and trusts them."""
    graph = lowered.schedule.graph
    body = _Assembler(lowered, arguments).body()
    overwrites = _overwrites(lowered) if all(isinstance(x, Alloc | Launch | Copy) for x in body) else {}
    module = Module(
        graph.name,
        tuple(Operand(buffer, value.type) for buffer, value in enumerate(graph.inputs)),
        tuple(lowered.outputs),
        guards.prologue(graph) if is_whole else (),
        body,
        () if is_whole else free_symbols(body, lowered.outputs),
        constants,
        tuple(kernels),
        {position: overwrites.get(position, ()) for position in lowered.given},
    )
    return finished(module)


class _Assembler:
    def __init__(self, lowered: Lowered, arguments: Callable[[Step], Arguments]) -> None:
        self._lowered = lowered
        self._arguments = arguments
        self._shared = lowered.schedule.shared
        self._buffers = {number: buffer for buffer, number in reversed(self._shared.numbers.items())}
        self._inputs = {value: position for position, value in enumerate(lowered.schedule.graph.inputs)}
        self._guards = functools.cache(guards.by_epoch)

    def body(self) -> Block:
        made: set[int] = set()
        body = self._block(self._lowered.schedule.block, made)
        return (*body, *self._make((self._buffers[y.buffer] for y in self._lowered.outputs), made))

    def _block(self, items: Iterable[Step | Guards | Statement], made: set[int]) -> Block:
        block: list[Statement] = []
        for item in items:
            if isinstance(item, Guards):
                block += self._guards(item.graph)[item.epoch]
            elif isinstance(item, Step):
                block += self._make((buffer for buffer, _ in item.operands), made)
                block.append(self._launch(item))
            elif isinstance(item, If):
                first = set(made)
                second = set(made)
                branches = self._block(item.branches[0], first), self._block(item.branches[1], second)
                block.append(replace(item, branches=branches))
                made |= first & second
            elif isinstance(item, While):
                block.append(replace(item, body=self._block(item.body, set(made))))
            elif isinstance(item, Alloc):
                made.add(item.buffer)
                block.append(item)
            else:
                block += self._make((self._buffers[number] for number in buffers_of(item)), made)
                block.append(item)
        return tuple(block)

    def _make(self, buffers: Iterable[LogicalBuffer], made: set[int]) -> list[Statement]:
        statements: list[Statement] = []
        for buffer in buffers:
            number = self._shared.number(buffer)
            if number in made or buffer.is_external or buffer.constant is not None:
                continue
            made.add(number)
            if buffer.known is not None and buffer.known.symbolic is not None:
                statements.append(Copy(Operand(number, buffer.known.type), tuple(buffer.known.symbolic.flat)))
            else:
                statements.append(Alloc(number, buffer.size * buffer.dtype.itemsize))
        return statements

    def _launch(self, step: Step) -> Launch:
        kernel, sizes, scratch = self._arguments(step)
        buffers = tuple((self._shared.number(buffer), start * buffer.dtype.itemsize) for buffer, start in step.operands)
        origins = tuple(dict.fromkeys(name for node in step.nodes for name in node.origins))
        terms = (term for buffer in dict(step.operands) for term in dims.terms_of(buffer.size * buffer.dtype.itemsize))
        work = Work(step.nodes[0].name, step.nodes[0].op, origins, step.flops, dims.from_terms(terms))
        checks = (
            Check(x.node.op, x.node.name, x.source.name, self._inputs.get(x.source), x.problem) for x in step.checks
        )
        return Launch(kernel, buffers, sizes, scratch, work, tuple(checks))


def _overwrites(lowered: Lowered) -> dict[int, tuple[int, ...]]:
    """For each given output, the inputs whose very memory it may be.

    The first step that touches the output is the last to read such an input, and goes element by element.
    """
    if len(lowered.given) < len(lowered.outputs):
        return {}
    last_use = {buffer: step for step in lowered.steps for buffer, _ in step.operands}
    inputs = {buffer: position for position, buffer in enumerate(lowered.inputs)}
    untouched = {buffer: position for position, buffer in lowered.given.items()}
    found = {}
    for step in lowered.steps:
        for buffer, _ in step.operands:
            if buffer in untouched:
                sources = (inputs[source] for source in step.updates if source in inputs and last_use[source] is step)
                found[untouched.pop(buffer)] = tuple(sorted(sources))
    return found
