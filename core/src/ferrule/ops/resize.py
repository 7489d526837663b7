"""Resampling, as gathers of neighbours and their weights."""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ferrule.graph import Builder, Dim, DType, Value, dims, le
from ferrule.graph.rules import composite
from ferrule.ops.common import (
    FLOATS,
    Ints,
    along,
    cast,
    expand,
    integer_range,
    positions,
    reshape,
    transpose,
    widen,
)
from ferrule.ops.shape import sizes

_TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)  # fmt: skip
# The last is the rule of opset 10: round down when enlarging, and up when shrinking.
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "floor_up_ceil_down")
_FLOAT32_DIGITS = 24
# A scale such as 2 or 0.75 is the number that its author meant, so its products need no rounding.
_EXACT_DENOMINATOR = 256
_LARGEST_SCALE = 2.0**30
_MOST_ELEMENTS = 2**40
_MOST_NEIGHBOURS = 256  # GridSample builds a gather for each.


@dataclass(frozen=True)
class _Axis:
    """One axis goes from `size` to `length`, by the factor `over / under`, or by a `scale` that only a run knows."""

    index: int
    size: Dim
    length: Dim
    over: Dim = 1
    under: Dim = 1
    scale: Value | None = None  # A float64 scalar.

    @property
    def is_kept(self) -> bool:
        return self.scale is None and self.over == self.under

    def factor(self, g: Builder, real: DType) -> Value:
        return g.constant(self.over, real) / self.under if self.scale is None else cast(g, self.scale, real)


def _power_of_two_below(number: Dim) -> Dim:
    """The largest power of two that is at most `number`, by bisection of its exponent. 0 for 0."""
    power = dims.minimum(number, 1)
    for shift in (16, 8, 4, 2, 1):
        larger = power * 2**shift
        power = dims.maximum(power, dims.minimum(dims.floordiv(number, larger), 1) * larger)
    return power


