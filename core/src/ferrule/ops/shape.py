"""Operators that make tensors, or move their elements by rules that sizes alone decide."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ferrule.graph import Array, Builder, Checker, Constant, Dim, DType, Shape, TensorType, Value, dims, eq, le, ne
from ferrule.graph.rules import composite, decomposition, type_rule, value_rule
from ferrule.ops.common import (
    NUMBERS,
    Floats,
    Ints,
    Strings,
    cast,
    expand,
    positions,
    reshape,
    section,
    transpose,
    with_size,
)

OPTIMIZATION_BARRIER = "ferrule.OptimizationBarrier"

# Exporters write a number at least this large for "to the end".
_FAR = 10**9
_MOST_PARTS = 2**20  # A Split lists the length of each.


@composite("Identity", inline=True)
def identity(g: Builder, x: Value) -> Value:
    return x


@type_rule(OPTIMIZATION_BARRIER)
def barrier_type(check: Checker, x: Value) -> TensorType:
    """`x` under a name that no rewrite sees through, so what is computed from it is not merged with its twin."""
    return TensorType(x.dtype, x.shape)


@decomposition(OPTIMIZATION_BARRIER)
def barrier(g: Builder, x: Value) -> Value:
    """For a provider that does not know it. Only the memory that it was to save is lost."""
    return x


@composite("Constant", inline=True)
def constant(
    g: Builder,
    *,
    value: Constant | None = None,
    sparse_value: Constant | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Strings | None = None,
) -> Value:
    forms: list[tuple[object, DType | None]] = [(value, None), (sparse_value, None)]
    forms += [(value_float, DType.FLOAT), (value_floats, DType.FLOAT)]
    forms += [(value_int, DType.INT64), (value_ints, DType.INT64)]
    forms += [(value_string, DType.STRING), (value_strings, DType.STRING)]
    given = [form for form in forms if form[0] is not None]
    if len(given) != 1:
        g.check.fail(f"it must have exactly one value attribute, but has {len(given)}")
    return g.constant(*given[0])


@composite("Shape", inline=True)
def shape_of(g: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.constant([g.graph.constraints.resolve(dim) for dim in x.shape[start:end]], DType.INT64)


@composite("Size", inline=True)
def size_of(g: Builder, x: Value) -> Value:
    return g.constant(g.graph.constraints.resolve(x.size), DType.INT64)


def sizes(check: Checker, shape: Value) -> Shape:
    """The elements of a tensor that is used as a shape."""
    result = check.dims(shape)
    for dim in result:
        check.require(le(0, dim), "the shape {} has a negative size", result)
    return result


@type_rule("ConstantOfShape")
def constant_of_shape_type(check: Checker, shape: Value, *, value: Constant | None = None) -> TensorType:
    if value is not None and value.size != 1:
        check.fail(f"its value has {value.size} elements, but must have one")
    return TensorType(DType.FLOAT if value is None else value.dtype, sizes(check, shape))


@decomposition("ConstantOfShape")
def constant_of_shape(g: Builder, shape: Value, *, value: Constant | None) -> Value:
    return expand(g, g.constant(0.0 if value is None else value.read().reshape(())), g.check.dims(shape))


def infer_size(shape: Sequence[int], known: Sequence[int]) -> int:
    """What -1 stands for in a Reshape. Where `known` has a zero, it cancels against one in `shape`."""
    if list(shape).count(0) > list(known).count(0):
        return 0
    return math.prod(filter(None, shape)) // math.prod(filter(None, known))


def _zero_can_only_be_a_size(check: Checker, have: Shape, asked: Shape, axis: int) -> bool:
    """For a count that data decides, such as of detections."""
    count = asked[axis]
    if not check.follows_data(count):
        return False
    if dims.exact_quotient(have[axis], count) is not None:  # What a 0 would copy is 0 too.
        return True
    # If it is 0, the tensor is empty, and no other size is.
    others = asked[:axis] + asked[axis + 1 :]
    total = dims.product(have)
    if (symbol := dims.as_symbol(count)) is not None:
        empties = dims.substitute(total, {symbol: 0}) == 0
    else:
        empties = dims.exact_quotient(total, count) is not None
    return empties and all(dims.is_nonnegative(size - 1) for size in others)


@type_rule("Reshape")
def reshape_type(check: Checker, x: Value, shape: Value, *, allowzero: int = 0) -> TensorType:
    asked = check.dims(shape)
    have = tuple(map(check.constraints.resolve, x.shape))
    problem = ("a tensor of shape {} cannot be reshaped to {}", have, asked)
    result = list(asked)
    free = []
    for axis, dim in enumerate(asked):
        if axis < len(have) and dim == have[axis]:
            continue
        if not check.assume(le(0, dim)):
            check.require(eq(dim, -1), *problem)
            free.append(axis)
        # Past the input's rank a 0 has nothing to copy, so it is a size.
        elif allowzero or axis >= len(have) or _zero_can_only_be_a_size(check, have, asked, axis):
            continue
        elif not check.assume(ne(dim, 0)):
            result[axis] = have[axis]
    if len(free) > 1:
        check.fail("only one size of the new shape may be -1")
    total = dims.product(have)
    for axis in free:
        known = result[:axis] + result[axis + 1 :]
        if any(dim == 0 for dim in known):
            result[axis] = infer_size([*map(check.concrete, have)], [*map(check.concrete, known)])
        else:
            if dims.exact_quotient(total, dims.product(known)) is None:
                check.require(ne(dims.product(known), 0), *problem)
            result[axis] = dims.floordiv(total, dims.product(known))
    check.require(eq(dims.product(result), total), *problem)
    return TensorType(x.dtype, result)


@value_rule("Reshape")
def reshape_value(check: Checker, x: Value, shape: Value, **_: object) -> Array | None:
    return check.contents(x)


@composite("Flatten")
def flatten(g: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else g.check.axis(axis, x.rank)
    return reshape(g, x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


def _squeezed(check: Checker, x: Value, axes: Value | None) -> Shape:
    gone = () if axes is None else tuple(check.axis(axis, x.rank) for axis in check.ints(axes))
    if not gone:
        return tuple(dim for dim in x.shape if check.assume(ne(dim, 1)))
    for axis in gone:
        check.equal(x.shape[axis], 1, "axis {} of the shape {} cannot be squeezed: its size is not 1", axis, x.shape)
    return tuple(dim for axis, dim in enumerate(x.shape) if axis not in gone)


@type_rule("Squeeze")
def squeeze_type(check: Checker, x: Value, axes: Value | None = None) -> TensorType:
    return TensorType(x.dtype, _squeezed(check, x, axes))


@decomposition("Squeeze")
def squeeze(g: Builder, x: Value, axes: Value | None) -> Value:
    return reshape(g, x, _squeezed(g.check, x, axes))


@type_rule("Unsqueeze")
def unsqueeze_type(check: Checker, x: Value, axes: Value) -> TensorType:
    new = check.ints(axes)
    shape = list(x.shape)
    for axis in sorted(check.axes(new, x.rank + len(new))):
        shape.insert(axis, 1)
    return TensorType(x.dtype, shape)


@decomposition("Unsqueeze")
def unsqueeze(g: Builder, x: Value, axes: Value) -> Value:
    return reshape(g, x, unsqueeze_type(g.check, x, axes).shape)


@type_rule("Transpose")
def transpose_type(check: Checker, x: Value, *, perm: Ints | None = None) -> TensorType:
    if perm is not None and sorted(perm) != list(range(x.rank)):
        check.fail(f"perm {list(perm)} is not a permutation of the {x.rank} axes")
    return TensorType(x.dtype, x.shape[::-1] if perm is None else [x.shape[axis] for axis in perm])


@value_rule("Transpose")
def transpose_value(check: Checker, x: Value, *, perm: Ints | None) -> Array | None:
    contents = check.contents(x)
    return None if contents is None else contents.transpose(perm)


@type_rule("Expand")
def expand_type(check: Checker, x: Value, shape: Value) -> TensorType:
    return TensorType(x.dtype, check.broadcast(x.shape, sizes(check, shape)))


@value_rule("Expand")
def expand_value(check: Checker, x: Value, shape: Value) -> Array | None:
    contents = check.contents(x)
    target = [check.concrete(dim) for dim in expand_type(check, x, shape).shape]
    return None if contents is None else np.broadcast_to(contents, target)


@composite("Tile")
def tile(g: Builder, x: Value, repeats: Value) -> Value:
    counts = sizes(g.check, repeats)
    if len(counts) != x.rank:
        g.check.fail(f"it has {len(counts)} repeats for {x.rank} axes")
    pairs = [((1, dim), (n, dim)) if n != 1 else ((dim,), (dim,)) for n, dim in zip(counts, x.shape, strict=True)]
    y = expand(g, reshape(g, x, [d for one, _ in pairs for d in one]), [d for _, many in pairs for d in many])
    return reshape(g, y, [dims.product(many) for _, many in pairs])


def _bound(check: Checker, index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """A start or end of a slice, counted from the front and clamped."""
    far = index if isinstance(index, int) and abs(index) >= _FAR else 0
    if far and (abs(far) >= dims.LARGEST_SIZE or check.assume(le(size + 1, abs(far)))):
        return high if far > 0 else dims.minimum(low, high)
    if check.follows_data(index) and not dims.is_nonnegative(index):
        index = index + size * dims.less(index, 0)
    elif not check.assume(le(0, index)):
        index = index + size
    return dims.minimum(dims.maximum(index, low), high)


def slice_ranges(
    check: Checker, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> list[tuple[Dim, int, Dim]]:
    """(first, step, length) for each axis of `x`."""
    first = check.dims(starts)
    last = check.dims(ends)
    chosen = check.axes(range(len(first)) if axes is None else check.ints(axes), x.rank)
    strides = (1,) * len(first) if steps is None else check.ints(steps)
    if not len(first) == len(last) == len(chosen) == len(strides):
        check.fail("starts, ends, axes and steps must have the same length")
    ranges: list[tuple[Dim, int, Dim]] = [(0, 1, check.constraints.resolve(dim)) for dim in x.shape]
    for axis, start, end, step in zip(chosen, first, last, strides, strict=True):
        size = ranges[axis][2]
        check.require(ne(step, 0), "a step is 0")
        step = max(-dims.LARGEST_SIZE, min(step, dims.LARGEST_SIZE))
        if step > 0:
            start = _bound(check, start, size, 0, size)
            end = _bound(check, end, size, 0, size)
        else:
            start = _bound(check, start, size, 0, size - 1)
            end = _bound(check, end, size, -1, size - 1)
        span = dims.maximum(end - start if step > 0 else start - end, 0)
        ranges[axis] = (start, step, check.constraints.resolve(dims.ceildiv(span, abs(step))))
    return ranges


def as_slices(ranges: Sequence[tuple[Dim, int, Dim]]) -> tuple[slice, ...] | None:
    """The result of `slice_ranges` as a NumPy index, if it holds only numbers."""
    result = []
    for first, step, length in ranges:
        if not isinstance(first, int) or not isinstance(length, int):
            return None
        end = first + step * length
        result.append(slice(first, end if end >= 0 else None, step) if length else slice(0, 0))
    return tuple(result)


@type_rule("Slice")
def slice_type(
    check: Checker, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> TensorType:
    return TensorType(x.dtype, [length for _, _, length in slice_ranges(check, x, starts, ends, axes, steps)])


@value_rule("Slice")
def slice_value(check: Checker, x: Value, *bounds: Value) -> Array | None:
    contents = check.contents(x)
    index = as_slices(slice_ranges(check, x, *bounds))
    return None if contents is None or index is None else contents[index]


@composite("Split")
def split(
    g: Builder, x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    check = g.check
    count = g.check.output_count
    axis = check.axis(axis, x.rank)
    size = x.shape[axis]
    if split is not None and (lengths := sizes(check, split)):
        if len(lengths) < count:
            check.fail(f"it has {count} outputs, but {len(lengths)} lengths")
        check.equal(sum(lengths), size, "the lengths {} do not add up to {}", lengths, size)
    else:
        parts = num_outputs or count
        if parts < count or parts > _MOST_PARTS:
            check.fail(f"num_outputs is {parts}, but it has {count} outputs")
        chunk = dims.ceildiv(size, parts)
        lengths = (chunk,) * (parts - 1) + (size - chunk * (parts - 1),)
        check.require(le(0, lengths[-1]), "an axis of size {} cannot be split into {} parts", size, parts)
    ends = list(itertools.accumulate(lengths))
    pieces = [section(g, x, axis, end - n, end) for end, n in zip(ends[:count], lengths, strict=False)]
    for piece, length in zip(pieces, lengths, strict=False):
        # True by the checks above, and it spells the size without min and max.
        check.equal(piece.shape[axis], length, "the lengths {} do not add up to {}", lengths, size)
    return pieces


@type_rule("Concat")
def concat_type(check: Checker, first: Value, *others: Value, axis: int) -> TensorType:
    axis = check.axis(axis, first.rank)
    shape = list(first.shape)
    problem = "the shapes {} and {} cannot be joined along axis {}"
    for other in others:
        for i, dim in enumerate(check.rank(other, first.rank)):
            if i == axis:
                shape[i] = check.constraints.abbreviate(shape[i] + dim)
            else:
                shape[i] = check.equal(shape[i], dim, problem, first.shape, other.shape, axis)
    return TensorType(check.dtype(first, *others), shape)


@value_rule("Concat")
def concat_value(check: Checker, *inputs: Value, axis: int) -> Array | None:
    parts = [contents for x in inputs if (contents := check.contents(x)) is not None]
    return np.concatenate(parts, axis) if len(parts) == len(inputs) else None


def pad_amounts(check: Checker, x: Value, pads: Value, axes: Value | None = None) -> list[tuple[Dim, Dim]]:
    """(before, after) for each axis of `x`. A negative amount crops."""
    chosen = check.axes(range(x.rank) if axes is None else check.ints(axes), x.rank)
    given = check.dims(pads)
    if len(given) != 2 * len(chosen):
        check.fail(f"pads has {len(given)} elements, but {len(chosen)} axes need {2 * len(chosen)}")
    amounts: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for position, axis in enumerate(chosen):
        amounts[axis] = (given[position], given[position + len(chosen)])
    return amounts


@type_rule("Pad")
def pad_type(
    check: Checker,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> TensorType:
    """The modes other than "constant" crop first, and repeat what is left as often as it takes."""
    check.choice("mode", mode, "constant", "reflect", "edge", "wrap")
    if fill is not None:
        check.single(fill)
    shape = []
    for size, (before, after) in zip(x.shape, pad_amounts(check, x, pads, axes), strict=True):
        shape.append(size + before + after)
        check.require(le(0, shape[-1]), "an axis of size {} cannot be padded by {} and {}", size, before, after)
        if mode != "constant" and (before, after) != (0, 0):
            kept = size + dims.minimum(before, 0) + dims.minimum(after, 0)
            check.require(le(dims.minimum(shape[-1], 1), kept), "an empty axis cannot be padded in mode '{}'", mode)
    return TensorType(check.dtype(x, fill), shape)


@composite("CenterCropPad")
def center_crop_pad(g: Builder, x: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    axes = tuple(range(x.rank)) if axes is None else g.check.axes(axes, x.rank)
    growth = [size - x.shape[axis] for axis, size in zip(axes, sizes(g.check, shape), strict=True)]
    before = [dims.maximum(n, 0) // 2 - dims.maximum(-n, 0) // 2 for n in growth]
    return g.Pad(x, before + [n - b for n, b in zip(growth, before, strict=True)], None, list(axes))


def _whole_number(check: Checker, x: Value) -> Dim | None:
    """A scalar as a size, if it is known to be an integer."""
    if x.dtype.is_integer:
        return check.dims(x)[0]
    if x.constant is not None and (number := float(x.constant.read().reshape(()))).is_integer():
        return int(number)
    source = x.made_by("Cast") if x.dtype in (DType.FLOAT, DType.DOUBLE) else None
    if source is not None and source.operands[0].symbolic is not None:
        size = check.dims(source.operands[0])[0]
        return size if x.dtype is DType.DOUBLE or check.assume(le(dims.maximum(size, -size), 2**24)) else None
    return None


def range_length(check: Checker, start: float, limit: float, delta: float) -> int:
    if delta == 0 or not math.isfinite((limit - start) / delta):
        check.require(ne(0, 0), "no range goes from {} to {} in steps of {}", start, limit, delta)
    return max(math.ceil((limit - start) / delta), 0)


@type_rule("Range")
def range_type(check: Checker, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> TensorType:
    inputs = (start, limit, delta)
    dtype = check.dtype(*inputs, among=NUMBERS)
    for x in inputs:
        check.single(x)
    first, last, step = (_whole_number(check, x) for x in inputs)
    if first is not None and last is not None and step is not None:
        check.require(ne(step, 0), "its step is 0")
        if check.follows_data(step):
            return TensorType(dtype, [dims.maximum(-dims.floordiv(first - last, step), 0)])
        sign = 1 if check.assume(le(0, step)) else -1
        return TensorType(dtype, [dims.maximum(dims.ceildiv((last - first) * sign, step * sign), 0)])
    if all(x.constant is not None for x in inputs):
        return TensorType(dtype, [range_length(check, *(float(x.read({}).reshape(())) for x in inputs))])
    return TensorType(dtype, [check.unknown()])


@value_rule("Range")
def range_value(check: Checker, start: Value, limit: Value, delta: Value, **_: object) -> Array | None:
    count = check.concrete(range_type(check, start, limit, delta).shape[0])
    return np.array([check.dims(start)[0] + i * check.dims(delta)[0] for i in range(count)], object)


@composite("EyeLike")
def eye_like(g: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = g.check.rank(x, 2)
    ones = g.Equal(positions(g, columns) - positions(g, rows, 0, 2), k)
    return cast(g, ones, x.dtype if dtype is None else g.check.element_type(dtype))


@composite("Trilu")
def trilu(g: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    g.check.axis(-2, x.rank)
    diagonal = positions(g, x.shape[-1]) - positions(g, x.shape[-2], 0, 2)
    offset = 0 if k is None else reshape(g, k, [])
    keep = g.LessOrEqual(offset, diagonal) if upper else g.LessOrEqual(diagonal, offset)
    return g.Where(keep, x, "" if x.dtype is DType.STRING else 0)


@composite("DepthToSpace")
def depth_to_space(g: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    g.check.choice("mode", mode, "DCR", "CRD")
    g.check.positive(blocksize=blocksize)
    n, depth, h, w = g.check.rank(x, 4)
    b = blocksize
    c = g.check.quotient(depth, b * b, "the number of channels")
    if mode == "DCR":
        blocks = transpose(g, reshape(g, x, [n, b, b, c, h, w]), 0, 3, 4, 1, 5, 2)
    else:
        blocks = transpose(g, reshape(g, x, [n, c, b, b, h, w]), 0, 1, 4, 2, 5, 3)
    return reshape(g, blocks, [n, c, h * b, w * b])


@composite("SpaceToDepth")
def space_to_depth(g: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    g.check.choice("mode", mode, "DCR", "CRD")
    g.check.positive(blocksize=blocksize)
    n, c, height, width = g.check.rank(x, 4)
    b = blocksize
    h = g.check.quotient(height, b, "the height")
    w = g.check.quotient(width, b, "the width")
    perm = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(g, transpose(g, reshape(g, x, [n, c, h, b, w, b]), *perm), [n, c * b * b, h, w])


def repeat(g: Builder, x: Value, axis: int, times: Dim) -> Value:
    """Each element along `axis`, `times` in a row."""
    if times == 1:
        return x
    size = x.shape[axis]
    copies = expand(g, reshape(g, x, with_size(x.shape, axis, size, 1)), with_size(x.shape, axis, size, times))
    return reshape(g, copies, with_size(x.shape, axis, size * times))
