"""Copies operands into the matrix unit's layout. A turned operand is a transposed one, read where it lies."""

from __future__ import annotations

from ferrule_ep_cpu.kernels.amx_operands import Operands, Panel, call
from ferrule_ep_cpu.kernels.amx_registers import BYTES as LINE
from ferrule_ep_cpu.kernels.amx_registers import SIDE
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.packing import transposed
from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike
from ferrule_ep_cpu.target import Target

_HIGH_HALF = -(1 << 16)
_HALF_A_STEP = 1 << 15  # Of a bfloat16, in the bits of a float32.
_LINES_AHEAD = 32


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
    call(k, _stage_rows, operands, table, table_stride, taps, rows, skip, depth, staged)


def stage_turned_rows(
    k: Kernel, operands: Operands, *, source: Val, stride: Val, rows: Val, depth: Val, staged: Val
) -> None:
    """Rows of floats that lie side by side, with `stride` bytes between the steps of the depth."""
    call(k, _stage_turned_rows, operands, source, stride, rows, depth, staged, k.zeros)


def stage_panel(k: Kernel, operands: Operands, panel: Panel) -> None:
    call(k, _stage_panel, operands, panel.source, panel.stride, panel.depth, panel.staged, k.zeros)


def stage_turned_panel(k: Kernel, operands: Operands, panel: Panel, columns: Val) -> None:
    """Of floats. Those past `columns` become zeros."""
    call(k, _stage_turned_panel, operands, panel.source, panel.stride, panel.depth, panel.staged, k.zeros, columns)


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


def _write_along_row(f: IrFunction, operands: Operands, place: Val, plane_bytes: Val, words: Val) -> None:
    if not operands.is_float32:
        return f.store(place, words)
    halves = 2 * words.lanes
    for n, plane in enumerate(_planes(words, operands.planes)):
        f.store(place.at(n * plane_bytes), plane.convert("bitcast", "i16", halves).shuffle(range(1, halves, 2)))


def _write_panel_line(f: IrFunction, operands: Operands, place: Val, even: Val, odd: Val) -> None:
    """Two steps of the depth become one line of a register in each plane."""
    for n, (low, high) in enumerate(zip(_planes(even, operands.planes), _planes(odd, operands.planes), strict=True)):
        f.store(place.at(n * SIDE * LINE), (low >> 16) | (high & _HIGH_HALF))


