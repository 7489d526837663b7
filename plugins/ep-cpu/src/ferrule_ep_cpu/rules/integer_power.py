"""Fixed powers of integers, as products."""

from __future__ import annotations

from ferrule.graph import Builder, Node, Value
from ferrule.ops import expand
from ferrule.passes import Rewrites

integer_powers = Rewrites("integer powers")


@integer_powers("Pow")
def square_and_multiply(g: Builder, node: Node) -> Value | None:
    """Products wrap around, so their order does not matter."""
    x, exponent = node.operands
    if not (x.dtype.is_integer and exponent.dtype.is_integer) or (count := exponent.scalar()) is None or count < 0:
        return None
    y = x if count else g.constant(1, x.dtype)
    for bit in f"{count:b}"[1:]:
        y = y * y * x if bit == "1" else y * y
    return expand(g, y, node.output.shape)
