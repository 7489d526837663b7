"""Lays a product's constant factor out so that neighbouring work-items read neighbouring words."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ferrule.graph import Array, Constant, DType, dims
from ferrule.lowering import CodedMatrix, Matrix, Product, Step, View
from ferrule_simt.kernels.products import CodedProduct


def arrange_weight(step: Step, p: Product) -> Product:
    """The kernel that reads the new layout. The step's operands change to match."""
    assert step.right is not None
    weight = step.right.as_constant()
    source = step.right.buffer.constant
    if weight is None:
        return p
    if isinstance(source, CodedMatrix) and weight.shape == source.shape and step.right.is_dense():
        return _keep_codes(step, p, source)
    if 1 in p.right.strides and not p.taps:
        return p
    dense = View.of(weight)
    step.operands[p.right.slot] = dense.buffer, 0
    leading = [dims.of_atom(counter) for counter, _ in (*p.batch, *p.taps)]
    return replace(p, right=Matrix(p.right.slot, dense.address((*leading, 0, 0)), dense.strides[-2:]))


def _keep_codes(step: Step, p: Product, matrix: CodedMatrix) -> CodedProduct:
    depth, columns = matrix.shape
    blocks = -(-depth // matrix.block)

    def table(part: int, dtype: DType, rows: int) -> View:
        def read() -> Array:
            return np.ascontiguousarray(matrix.parts()[part]).reshape(columns, -1).view(dtype.numpy).T

        return View.of(Constant(dtype, (rows, columns), read, (matrix.key, "by column", part)))

    step.operands[p.right.slot] = table(0, DType.UINT32, blocks * matrix.block * matrix.bits // 32).buffer, 0
    scales = len(step.operands)
    step.operands += [(table(part, DType.FLOAT, blocks).buffer, 0) for part in (1, 2)[: 1 + (matrix.zero is None)]]
    zeros = scales + 1 if matrix.zero is None else None
    return CodedProduct(
        **vars(p), bits=matrix.bits, block=matrix.block, scales=scales, zeros=zeros, zero=matrix.zero or 0
    )
