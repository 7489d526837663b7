"""What the compiler makes of a run of native nodes. It is plain data, so it can be stored, and needs no graph."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import Array, Dim, TensorType, Value
from ferrule.graph.dims import Symbol
from ferrule.storage import record


@record
@dataclass(frozen=True, slots=True)
class Check:
    """A node that checks the elements of its second operand, `source`."""

    op: str
    node: str
    source: str
    input: int | None  # Which of the table's inputs that is, if any.


@record
@dataclass(frozen=True, slots=True)
class TableStep:
    function: str
    first_operand: int  # The sizes that the function reads lie just before it, backwards.
    # The rest is for errors and profiles.
    node: str
    op: str
    origins: list[str]
    flops: Dim
    buffers: list[Dim]  # In bytes.
    checks: list[Check]


@record
@dataclass(frozen=True, slots=True)
class StepTable:
    """After its header, a frame has a word for each item of the first six lists, in order."""

    inputs: list[TensorType]
    outputs: list[TensorType]
    slots: list[list[Dim]]  # Temporary memory. Each needs as many bytes as the largest of its sizes.
    symbols: list[Symbol]
    symbolic: list[Value]
    constants: list[Array]
    steps: list[TableStep]
    operands: Array  # Pairs: a position in the frame, and a number to add to what is there.
    scratch: list[Dim]  # Each thread needs as many bytes as the largest.
    flops: Dim
    overwrites: list[list[int]]  # For each output, the inputs whose very memory it may be.
    code: bytes
    routines: dict[str, bytes]
