"""Fused loop nests. Neighbouring work-items take neighbouring elements."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from ferrule.graph import Dim, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Nest, Scalar, scalars, volume
from ferrule_simt.calls import Algorithm, DeviceKernel
from ferrule_simt.expressions import Team, store, value
from ferrule_simt.kernels.ordered import ordered_algorithms
from ferrule_simt.source import Source
from ferrule_simt.target import SimtTarget

# Up to these lengths, one work-item does a reduction alone.
_SHORT_ROW = 8
_SHORT_RUN = 16
_SHORT_COLUMN = 64
_COLUMNS = 16  # Side by side in a group that sums down columns: 64 bytes of floats.
_WAVE = 32
_UNKNOWN_SIZE = 256  # A size that is not known yet may be large.


class Form(enum.Enum):
    ELEMENT = "a work-item for each element"
    SERIAL = "the same, with a short reduction or ordered turns"
    ROW = "a group for each row, with its statistics"
    RUN = "a group for each sum of neighbouring elements"
    COLUMN = "a group for a few sums down columns"


def nest_algorithms(nest: Nest, target: SimtTarget) -> list[Algorithm]:
    parallel = ordered_algorithms(nest, target) if nest.ordered else []
    return (
        parallel if parallel and not parallel[0].needs else [*parallel, Algorithm("loop", (nest_kernel(nest, target),))]
    )


def reductions_of(nest: Nest) -> list[Scalar]:
    return [x for x in scalars.walk(s.value for s in nest.stores) if x.op == "reduce"]


def form_of(nest: Nest) -> Form:
    reductions = reductions_of(nest)
    if nest.ordered or not reductions:
        return Form.SERIAL if nest.ordered else Form.ELEMENT
    longest = max(reductions, key=_length)
    last = nest.loops[-1][0] if nest.loops else None
    if last is not None and all(last not in x.free for x in reductions):
        form, short = Form.ROW, _SHORT_ROW
    elif last is None or _jumps(longest, longest.detail[1][-1][0]) < _jumps(longest, last):
        form, short = Form.RUN, _SHORT_RUN
    else:
        form, short = Form.COLUMN, _SHORT_COLUMN
    return form if _length(longest) > short else Form.SERIAL


def nest_kernel(nest: Nest, target: SimtTarget, family: str = "loop") -> DeviceKernel:
    form = form_of(nest)
    reductions = reductions_of(nest)
    if form is Form.COLUMN:
        across = min(_COLUMNS, target.group_size // 4, 1 << (_typical(volume(nest.loops)) - 1).bit_length())
        return _by_team(Source(target, family, target.group_size), nest, reductions, Team(across))
    if form in (Form.ROW, Form.RUN):
        # About four elements for each work-item.
        size = max(1 << (max(map(_length, reductions)) // 8).bit_length(), _WAVE)
        k = Source(target, family, min(size, target.group_size))
        return _by_row(k, nest, reductions) if form is Form.ROW else _by_team(k, nest, reductions, Team())
    return _by_element(Source(target, family, target.group_size), nest)


def _length(reduction: Scalar) -> int:
    return _typical(volume(reduction.detail[1]))


def _typical(size: Dim) -> int:
    return size if isinstance(size, int) else max(dims.estimate(size), _UNKNOWN_SIZE)


def _jumps(root: Scalar, counter: Symbol) -> int:
    """How many loads would not be coalesced, if neighbouring work-items differed in `counter`."""
    return sum(scalars.step_of(x.args[0], counter) not in (0, 1) for x in scalars.walk([root]) if x.op == "load")


def _by_element(k: Source, nest: Nest) -> DeviceKernel:
    count = volume(nest.loops)
    point = k.let("i64", f"group * {k.group_size} + lane", "point")
    with k.block(f"if ({point} < {k.dim(count)})"):
        at = k.decode(nest.loops, point)
        if nest.ordered:
            with k.loop(0, k.dim(volume(nest.ordered))) as turn:
                store(k, nest.stores, at | k.decode(nest.ordered, turn))
        else:
            store(k, nest.stores, at)
    return k.finish(dims.ceildiv(count, k.group_size))


def _by_row(k: Source, nest: Nest, statistics: Sequence[Scalar]) -> DeviceKernel:
    """A group computes a row's statistics together, and then its elements."""
    outer = nest.loops[:-1]
    last, length = nest.loops[-1]
    at = k.decode(outer, "group")
    for x in statistics:
        if x.free <= at.keys():
            value(k, x, at, Team())
    once = [x for x in nest.stores if last not in x.address.free | x.value.free]
    with k.loop("lane", k.dim(length), k.group_size) as position:
        store(k, [x for x in nest.stores if x not in once], at | {last: position})
    if not once:
        return k.finish(volume(outer) * dims.minimum(length, 1))
    with k.block("if (lane == 0)"):
        store(k, once, at)
    return k.finish(volume(outer))


def _by_team(k: Source, nest: Nest, reductions: Sequence[Scalar], team: Team) -> DeviceKernel:
    """A group computes `team.across` results. Teams past the end repeat the last, so that all reach the barriers."""
    count = volume(nest.loops)
    point = k.let("i64", f"group * {team.across} + lane % {team.across}", "point")
    at = k.decode(nest.loops, k.let("i64", f"size_min({point}, {k.dim(count - 1)})"))
    for x in reductions:
        if x.free <= at.keys():
            value(k, x, at, team)
    with k.block(f"if (lane < {team.across} && {point} < {k.dim(count)})"):
        store(k, nest.stores, at)
    return k.finish(dims.ceildiv(count, team.across))
