"""The instructions of Intel's matrix unit, and the same in loops, to test its kernels on any processor."""

from __future__ import annotations

from ferrule_ep_cpu.kernels.tile import BFLOAT16, Words
from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike
from ferrule_ep_cpu.target import Target

SIDE = 16  # Rows in a register, and words in a row.
BYTES = 4 * SIDE
_COUNT = 8
# The palette, the bytes in a row of each register as 16-bit numbers, and each register's rows.
_CONFIGURATION = bytes([1]).ljust(16, b"\0") + bytes([BYTES, 0] * _COUNT).ljust(32, b"\0") + bytes([SIDE] * _COUNT)


def configure(name: str, target: Target) -> IrFunction:
    f = IrFunction(name, [])
    if not target.is_emulated:
        layout = f.variable(f.numbers(_CONFIGURATION.ljust(BYTES, b"\0"), "i8"))
        f.call("llvm.x86.ldtilecfg", layout.address, result="void")
    return f


def release(name: str, target: Target) -> IrFunction:
    f = IrFunction(name, [])
    if not target.is_emulated:
        f.call("llvm.x86.tilerelease", result="void")
    return f


class Registers:
    def __init__(self, f: IrFunction) -> None:
        self._f = f

    def _issue(self, instruction: str, registers: list[int], *others: ValLike) -> None:
        self._f.call(f"llvm.x86.{instruction}", *(self._f.const(n, "i8") for n in registers), *others, result="void")

    def zero(self, register: int) -> None:
        self._issue("tilezero", [register])

    def load(self, register: int, address: Val, stride: ValLike) -> None:
        self._issue("tileloadd64", [register], address, stride)

    def store(self, register: int, address: Val, stride: int) -> None:
        self._issue("tilestored64", [register], address, stride)

    def multiply_add(self, words: Words, sums: int, left: int, right: int) -> None:
        self._issue("tdpbf16ps" if words == BFLOAT16 else "tdpbusd", [sums, left, right])


class _Emulated(Registers):
    def __init__(self, f: IrFunction, target: Target) -> None:
        super().__init__(f)
        self._target = target
        self._memory = f.stack(_COUNT * SIDE * BYTES)

    def _row(self, register: int, row: Val) -> Val:
        return self._memory.at(register * SIDE * BYTES).at(row * BYTES)

    def zero(self, register: int) -> None:
        with self._f.loop(0, SIDE) as row:
            self._f.store(self._row(register, row), self._f.const(0, "i32", SIDE))

    def load(self, register: int, address: Val, stride: ValLike) -> None:
        with self._f.loop(0, SIDE) as row:
            self._f.store(self._row(register, row), self._f.load(address.at(row * stride), "i32", SIDE))

    def store(self, register: int, address: Val, stride: int) -> None:
        with self._f.loop(0, SIDE) as row:
            self._f.store(address.at(row * stride), self._f.load(self._row(register, row), "i32", SIDE))

    def multiply_add(self, words: Words, sums: int, left: int, right: int) -> None:
        """As in the unit, one instruction's products are summed before they join the rest."""
        f = self._f
        with f.loop(0, SIDE) as row:
            total = f.variable(f.const(0, words.element, SIDE))
            with f.loop(0, SIDE) as n:
                word = f.load(self._row(left, row).at(n, "i32"), words.element).splat(SIDE)
                line = words.load(f, self._row(right, n), SIDE)
                total.set(words.multiply_add(f, self._target, word, line, total.get()))
            f.store(self._row(sums, row), f.load(self._row(sums, row), words.element, SIDE) + total.get())


def registers_of(f: IrFunction, target: Target) -> Registers:
    return _Emulated(f, target) if target.is_emulated else Registers(f)
