"""Nests whose turns have an order, run in parallel: running totals, and scatters."""

from __future__ import annotations

from ferrule.graph import Dim, dims
from ferrule.lowering import Nest, Scalar, Store, scalars, volume
from ferrule_simt.calls import Algorithm
from ferrule_simt.expressions import combine, store, value, variable
from ferrule_simt.source import Source
from ferrule_simt.target import C_TYPES, SimtTarget

_FEWEST_TURNS = 32
_BUSY = 1 << 14  # With this many points, one work-item for each already fills a device.
_OWNERS = 251  # A prime, so that addresses which are all multiples of a row's length still spread.


def ordered_algorithms(nest: Nest, target: SimtTarget) -> list[Algorithm]:
    """For a nest of few points and many turns. It is empty for any other."""
    needs = (volume(nest.ordered) - _FEWEST_TURNS, _BUSY - volume(nest.loops))
    if len(nest.stores) != 1 or any(dims.is_nonnegative(-need - 1) for need in needs):
        return []
    needs_left = tuple(need for need in needs if not dims.is_nonnegative(need))
    (own,) = nest.stores
    if own.address.args:
        k = Source(target, "scatter", target.group_size)
        return [Algorithm("scatter", (k.finish(_by_owner(k, nest, own)),), needs_left)]
    # A running total is `select(has_previous, op(previous total, term), first term)`.
    if own.value.op != "select" or [x.op for x in own.value.args[1].args[:1]] != ["reload"]:
        return []
    has_previous, step, first = own.value.args
    k = Source(target, "scan", target.group_size)
    _scan(k, nest, own, step.op, scalars.select(has_previous, step.args[1], first))
    return [Algorithm("scan", (k.finish(volume(nest.loops)),), needs_left)]


def _by_owner(k: Source, nest: Nest, own: Store) -> Dim:
    """Each place has one owner, which applies its updates in order. So there are no atomics, and results repeat."""
    count = volume(nest.loops)
    item = k.let("i64", f"group * {k.group_size} + lane", "item")
    with k.block(f"if ({item} < {k.dim(count * _OWNERS)})"):
        owner = k.let("i64", f"(u64){item} / (u64){k.dim(count) if count != 0 else 1}", "owner")
        at = k.decode(nest.loops, k.let("i64", f"{item} - {owner} * {k.dim(count)}"))
        dim, names = own.address.detail
        place = scalars.make(
            "index", own.address.dtype, own.address.args, (dims.substitute(dim, dict.fromkeys(at, 0)), names)
        )
        with k.loop(0, k.dim(volume(nest.ordered))) as turn:
            at |= k.decode(nest.ordered, turn)
            with k.block(f"if ((u32){value(k, place, at)} % {_OWNERS} == {owner})"):
                store(k, [own], at)
    return dims.ceildiv(count * _OWNERS, k.group_size)


def _scan(k: Source, nest: Nest, own: Store, combiner: str, term: Scalar) -> None:
    """A group takes a row, a piece at a time. In each round a work-item adds the total that lies twice as far back."""
    dtype = term.dtype
    ctype = C_TYPES[dtype]
    size = k.group_size
    length = k.dim(volume(nest.ordered))
    at = k.decode(nest.loops, "group")
    totals = k.shared(ctype, size, "totals")
    carried = k.let(ctype, value(k, scalars.identity(combiner, dtype), at), "carried")
    with k.loop(0, length, size) as first:
        # Work-items past the end repeat the last term, and nothing uses their totals.
        at |= k.decode(nest.ordered, k.let("i64", f"size_min({first} + lane, {length} - 1)"))
        total = k.let(ctype, value(k, term, at), "total")
        k.line(f"if (lane == 0 && {first} > 0) {total} = {combine(combiner, dtype, carried, total)};")
        k.line(f"{totals}[lane] = {total};")
        k.barrier()
        for distance in (1 << n for n in range(size.bit_length() - 1)):
            k.line(
                f"if (lane >= {distance}) {total} = {combine(combiner, dtype, f'{totals}[lane - {distance}]', total)};"
            )
            k.barrier()
            k.line(f"{totals}[lane] = {total};")
            k.barrier()
        k.line(f"{carried} = {totals}[{size - 1}];")
        with k.block(f"if ({first} + lane < {length})"):
            store(k, [Store(own.slot, own.address, variable(total, dtype))], at)
        k.barrier()
