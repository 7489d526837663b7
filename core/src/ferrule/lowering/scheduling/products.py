"""Turns groups around a matrix product, a convolution or attention into their kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ferrule.graph import Dim, DType, Node, Value, dims
from ferrule.lowering.elements.body import Body, Index
from ferrule.lowering.elements.reductions import reduced_count, window_of, window_source
from ferrule.lowering.ir.kernels import Attention, Product
from ferrule.lowering.ir.memory import View
from ferrule.lowering.ir.scalars import Scalar, accumulator, merge_loops
from ferrule.lowering.scheduling.groups import Group
from ferrule.lowering.scheduling.nests import by_cost, channels_last
from ferrule.lowering.scheduling.schedule import Schedule, merge_stores
from ferrule.passes.matching import permutation


def multiply(
    body: Body, left: View, right: View, target: View, epilogue: Callable[[Index, Scalar], Scalar]
) -> tuple[Product, View]:
    """The kernel for `target = epilogue(left @ right)`, and its `Step.right`."""
    shape = target.shape
    left = left.expand((*shape[:-1], left.shape[-1]))
    right = right.expand((*shape[:-2], *right.shape[-2:]))
    # Leading axes along which the right operand stays the same are just more rows.
    varying = [axis for axis, stride in enumerate(right.strides[:-2]) if stride != 0]
    batch, outer = body.loops([size if axis in varying else 1 for axis, size in enumerate(shape[:-1])])
    rows, inner = body.loops([1 if axis in varying else size for axis, size in enumerate(shape[:-1])])
    columns, column = body.loop(shape[-1])
    index = (*(a + b for a, b in zip(outer, inner, strict=True)), column)
    value = epilogue(index, accumulator(DType.INT32 if left.dtype.is_integer else DType.FLOAT))
    slot, address = body.locate(left, (*index[:-1], 0))
    left_rows, (left_address,) = merge_loops(rows, [body.index(address)])
    rows, (store,) = merge_stores(rows, [body.store(target, index, value)])
    kernel = Product(
        batch=batch,
        rows=rows,
        columns=columns,
        taps=(),
        depth=left.shape[-1],
        dtype=left.dtype,
        left_slot=slot,
        left_rows=left_rows,
        left_address=left_address,
        left_mask=None,
        left_step=left.strides[-1],
        right=body.matrix(right, outer[:-1], "right"),
        store=store,
    )
    return kernel, right.transpose([*varying, len(shape) - 2, len(shape) - 1])


def lower_product(schedule: Schedule, group: Group, node: Node, left: View | None = None) -> View:
    """`left` is a copy of the left operand to read in its place."""
    result = group.root.output
    left = left or schedule.view(node.operands[0])
    right = schedule.view(node.operands[1])
    if left.dtype is not DType.FLOAT:  # Neighbours along the depth are read as one word.
        left = left if left.strides[-1] == 1 else schedule.arranged(left, node)
        if right.strides[-2] != 1 and right.as_constant() is None:
            rank = len(right.shape)
            right = schedule.arranged(right, node, (*range(rank - 2), rank - 1, rank - 2))
    target = schedule.destination(result, _order_for_reshape(result))
    body = schedule.body(group.nodes)
    kernel, right = multiply(body, left, right, target, lambda at, total: body.given(node.output, total, result, at))
    schedule.add(body.step(kernel, by_cost(group), _flops(node), right))
    return target


def _order_for_reshape(result: Value) -> tuple[int, ...] | None:
    """Where whole rows are reordered and then reshaped, as when heads are joined, the layout that spares a copy."""
    user = result.only_user
    if user is None or user.op != "Transpose" or all(reader.op != "Reshape" for reader in user.output.users):
        return None
    order = tuple(permutation(user))
    return order if order[-1] == result.rank - 1 else None


def _flops(node: Node) -> Dim:
    return 2 * node.output.size * reduced_count(node)


def lower_convolution(schedule: Schedule, group: Group, node: Node) -> View:
    """Rows are output positions and the depth is the input's channels, so nothing like im2col is stored."""
    x = schedule.view(node.operands[0])
    bias = node.input(2)
    result = group.root.output
    order = channels_last(result.rank)
    x = x if x.strides[1] == 1 else schedule.arranged(x, node, order)
    target = schedule.workplace(result, order)
    body = schedule.body(group.nodes)
    found = window_of(body, node)
    groups = node.attributes["group"]
    weight = schedule.view(node.operands[1])
    width = weight.shape[0] // groups
    depth = weight.shape[1]
    tap_counts = list[Dim](found.kernel)
    # [group, *taps, depth, columns]
    right = replace(
        weight,
        shape=(groups, *found.kernel, depth, width),
        strides=(weight.strides[0] * width, *weight.strides[2:], weight.strides[1], weight.strides[0]),
    )
    is_padded = (found.pads_begin[-1], found.pads_end[-1]) != (0, 0)
    if groups == 1 and found.kernel[-1] > 1 and not is_padded and x.strides[-1] * found.dilations[-1] == depth:
        # The taps along the last axis follow each other in memory, so they are one longer row.
        depth = depth * found.kernel[-1]
        tap_counts[-1] = 1
        shape = (groups, *tap_counts, depth, width)
        right = right.reshape(shape) or View.dense(schedule.arranged(right, node).buffer, shape)
    batch, (which,) = body.loops([groups])
    rows, (image, *position) = body.loops((result.shape[0], *result.shape[2:]))
    columns, column = body.loop(width)
    taps, tap = body.loops(tap_counts)
    index = (image, which * width + column, *position)
    total = accumulator(node.output.dtype)
    value = body.given(node.output, total if bias is None else total + body.at(bias, index[1:2]), result, index)
    source, bounds = window_source(found, x.shape[2:], tuple(position), tap)
    slot, address = body.locate(x, (image, which * weight.shape[1], *source))
    mask = body.inside(bounds)
    left_rows, (left_address, *masks) = merge_loops(rows, [body.index(address), *(() if mask is None else (mask,))])
    rows, (store,) = merge_stores(rows, [body.store(target, index, value)])
    kernel = Product(
        batch=batch,
        rows=rows,
        columns=columns,
        taps=taps,
        depth=depth,
        dtype=x.dtype,
        left_slot=slot,
        left_rows=left_rows,
        left_address=left_address,
        left_mask=masks[0] if masks else None,
        left_step=1,
        right=body.matrix(right, (which, *tap), "right"),
        store=store,
    )
    rank = len(right.shape)
    kept = [axis for axis, size in enumerate(right.shape) if size != 1 or axis >= rank - 2]
    schedule.add(body.step(kernel, by_cost(group), _flops(node), right.transpose(kept)))
    return target


