"""MaxPool with the place of each maximum, which MaxUnpool and the gradient read."""

from __future__ import annotations

from ferrule.graph import DType, Node
from ferrule.lowering import COMPUTED, Loops, Scalar, Schedule, View, scalars, window_of, window_source


def takes_max_pool(node: Node) -> bool:
    return len(node.outputs) == 2 and node.outputs[0].dtype in COMPUTED and not node.attributes["storage_order"]


def lower_max_pool(schedule: Schedule, node: Node) -> list[View]:
    x = node.operands[0]
    source = schedule.view(x)
    maxima, indices = (schedule.destination(y, source.order) for y in node.outputs)
    body = schedule.body()
    found = window_of(body, node)
    loops, index = body.loops(maxima.shape, maxima.order)
    overhangs = bool(node.attributes["ceil_mode"])

    def taps() -> tuple[Loops, Scalar, Scalar, Scalar]:
        """Loops over the window, and a tap's element, its flat index and whether it lies in the input."""
        window, tap = body.loops(found.kernel)
        place, bounds = window_source(found, x.shape[2:], index[2:], tap, may_overhang=overhangs)
        place = [*index[:2], *place]
        inside = body.inside(bounds)
        flat = body.index(View.dense(source.buffer, x.shape).address(place))
        return (
            window,
            body.load(source, place, inside),
            flat,
            scalars.const(1, DType.BOOL) if inside is None else inside,
        )

    window, element, _, inside = taps()
    best = scalars.reduce("max", scalars.select(inside, element, scalars.identity("max", x.dtype)), window)
    window, element, flat, inside = taps()
    wins = inside & (element.equals(best) | ~element.equals(element))
    # Unsigned, the -1 of a window that holds only padding loses to every index.
    first = scalars.reduce("min", scalars.select(wins, flat, -1).cast(DType.UINT64), window).cast(DType.INT64)
    schedule.add_nest(body, loops, [body.store(maxima, index, best), body.store(indices, index, first)], [node])
    return [maxima, indices]