def _panel_line(operands: Operands, staged: Val, vector: Val, line: Val) -> Val:
    return staged.at(vector * operands.vector_bytes + (line + line // SIDE * (operands.planes - 1) * SIDE) * LINE)


def _turned_block(f: IrFunction, corner: Val, stride: Val, lines: Val, length: Val, zeros: Val) -> list[Val]:
    """The columns of 16 by 16 floats. Those past `lines` or past their `length` are zeros, and are not read."""
    is_inside = f.first_lanes(f.min(length, SIDE), SIDE)
    sources = [f.select(lines > n, corner.at(n * stride), zeros) for n in range(SIDE)]
    return transposed([f.load_where(source, is_inside, f.const(0, "i32", SIDE)) for source in sources])


def _stage_rows(operands: Operands, name: str, target: Target) -> IrFunction:
    f = IrFunction(name, ["ptr", "i64", "i64", "i64", "i64", "i64", "ptr"])
    table, table_stride, taps, rows, skip, depth, staged = f.parameters
    step = operands.step
    word_bytes = LINE // step
    whole = depth // step * step
    plane_bytes = operands.plane_bytes(taps * depth)
    zeros = f.const(0, "i32", step)
    is_left = f.first_lanes(depth - whole, step)
    with f.loop(0, rows) as row:
        line = staged.at(row * operands.planes * plane_bytes)
        with f.loop(0, taps) as tap:
            source = f.load(table.at(tap * table_stride + 8 * row), "ptr").at(skip)
            place = line.at(tap * depth * word_bytes)
            with f.loop(0, whole, step) as position:
                words = f.load(source.at(position, "i32"), "i32", step)
                _write_along_row(f, operands, place.at(position * word_bytes), plane_bytes, words)
            with f.when(whole < depth):
                words = f.load_where(source.at(whole, "i32"), is_left, zeros)
                _write_along_row(f, operands, place.at(whole * word_bytes), plane_bytes, words)
        for plane in range(operands.planes):
            f.store(line.at(taps * depth * word_bytes).at(plane * plane_bytes), f.const(0, "i32", SIDE))
    return f


def _stage_turned_rows(operands: Operands, name: str, target: Target) -> IrFunction:
    f = IrFunction(name, ["ptr", "i64", "i64", "i64", "ptr", "ptr"])
    source, stride, rows, depth, staged, zeros = f.parameters
    step = operands.step
    plane_bytes = operands.plane_bytes(depth)
    row_bytes = operands.planes * plane_bytes
    turned = f.stack(SIDE * step * 4)
    with f.loop(0, depth, step) as position, f.loop(0, rows, SIDE) as top:
        with f.loop(0, step, SIDE) as half:
            corner = source.at((position + half) * stride).at(top, "i32")
            for n, words in enumerate(_turned_block(f, corner, stride, depth - position - half, rows - top, zeros)):
                f.store(turned.at(half + n * step, "i32"), words)
        with f.loop(0, SIDE) as row:
            for ahead in (step, step + SIDE):
                f.prefetch(source.at((position + ahead + row) * stride).at(top, "i32"))
            place = staged.at((top + row) * row_bytes + position * (LINE // step))
            _write_along_row(f, operands, place, plane_bytes, f.load(turned.at(row * step, "i32"), "i32", step))
    return f


def stage_piece(f: IrFunction, operands: Operands, target: Target, panel: Panel, zeros: Val, piece: Val) -> None:
    """A piece becomes one line of a register in each plane."""
    line = piece // target.tile_vectors
    vector = piece % target.tile_vectors
    count = operands.step // SIDE
    positions = [line * count + n for n in range(count)]
    for n in positions:
        f.prefetch(panel.source.at((n + _LINES_AHEAD) * panel.stride + vector * LINE))
    sources = [f.select(n < panel.depth, panel.source.at(n * panel.stride + vector * LINE), zeros) for n in positions]
    words = [f.load(source, "i32", SIDE) for source in sources]
    if operands.is_float32:
        _write_panel_line(f, operands, _panel_line(operands, panel.staged, vector, line), *words)
    else:
        f.store(panel.staged.at(piece * LINE), words[0])


def _stage_panel(operands: Operands, name: str, target: Target) -> IrFunction:
    f = IrFunction(name, ["ptr", "i64", "i64", "ptr", "ptr"])
    panel = Panel(*f.parameters[:4])
    with f.loop(0, f.ceildiv(panel.depth, operands.step) * (SIDE * target.tile_vectors)) as piece:
        stage_piece(f, operands, target, panel, f.parameters[4], piece)
    return f


def _stage_turned_panel(operands: Operands, name: str, target: Target) -> IrFunction:
    f = IrFunction(name, ["ptr", "i64", "i64", "ptr", "ptr", "i64"])
    source, stride, depth, staged, zeros, columns = f.parameters
    with (
        f.loop(0, target.tile_vectors) as vector,
        f.loop(0, f.ceildiv(depth, operands.step) * operands.step, SIDE) as position,
    ):
        corner = source.at(vector * SIDE * stride).at(position, "i32")
        steps = _turned_block(f, corner, stride, columns - vector * SIDE, depth - position, zeros)
        place = _panel_line(operands, staged, vector, position // 2)
        for line in range(SIDE // 2):
            _write_panel_line(f, operands, place.at(line * LINE), steps[2 * line], steps[2 * line + 1])
    return f
