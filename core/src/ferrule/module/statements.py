"""A compiled model as plain data: statements over size symbols and numbered buffers.

A symbol or a buffer gets its value once on any path, except those that a `While` carries. What a region defines is
seen only inside it, unless both branches of an `If` define it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ferrule.errors import FerruleError, Problem, check_error
from ferrule.graph import Array, Dim, Type
from ferrule.graph.constraints import Condition, Guard
from ferrule.graph.dims import Symbol
from ferrule.module.records import record


@record
@dataclass(frozen=True, slots=True)
class Operand:
    """A row-major tensor, `offset` bytes into a buffer. Without an offset, the buffer is the value itself."""

    buffer: int
    type: Type
    offset: Dim | None = None


@record
@dataclass(frozen=True, slots=True)
class Check:
    """A node whose kernel checks the elements of `source`."""

    op: str
    node: str
    source: str
    input: int | None  # Which of the module's inputs that is, if any.
    problem: Problem = "index"

    def error(self, found: int, limit: int, inputs: Sequence[Any]) -> FerruleError:
        places = [] if self.input is None else np.argwhere(np.asarray(inputs[self.input]) == found)[:1].tolist()
        position = tuple(places[0]) if places else None
        return check_error(self.problem, self.op, self.node, self.source, found, limit, position)


@record
@dataclass(frozen=True, slots=True)
class Work:
    """What a statement does for the user's nodes, for errors and profiles."""

    node: str
    op: str
    origins: tuple[str, ...] = ()
    flops: Dim = 0
    bytes: Dim = 0


@record
@dataclass(frozen=True, slots=True)
class Bind:
    """Take symbols from an input's shape. An input of another type, or of other `content`, needs another variant."""

    input: Operand
    content: Array | None = None


@record
@dataclass(frozen=True, slots=True)
class Let:
    symbol: Symbol
    size: Dim


@record
@dataclass(frozen=True, slots=True)
class Require:
    """Fail with the guard's message unless the condition holds."""

    condition: Condition
    guard: Guard


@record
@dataclass(frozen=True, slots=True)
class Assume:
    """Ask for another variant unless the condition holds. After a wrong guess, that is one that makes no guesses."""

    condition: Condition
    is_guess: bool = False


@record
@dataclass(frozen=True, slots=True)
class Alloc:
    """`size` bytes from the run's arena. With `grows`, the buffer exists already and keeps its content."""

    buffer: int
    size: Dim
    grows: bool = False


@record
@dataclass(frozen=True, slots=True)
class Launch:
    """Run one of the module's kernels on (buffer, offset in bytes) pairs. Each thread needs `scratch` bytes."""

    kernel: int
    buffers: tuple[tuple[int, Dim], ...]
    sizes: tuple[Dim, ...]
    scratch: Dim
    work: Work
    checks: tuple[Check, ...] = ()


@record
@dataclass(frozen=True, slots=True)
class ReadSize:
    """Take a symbol from each element of an integer or boolean tensor."""

    symbols: tuple[Symbol, ...]
    source: Operand


@record
@dataclass(frozen=True, slots=True)
class Copy:
    """Make `target` from sizes, or from a value. That is copied anew, unless it is only to lie on a `device`."""

    target: Operand
    source: Operand | tuple[Dim, ...]
    device: str | None = None
    name: str = ""  # Of the user's value.


@record
@dataclass(frozen=True, slots=True)
class Call:
    """Something outside: a NumPy kernel, a provider's executable, or control flow that has no types.

    The results are checked against their types, and give their values to the symbols in `defines`.
    """

    callee: int
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    defines: tuple[Symbol, ...]
    work: Work


@record
@dataclass(frozen=True, slots=True)
class If:
    """The first branch runs where `condition` is above 0."""

    condition: Dim
    branches: tuple[Block, Block]


@record
@dataclass(frozen=True, slots=True)
class While:
    """Run `body` for as long as `condition` is above 0. The carried sizes and buffers keep their last values.

    `sizes` holds (symbol, first value, next value). After each turn, each pair of `buffers` trades its memory.
    """

    sizes: tuple[tuple[Symbol, Dim, Dim], ...]
    buffers: tuple[tuple[int, int], ...]
    condition: Dim
    body: Block


Statement: TypeAlias = Bind | Let | Require | Assume | Alloc | Launch | ReadSize | Copy | Call | If | While
Block: TypeAlias = tuple[Statement, ...]


@record
@dataclass(frozen=True, eq=False)
class Module:
    """The first buffers are the inputs. `prologue` finds and checks their sizes, and launches nothing."""

    name: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    prologue: Block
    body: Block
    parameters: tuple[Symbol, ...] = ()  # Sizes that the caller gives. A whole model has none.
    constants: dict[int, Array] = field(default_factory=dict)  # By buffer.
    kernels: tuple[Any, ...] = ()  # Plain data that the provider knows how to load.
    # The outputs whose memory the caller gives, by position, each with the inputs whose very memory it may be.
    given: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def statements(self) -> Iterator[Statement]:
        return walk((*self.prologue, *self.body))


def regions(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.branches
    return (statement.body,) if isinstance(statement, While) else ()


def walk(block: Block) -> Iterator[Statement]:
    """Each statement, followed by those of its regions."""
    for statement in block:
        yield statement
        for region in regions(statement):
            yield from walk(region)


def buffers_of(statement: Statement) -> list[int]:
    """Those that the statement itself touches."""
    match statement:
        case Launch():
            return [buffer for buffer, _ in statement.buffers]
        case Alloc():
            return [statement.buffer]
        case Call():
            return [operand.buffer for operand in (*statement.operands, *statement.results)]
        case Copy(target, Operand() as source):
            return [source.buffer, target.buffer]
        case Copy(target) | ReadSize(_, target) | Bind(target):
            return [target.buffer]
        case While():
            return [buffer for pair in statement.buffers for buffer in pair]
    return []
