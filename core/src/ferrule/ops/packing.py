"""Codes of a few bits, packed into bytes or words."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Builder, Checker, Dim, DType, Value, dims, le
from ferrule.graph.rules import composite
from ferrule.ops.common import FLOATS, Ints, cast, move_axis, reshape, section, with_size


def unpack_bits(g: Builder, x: Value, bits: int) -> Value:
    """The codes in each byte, lowest first, along the last axis. `bits` divides 8."""
    if bits == 8:
        return x
    shifts = g.constant(range(0, 8, bits), DType.UINT8)
    codes = g.BitwiseAnd(g.BitShift(reshape(g, x, [*x.shape, 1]), shifts, direction="RIGHT"), 2**bits - 1)
    return reshape(g, codes, with_size(x.shape, -1, x.shape[-1] * (8 // bits)))


def _grouping(check: Checker, bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return 2**bits, 1, bits
    if bits is not None or radix is None or group_size is None:
        check.fail("it needs either bits, from 1 to 8, or both radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 64 and radix**group_size < 2**63):
        check.fail("radix must be from 2 to 256, and radix ** group_size under 2 ** 63")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _to_digits(g: Builder, x: Value, radix: int, count: int, length: Dim) -> Value:
    """`count` digits of each number, lowest first, cut to `length` a row."""
    digits = g.Mod(reshape(g, x, [*x.shape, 1]) / g.constant([radix**i for i in range(count)]), radix)
    return section(g, reshape(g, digits, with_size(x.shape, -1, x.shape[-1] * count)), -1, 0, length)


def _from_digits(g: Builder, x: Value, radix: int, count: int) -> Value:
    numbers = dims.ceildiv(x.shape[-1], count)
    padded = g.Pad(x, [0, numbers * count - x.shape[-1]], None, [-1])
    digits = reshape(g, padded, with_size(x.shape, -1, numbers, count))
    return g.ReduceSum(digits * g.constant([radix**i for i in range(count)]), [-1], keepdims=0)


@composite("Pack")
def pack(
    g: Builder,
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
) -> Value:
    g.check.dtype(x, among=[DType.UINT8])
    g.check.choice("output_type", output_type, DType.UINT8, DType.UINT32)
    radix, count, width = _grouping(g.check, bits, radix, group_size)
    groups = _from_digits(g, cast(g, move_axis(g, x, g.check.axis(axis, x.rank), -1), DType.INT64), radix, count)
    stream = _to_digits(g, groups, 2, width, groups.shape[-1] * width)
    word = DType(output_type)
    return move_axis(g, cast(g, _from_digits(g, stream, 2, 8 * word.itemsize), word), -1, axis)


@composite("Unpack")
def unpack(
    g: Builder,
    x: Value,
    count: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Value:
    word = 8 * g.check.dtype(x, among=[DType.UINT8, DType.UINT32]).itemsize
    radix, size, width = _grouping(g.check, bits, radix, group_size)
    g.check.single(count)
    (length,) = g.check.dims(count)
    words = x.shape[g.check.axis(axis, x.rank)]
    g.check.require(le(0, length), "the count is {}, but must not be negative", length)
    used = dims.ceildiv(length, size) * width
    g.check.equal(dims.ceildiv(used, word), words, "{} codes do not take {} words", length, words)
    stream = _to_digits(g, cast(g, move_axis(g, x, axis, -1), DType.INT64), 2, word, used)
    codes = _to_digits(g, _from_digits(g, stream, 2, width), radix, size, length)
    return move_axis(g, cast(g, codes, DType.UINT8), -1, axis)


class _Blocks:
    """Reads the fields of GGUF blocks, one block a row."""

    def __init__(self, g: Builder, rows: Value) -> None:
        self.g = g
        self.rows = rows

    def bytes(self, start: int, count: int) -> Value:
        return section(self.g, self.rows, 1, start, start + count)

    def half(self, start: int) -> Value:
        low, high = (cast(self.g, self.bytes(start + i, 1), DType.UINT16) for i in (0, 1))
        return self.real(self.g.BitCast(low + high * 256, to=DType.FLOAT16))

    def signed(self, start: int, count: int) -> Value:
        return self.real(self.g.BitCast(self.bytes(start, count), to=DType.INT8))

    def planes(self, start: int, count: int, bits: int, run: int) -> Value:
        """Each `run` bytes hold the lowest `bits` of that many codes, then the next `bits`, and so on."""
        g = self.g
        blocks = self.rows.shape[0]
        codes = reshape(g, unpack_bits(g, self.bytes(start, count), bits), [blocks, count // run, run, 8 // bits])
        return self.real(reshape(g, move_axis(g, codes, 3, 2), [blocks, count * 8 // bits]))

    def lookup(self, table: Sequence[float], codes: Value) -> Value:
        return self.g.Gather(np.array(table, np.float32), cast(self.g, codes, DType.INT32))

    def real(self, x: Value) -> Value:
        return cast(self.g, x, DType.FLOAT)

    def per_group(self, factors: Value) -> Value:
        """Spread over a block of 256."""
        blocks, count = factors.shape
        copies = self.g.Expand(reshape(self.g, factors, [blocks, count, 1]), [1, 1, 256 // count])
        return reshape(self.g, copies, [blocks, 256])

    def affine(self, codes: Value) -> Value:
        """Q4_K and Q5_K: eight groups, with a 6-bit scale and a 6-bit minimum each."""
        g = self.g
        factors = []
        for i in (0, 1):
            head = self.real(self.bytes(4 + 4 * i, 4))
            tail = section(g, self.planes(12, 4, 4, 4), 1, 4 * i, 4 * i + 4)
            six_bits = g.Concat(g.Mod(head, 64, fmod=1), tail + g.Floor(head / 64) * 16, axis=1)
            factors.append(self.per_group(self.half(2 * i) * six_bits))
        return factors[0] * codes - factors[1]

    def two_bits(self) -> Value:
        """Q2_K: sixteen groups, with a 4-bit scale and a 4-bit minimum each."""
        factors = self.planes(0, 16, 4, 16)
        scale, low = (self.half(80 + 2 * i) * section(self.g, factors, 1, 16 * i, 16 * i + 16) for i in (0, 1))
        return self.per_group(scale) * self.planes(16, 64, 2, 32) - self.per_group(low)

    def three_bits(self) -> Value:
        """Q3_K: sixteen groups, with a signed 6-bit scale each."""
        scale = self.half(108) * (self.planes(96, 8, 4, 8) + self.planes(104, 4, 2, 4) * 16 - 32)
        return self.per_group(scale) * (self.planes(32, 64, 2, 32) + self.planes(0, 32, 1, 32) * 4 - 4)

    def power_of_two(self, start: int) -> Value:
        return self.lookup([2.0 ** (code - 128) for code in range(256)], self.bytes(start, 1))


_TWICE_FLOAT4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
_IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]

# Elements and bytes in a block, and how to decode one.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "gguf:q4_0": (32, 18, lambda b: b.half(0) * (b.planes(2, 16, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: b.half(0) * b.planes(4, 16, 4, 16) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b: b.half(0) * (b.planes(6, 16, 4, 16) + b.planes(2, 4, 1, 1) * 16 - 16)),
    "gguf:q5_1": (32, 24, lambda b: b.half(0) * (b.planes(8, 16, 4, 16) + b.planes(4, 4, 1, 1) * 16) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b: b.half(0) * b.signed(2, 32)),
    "gguf:q8_1": (32, 36, lambda b: b.half(0) * b.signed(4, 32)),
    "gguf:q2_k": (256, 84, _Blocks.two_bits),
    "gguf:q3_k": (256, 110, _Blocks.three_bits),
    "gguf:q4_k": (256, 144, lambda b: b.affine(b.planes(16, 128, 4, 32))),
    "gguf:q5_k": (256, 176, lambda b: b.affine(b.planes(48, 128, 4, 32) + b.planes(16, 32, 1, 32) * 16)),
    "gguf:q6_k": (
        256, 210,
        lambda b: b.per_group(b.half(208) * b.signed(192, 16))
        * (b.planes(0, 128, 4, 64) + b.planes(128, 64, 2, 32) * 16 - 32),
    ),
    "gguf:mxfp4": (32, 17, lambda b: b.power_of_two(0) * b.lookup(_TWICE_FLOAT4, b.planes(1, 16, 4, 16))),
    "gguf:iq4_nl": (32, 18, lambda b: b.half(0) * b.lookup(_IQ4, b.planes(2, 16, 4, 16))),
}  # fmt: skip


@composite("DequantizePacked")
def dequantize_packed(g: Builder, x: Value, *, format: str, shape: Ints, output_dtype: int = 1) -> Value:
    if format not in _FORMATS:
        raise Unsupported(f"{g.check.subject}: Ferrule cannot decode {format!r}; it decodes {', '.join(_FORMATS)}")
    elements, size, decode = _FORMATS[format]
    g.check.dtype(x, among=[DType.UINT8])
    g.check.choice("output_dtype", output_dtype, *FLOATS)
    if not shape or min(shape) < 0:
        g.check.fail(f"the shape {list(shape)} must have an axis, and no negative size")
    blocks = dims.product(shape[:-1]) * g.check.quotient(shape[-1], elements, "the last axis")
    g.check.shape(x, blocks * size)
    return cast(g, reshape(g, decode(_Blocks(g, reshape(g, x, [blocks, size]))), shape), DType(output_dtype))
