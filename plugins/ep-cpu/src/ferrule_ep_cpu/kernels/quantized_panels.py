"""Panels of 4-bit and 8-bit weights.

For each block of the depth a panel holds a line of scales, a line of zero points unless they are all alike, and
lines of 32-bit words. A word holds neighbouring codes of one column, lowest first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ferrule.graph import Array
from ferrule.lowering import CodedMatrix
from ferrule_ep_cpu.kernels.dots import dot_nibbles, has_nibble_dot
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.tile import CACHE_LINE
from ferrule_ep_cpu.llvm.ir import Val, ValLike

_PREFETCH_BYTES = 2048
_LINES_AT_ONCE = 8
_TINY = 1e-30
_LOW_NIBBLES = 0x0F0F0F0F
_LARGEST_CODE = 127  # Of an activation. Leaving out -128 keeps the rounding symmetric.


@dataclass(frozen=True)
class Codes:
    bits: int
    block: int
    blocks: int
    zero: float | None
    allows_int8: bool

    @staticmethod
    def of(matrix: CodedMatrix) -> Codes:
        return Codes(matrix.bits, matrix.block, -(-matrix.shape[0] // matrix.block), matrix.zero, matrix.allows_int8)

    @property
    def may_round(self) -> bool:
        """Whether rows may be rounded to int8. Only 4-bit codes have kernels for that."""
        return self.allows_int8 and self.bits == 4

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def header_lines(self) -> int:
        return 1 + (self.zero is None)

    @property
    def block_lines(self) -> int:
        return self.header_lines + self.block // self.per_word

    @property
    def spread_lines(self) -> int:
        return self.block // 4 + 2


def pack_codes(matrix: CodedMatrix, columns: int, allocate: Callable[[int], Array]) -> Array:
    form = Codes.of(matrix)
    codes, scales, zeros = matrix.parts()
    header = [x.astype(np.float32)[..., None].view(np.uint32) for x in (scales, zeros)[: form.header_lines]]
    words = np.concatenate([*header, np.ascontiguousarray(codes).view("<u4")], axis=-1).reshape(len(codes), -1)
    panels = -(-len(words) // columns)
    whole = len(words) // columns
    packed = allocate(panels * words.shape[1] * columns * 4).view(np.uint32).reshape(panels, -1, columns)
    packed[:whole] = words[: whole * columns].reshape(whole, columns, words.shape[1]).transpose(0, 2, 1)
    packed[whole:, :, : len(words) - whole * columns] = words[whole * columns :].T
    return packed


class CodedPanel:
    def __init__(self, k: Kernel, form: Codes, weights: Val, number: Val) -> None:
        self.k = k
        self.form = form
        self.line = k.target.tile_columns * 4
        self.start = weights.at(number * (form.blocks * form.block_lines * self.line))

    def _vectors(self, block: Val, line: ValLike, element: str) -> list[Val]:
        k = self.k
        lanes = self.k.target.lanes
        start = self.start.at(block * (self.form.block_lines * self.line)).at(k.lift(line) * self.line)
        return [k.load(start.at(4 * lanes * v), element, lanes) for v in range(k.target.tile_vectors)]

    def _factors(self, block: Val) -> list[tuple[Val, ValLike]]:
        scales = self._vectors(block, 0, "float")
        zero = self.form.zero
        return list(
            zip(scales, self._vectors(block, 1, "float") if zero is None else [zero] * len(scales), strict=True)
        )

    def decode(self, first: Val, length: Val, panel: Val) -> None:
        """Write float32 lines for `length` steps of the depth, rounded up to whole words."""
        k = self.k
        form = self.form
        lanes = self.k.target.lanes
        with k.loop(first, first + length, form.per_word) as position:
            block = position // form.block
            words = self._vectors(block, position % form.block // form.per_word + form.header_lines, "i32")
            for v, (word, (scale, zero)) in enumerate(zip(words, self._factors(block), strict=True)):
                for n in range(form.per_word):
                    code = ((word >> n * form.bits) & 2**form.bits - 1).convert("sitofp", "float")
                    k.store(
                        panel.at((position - first) * self.line).at(n * self.line + 4 * lanes * v),
                        (code - zero) * scale,
                    )

    def spread(self, panel: Val) -> None:
        """Write 4-bit codes as the panel that `multiply_rounded_tile` reads."""
        k = self.k
        form = self.form
        lanes = self.k.target.lanes
        with k.loop(0, form.blocks) as block:
            self._prefetch(block)
            start = panel.at(block * (form.spread_lines * self.line))
            with k.loop(0, form.block // 8) as line:
                for v, word in enumerate(self._vectors(block, line + form.header_lines, "i32")):
                    for n, codes in enumerate((word, word >> 4)):
                        k.store(
                            start.at(line * (2 * self.line)).at(n * self.line + 4 * lanes * v), codes & _LOW_NIBBLES
                        )
            for v, (scale, zero) in enumerate(self._factors(block)):
                for n, factor in enumerate((scale, 0 - scale * zero), form.block // 4):
                    k.store(start.at(n * self.line + 4 * lanes * v), factor)

    def _prefetch(self, block: Val) -> None:
        size = self.form.block_lines * self.line
        with self.k.loop(0, size, _LINES_AT_ONCE * CACHE_LINE) as offset:
            for n in range(min(_LINES_AT_ONCE, size // CACHE_LINE + 1)):
                self.k.prefetch(self.start.at(block * size + offset).at(_PREFETCH_BYTES + n * CACHE_LINE))

    def multiply_row(self, row: StagedRow, out: Val) -> None:
        """Straight from the codes, at the speed of memory."""
        k = self.k
        lanes = self.k.target.lanes
        totals = [k.variable(k.const(0, "float", lanes)) for _ in range(k.target.tile_vectors)]
        with k.loop(0, self.form.blocks) as block:
            self._prefetch(block)
            sums = (
                self._block_in_floats(row, block) if row.steps is None else self._block_in_bytes(row, row.steps, block)
            )
            block_sum = k.load(row.block_sums.at(block, "float"), "float")
            for total, part, (scale, zero) in zip(totals, sums, self._factors(block), strict=True):
                total.set(k.fma(part - block_sum * zero, scale, total.get()))
        for v, total in enumerate(totals):
            k.store(out.at(4 * lanes * v), total.get())

    def _block_in_floats(self, row: StagedRow, block: Val) -> list[Val]:
        """A code is masked but not shifted down. Each place in a half word has its own sum, scaled at the end."""
        k = self.k
        form = self.form
        places = 16 // self.form.bits
        zeros = k.const(0, "float", k.target.lanes)
        sums = [[k.variable(zeros) for _ in range(places)] for _ in range(k.target.tile_vectors)]
        with k.loop(0, form.block // form.per_word) as line:
            words = self._vectors(block, line + form.header_lines, "i32")
            for n in range(form.per_word):
                factor = k.load(row.data.at(block * form.block + line * form.per_word, "float").at(4 * n), "float")
                mask = 2**form.bits - 1 << n % places * form.bits
                for word, partial in zip(words, sums, strict=True):
                    code = ((word if n < places else word >> 16) & mask).convert("sitofp", "float")
                    partial[n % places].set(k.fma(code, factor, partial[n % places].get()))
        results = [partial[0].get() for partial in sums]
        for place in range(1, places):
            results = [
                k.fma(p[place].get(), 2.0 ** -(place * form.bits), x) for p, x in zip(sums, results, strict=True)
            ]
        return results

    def _block_in_bytes(self, row: StagedRow, steps: Val, block: Val) -> list[Val]:
        k = self.k
        form = self.form
        lanes = self.k.target.lanes
        sums = [k.variable(k.const(0, "i32", lanes)) for _ in range(k.target.tile_vectors)]
        lines = math.gcd(form.block // 8, 4)
        with k.loop(0, form.block // 8, lines) as line:
            pairs: list[list[tuple[Val, Val]]] = [[] for _ in sums]
            for n in range(lines):
                start = row.data.at(block * form.block + line * 8)
                even, odd = (k.load(start.at(8 * n + offset), "i32").splat(lanes) for offset in (0, 4))
                for found, word in zip(pairs, self._vectors(block, line + n + form.header_lines, "i32"), strict=True):
                    found += [(word & _LOW_NIBBLES, even), ((word >> 4) & _LOW_NIBBLES, odd)]
            for total, found in zip(sums, pairs, strict=True):
                total.set(dot_nibbles(k, k.target, found, total.get()))
        step = k.load(steps.at(block, "float"), "float")
        return [total.get().convert("sitofp", "float") * step for total in sums]


@dataclass(frozen=True)
class StagedRow:
    """A row padded with zeros to whole blocks, and each block's sum.

    With `steps`, the row is rounded to int8 multiples of each block's step: in each eight, the even positions and
    then the odd ones, as a word's nibbles come.
    """

    form: Codes
    data: Val
    block_sums: Val
    steps: Val | None

    @staticmethod
    def reserve(k: Kernel, form: Codes, rows: int = 1) -> StagedRow:
        """The first of `rows`, which must be filled in order: until it is rounded, a row covers the next three."""
        rounds = form.may_round and has_nibble_dot(k.target)
        data = k.scratch(form.blocks * form.block * (rows + 3))
        sums = k.scratch(rows * form.blocks * 4)
        return StagedRow(form, data, sums, k.scratch(rows * form.blocks * 4) if rounds else None)

    def later(self, rows: Val) -> StagedRow:
        assert self.steps is not None
        blocks = rows * self.form.blocks
        places = self.data.at(blocks * self.form.block), self.block_sums.at(blocks * 4), self.steps.at(blocks * 4)
        return StagedRow(self.form, *places)

    def fill(self, k: Kernel, source: Val, stride: Val, depth: Val) -> None:
        form = self.form
        for position, lanes in k.vectors(0, depth, k.target.lanes if stride.number == 1 else 1):
            k.store(self.data.at(position, "float"), k.load(source.at(position * stride, "float"), "float", lanes))
        with k.loop(depth, form.blocks * form.block) as position:
            k.store(self.data.at(position, "float"), k.const(0, "float"))
        with k.loop(0, form.blocks) as block:
            first = block * form.block
            total = k.variable(k.const(0, "float", 8))
            if self.steps is not None:
                peaks = k.variable(k.const(_TINY, "float", 8))
                with k.loop(0, form.block, 8) as position:
                    x = k.load(self.data.at(first + position, "float"), "float", 8)
                    peaks.set(k.max(k.intrinsic("fabs.v8f32", x), peaks.get()))
                peak = peaks.get().fold(k.max)
                k.store(self.steps.at(block, "float"), peak / _LARGEST_CODE)
            with k.loop(0, form.block, 8) as position:
                x = k.load(self.data.at(first + position, "float"), "float", 8)
                if self.steps is not None:
                    # A NaN lives on in the block's sum.
                    rounded = k.intrinsic("rint.v8f32", x * (_LARGEST_CODE / peak))
                    codes = k.max(rounded, -_LARGEST_CODE).convert("fptosi", "i32").convert("trunc", "i8")
                    k.store(self.data.at(first + position), codes.shuffle([0, 2, 4, 6, 1, 3, 5, 7]))
                    x = rounded * (peak / _LARGEST_CODE)
                total.set(total.get() + x)
            k.store(self.block_sums.at(block, "float"), total.get().fold(Val.__add__))
