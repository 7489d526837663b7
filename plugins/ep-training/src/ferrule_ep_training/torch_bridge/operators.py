"""ATen's operators in ONNX's. A rule raises `NotImplementedError` for a form that it does not take."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.graph import Builder, Checker, Dim, DType, Shape, TensorType, Value, decomposition, dims, type_rule
from ferrule.ops.common import INFINITY, along, cast, expand, full, move_axis, positions, reshape, transpose
from ferrule.ops.shape import repeat
from ferrule_ep_training.gradients import gradient
from ferrule_ep_training.step.dropout import mix

DETACH = "ferrule.Detach"
DTYPES = {
    torch.float32: DType.FLOAT, torch.float64: DType.DOUBLE, torch.bool: DType.BOOL, torch.uint8: DType.UINT8,
    torch.int8: DType.INT8, torch.int16: DType.INT16, torch.int32: DType.INT32, torch.int64: DType.INT64,
}  # fmt: skip

RULES: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Call:
    g: Builder
    dtype: DType  # Of the first result, as PyTorch has it.
    shape: Shape
    wanted: Collection[Any]  # The results that something reads.
    new_key: Callable[[], Value]  # Random bits that change with every call.

    def tensor(self, x: Any, dtype: DType | None = None) -> Value:
        dtype = dtype or self.dtype
        return cast(self.g, x, dtype) if isinstance(x, Value) else self.g.constant(x, dtype)


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys((getattr(torch.ops.aten, name) for name in names), function))
        return function

    return register


@type_rule(DETACH)
def detach_type(check: Checker, x: Value) -> TensorType:
    return x.tensor


decomposition(DETACH)(lambda g, x: x)
gradient(DETACH)(lambda g, cotangent, y, x: None)


@rule("detach")
def detach(c: Call, x: Value) -> Value:
    return c.g.emit(DETACH, x)[0]


@rule("clone", "alias", "lift_fresh_copy", "_to_copy")
def same(c: Call, x: Value, **_: Any) -> Value:
    return x


@rule("copy")
def copy(c: Call, target: Value, source: Value, non_blocking: bool = False) -> Value:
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
    def apply(c: Call, *operands: Any) -> Value:
        return c.g.emit(op if c.dtype is DType.BOOL else f"Bitwise{op}", *map(c.tensor, operands))[0]


for _op in ("And", "Or", "Xor", "Not"):
    _bitwise(_op)


def _comparison(name: str, op: str) -> None:
    @rule(name)
    def compare(c: Call, a: Value, b: Any) -> Value:
        # PyTorch's promotion: a number or a 0-d tensor counts only for its kind.
        names = {ours: theirs for theirs, ours in DTYPES.items()}
        examples = [
            torch.empty((1,) * min(x.rank, 1), dtype=names[x.dtype], device="meta") if isinstance(x, Value) else x
            for x in (a, 0 if isinstance(b, dims.Expr) else b)
        ]
        common = DTYPES[torch.result_type(*examples)]
        result = c.g.emit(op, c.tensor(a, common), c.tensor(b, common))[0]
        return c.g.Not(result) if name == "ne" else result


for _name, _op in (("eq", "Equal"), ("ne", "Equal"), ("lt", "Less"), ("le", "LessOrEqual"), ("gt", "Greater")):
    _comparison(_name, _op)
_comparison("ge", "GreaterOrEqual")


@rule("add")
def add(c: Call, a: Any, b: Any, alpha: float = 1) -> Value:
    return c.tensor(a) + (c.tensor(b) if alpha == 1 else c.tensor(b) * alpha)


@rule("sub")
def subtract(c: Call, a: Any, b: Any, alpha: float = 1) -> Value:
    return c.tensor(a) - (c.tensor(b) if alpha == 1 else c.tensor(b) * alpha)


@rule("mul")
def multiply(c: Call, a: Any, b: Any) -> Value:
    return c.g.And(c.tensor(a), c.tensor(b)) if c.dtype is DType.BOOL else c.tensor(a) * c.tensor(b)


@rule("div")
def divide(c: Call, a: Any, b: Any) -> Value:
    return c.tensor(a) / c.tensor(b)


@rule("pow")
def power(c: Call, a: Any, b: Any) -> Value:
    return c.g.Pow(c.tensor(a), c.tensor(b))


@rule("rsqrt")
def inverse_root(c: Call, x: Value) -> Value:
    return 1 / c.g.Sqrt(c.tensor(x))


@rule("isnan")
def is_nan(c: Call, x: Value) -> Value:
    return c.g.Not(c.g.Equal(x, x))


@rule("where")
def where(c: Call, condition: Value, a: Any, b: Any) -> Value:
    return c.g.Where(condition, c.tensor(a), c.tensor(b))


@rule("clamp", "hardtanh")
def clamp(c: Call, x: Value, low: Any = None, high: Any = None) -> Value:
    if low is None and high is None:  # hardtanh's defaults.
        low, high = -1, 1
    return c.g.Clip(c.tensor(x), *(None if bound is None else c.tensor(bound) for bound in (low, high)))


@rule("gelu")
def gelu(c: Call, x: Value, approximate: str = "none") -> Value:
    return c.g.Gelu(x, approximate=approximate)


@rule("leaky_relu")
def leaky_relu(c: Call, x: Value, negative_slope: float = 0.01) -> Value:
    return c.g.Where(c.g.Less(0, x), x, x * negative_slope)


@rule("native_dropout")
def dropout(c: Call, x: Value, share: float, is_training: bool | None) -> list[Value]:
    g = c.g
    if is_training is False or share == 0:
        return [x]
    place = g.BitCast(c.new_key(), to=DType.UINT32)
    for axis, stride in enumerate(dims.strides(c.shape)):
        offsets = positions(g, c.shape[axis], axis, x.rank) * stride
        place = place + cast(g, offsets, DType.UINT32) * 0x9E3779B1
    keep = g.Less(min(int(share * 2**32), 2**32 - 1), mix(g, place))
    return [g.Where(keep, x * (1 / (1 - share) if share < 1 else 0), 0), keep]


@rule("view", "_unsafe_view", "squeeze", "unsqueeze")
def view(c: Call, x: Value, *arguments: Any) -> Value:
    if any(isinstance(argument, torch.dtype) for argument in arguments):
        raise NotImplementedError("it reads a tensor's bits as another type")
    return reshape(c.g, x, c.shape)


@rule("expand")
def broadcast(c: Call, x: Value, *_: Any, **__: Any) -> Value:
    return expand(c.g, x, c.shape)


@rule("permute")
def permute(c: Call, x: Value, axes: Sequence[int]) -> Value:
    return transpose(c.g, x, *(axis % x.rank for axis in axes))


@rule("slice")
def slice_(c: Call, x: Value, axis: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1) -> Value:
    return c.g.Slice(x, [0 if start is None else start], [2**63 - 1 if end is None else end], [axis], [step])


@rule("select")
def select(c: Call, x: Value, axis: int, index: Dim) -> Value:
    first = index if dims.is_nonnegative(index) else x.shape[axis] + index
    return reshape(c.g, c.g.Slice(x, [first], [first + 1], [axis]), c.shape)


@rule("split_with_sizes")
def split(c: Call, x: Value, sizes: Sequence[Dim], axis: int = 0) -> list[Value]:
    return c.g.emit("Split", x, list(sizes), axis=axis, outputs=len(sizes))


@rule("cat")
def concatenate(c: Call, parts: Sequence[Value], axis: int = 0) -> Value:
    return c.g.Concat(*(c.tensor(x) for x in parts if x.rank == len(c.shape)), axis=axis)


@rule("slice_scatter")
def replace_slice(
    c: Call, x: Value, new: Value, axis: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Value:
    places = c.g.Slice(positions(c.g, x.shape[axis]), [0 if start is None else start], [2**63 - 1 if end is None else end], [0], [step])  # fmt: skip
    return c.g.ScatterElements(x, expand(c.g, along(c.g, places, axis, x.rank), new.shape), c.tensor(new), axis=axis)


@rule("constant_pad_nd")
def pad(c: Call, x: Value, amounts: Sequence[Dim], fill: float = 0) -> Value:
    axes = [-1 - n for n in range(len(amounts) // 2)]
    return c.g.Pad(x, [*amounts[::2], *amounts[1::2]], c.tensor(fill), axes)


@rule("repeat")
def tile(c: Call, x: Value, counts: Sequence[Dim]) -> Value:
    return c.g.Tile(reshape(c.g, x, (1,) * (len(counts) - x.rank) + x.shape), list(counts))


@rule("full", "full_like")
def filled(c: Call, _: Any, fill: Any, **__: Any) -> Value:
    return expand(c.g, c.tensor(fill), c.shape)


@rule("scalar_tensor")
def scalar(c: Call, number: Any, **_: Any) -> Value:
    return c.tensor(number)


@rule("empty", "empty_like", "empty_permuted")
def empty(c: Call, *_: Any, **__: Any) -> Value:
    return full(c.g, c.shape, 0, c.dtype)


@rule("arange")
def count(c: Call, *bounds: Any, **_: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return c.tensor(positions(c.g, c.shape[0])) * c.tensor(step) + c.tensor(start)


def _not_negative(g: Builder, indices: Value) -> Value:
    """ONNX counts a negative index from the end, where these operators of PyTorch refuse it."""
    indices = cast(g, indices, DType.INT64)
    return g.Where(g.Less(indices, 0), -(2**63), indices)


@rule("embedding")
def embedding(
    c: Call, table: Value, indices: Value, padding: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Value:
    if scale_grad_by_freq or sparse:
        raise NotImplementedError("its gradient is sparse, or scaled by frequency")
    rows = c.g.Gather(table, _not_negative(c.g, indices))
    if padding < 0:
        return rows
    return c.g.Where(reshape(c.g, c.g.Equal(indices, padding), (*indices.shape, 1)), detach(c, rows), rows)


@rule("index_select")
def index_select(c: Call, x: Value, axis: int, indices: Value) -> Value:
    return reshape(c.g, c.g.Gather(x, _not_negative(c.g, indices), axis=axis), c.shape)


@rule("gather")
def gather(c: Call, x: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    return c.g.GatherElements(x, _not_negative(c.g, indices), axis=axis)


@rule("index")
def index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    g, given = c.g, {axis: found for axis, found in enumerate(indices) if found is not None}
    if any(found.dtype in (DType.BOOL, DType.UINT8) for found in given.values()):
        raise NotImplementedError("the shape of its result depends on a mask")
    if len(given) == 1:
        return g.Gather(x, given[min(given)], axis=min(given))
    shape = g.check.broadcast(*(found.shape for found in given.values()))
    parts = [reshape(g, expand(g, cast(g, found, DType.INT64), shape), (*shape, 1)) for found in given.values()]
    y = g.GatherND(transpose(g, x, *given, *(a for a in range(x.rank) if a not in given)), g.Concat(*parts, axis=-1))
    # Neighbouring indexed axes stay where they were; others go to the front.
    for axis in range(min(given) if max(given) - min(given) < len(given) else 0):
        y = move_axis(g, y, len(shape) + axis, axis)
    return y


def _reduction(name: str, op: str) -> None:
    @rule(name)
    def reduce(c: Call, x: Value, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
        axes = [] if axes is None or x.rank == 0 else [axes] if isinstance(axes, int) else list(axes)
        return c.g.emit(op, c.tensor(x), axes, keepdims=int(keepdim))[0]


for _name, _op in (("sum", "Sum"), ("mean", "Mean"), ("amax", "Max"), ("amin", "Min"), ("any", "Max")):
    _reduction(_name, f"Reduce{_op}")


@rule("argmax")
def arg_max(c: Call, x: Value, axis: int | None = None, keepdim: bool = False) -> Value:
    return reshape(c.g, c.g.ArgMax(reshape(c.g, x, [x.size]) if axis is None else x, axis=axis or 0), c.shape)


@rule("cumsum")
def running_sum(c: Call, x: Value, axis: int, dtype: Any = None) -> Value:
    return c.g.CumSum(c.tensor(x), axis)


@rule("_softmax")
def softmax(c: Call, x: Value, axis: int, half_to_float: bool) -> Value:
    return c.g.Softmax(x, axis=axis)


@rule("_safe_softmax")
def safe_softmax(c: Call, x: Value, axis: int, dtype: Any = None) -> Value:
    """A row that is masked whole gives zeros, and so does its gradient."""
    g, x = c.g, c.tensor(x)
    is_empty = g.Equal(g.ReduceMax(x, [axis]), -INFINITY)
    return g.Where(is_empty, 0, g.Softmax(g.Where(is_empty, 0, x), axis=axis))


@rule("_log_softmax")
def log_softmax(c: Call, x: Value, axis: int, half_to_float: bool) -> Value:
    return c.g.LogSoftmax(x, axis=axis)


@rule("native_layer_norm")
def layer_norm(c: Call, x: Value, shape: Shape, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    scale = full(c.g, shape, 1, x.dtype) if scale is None else scale
    return c.g.LayerNormalization(x, scale, bias, axis=-len(shape), epsilon=epsilon, stash_type=x.dtype)


def _moments(c: Call, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the biased variance and how many elements each covers."""
    mean = c.g.ReduceMean(x, list(axes))
    count = dims.product(x.shape[axis] for axis in axes or range(x.rank))
    return mean, c.g.ReduceMean((x - mean) * (x - mean), list(axes)), c.tensor(count)


