"""Computes only the rows that are read: a classifier's last layer needs one token, not all of them."""

from __future__ import annotations

from ferrule.graph import OPERATORS, Builder, Dim, Node, TensorType, Value, dims, le, lt
from ferrule.ops.common import reshape
from ferrule.ops.shape import slice_ranges
from ferrule.passes.driver import Rewrites
from ferrule.passes.matching import permutation

narrowing = Rewrites("narrowing")

# One rewrite climbs this many nodes; the next sweep goes on from there.
MAX_CLIMB = 24


@narrowing("Gather")
def narrow_before_gather(g: Builder, node: Node) -> Value | None:
    x, indices = node.operands
    index = indices.scalar()
    axis = node.attributes["axis"] % x.rank
    if index is None or indices.size != 1 or x.shape[axis] == 1 or not _saves_a_product(x, axis):
        return None
    first = index if index >= 0 else x.shape[axis] + index
    # Otherwise the Gather stays, and reports its index.
    if not (g.check.assume(le(0, first)) and g.check.assume(lt(first, x.shape[axis]))):
        return None
    return reshape(g, _narrow(g, x, axis, first, 1, MAX_CLIMB), node.output.shape)


@narrowing("Slice")
def narrow_before_slice(g: Builder, node: Node) -> Value | None:
    x = node.operands[0]
    cut = [axis for axis in range(x.rank) if x.shape[axis] != node.output.shape[axis]]
    if len(cut) != 1 or x.shape[cut[0]] == 1 or not _saves_a_product(x, cut[0]):
        return None
    ranges = slice_ranges(g.check, x, node.operands[1], node.operands[2], node.input(3), node.input(4))
    first, _, length = ranges[cut[0]]
    if any(step != 1 for _, step, _ in ranges):
        return None
    # Slice clamps its bounds, so they must be seen to be in range for the new sizes to be spelled like the old.
    if length != 1:
        if not (dims.is_nonnegative(first) and dims.is_nonnegative(x.shape[cut[0]] - first - length)):
            return None
    elif not (g.check.assume(le(0, first)) and g.check.assume(lt(first, x.shape[cut[0]]))):
        return None
    return _narrow(g, x, cut[0], first, length, MAX_CLIMB)


def _source_axes(x: Value, axis: int) -> list[int | None] | None:
    """For each input of x's producer, the axis that becomes `axis`, or None for an input that is read whole.

    None if the producer mixes positions along that axis, or if something else needs all of `x`.
    """
    node = x.producer
    if node is None or x.only_user is None or len(node.outputs) != 1 or OPERATORS[node.op].random:
        return None

    def aligned(value: Value | None) -> int | None:
        own = -1 if value is None else axis - x.rank + value.rank
        return own if value is not None and own >= 0 and value.shape[own] != 1 else None

    if OPERATORS[node.op].elementwise:
        return [aligned(value) for value in node.inputs]
    if node.op in ("LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax"):
        return [aligned(value) for value in node.inputs] if axis < node.attributes["axis"] % x.rank else None
    if node.op == "MatMul" and axis < x.rank - 1 and all(value.rank >= 2 for value in node.operands):
        return [aligned(node.inputs[0]), None if axis == x.rank - 2 else aligned(node.inputs[1])]
    if node.op == "Transpose":
        return [permutation(node)[axis]]
    if node.op == "Reshape" and node.operands[0].shape[: axis + 1] == x.shape[: axis + 1]:
        return [axis, None]
    return None


def _saves_a_product(x: Value, axis: int) -> bool:
    frontier = [(x, axis)]
    for _ in range(MAX_CLIMB):
        if not frontier:
            break
        value, along = frontier.pop(0)
        if value.producer is not None and (axes := _source_axes(value, along)) is not None:
            if value.producer.op == "MatMul":
                return True
            frontier += [(v, a) for v, a in zip(value.producer.inputs, axes, strict=True) if v and a is not None]
    return False


def _narrow(g: Builder, x: Value, axis: int, first: Dim, length: Dim, climb: int) -> Value:
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    axes = _source_axes(x, axis)
    node = x.producer
    if axes is None or node is None or climb == 0:
        piece = g.Slice(x, [first], [first + length], [axis])
        g.check.assume_equal(piece.shape[axis], length)
        if piece.producer is not None:
            piece.type = TensorType(x.dtype, shape)
        return piece
    pairs = list(zip(node.inputs, axes, strict=True))
    pieces = {
        (value, along): value if value is None or along is None else _narrow(g, value, along, first, length, climb - 1)
        for value, along in dict.fromkeys(pairs)
    }
    inputs = [pieces[pair] for pair in pairs]
    # The narrower node is still the user's node, under its own name.
    with Builder(g.graph, node) as copy:
        if node.op == "Reshape" and inputs[0] is not None:
            result = reshape(copy, inputs[0], shape)
        else:
            result = copy.add(node.op, inputs, node.attributes, 1)[0]
    g.nodes += copy.nodes
    return result