def lower_attention(schedule: Schedule, group: Group) -> View:
    node = group.root
    product = group.heavy
    scores = node.operands[0]
    causal_offset = node.input(2)
    shape = node.output.shape
    rank = len(shape)
    length = scores.shape[-1]
    # Heads lie side by side, which is how the next product wants them.
    order = (0, rank - 2, *range(1, rank - 2), rank - 1) if rank > 3 else None
    target = schedule.destination(node.output, order)
    body = schedule.body(group.nodes)
    batch, outer = body.loops(shape[:-2])
    rows, row = body.loop(shape[-2])
    columns, column = body.loop(length)

    def over_batch(view: View) -> View:
        return view.expand((*shape[:-2], *view.shape[-2:]))

    query = key = None
    depth: Dim = 0
    if product is None:
        score = body.at(scores, (*outer, row, column))
    else:
        score = body.given(product.output, accumulator(scores.dtype), scores, (*outer, row, column))
        query, key = (body.matrix(over_batch(schedule.view(x)), outer) for x in product.operands)
        depth = product.operands[0].shape[-1]
    value = body.matrix(over_batch(schedule.view(node.operands[1])), outer)
    output = body.matrix(target, outer)
    kernel = Attention(
        batch=batch,
        rows=rows,
        columns=columns,
        depth=depth,
        width=shape[-1],
        query=query,
        key=key,
        value=value,
        output=output,
        score=score,
        zeroes=node.attributes["zeroes"],
        causal_offset=None if causal_offset is None else body.at(causal_offset, (*outer, 0, 0)),
    )
    flops = 2 * dims.product(shape[:-1]) * length * (depth + shape[-1])
    schedule.add(body.step(kernel, [node, *(other for other in group.nodes if other is not node)], flops))
    return target
