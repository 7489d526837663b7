"""Kernels as plain data. They name buffers by slot number, so identical layers have equal kernels."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from ferrule.errors import Problem
from ferrule.graph import Dim, DType, Node, Shape, Value, dims
from ferrule.lowering.ir.memory import LogicalBuffer, View
from ferrule.lowering.ir.scalars import Loops, Scalar


def volume(loops: Loops) -> Dim:
    return dims.product(extent for _, extent in loops)


@dataclass(frozen=True)
class Store:
    slot: int
    address: Scalar  # An `index` expression.
    value: Scalar


@dataclass(frozen=True)
class Nest:
    """For each point of `loops`, in any order or all at once: for each point of `ordered`, in order: the stores."""

    loops: Loops
    stores: tuple[Store, ...]
    ordered: Loops = ()
    is_copy: bool = False  # Slot 0 goes to the same places in slot 1, so nothing is to do if they are one.


@dataclass(frozen=True)
class Matrix:
    """Element (i, j) is at `offset + i * strides[0] + j * strides[1]`. The offset may use a kernel's counters."""

    slot: int
    offset: Dim
    strides: Shape


@dataclass(frozen=True)
class Product:
    """A matrix product or a convolution, with what follows it.

    For each point of `batch`, each row and each column, `acc` is the sum over `taps` and over `k < depth` of
    `left[left_address + k * left_step] * right[k, column]`. Where `left_mask` is false, the left factor is zero.

    A row is a number, which `left_rows` spells out for the left operand and `rows` for the store.
    """

    batch: Loops
    rows: Loops
    columns: Loops  # Always one.
    taps: Loops
    depth: Dim
    dtype: DType  # Of the left operand: float32, or as in `operators.NARROW_PRODUCT`.
    left_slot: int
    left_rows: Loops
    left_address: Scalar
    left_mask: Scalar | None
    left_step: Dim
    right: Matrix
    store: Store


@dataclass(frozen=True)
class Attention:
    """`softmax(score) @ value` for each point of `batch`. The scores never reach memory.

    `score` uses the counters of `batch`, `rows` and `columns`. Its `acc` is `query @ key`, if those are given.
    """

    batch: Loops
    rows: Loops  # Always one, as is `columns`.
    columns: Loops
    depth: Dim
    width: Dim
    query: Matrix | None  # [rows, depth]
    key: Matrix | None  # [depth, columns]
    value: Matrix  # [columns, width]
    output: Matrix  # [rows, width]
    score: Scalar
    zeroes: str  # Which rows of weights count as 0: "none", "empty" (all scores are -inf) or any that are "nan".
    # If given, the score is -inf wherever column > row + causal_offset. It varies only with `batch`.
    causal_offset: Scalar | None


@dataclass(frozen=True)
class Checked:
    """What a `checked` expression looks for, and the operand that its error names."""

    node: Node
    source: Value
    problem: Problem


@dataclass(eq=False)
class Step:
    """One launch of a kernel. Slot `n` starts at element `operands[n][1]` of the buffer `operands[n][0]`."""

    kernel: Hashable
    operands: list[tuple[LogicalBuffer, Dim]]
    nodes: Sequence[Node]  # What it computes; the one that takes the time comes first.
    checks: Sequence[Checked] = ()  # By the number in a `checked` expression.
    flops: Dim = 0
    # A product's right operand as [*batch, *taps, depth, columns], for a provider that packs it.
    right: View | None = field(default=None, repr=False)
    # The external buffers that it reads only where it is about to store, so that either may be its target's memory.
    updates: Collection[LogicalBuffer] = ()