@rule("var", "var_mean")
def variance(
    c: Call, x: Value, axes: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    mean, biased, count = _moments(c, x, axes or ())
    unbiased = biased * count / c.g.Max(count - (1 if correction is None else correction), 0)
    return [reshape(c.g, y, c.shape) for y in (unbiased, mean)]


def _scale_and_shift(c: Call, x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = x if scale is None else x * along(c.g, scale, 1, x.rank)
    return x if bias is None else x + along(c.g, bias, 1, x.rank)


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    c: Call, x: Value, scale: Value | None, bias: Value | None, mean: Value, variance: Value, _: float, epsilon: float
) -> Value:
    mean, variance = (along(c.g, vector, 1, x.rank) for vector in (mean, variance))
    return _scale_and_shift(c, (x - mean) * (1 / c.g.Sqrt(variance + epsilon)), scale, bias)


@rule("_native_batch_norm_legit_functional")
def batch_norm(
    c: Call, x: Value, scale: Value | None, bias: Value | None, running_mean: Value, running_variance: Value,
    is_training: bool, momentum: float, epsilon: float,
) -> list[Value]:  # fmt: skip
    if not is_training:
        raise NotImplementedError("it is not in training mode")
    *moments, count = _moments(c, x, [0, *range(2, x.rank)])
    mean, variance = (reshape(c.g, moment, running_mean.shape) for moment in moments)
    y = frozen_batch_norm(c, x, scale, bias, mean, variance, momentum, epsilon)
    pairs = (running_mean, mean), (running_variance, variance * count / (count - 1))
    updated = [old * (1 - momentum) + detach(c, new) * momentum for old, new in pairs]
    return [y, mean, 1 / c.g.Sqrt(variance + epsilon), *updated]


@rule("native_group_norm")
def group_norm(
    c: Call, x: Value, scale: Value | None, bias: Value | None, batch: Dim, channels: Dim, area: Dim, groups: int,
    epsilon: float,
) -> Value:  # fmt: skip
    rows = reshape(c.g, x, (batch, groups, dims.floordiv(channels, groups) * area))
    mean, variance, _ = _moments(c, rows, [2])
    return _scale_and_shift(c, reshape(c.g, (rows - mean) / c.g.Sqrt(variance + epsilon), c.shape), scale, bias)


@rule("addmm")
def affine(c: Call, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    c: Call, q: Value, k: Value, v: Value, dropout_p: float = 0.0, is_causal: bool = False, *,
    attn_mask: Value | None = None, scale: float | None = None,
) -> Value:  # fmt: skip
    g = c.g
    k, v = (repeat(g, x, 1, dims.floordiv(q.shape[1], x.shape[1])) for x in (k, v))
    scores = (q @ transpose(g, k, 0, 1, 3, 2)) * (1 / g.Sqrt(c.tensor(q.shape[3])) if scale is None else scale)
    if is_causal:
        scores = g.Where(g.LessOrEqual(positions(g, k.shape[2]), positions(g, q.shape[2], 0, 2)), scores, -math.inf)
    return (g.Softmax(scores) if attn_mask is None else safe_softmax(c, scores + attn_mask, -1)) @ v


def _per_axis(numbers: Sequence[int] | int, count: int) -> list[int]:
    return [numbers] * count if isinstance(numbers, int) else list(numbers) * (count // len(numbers))


@rule("convolution")
def convolution(
    c: Call, x: Value, weight: Value, bias: Value | None, strides: Sequence[int], pads: Sequence[int],
    dilations: Sequence[int], is_transposed: bool, output_padding: Sequence[int], groups: int,
) -> Value:  # fmt: skip
    count = x.rank - 2
    options = {"strides": _per_axis(strides, count), "pads": _per_axis(pads, count) * 2, "group": groups}
    options |= {"dilations": _per_axis(dilations, count)}
    if is_transposed:
        return c.g.ConvTranspose(x, weight, bias, output_padding=_per_axis(output_padding, count), **options)
    return c.g.Conv(x, weight, bias, **options)


def _window(kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int] | int) -> dict[str, Any]:
    sizes = {"kernel_shape": _per_axis(kernel, 2), "strides": _per_axis(strides or kernel, 2)}
    return sizes | {"pads": _per_axis(pads, 2) * 2}


@rule("max_pool2d_with_indices")
def max_pool(
    c: Call, x: Value, kernel: Sequence[int], strides: Sequence[int] = (), pads: Any = 0, dilations: Any = 1,
    ceil_mode: bool = False,
) -> Value:  # fmt: skip
    return c.g.MaxPool(x, dilations=_per_axis(dilations, 2), ceil_mode=int(ceil_mode), **_window(kernel, strides, pads))


@rule("avg_pool2d")
def average_pool(
    c: Call, x: Value, kernel: Sequence[int], strides: Sequence[int] = (), pads: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:  # fmt: skip
    flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
    return c.g.AveragePool(x, **flags, **_window(kernel, strides, pads))