def _scaled_length(size: Dim, scale: float) -> Dim:
    """floor(size * scale), with the product rounded to float32 first. One formula serves numbers and symbols.

    0.7 in float32 is a little less than 7/10, and yet 10 elements become 7.
    """
    numerator, denominator = scale.as_integer_ratio()
    product = size * numerator
    if denominator <= _EXACT_DENOMINATOR:
        return product // denominator
    half_a_step = _power_of_two_below(product // 2**_FLOAT32_DIGITS)
    return (product + dims.minimum(half_a_step, denominator // 2)) // denominator


def _by_scale(g: Builder, index: int, size: Dim, scale: float) -> _Axis:
    if not 1 / _LARGEST_SCALE < scale < _LARGEST_SCALE:
        g.check.require(le(1, 0), "a scale is {}, but must be positive and finite", scale)
    length = g.check.constraints.abbreviate(_scaled_length(size, scale))
    ratio = Fraction(scale).limit_denominator(4096)  # Small terms keep the sizes that derive from it small.
    if np.float32(float(ratio)) != np.float32(scale):
        ratio = Fraction(scale)
    return _Axis(index, size, length, ratio.numerator, ratio.denominator)


def _known_scales(g: Builder, scales: Value) -> list[float | None]:
    """None for one that only a run knows. Exporters join constant scales for the batch and channels to the others."""
    if (joined := scales.made_by("Concat")) is not None:
        found: list[float | None] = []
        for part in joined.operands:
            found += [None] * g.check.concrete(part.size) if part.constant is None else part.constant.read().tolist()
        return found
    return [None] * g.check.concrete(scales.size)


def _by_run_time_scales(g: Builder, axes: Ints, have: list[Dim], scales: Value) -> list[_Axis]:
    """The lengths are those of `_scaled_length`, computed by nodes."""
    check = g.check
    wide = cast(g, scales, DType.DOUBLE)
    exact = wide * g.constant(have, DType.DOUBLE)
    # From here on a float32 has no digit after the point.
    has_fraction = g.Less(exact, 2.0 ** (_FLOAT32_DIGITS - 1))
    rounded = g.Where(has_fraction, cast(g, cast(g, exact, DType.FLOAT), DType.DOUBLE), exact + 0.5)
    parts = wide * _EXACT_DENOMINATOR
    product = g.Min(g.Where(g.Equal(g.Floor(parts), parts), exact, rounded), dims.LARGEST_SIZE)
    is_valid = g.And(g.Less(1 / _LARGEST_SCALE, wide), g.Less(wide, _LARGEST_SCALE))
    lengths = check.dims(cast(g, g.Where(is_valid, product, -1), DType.INT64))
    planned = []
    for n, (axis, size, known) in enumerate(zip(axes, have, _known_scales(g, scales), strict=True)):
        if known is None:
            check.require(
                le(0, lengths[n]), "the scale of axis {} in '{}' must be positive and finite", axis, scales.name
            )
            planned.append(_Axis(axis, size, dims.maximum(lengths[n], 0), scale=g.Gather(wide, n)))
        else:
            planned.append(_by_scale(g, axis, size, known))
    # A run would otherwise compute gigabytes of indices before it finds that the result does not fit.
    wanted = [axis.length for axis in planned]
    problem = "lengths of {} need more memory than any machine has"
    check.require(le(dims.product(dims.maximum(n, 1) for n in wanted), _MOST_ELEMENTS), problem, wanted)
    return planned


def _plan(g: Builder, x: Value, axes: Ints, scales: Value | None, lengths: Value | None, policy: str) -> list[_Axis]:
    check = g.check
    given = [value for value in (scales, lengths) if value is not None and value.size != 0]
    if len(given) != 1:
        check.fail("exactly one of scales and sizes must be given")
    check.shape(given[0], len(axes))
    have = [check.constraints.resolve(x.shape[axis]) for axis in axes]
    if given[0] is scales and not given[0].is_known and check.constraints.reads_sizes:
        return _by_run_time_scales(g, axes, have, given[0])
    if given[0] is scales:
        return [_by_scale(g, *entry) for entry in zip(axes, have, check.array(given[0]).tolist(), strict=True)]
    wanted = sizes(check, given[0])
    if policy == "stretch":
        return [_Axis(axis, size, n, n, size) for axis, size, n in zip(axes, have, wanted, strict=True)]
    over = wanted[0]
    under = have[0]
    for n, size in zip(wanted[1:], have[1:], strict=True):
        if check.assume(le(n * under, over * size)) == (policy == "not_larger"):
            over = n
            under = size
    return [
        _Axis(axis, size, dims.floordiv(2 * size * over + under, 2 * under), over, under)
        for axis, size in zip(axes, have, strict=True)
    ]


def _source(g: Builder, axis: _Axis, transform: str, roi: tuple[Value, ...], real: DType) -> Value:
    """Where each output lies in the input."""
    out = cast(g, positions(g, axis.length), real)
    scale = axis.factor(g, real)
    steps = dims.maximum(axis.length - 1, 1)
    several = g.Less(1, g.constant(axis.length))
    if transform == "asymmetric":
        return out / scale
    if transform == "align_corners":
        return out * (axis.size - 1) / steps
    if transform == "tf_crop_and_resize":
        start, end = (cast(g, edge, real) for edge in roi)
        last = axis.size - 1
        return g.Where(several, start * last + out * (end - start) * last / steps, (start + end) * 0.5 * last)
    if transform == "tf_half_pixel_for_nn":
        return (out + 0.5) / scale
    centre = (out + 0.5) / scale - 0.5
    if transform == "half_pixel_symmetric":
        return centre - (axis.length / scale - axis.size) * 0.5
    return g.Where(several, centre, 0) if transform == "pytorch_half_pixel" else centre


def _index(g: Builder, place: Value, size: Dim) -> Value:
    """Whole numbers as indices, clamped to an axis. NaN becomes 0."""
    return g.Min(cast(g, g.Where(g.Less(0, place), g.Min(place, size), 0), DType.INT64), size - 1)


def _inside(g: Builder, place: Value, size: Dim) -> Value:
    return g.And(g.LessOrEqual(0, place), g.LessOrEqual(place, size - 1))


def _weight(g: Builder, distance: Value, mode: str, a: float) -> Value:
    d = g.Abs(distance)
    if mode == "linear":
        return g.Max(1 - d, 0)
    near = (d * (a + 2) - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return g.Where(g.LessOrEqual(d, 1), near, g.Where(g.Less(d, 2), far, 0))


def _unmoved(g: Builder, axis: _Axis) -> Value:
    """Each output's own position, as far as the input has it."""
    return g.Min(positions(g, axis.length), axis.size - 1)


def _rounded(g: Builder, source: Value, rounding: str) -> Value:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return (g.Ceil if rounding in ("ceil", "round_prefer_floor") else g.Floor)(source + shift)


def _copies(axis: _Axis, transform: str, rounding: str) -> int | None:
    """How often each element appears, if the nearest neighbours are just that."""
    times = dims.exact_quotient(axis.over, axis.under) if axis.scale is None else None
    is_copy = transform == ("asymmetric" if rounding.startswith("floor") else "half_pixel") and rounding != "ceil"
    return times if is_copy and isinstance(times, int) and axis.length == axis.size * times else None


def _repeated(g: Builder, x: Value, copies: dict[int, int]) -> Value:
    """Along all the axes at once, so that it is one pass."""
    factors = [(size, copies.get(axis, 1)) for axis, size in enumerate(x.shape)]
    y = reshape(g, x, [n for size, _ in factors for n in (size, 1)])
    y = expand(g, y, [n for pair in factors for n in pair])
    return reshape(g, y, [size * times for size, times in factors])


def _nearest(g: Builder, x: Value, axis: _Axis, source: Value, rounding: str, stays: Value | None) -> Value:
    if rounding == "floor_up_ceil_down" and axis.scale is None:
        rounding = "floor" if g.check.assume(le(axis.under, axis.over)) else "ceil"
    if rounding == "floor_up_ceil_down":
        place = g.Where(g.Less(axis.scale, 1), g.Ceil(source), g.Floor(source))
    else:
        place = _rounded(g, source, rounding)
    indices = _index(g, place, axis.size)
    return g.Gather(x, indices if stays is None else g.Where(stays, _unmoved(g, axis), indices), axis=axis.index)


def _filter_reach(g: Builder, axis: _Axis, support: int) -> Dim:
    """How many inputs an output's filter covers on each side."""
    if axis.scale is None:
        return dims.ceildiv(support * axis.under, axis.over)
    (reach,) = g.check.dims(cast(g, g.Ceil(support / axis.scale), DType.INT64))
    return reach * dims.minimum(axis.length, 1)  # A scale that leaves no output may be tiny.


def _interpolate(
    g: Builder, x: Value, axis: _Axis, source: Value, mode: str, a: float, antialias: int, exclude_outside: int
) -> Value:
    support = 1 if mode == "linear" else 2
    reach = dims.maximum(_filter_reach(g, axis, support), support) if antialias else support
    taps = g.Floor(source) + cast(g, positions(g, 2 * reach, 0, 2) + (1 - reach), x.dtype)  # [tap, output]
    distance = taps - source
    if antialias:
        distance = distance * g.Min(axis.factor(g, x.dtype), 1)
    weights = _weight(g, distance, mode, a)
    if exclude_outside:
        weights = g.Where(_inside(g, taps, axis.size), weights, 0)
    if antialias or exclude_outside:
        weights = weights / g.ReduceSum(weights, [0])
    indices = _index(g, taps, axis.size)
    if antialias:
        spread = reshape(g, weights, [*weights.shape, *[1] * (x.rank - 1 - axis.index)])
        return g.ReduceSum(g.Gather(x, indices, axis=axis.index) * spread, [axis.index], keepdims=0)
    terms = (
        g.Gather(x, g.Gather(indices, tap), axis=axis.index) * along(g, g.Gather(weights, tap), axis.index, x.rank)
        for tap in range(2 * support)
    )
    return functools.reduce(operator.add, terms)


def _turn(axis: _Axis) -> tuple[int, int]:
    """Gathering costs most along the last axis, so that comes when the tensor is smallest."""
    is_nearly_always_kept = axis.index < 2 and axis.scale is not None
    shrinks = axis.scale is None and dims.estimate(axis.length) < dims.estimate(axis.size)
    return (0, axis.index) if is_nearly_always_kept or shrinks else (1, -axis.index)


@composite("Resize")
def resize(
    g: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    check = g.check
    transform = coordinate_transformation_mode
    check.choice("mode", mode, "nearest", "linear", "cubic")
    if mode == "nearest":
        check.choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    check.choice("coordinate_transformation_mode", transform, *_TRANSFORMS)
    check.choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller")
    axes = check.axes(axes or range(x.rank), x.rank)
    crops = transform == "tf_crop_and_resize"
    if crops:
        roi = roi if roi is not None and roi.size != 0 else g.constant([0.0] * len(axes) + [1.0] * len(axes))
        check.shape(roi, 2 * len(axes))
    y = x if mode == "nearest" or x.dtype is DType.DOUBLE else cast(g, x, DType.FLOAT)
    outside = []
    copies = {}
    planned = list(enumerate(_plan(g, x, axes, scales, sizes, keep_aspect_ratio_policy)))
    for position, axis in sorted(planned, key=lambda entry: _turn(entry[1])):
        if axis.is_kept and not crops:
            continue
        if mode == "nearest" and (times := _copies(axis, transform, nearest_mode)) is not None:
            copies[axis.index] = times
            continue
        check.require(le(dims.minimum(axis.length, 1), axis.size), "an empty axis cannot grow to {}", axis.length)
        edges = tuple(g.Gather(roi, position + i) for i in (0, len(axes))) if crops else ()
        source = _source(g, axis, transform, edges, DType.FLOAT if mode == "nearest" else y.dtype)
        # An axis with a scale of 1 stays as it is, whatever the mode, and even beside a NaN.
        stays = None if axis.scale is None or crops else g.Equal(axis.scale, 1)
        if mode == "nearest":
            y = _nearest(g, y, axis, source, nearest_mode, stays)
        else:
            resampled = _interpolate(g, y, axis, source, mode, cubic_coeff_a, antialias, exclude_outside)
            y = (
                resampled
                if stays is None
                else g.Where(stays, g.Gather(y, _unmoved(g, axis), axis=axis.index), resampled)
            )
        if crops:
            outside.append(along(g, g.Not(_inside(g, source, axis.size)), axis.index, x.rank))
    y = _repeated(g, y, copies) if copies else y
    for condition in outside:
        y = g.Where(condition, extrapolation_value, y)
    if x.dtype.is_integer and y.dtype != x.dtype:
        low, high = integer_range(x.dtype)
        y = g.Min(g.Max(g.Round(y), low), high)
    return cast(g, y, x.dtype)


def _reflect(g: Builder, place: Value, size: Dim, align_corners: int) -> Value:
    low, span = (0.0, dims.maximum(size - 1, 1)) if align_corners else (-0.5, size)
    return -g.Abs(g.Mod(g.Abs(place - low), 2 * span, fmod=1) - span) + span + low


@composite("GridSample")
def grid_sample(
    g: Builder, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    check = g.check
    count = x.rank - 2
    check.choice("mode", mode, "linear", "nearest", "cubic")
    check.choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    check.dtype(grid, among=FLOATS)
    check.axis(2, x.rank)
    batch, channels, *spatial = x.shape
    output = check.rank(grid, x.rank)[1:-1]
    check.shape(grid, batch, *output, count)
    area = dims.product(output)
    planes = reshape(g, x, [batch, channels, dims.product(spatial)])
    if mode != "nearest" and x.dtype is not DType.DOUBLE:
        planes = cast(g, planes, DType.FLOAT)
    points = reshape(g, widen(g, grid) if mode == "nearest" else cast(g, grid, planes.dtype), [batch, 1, area, count])

    def taps(axis: int) -> list[tuple[Value, Value, Value]]:
        """The offset of each neighbour along one axis, its weight, and whether it exists."""
        size = spatial[axis]
        unit = g.Gather(points, count - 1 - axis, axis=3) + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode != "cubic" and padding_mode != "zeros":
            place = _reflect(g, place, size, align_corners) if padding_mode == "reflection" else place
            place = g.Min(g.Max(place, 0), size - 1)
        found = []
        for step in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
            tap = g.Round(place) if mode == "nearest" else g.Floor(place) + step
            moved = _reflect(g, tap, size, align_corners) if (mode, padding_mode) == ("cubic", "reflection") else tap
            offset = _index(g, moved, size) * dims.product(spatial[axis + 1 :])
            found.append((offset, _weight(g, tap - place, mode, -0.75), _inside(g, tap, size)))
        return found

    if mode != "nearest" and (4 if mode == "cubic" else 2) ** count > _MOST_NEIGHBOURS:
        check.fail(f"it interpolates over {count} axes; the limit is {_MOST_NEIGHBOURS} neighbours a point")
    terms = []
    for corner in itertools.product(*map(taps, range(count))):
        offsets, weights, exists = zip(*corner, strict=True)
        index = expand(g, functools.reduce(operator.add, offsets), [batch, channels, area])
        term = g.GatherElements(planes, index, axis=2)
        term = term if mode == "nearest" else term * functools.reduce(operator.mul, weights)
        terms.append(g.Where(functools.reduce(g.And, exists), term, 0) if padding_mode == "zeros" else term)
    return cast(g, reshape(g, functools.reduce(operator.add, terms), [batch, channels, *output]), x.dtype)


@composite("AffineGrid")
def affine_grid(g: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    g.check.dtype(theta, among=FLOATS)
    batch, _, *spatial = sizes(g.check, size)
    count = len(spatial)
    g.check.shape(theta, batch, count, count + 1)
    columns = reshape(g, transpose(g, widen(g, theta), 0, 2, 1), [batch, count + 1, *[1] * count, count])
    y = g.Gather(columns, count, axis=1)
    for axis, length in enumerate(spatial):
        steps = cast(g, positions(g, length, axis, count + 1), y.dtype) * 2
        unit = steps / dims.maximum(length - 1, 1) if align_corners else (steps + 1) / length
        y = y + (unit - 1) * g.Gather(columns, count - 1 - axis, axis=1)
    return cast(g, y, theta.dtype)
