"""Products on Intel's matrix unit.

Of the nine products of two floats' planes, the three smallest are below float32's rounding.
So six make a float32 product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ferrule_ep_cpu.kernels.amx_operands import EXACT_FLOATS, Operands, Panel, call
from ferrule_ep_cpu.kernels.amx_registers import BYTES as LINE
from ferrule_ep_cpu.kernels.amx_registers import SIDE, configure, registers_of, release
from ferrule_ep_cpu.kernels.amx_staging import stage_piece
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.llvm.ir import IrFunction, Val
from ferrule_ep_cpu.target import Target

# The planes of the left and the right factor, in an order that loads only one of them anew each time.
_PLANE_PAIRS = {1: ((0, 0),), 3: ((2, 0), (1, 0), (1, 1), (0, 1), (0, 0), (0, 2))}
_FRACTION = 16  # Bits.
_LEFT = 4  # The first of two registers. The sums take those before it.
_RIGHT = 6


def take_unit(k: Kernel) -> None:
    k.routine("amx_configure", configure)


def leave_unit(k: Kernel) -> None:
    """Otherwise the system saves its 8 kB at each switch of threads."""
    k.routine("amx_release", release)


@dataclass(frozen=True)
class Meanwhile:
    """The vector unit's work during a product: share `number` of `count` in staging the next panel.

    One of narrow words, or one that `is_turned`, is only fetched.
    """

    panel: Panel
    is_turned: bool
    is_wanted: Val
    number: Val
    count: Val


def multiply(
    k: Kernel, operands: Operands, *, staged_rows: Val, rows: Val, panel: Panel, out: Val, meanwhile: Meanwhile
) -> Val:
    """Writes up to `TILE_ROWS` rows of sums, in whole registers. Narrow words of whole steps need not be staged.

    Returns whether a sum of exact floats is not finite. It must then be computed again: the planes of an infinity
    are not numbers.
    """
    steps = k.ceildiv(panel.depth, operands.step)
    pieces = k.select(meanwhile.is_wanted, steps * (SIDE * k.target.tile_vectors), 0)
    share = (pieces * (meanwhile.number + n) // meanwhile.count for n in (0, 1))
    other = meanwhile.panel
    work = other.source, other.stride, other.depth, other.staged, k.zeros
    product = staged_rows, rows, panel.staged, panel.depth, out
    return call(k, _multiply_turned if meanwhile.is_turned else _multiply, operands, *product, *work, *share).differs(0)


def _multiply_turned(operands: Operands, name: str, target: Target) -> IrFunction:
    return _multiply(operands, name, target, is_turned=True)


def _multiply(operands: Operands, name: str, target: Target, *, is_turned: bool = False) -> IrFunction:
    signature = "ptr i64 ptr i64 ptr ptr i64 i64 ptr ptr i64 i64"
    f = IrFunction(name, signature.split(), has_fma=target.has_fma)
    staged, rows, panel, depth, out, *work, zeros, first_piece, last_piece = f.parameters
    steps = f.ceildiv(depth, operands.step)
    plane_bytes = operands.plane_bytes(depth)
    row_bytes = operands.planes * plane_bytes
    other = Panel(*work)
    registers = registers_of(f, target)
    out_stride = target.tile_vectors * LINE
    line_stride, vector_stride = (LINE, operands.vector_bytes) if operands.is_float32 else (out_stride, LINE)
    pairs = _PLANE_PAIRS[operands.planes]
    # The pieces are spread evenly between the products, since a burst of them would hold up the unit's loads.
    pace = f.ceildiv((last_piece - first_piece) << _FRACTION, steps * (-(-target.tile_vectors // 2) * len(pairs)))
    progress = f.variable(first_piece << _FRACTION)

    def work_meanwhile() -> None:
        done = progress.get()
        progress.set(done + pace)
        with f.loop(done >> _FRACTION, f.min((done + pace) >> _FRACTION, last_piece)) as piece:
            if is_turned:
                column = other.source.at(piece % target.tile_columns * other.stride)
                for half in (0, 1):
                    f.prefetch(column.at((piece // target.tile_columns * 2 + half) * LINE))
            elif operands.is_float32:
                stage_piece(f, operands, target, other, zeros, piece)
            else:
                f.prefetch(other.source.at(piece * LINE))

    def sweep(first_vector: Val, width: int) -> None:
        """Of one or two registers of columns. A second register of rows takes part only if there are such rows."""

        def for_cells(act: Callable[[int, int], None]) -> None:
            for j in range(width):
                act(0, j)
            with f.when(rows > SIDE):
                for j in range(width):
                    act(1, j)

        for_cells(lambda i, j: registers.zero(2 * i + j))
        with f.loop(0, steps) as step:
            lefts = staged.at(step * LINE)
            rights = panel.at(first_vector * vector_stride).at(step * (operands.planes * SIDE * line_stride))
            held: dict[int, int] = {}  # The plane in each register.

            def multiply_add(left: int, right: int, i: int, j: int) -> None:
                if held.get(_LEFT + i) != left:
                    offset = i * SIDE * row_bytes + left * plane_bytes
                    registers.load(_LEFT + i, lefts.at(offset), row_bytes)
                if held.get(_RIGHT + j) != right:
                    registers.load(_RIGHT + j, rights.at(j * vector_stride + right * SIDE * LINE), line_stride)
                held.update({_LEFT + i: left, _RIGHT + j: right})
                registers.multiply_add(operands.multiplied, 2 * i + j, _LEFT + i, _RIGHT + j)

            for left, right in pairs:
                for_cells(functools.partial(multiply_add, left, right))
                work_meanwhile()
        corner = out.at(first_vector * LINE)
        for_cells(lambda i, j: registers.store(2 * i + j, corner.at(i * SIDE * out_stride + j * LINE), out_stride))

    if target.tile_vectors > 1:
        with f.loop(0, target.tile_vectors - 1, 2) as first_vector:
            sweep(first_vector, 2)
    if target.tile_vectors % 2:
        sweep(f.const(target.tile_vectors - 1), 1)
    if operands == EXACT_FLOATS:
        nothing = f.variable(f.const(0, "float", target.tile_columns))
        with f.loop(0, rows) as row:
            nothing.set(f.fma(f.load(out.at(row * out_stride), "float", target.tile_columns), 0, nothing.get()))
        f.leave(nothing.get().differs(0).as_bits())
    return f
