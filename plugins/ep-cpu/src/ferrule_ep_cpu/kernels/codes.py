"""Panels of 4-bit and 8-bit weights.

For each block of the depth a panel holds a line of scales, a line of zero points unless they are all alike, and
lines of 32-bit words. A word holds neighbouring codes of one column, lowest first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ferrule.graph import Array
from ferrule.lowering.quantized import CodedMatrix
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.tile import CACHE_LINE
from ferrule_ep_cpu.llvm.ir import Operand, Val

_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Codes:
    bits: int
    block: int
    blocks: int
    zero: float | None

    @staticmethod
    def of(matrix: CodedMatrix) -> Codes:
        return Codes(matrix.bits, matrix.block, -(-matrix.shape[0] // matrix.block), matrix.zero)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def header_lines(self) -> int:
        return 1 + (self.zero is None)

    @property
    def block_lines(self) -> int:
        return self.header_lines + self.block // self.per_word


def pack_codes(matrix: CodedMatrix, columns: int, allocate: Callable[[int], Array]) -> Array:
    form, (codes, scales, zeros) = Codes.of(matrix), matrix.parts()
    header = [x.astype(np.float32)[..., None].view(np.uint32) for x in (scales, zeros)[: form.header_lines]]
    words = np.concatenate([*header, np.ascontiguousarray(codes).view("<u4")], axis=-1).reshape(len(codes), -1)
    panels, whole = -(-len(words) // columns), len(words) // columns
    packed = allocate(panels * words.shape[1] * columns * 4).view(np.uint32).reshape(panels, -1, columns)
    packed[:whole] = words[: whole * columns].reshape(whole, columns, words.shape[1]).transpose(0, 2, 1)
    packed[whole:, :, : len(words) - whole * columns] = words[whole * columns :].T
    return packed


class CodedPanel:
    def __init__(self, k: Kernel, form: Codes, weights: Val, number: Val) -> None:
        self.k, self.form, self.line = k, form, k.target.tile_columns * 4
        self.start = weights.at(number * (form.blocks * form.block_lines * self.line))

    def _vectors(self, block: Val, line: Operand, element: str) -> list[Val]:
        k, lanes = self.k, self.k.target.lanes
        start = self.start.at(block * (self.form.block_lines * self.line)).at(k.lift(line) * self.line)
        return [k.load(start.at(4 * lanes * v), element, lanes) for v in range(k.target.tile_vectors)]

    def _factors(self, block: Val) -> list[tuple[Val, Operand]]:
        scales, zero = self._vectors(block, 0, "float"), self.form.zero
        return list(
            zip(scales, self._vectors(block, 1, "float") if zero is None else [zero] * len(scales), strict=True)
        )

    def decode(self, first: Val, length: Val, panel: Val) -> None:
        """Write float32 lines for `length` steps of the depth, rounded up to whole words."""
        k, form, lanes = self.k, self.form, self.k.target.lanes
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

    def multiply_row(self, row: Val, block_sums: Val, out: Val) -> None:
        """Straight from the codes, at the speed of memory. `row` is padded with zeros to whole blocks.

        A code is masked but not shifted down. Each place in a half word has its own sum, which is scaled at the end.
        """
        k, form, lanes, vectors = self.k, self.form, self.k.target.lanes, range(self.k.target.tile_vectors)
        places, zeros = 16 // form.bits, k.const(0, "float", lanes)
        totals = [k.variable(zeros) for _ in vectors]
        with k.loop(0, form.blocks) as block:
            sums = [[k.variable(zeros) for _ in range(places)] for _ in vectors]
            with k.loop(0, form.block // form.per_word) as line:
                ahead = self.start.at((block * form.block_lines + line * form.block_lines * form.per_word // form.block) * self.line)  # fmt: skip
                for offset in range(0, self.line + CACHE_LINE, CACHE_LINE):
                    k.prefetch(ahead.at(_PREFETCH_BYTES + offset))
                words = self._vectors(block, line + form.header_lines, "i32")
                for n in range(form.per_word):
                    factor = k.load(row.at(block * form.block + line * form.per_word, "float").at(4 * n), "float")
                    mask = 2**form.bits - 1 << n % places * form.bits
                    for word, partial in zip(words, sums, strict=True):
                        code = ((word if n < places else word >> 16) & mask).convert("sitofp", "float")
                        partial[n % places].set(k.fma(code, factor, partial[n % places].get()))
            block_sum = k.load(block_sums.at(block, "float"), "float")
            for total, partial, (scale, zero) in zip(totals, sums, self._factors(block), strict=True):
                centred = partial[0].get() - block_sum * zero
                for place in range(1, places):
                    centred = k.fma(partial[place].get(), 2.0 ** -(place * form.bits), centred)
                total.set(k.fma(centred, scale, total.get()))
        for v, total in enumerate(totals):
            k.store(out.at(4 * lanes * v), total.get())


def stage_row(k: Kernel, form: Codes, source: Val, step: Val, depth: Val) -> tuple[Val, Val]:
    """A padded copy of a row, and the sum of each of its blocks."""
    row, block_sums = k.scratch(form.blocks * form.block * 4), k.scratch(form.blocks * 4)
    for position, lanes in k.vectors(0, depth, k.target.lanes if step.number == 1 else 1):
        k.store(row.at(position, "float"), k.load(source.at(position * step, "float"), "float", lanes))
    with k.loop(depth, form.blocks * form.block) as position:
        k.store(row.at(position, "float"), k.const(0, "float"))
    with k.loop(0, form.blocks) as block:
        total = k.variable(k.const(0, "float", 8))
        with k.loop(0, form.block, 8) as position:
            total.set(total.get() + k.load(row.at(block * form.block + position, "float"), "float", 8))
        k.store(block_sums.at(block, "float"), total.get().fold(Val.__add__))
    return row, block_sums
