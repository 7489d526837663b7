"""The tables that say how each operator is differentiated. One that is in neither goes by its decomposition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ferrule.graph import Builder, Dim, Table, Value
from ferrule.ops import reshape

# A gradient that is zero in most places, as the function that adds it to a dense one.
Sparse: TypeAlias = Callable[[Value], Value]
Gradient: TypeAlias = Value | Sparse | None

# `(g, dy, y, *inputs, **attributes) -> Gradient | list[Gradient] | None`, for the leading inputs. `y` is the first
# output and `dy` its cotangent. Axes along which an elementwise operator broadcast are summed afterwards, and what
# nobody needs is dropped. A rule that returns `NotImplemented` leaves the node to the other tables.
gradient: Table[Callable[..., Any]] = Table()

# `(g, *inputs, **attributes) -> Value | list[Value]`: the float outputs, from operators that have gradients. It is
# written to be differentiated, and may be a slow way to compute them.
equivalent: Table[Callable[..., Any]] = Table()


def sum_to(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """Undoes broadcasting from `shape`."""
    padded = (1,) * (x.rank - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(x.shape) if size != 1 and padded[axis] == 1]
    if axes:
        x = g.ReduceSum(x, axes, keepdims=int(x.rank == len(shape)))
    return reshape(g, x, shape)
