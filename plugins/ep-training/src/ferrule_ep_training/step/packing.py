"""Frozen weights in fewer bits. A packed tensor is rows of 32-bit words, which pass for float32 in every store.

A row stays a row, so looking some up, or cutting the matrix, unpacks only those. Within a row, a block is 32 evenly
spaced columns with one bfloat16 scale. Unpacking thus runs along the row, with no shuffle and no table.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from ferrule.graph import Array, Builder, DType, Graph, TensorType, Value, dims
from ferrule.ops import along, cast, reshape, section
from ferrule.runtime import Function, Runtime

BITS = {"float32": 32, "bfloat16": 16, "8bit": 8, "4bit": 4}
_WORD = 32
_BLOCK = 32
_HIGH_HALF = 0xFFFF0000
# Weights crowd around zero, so 4-bit levels lie on a cubic: close to NF4's quantiles, but computed and not looked up.
_SLOPE = {8: 1.0, 4: 0.65}
_TRIED_SCALES = {8: (1.0,), 4: (0.88, 0.94, 1.0, 1.06, 1.14)}  # Times a block's largest magnitude.
_NEWTON_STEPS = 2
_ELEMENTS_AT_ONCE = 1 << 16  # So that the search for scales stays in the cache.


@dataclass(frozen=True)
class Packing:
    bits: int
    shape: tuple[int, ...]  # Of the weight.

    @property
    def _columns(self) -> int:
        """With padding."""
        multiple = 2 if self.bits == 16 else 2 * _BLOCK
        return -(-math.prod(self.shape[1:]) // multiple) * multiple

    @property
    def _code_words(self) -> int:
        return self._columns * self.bits // _WORD

    @property
    def packed_shape(self) -> tuple[int, int]:
        return self.shape[0], self._code_words + (0 if self.bits == 16 else self._columns // _BLOCK // 2)

    def pack(self, weight: Array) -> Array:
        """Any number of rows."""
        weight = weight.reshape(len(weight), -1)
        words = np.empty((len(weight), self.packed_shape[1]), np.uint32)
        step = max(_ELEMENTS_AT_ONCE // self._columns, 1)
        for start in range(0, len(weight), step):
            rows = np.zeros((len(weight[start : start + step]), self._columns), np.float32)
            rows[:, : weight.shape[1]] = weight[start : start + step]
            words[start : start + step] = _halves(rows) if self.bits == 16 else self._quantized(rows)
        return words.view(np.float32)

    def _quantized(self, rows: Array) -> Array:
        codes, scales = _quantizer(self.bits)([rows.reshape(len(rows), _BLOCK, -1)])
        return np.concatenate([codes.reshape(len(rows), -1), _halves(scales[:, 0])], 1)

    def unpack(self, g: Builder, words: Value) -> Value:
        """`words` are rows of the packed tensor, under any leading axes."""
        leading = words.shape[:-1]
        words = reshape(g, words, [dims.product(leading), words.shape[-1]])
        count = words.shape[0]
        if self.bits == 16:
            weight = _widened(g, words)
        else:
            blocks = self._columns // _BLOCK
            scales = _widened(g, section(g, words, 1, self._code_words, words.shape[1]))
            shape = [count, self.bits, 1, blocks]
            packed = g.BitCast(reshape(g, section(g, words, 1, 0, self._code_words), shape), to=DType.UINT32)
            shifts = along(g, g.constant(np.arange(0, _WORD, self.bits, dtype=np.uint32)), 2, 4)
            codes = g.BitwiseAnd(g.BitShift(packed, shifts, direction="RIGHT"), 2**self.bits - 1)
            steps = cast(g, g.BitCast(codes, to=DType.INT32), DType.FLOAT) * 2.0 ** (1 - self.bits) - 1
            weight = _level(steps, self.bits) * reshape(g, scales, [count, 1, 1, blocks])
        weight = section(g, reshape(g, weight, [count, self._columns]), 1, 0, math.prod(self.shape[1:]))
        return reshape(g, weight, [*leading, *self.shape[1:]])


def to_bfloat16(x: Array) -> Array:
    """As the high half of a uint32, rounded to the nearest, and ties to even. A NaN stays one."""
    bits = np.ascontiguousarray(x).view(np.uint32)
    rounded = bits + (0x7FFF + (bits >> 16 & 1))
    rounded[np.isnan(x)] = _HIGH_HALF
    return rounded & _HIGH_HALF


def _halves(rows: Array) -> Array:
    """The first half of a row goes into the low halves of its words."""
    low, high = np.split(to_bfloat16(rows), 2, 1)
    return low >> 16 | high


def _widened(g: Builder, words: Value) -> Value:
    count, width = words.shape
    bits = g.BitCast(reshape(g, words, [count, 1, width]), to=DType.UINT32)
    shifted = g.BitShift(bits, g.constant(np.array([[16], [0]], np.uint32)), direction="LEFT")
    return reshape(g, g.BitCast(g.BitwiseAnd(shifted, _HIGH_HALF), to=DType.FLOAT), [count, 2 * width])


def _level(step: Value, bits: int) -> Value:
    """Steps are evenly spaced from -1 to just below 1."""
    slope = _SLOPE[bits]
    return step if slope == 1 else step * (step * step * (1 - slope) + slope)


def _nearest_step(g: Builder, x: Value, scale: Value, bits: int) -> Value:
    slope = _SLOPE[bits]
    half = 2 ** (bits - 1)
    wanted = step = x * g.Where(g.Less(g.Abs(scale), 1e-30), 0, 1 / scale)
    for _ in range(0 if slope == 1 else _NEWTON_STEPS):
        step = step - (_level(step, bits) - wanted) / (step * step * (3 - 3 * slope) + slope)
    return g.Min(g.Max(g.Round(step * half), -half), half - 1) * (1 / half)


@functools.cache
def _quantizer(bits: int) -> Function:
    """Takes [rows, block, blocks]. Gives the words of codes, and the scales that have the least squared error."""
    x = Value("weight", TensorType(DType.FLOAT, [dims.symbol("rows"), _BLOCK, dims.symbol("blocks")]))
    graph = Graph("quantize", [x])
    with Builder(graph) as g:
        high = g.ReduceMax(x, [1])
        low = g.ReduceMin(x, [1])
        scale = peak = -g.Where(g.Less(-low, high), high, low)  # It gets the step -1, which has no mirror image.
        best = peak * 0
        for factor in _TRIED_SCALES[bits]:
            level = _level(_nearest_step(g, x, peak * factor, bits), bits)
            overlap = g.ReduceSum(level * x, [1])
            fitted = overlap / g.Max(g.ReduceSum(level * level, [1]), 1e-30)
            scale = g.Where(g.Less(best, overlap * fitted), fitted, scale)
            best = g.Max(best, overlap * fitted)
        scale = g.BitCast(g.BitwiseAnd(g.BitCast(scale, to=DType.UINT32) + 0x8000, _HIGH_HALF), to=DType.FLOAT)
        codes = cast(g, (_nearest_step(g, x, scale, bits) + 1) * 2 ** (bits - 1), DType.INT32)
        codes = reshape(g, g.BitCast(codes, to=DType.UINT32), [x.shape[0], bits, _WORD // bits, x.shape[2]])
        fields = (g.BitShift(section(g, codes, 2, n, n + 1), n * bits, direction="LEFT") for n in range(_WORD // bits))
        graph.set_outputs([functools.reduce(g.BitwiseOr, fields), scale])
    graph.nodes = g.nodes
    return Runtime(threads=1).compile(graph)
