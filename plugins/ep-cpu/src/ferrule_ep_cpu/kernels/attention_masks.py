"""Finds the last keys that a mask hides, such as padding, so that attention need not visit them."""

from __future__ import annotations

import math

from ferrule.graph import DType
from ferrule.lowering import Attention, Loops, Scalar, scalars
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Counters, Kernel
from ferrule_ep_cpu.llvm.ir import Val

# Beside one bias of at least `_SHOWN`, one of at most `_HIDDEN` has a weight of exactly 0, for any product under 1e29.
_HIDDEN = -1e30
_SHOWN = -1e20
_SCALING = ("acc", "mul", "div", "tanh")


def _has_product(x: Scalar) -> bool:
    return any(part.op == "acc" for part in scalars.walk([x]))


def bias_of(score: Scalar) -> Scalar | None:
    """What masks add to the product, or put in its place. None if the score is made in another way."""
    if not _has_product(score):
        return score
    if score.op in ("add", "select"):
        if score.op == "select" and _has_product(score.args[0]):
            return None
        parts = tuple(bias for bias in map(bias_of, score.args) if bias is not None)
        return scalars.make(score.op, score.dtype, parts) if len(parts) == len(score.args) else None
    is_scaled = not score.free and all(x.op in _SCALING for x in scalars.walk([score]) if _has_product(x))
    return scalars.const(0, DType.FLOAT) if is_scaled else None


def unmasked_length(
    k: Kernel, a: Attention, rows: Loops, counters: Counters, span: tuple[Val, Val], length: Val
) -> Val:
    """At most `length`. The points of `rows` in `span` give no weight to the keys from there on."""
    bias = bias_of(a.score)
    column_counter = a.columns[0][0]
    if bias is None or column_counter not in bias.free:
        return length
    top, bottom = span
    if not any(counter in bias.free for counter, _ in rows):
        bottom = top + 1
    lanes = k.target.lanes
    is_long = length > lanes
    longest = k.variable(k.select(is_long, 0, length))
    with k.loop(top, k.select(is_long, bottom, top)) as row:
        end = k.variable(length)
        peak = k.variable(k.const(-math.inf, "float"))
        with k.forever() as stop_if:
            stop_if(end.get() <= 0)
            first = k.max(end.get() - lanes, 0)
            at = Point({**counters, **k.decode(rows, row)}).along(column_counter, first, lanes)
            biases = Emitter(k).value(bias, at)
            peak.set(k.select(biases.equals(biases), biases, math.inf).fold(k.max))
            stop_if(peak.get() > _HIDDEN)
            end.set(first)
        # In a row that shows no key, the hidden ones share the weight.
        longest.set(k.max(longest.get(), k.select(peak.get() >= _SHOWN, end.get(), length)))
    return longest.get()
