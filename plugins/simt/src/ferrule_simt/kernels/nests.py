"""Fused loop nests. Neighbouring work-items take neighbouring elements."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.graph import Dim, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Nest, Scalar, scalars, volume
from ferrule_simt.calls import Algorithm, DeviceKernel
from ferrule_simt.expressions import Team, store, value
from ferrule_simt.source import Source
from ferrule_simt.target import SimtTarget

# Up to these lengths, one work-item does a reduction alone.
_SHORT_ROW = 8
_SHORT_RUN = 16
_SHORT_COLUMN = 64
_COLUMNS = 16  # Side by side in a group that sums down columns: 64 bytes of floats.
_WAVE = 32
_UNKNOWN_SIZE = 256  # A size that is not known yet may be large.


def nest_algorithms(nest: Nest, target: SimtTarget) -> list[Algorithm]:
    return [Algorithm("loop", (nest_kernel(nest, target),))]


def nest_kernel(nest: Nest, target: SimtTarget, family: str = "loop") -> DeviceKernel:
    reductions = [x for x in scalars.walk(s.value for s in nest.stores) if x.op == "reduce"]
    if nest.ordered or not reductions:
        return _by_element(Source(target, family, target.group_size), nest)
    longest = max(reductions, key=lambda x: _typical(volume(x.detail[1])))
    length = _typical(volume(longest.detail[1]))
    last = nest.loops[-1][0] if nest.loops else None
    # About four elements for each work-item.
    fitted = Source(target, family, min(max(1 << (length // 8).bit_length(), _WAVE), target.group_size))
    if last is not None and all(last not in x.free for x in reductions):
        if length > _SHORT_ROW:
            return _by_row(fitted, nest, reductions)
    elif last is None or _jumps(longest, longest.detail[1][-1][0]) < _jumps(longest, last):
        if length > _SHORT_RUN:
            return _by_team(fitted, nest, reductions, Team())
    elif length > _SHORT_COLUMN:
        across = min(_COLUMNS, target.group_size // 4, 1 << (_typical(volume(nest.loops)) - 1).bit_length())
        return _by_team(Source(target, family, target.group_size), nest, reductions, Team(across))
    return _by_element(Source(target, family, target.group_size), nest)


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
    with k.loop("lane", k.dim(length), k.group_size) as position:
        store(k, nest.stores, at | {last: position})
    return k.finish(volume(outer) * dims.minimum(length, 1))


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
