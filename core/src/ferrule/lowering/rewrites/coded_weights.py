"""Weights that are stored as small integer codes, and that a matrix kernel may multiply without decoding to memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeAlias

import numpy as np

from ferrule.graph import Array, Builder, Constant, DType, Node, Value
from ferrule.lowering.support import N_BITS, has_coded_weight
from ferrule.passes import Rewrites

coded_weights = Rewrites("coded weights")

# Codes as uint8 [columns, blocks, block * bits / 8], lowest bits first; scales and zeros as float32 [columns, blocks].
Parts: TypeAlias = tuple[Array, Array, Array]
_USUAL_BLOCK = 128  # For a weight that has one scale for each column, or one for all.


class CodedMatrix(Constant):
    """A float32 [depth, columns] matrix of `(code - zero) * scale`, in blocks along the depth.

    It reads like any constant, so a kernel that does not know it still gets the right numbers.
    """

    __slots__ = ("allows_int8", "bits", "block", "parts", "zero")

    def __init__(
        self,
        shape: tuple[int, int],
        bits: int,
        block: int,
        zero: float | None,
        parts: Callable[[], Parts],
        key: Hashable,
    ) -> None:
        def decode() -> Array:
            codes, scales, zeros = parts()
            weights = (_unpack(codes, bits) - zeros[..., None]) * scales[..., None]
            return weights.reshape(shape[1], -1)[:, : shape[0]].T

        super().__init__(DType.FLOAT, shape, decode, key)
        self.bits = bits  # 4 or 8.
        self.block = block  # A multiple of 8.
        self.parts = parts
        self.zero = zero  # The one zero point, if they are all the same.
        self.allows_int8 = False  # Whether the model lets the other factor be rounded to int8, block by block.


def _unpack(packed: Array, bits: int) -> Array:
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _nibbles(codes: Array) -> Array:
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def _key(node: Node, *values: Value | None) -> Hashable:
    return node.op, *(x and x.constant and x.constant.key for x in values), *sorted(node.attributes.items())


@coded_weights(N_BITS)
def multiply_by_codes(g: Builder, node: Node) -> Value | None:
    if not has_coded_weight(node):
        return None
    a, codes, scales = node.operands[:3]
    zeros = node.input(3)
    bias = node.input(5)
    depth, columns, bits, block = (node.attributes[name] for name in ("K", "N", "bits", "block_size"))
    blocks = -(-depth // block)

    def parts() -> Parts:
        packed = codes.read({}).reshape(columns, blocks, -1)
        points = np.full((columns, blocks), 2 ** (bits - 1)) if zeros is None else zeros.read({}).reshape(columns, -1)
        points = _unpack(points, bits)[:, :blocks] if points.dtype == np.uint8 else points
        factors = scales.read({}).reshape(columns, blocks)
        return _nibbles(_unpack(packed, 2)) if bits == 2 else packed, factors, points.astype(np.float32)

    zero = 2 ** (bits - 1) if zeros is None else None
    matrix = CodedMatrix((depth, columns), max(bits, 4), block, zero, parts, _key(node, codes, scales, zeros))
    matrix.allows_int8 = node.attributes["accuracy_level"] == 4
    y = a @ Value.of(matrix)
    return y if bias is None else y + bias


@coded_weights("DequantizeLinear")
def keep_codes(g: Builder, node: Node) -> Value | None:
    if not has_coded_weight(node):
        return None
    codes, scales = node.operands[:2]
    zeros = node.input(2)
    depth, columns = map(g.check.concrete, codes.shape)
    bits = 4 if codes.dtype in (DType.INT4, DType.UINT4) else 8
    block = (scales.size != 1 and node.attributes["block_size"]) or min(_USUAL_BLOCK, -(-depth // 8) * 8)
    blocks = -(-depth // block)
    shift = 0 if codes.dtype.is_unsigned else 2 ** (bits - 1)

    def by_block(x: Array) -> Array:
        return np.broadcast_to(x.astype(np.float32), (blocks, columns)).T

    def parts() -> Parts:
        whole: Array = np.zeros((columns, blocks * block), np.uint8)
        whole[:, :depth] = (codes.read({}).astype(np.int16) + shift).T
        whole = whole.reshape(columns, blocks, block)
        points = by_block(np.zeros(()) if zeros is None else zeros.read({})) + np.float32(shift)
        return _nibbles(whole) if bits == 4 else whole, by_block(scales.read({})), points

    zero = shift if zeros is None else None if zeros.scalar() is None else shift + zeros.scalar()
    return Value.of(CodedMatrix((depth, columns), bits, block, zero, parts, _key(node, *node.inputs)))
