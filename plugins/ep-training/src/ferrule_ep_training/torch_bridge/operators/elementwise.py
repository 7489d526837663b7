"""Arithmetic, comparisons, activations and dropout."""

from __future__ import annotations

from typing import Any

import torch

from ferrule.graph import DType, Value, dims
from ferrule.ops import cast, expand, positions
from ferrule_ep_training.step.dropout import mix
from ferrule_ep_training.torch_bridge.operators.rules import DTYPES, AtenCall, rule

_GOLDEN = 0x9E3779B1  # A prime near 2**32 over the golden ratio, which spreads neighbouring offsets.


@rule("clone", "alias", "lift_fresh_copy", "_to_copy")
def same(c: AtenCall, x: Value, **_: Any) -> Value:
    return x


@rule("copy")
def copy(c: AtenCall, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return expand(c.g, source, c.shape)


def _direct(op: str, name: str) -> None:
    rule(name)(lambda c, *operands: c.g.emit(op, *map(c.tensor, operands))[0])


for _op in "Neg Abs Sqrt Exp Expm1 Log Log1p Sin Cos Tanh Erf Sigmoid Relu Reciprocal Floor Ceil Sign".split():  # noqa: SIM905
    _direct(_op, _op.lower())
for _op, _name in (("Max", "maximum"), ("Min", "minimum"), ("Swish", "silu"), ("MatMul", "mm"), ("MatMul", "bmm")):
    _direct(_op, _name)
for _op in ("And", "Or", "Xor", "Not"):
    _direct(_op, f"logical_{_op.lower()}")


def _bitwise(op: str) -> None:
    @rule(f"bitwise_{op.lower()}")
    def apply(c: AtenCall, *operands: Any) -> Value:
        return c.g.emit(op if c.dtype is DType.BOOL else f"Bitwise{op}", *map(c.tensor, operands))[0]


for _op in ("And", "Or", "Xor", "Not"):
    _bitwise(_op)


def _comparison(name: str, op: str) -> None:
    @rule(name)
    def compare(c: AtenCall, a: Value, b: Any) -> Value:
        # PyTorch's promotion: a number or a 0-d tensor counts only for its kind.
        names = {ours: theirs for theirs, ours in DTYPES.items()}
        examples = [
            torch.empty((1,) if x.rank else (), dtype=names[x.dtype], device="meta") if isinstance(x, Value) else x
            for x in (a, 0 if isinstance(b, dims.Expr) else b)
        ]
        common = DTYPES[torch.result_type(*examples)]
        result = c.g.emit(op, c.tensor(a, common), c.tensor(b, common))[0]
        return c.g.Not(result) if name == "ne" else result


for _name, _op in (("eq", "Equal"), ("ne", "Equal"), ("lt", "Less"), ("le", "LessOrEqual"), ("gt", "Greater")):
    _comparison(_name, _op)
_comparison("ge", "GreaterOrEqual")


@rule("add")
def add(c: AtenCall, a: Any, b: Any, alpha: float = 1) -> Value:
    return c.tensor(a) + (c.tensor(b) if alpha == 1 else c.tensor(b) * alpha)


@rule("sub")
def subtract(c: AtenCall, a: Any, b: Any, alpha: float = 1) -> Value:
    return c.tensor(a) - (c.tensor(b) if alpha == 1 else c.tensor(b) * alpha)


@rule("mul")
def multiply(c: AtenCall, a: Any, b: Any) -> Value:
    return c.g.And(c.tensor(a), c.tensor(b)) if c.dtype is DType.BOOL else c.tensor(a) * c.tensor(b)


@rule("div")
def divide(c: AtenCall, a: Any, b: Any) -> Value:
    return c.tensor(a) / c.tensor(b)


@rule("pow")
def power(c: AtenCall, a: Any, b: Any) -> Value:
    return c.g.Pow(c.tensor(a), c.tensor(b))


@rule("rsqrt")
def inverse_root(c: AtenCall, x: Value) -> Value:
    return 1 / c.g.Sqrt(c.tensor(x))


@rule("isnan")
def is_nan(c: AtenCall, x: Value) -> Value:
    return c.g.Not(c.g.Equal(x, x))


@rule("where")
def where(c: AtenCall, condition: Value, a: Any, b: Any) -> Value:
    return c.g.Where(condition, c.tensor(a), c.tensor(b))


@rule("clamp", "hardtanh")
def clamp(c: AtenCall, x: Value, low: Any = None, high: Any = None) -> Value:
    if low is None and high is None:  # hardtanh's defaults.
        low = -1
        high = 1
    return c.g.Clip(c.tensor(x), *(None if bound is None else c.tensor(bound) for bound in (low, high)))


@rule("gelu")
def gelu(c: AtenCall, x: Value, approximate: str = "none") -> Value:
    return c.g.Gelu(x, approximate=approximate)


@rule("leaky_relu")
def leaky_relu(c: AtenCall, x: Value, negative_slope: float = 0.01) -> Value:
    return c.g.Where(c.g.Less(0, x), x, x * negative_slope)


@rule("native_dropout")
def dropout(c: AtenCall, x: Value, share: float, is_training: bool | None) -> list[Value]:
    g = c.g
    if is_training is False or share == 0:
        return [x]
    place = g.BitCast(c.new_key(), to=DType.UINT32)
    for axis, stride in enumerate(dims.strides(c.shape)):
        offsets = positions(g, c.shape[axis], axis, x.rank) * stride
        place = place + cast(g, offsets, DType.UINT32) * _GOLDEN
    keep = g.Less(min(int(share * 2**32), 2**32 - 1), mix(g, place))
    return [g.Where(keep, x * (1 / (1 - share) if share < 1 else 0), 0), keep]
