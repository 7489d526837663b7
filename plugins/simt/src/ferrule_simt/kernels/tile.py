"""A square tile of a matrix product: factors pass through shared memory, and sums stay in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ferrule.graph import DType
from ferrule_simt.source import Source
from ferrule_simt.target import SimtTarget

Sums: TypeAlias = Sequence[str]  # A work-item's sixteen sums, as four vectors.
# Prints the load of one row's (or column's) element at a depth. It must give zero where its condition is false.
Reader: TypeAlias = Callable[[str, str], str]

_PADDING = 4  # Spreads a column over the banks, and keeps vectors aligned.
_WARP = 32
_DEEPEST_ROUND = 16


@dataclass(frozen=True)
class Factor:
    """What one work-item copies of a factor in each round: (row or column, depth) in the tile, and the reader."""

    shares: Sequence[tuple[str, str, Reader]]


def fitting_side(target: SimtTarget, most: int) -> int:
    """The work-items along each side of the largest tile that the device has room for."""
    side = most
    while side > 4 and (side * side > target.group_size or _shared_bytes(side) > target.shared_bytes):
        side //= 2
    return side


def _shared_bytes(side: int) -> int:
    """Two factors, the finished tile, and a few numbers for each row."""
    return 4 * (4 * side + _PADDING) * (2 * _DEEPEST_ROUND + 4 * side + 4)


class Tile:
    padding = _PADDING

    def __init__(self, k: Source, side: int, ctype: str = "float") -> None:
        assert k.group_size == side * side
        self.k = k
        self.ctype = ctype
        self.size = 4 * side
        self.round = _DEEPEST_ROUND if side >= 8 else 4  # The depth that is in shared memory at once.
        self.pitch = self.size + self.padding
        self._left, self._right = (k.shared(ctype, self.round * self.pitch, stem) for stem in ("left", "right"))
        self._cells = k.shared(ctype, self.size * (self.size + 1), "cells")
        self.row, self.column = (
            k.let("i32", *pair) for pair in zip(self._corner(side), ("row", "column"), strict=True)
        )

    def _corner(self, side: int) -> tuple[str, str]:
        """The row and the column of a work-item's first sum."""
        return f"lane / {side} * 4", f"lane % {side} * 4"

    def _place(self, vector: int, part: int) -> tuple[str, str]:
        return f"{self.row} + {vector}", f"{self.column} + {part}"

    def _staged(self, element: str) -> str:
        return element

    def zeros(self) -> Sums:
        return [self.k.let(f"{self.ctype}4", f"ZERO4({self.ctype})", "sums") for _ in range(4)]

    def factor(self, reader_at: Callable[[str], Reader], *, is_along_depth: bool) -> Factor:
        """Neighbouring work-items read along the depth if that is how the factor lies in memory."""
        k = self.k
        inner = self.round if is_along_depth else self.size
        others = [f"(lane / {inner} + {n})" for n in range(0, self.size * self.round // inner, k.group_size // inner)]
        if is_along_depth:
            return Factor([(position, f"lane % {inner}", reader_at(position)) for position in others])
        reader = reader_at(f"lane % {inner}")
        return Factor([(f"lane % {inner}", depth, reader) for depth in others])

    def multiply(self, sums: Sums, left: Factor, right: Factor, depth: str, *, is_whole: bool = False) -> None:
        """Add to `sums`. `is_whole` says that the depth is a multiple of `round`."""
        k = self.k
        with k.loop(0, depth, self.round) as first:
            for factor, memory in ((left, self._left), (right, self._right)):
                for position, offset, read in factor.shares:
                    at = k.let("i64", f"{first} + {offset}", "depth")
                    element = read(at, "true" if is_whole else k.let("bool", f"{at} < {depth}"))
                    k.line(f"{memory}[{offset} * {self.pitch} + {position}] = {self._staged(element)};")
            k.barrier()
            self._multiply_round(sums)
            k.barrier()

    def _multiply_round(self, sums: Sums) -> None:
        k = self.k
        vector = f"{self.ctype}4"
        for turn in range(self.round):
            a = k.let(vector, f"LOAD4({self.ctype}, {self._left} + {turn * self.pitch} + {self.row})")
            b = k.let(vector, f"LOAD4({self.ctype}, {self._right} + {turn * self.pitch} + {self.column})")
            k.line(" ".join(f"{x} = MAD4({a}.{part}, {b}, {x});" for x, part in zip(sums, "xyzw", strict=True)))

    def scale_rows(self, sums: Sums, factors: str) -> None:
        for i, vector in enumerate(sums):
            self.k.line(f"{vector} = SCALE4({factors}[{self.row} + {i}], {vector});")

    def cell(self, row: str, column: str) -> str:
        return f"{self._cells}[({row}) * {self.size + 1} + {column}]"

    def spill(self, sums: Sums) -> None:
        """Put the sums into the cells. What follows a product then runs in a short loop, with coalesced stores."""
        for i, vector in enumerate(sums):
            for j, part in enumerate("xyzw"):
                self.k.line(f"{self.cell(*self._place(i, j))} = {vector}.{part};")
        self.k.barrier()

    def own_cells(self) -> tuple[str, int, str]:
        """A work-item's cells: the first row, the step between rows, and the column."""
        return f"lane / {self.size}", self.k.group_size // self.size, f"lane % {self.size}"


class TensorCoreTile(Tile):
    """A warp has 16 rows by 32 columns: four fragments of 16 by 8, laid out as PTX's `mma.m16n8k8` has them."""

    padding = 8  # A fragment's four depths then lie in different banks.

    def _corner(self, side: int) -> tuple[str, str]:
        across = self.size // _WARP
        return f"lane / {_WARP * across} * 16 + lane % {_WARP} / 4", f"lane / {_WARP} % {across} * 32"

    def _place(self, vector: int, part: int) -> tuple[str, str]:
        return f"{self.row} + {part // 2 * 8}", f"{self.column} + lane % 4 * 2 + {vector * 8 + part % 2}"

    def _staged(self, element: str) -> str:
        return f"TO_TF32({element})"

    def _multiply_round(self, sums: Sums) -> None:
        k = self.k
        for first in range(0, self.round, 8):
            lines = [f"(lane % 4 + {first + down}) * {self.pitch}" for down in (0, 4)]
            left = [k.let("float", f"{self._left}[{line} + {self.row} + {down}]") for line in lines for down in (0, 8)]
            for n, vector in enumerate(sums):
                right = [f"{self._right}[{line} + {self.column} + lane % {_WARP} / 4 + {8 * n}]" for line in lines]
                k.line(f"MMA({', '.join([vector, *left, *right])});")

    def scale_rows(self, sums: Sums, factors: str) -> None:
        for i, vector in enumerate(sums):
            for j, part in enumerate("xyzw"):
                self.k.line(f"{vector}.{part} *= {factors}[{self._place(i, j)[0]}];")


def uses_tensor_cores(target: SimtTarget, *dtypes: DType) -> bool:
    return target.tensor_core_types.issuperset(dtypes)
