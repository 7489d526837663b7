"""Products on Intel's matrix unit, whose eight registers each hold 16 rows of 16 words.

It multiplies bytes or bfloat16s. A float32 is exactly the sum of three bfloat16s, its planes. Of the nine products
of two numbers' planes, the three smallest are below float32's rounding, so six make a float32 product.

Rows are staged at a fixed stride, plane after plane. A panel of narrow words is read as it is stored. One of floats
is staged as [vector of columns, step, plane, 16 lines].
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ferrule_ep_cpu.kernels.amx_registers import BYTES as LINE
from ferrule_ep_cpu.kernels.amx_registers import SIDE, configure, registers_of, release
from ferrule_ep_cpu.kernels.kernel import Kernel, Routine
from ferrule_ep_cpu.kernels.tile import BFLOAT16, BYTES, FLOAT32, Words
from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike
from ferrule_ep_cpu.target import Target

TILE_ROWS = 2 * SIDE
MOST_DEPTH = 768  # Words that are staged at one time.
_HIGH_HALF = -(1 << 16)
_HALF_A_STEP = 1 << 15  # Of a bfloat16, in the bits of a float32.
# The planes of the left and the right factor, in an order that loads only one of them anew each time.
_PLANE_PAIRS = {1: ((0, 0),), 3: ((2, 0), (1, 0), (1, 1), (0, 1), (0, 0), (0, 2))}
_LINES_AHEAD = 32
_FRACTION = 16  # Bits.
_LEFT = 4  # The first of two registers. The sums take those before it.
_RIGHT = 6


@dataclass(frozen=True)
class Operands:
    """How the unit takes a kind of word."""

    name: str
    stored: Words
    multiplied: Words
    planes: int = 1

    @property
    def is_float32(self) -> bool:
        return self.stored == FLOAT32

    @property
    def step(self) -> int:
        """Stored words of the depth that one instruction covers."""
        return 2 * SIDE if self.is_float32 else SIDE

    @property
    def plane_bytes(self) -> int:
        """Of a staged row. The spare line takes the last store, and keeps rows out of each other's cache sets."""
        return (MOST_DEPTH // self.step + 1) * LINE

    @property
    def row_bytes(self) -> int:
        return self.planes * self.plane_bytes

    @property
    def vector_bytes(self) -> int:
        """Of a staged panel, for each 16 columns."""
        return MOST_DEPTH // self.step * self.planes * SIDE * LINE


EXACT_FLOATS = Operands("f32", FLOAT32, BFLOAT16, planes=3)
ROUNDED_FLOATS = Operands("rounded", FLOAT32, BFLOAT16)
OPERANDS = {
    FLOAT32: EXACT_FLOATS,
    BFLOAT16: Operands("bf16", BFLOAT16, BFLOAT16),
    BYTES: Operands("bytes", BYTES, BYTES),
}


def take_unit(k: Kernel) -> None:
    k.routine("amx_configure", configure)


def leave_unit(k: Kernel) -> None:
    """Otherwise the system saves its 8 kB at each switch of threads."""
    k.routine("amx_release", release)


def stage_rows(
    k: Kernel,
    operands: Operands,
    *,
    table: Val,
    rows: Val,
    depth: ValLike,
    staged: Val,
    taps: ValLike = 1,
    table_stride: ValLike = 0,
    skip: ValLike = 0,
) -> None:
    """The arguments are those of `multiply_tile`. A staged row has all its taps, and then zeros up to a whole step."""
    _call(k, _stage_rows, operands, table, table_stride, taps, rows, skip, depth, staged)


@dataclass(frozen=True)
class Panel:
    """`depth` lines of words, `stride` bytes apart, and where they are staged."""

    source: Val
    stride: Val
    depth: Val
    staged: Val


def stage_panel(k: Kernel, operands: Operands, panel: Panel) -> None:
    _call(k, _stage_panel, operands, panel.source, panel.stride, panel.depth, panel.staged, k.zeros)


@dataclass(frozen=True)
class Meanwhile:
    """The vector unit's work during a product: share `number` of `count` in staging floats, or fetching other words."""

    panel: Panel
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
    product = staged_rows, rows, panel.staged, steps, out
    return _call(k, _multiply, operands, *product, *work, *share).differs(0)


_Build = Callable[[Operands, str, Target], IrFunction]


def _call(k: Kernel, build: _Build, operands: Operands, *arguments: ValLike) -> Val:
    return k.routine(f"amx{build.__name__}_{operands.name}", _routine(build, operands), *arguments)


@functools.cache
def _routine(build: _Build, operands: Operands) -> Routine:
    """Always the same object, since compiled routines are found by it."""
    return functools.partial(build, operands)


def _planes(bits: Val, count: int) -> list[Val]:
    """Each in the high half of its word. The first is rounded, so that what the six products omit has no bias."""
    rounded = bits + _HALF_A_STEP
    if count == 1:
        x = bits.convert("bitcast", "float")
        return [bits.f.select(x.equals(x), rounded - (~(bits >> 16) & 1), -1)]  # Ties go to even.
    first = rounded & _HIGH_HALF
    rest = bits.convert("bitcast", "float") - first.convert("bitcast", "float")
    second = rest.convert("bitcast", "i32") & _HIGH_HALF
    return [first, second, (rest - second.convert("bitcast", "float")).convert("bitcast", "i32")]


def _stage_rows(operands: Operands, name: str, target: Target) -> IrFunction:
    f = IrFunction(name, ["ptr", "i64", "i64", "i64", "i64", "i64", "ptr"])
    table, table_stride, taps, rows, skip, depth, staged = f.parameters
    step = operands.step
    word_bytes = LINE // step
    whole = depth // step * step

    def write(place: Val, words: Val) -> None:
        if not operands.is_float32:
            return f.store(place, words)
        for n, plane in enumerate(_planes(words, operands.planes)):
            high_halves = plane.convert("bitcast", "i16", 2 * step).shuffle(range(1, 2 * step, 2))
            f.store(place.at(n * operands.plane_bytes), high_halves)

    zeros = f.const(0, "i32", step)
    is_left = f.numbers(range(step), "i32") < (depth - whole).convert("trunc", "i32")
    with f.loop(0, rows) as row:
        line = staged.at(row * operands.row_bytes)
        with f.loop(0, taps) as tap:
            source = f.load(table.at(tap * table_stride + 8 * row), "ptr").at(skip)
            place = line.at(tap * depth * word_bytes)
            with f.loop(0, whole, step) as position:
                write(place.at(position * word_bytes), f.load(source.at(position, "i32"), "i32", step))
            with f.when(whole < depth):
                write(place.at(whole * word_bytes), f.load_where(source.at(whole, "i32"), is_left, zeros))
        for plane in range(operands.planes):
            f.store(line.at(taps * depth * word_bytes).at(plane * operands.plane_bytes), f.const(0, "i32", SIDE))
    return f


def _stage_piece(f: IrFunction, operands: Operands, target: Target, panel: Panel, zeros: Val, piece: Val) -> None:
    """A piece becomes one line of a register in each plane."""
    line = piece // target.tile_vectors
    vector = piece % target.tile_vectors
    count = operands.step // SIDE
    positions = [line * count + n for n in range(count)]
    for n in positions:
        f.prefetch(panel.source.at((n + _LINES_AHEAD) * panel.stride + vector * LINE))
    sources = [f.select(n < panel.depth, panel.source.at(n * panel.stride + vector * LINE), zeros) for n in positions]
    words = [f.load(source, "i32", SIDE) for source in sources]
    if not operands.is_float32:
        return f.store(panel.staged.at(piece * LINE), words[0])
    place = panel.staged.at(
        vector * operands.vector_bytes + (line + line // SIDE * (operands.planes - 1) * SIDE) * LINE
    )
    for plane, (even, odd) in enumerate(zip(*(_planes(x, operands.planes) for x in words), strict=True)):
        f.store(place.at(plane * SIDE * LINE), (even >> 16) | (odd & _HIGH_HALF))


def _stage_panel(operands: Operands, name: str, target: Target) -> IrFunction:
    f = IrFunction(name, ["ptr", "i64", "i64", "ptr", "ptr"])
    panel = Panel(*f.parameters[:4])
    with f.loop(0, f.ceildiv(panel.depth, operands.step) * (SIDE * target.tile_vectors)) as piece:
        _stage_piece(f, operands, target, panel, f.parameters[4], piece)
    return f


def _multiply(operands: Operands, name: str, target: Target) -> IrFunction:
    signature = "ptr i64 ptr i64 ptr ptr i64 i64 ptr ptr i64 i64"
    f = IrFunction(name, signature.split(), has_fma=target.has_fma)
    staged, rows, panel, steps, out, *work, zeros, first_piece, last_piece = f.parameters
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
            if operands.is_float32:
                _stage_piece(f, operands, target, other, zeros, piece)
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
                    offset = i * SIDE * operands.row_bytes + left * operands.plane_bytes
                    registers.load(_LEFT + i, lefts.at(offset), operands.row_bytes)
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
