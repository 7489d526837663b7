"""NonZero and Compress: count the elements that are not zero, list their positions, and gather by those."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import Dim, DType, Node, dims
from ferrule.lowering import Loops, Scalar, Schedule, Store, View, after_checks, scalars, volume
from ferrule.ops import with_size
from ferrule_ep_cpu.kernels.elements import is_nonzero
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.llvm.ir import Val

_LANES = 64  # Their flags fill one integer.


@dataclass(frozen=True)
class CountFlags:
    along: Loops
    flag: Scalar
    store: Store  # Its `acc` is the count.


@dataclass(frozen=True)
class ListFlags:
    along: Loops  # Its counter is a position in the mask for `flag`, and in the list for `store`.
    flag: Scalar
    count: Dim
    store: Store  # Its `acc` is a position in the mask.


def flattened(schedule: Schedule, view: View, node: Node) -> View:
    """The elements in row-major order, side by side."""
    dense = schedule.arranged(view, node)
    return View(dense.buffer, (dims.product(view.shape),), (1,), dense.offset)


def gather_along(schedule: Schedule, node: Node, x: View, positions: View, axis: int, *, is_checked: bool) -> View:
    """The node's first result: the slices of `x` at `positions`."""
    target = schedule.destination(node.outputs[0], x.order)
    body = schedule.body()
    loops, index = body.loops(target.shape, target.order)
    position = body.load(positions, [index[axis]])
    chosen = body.position(node, position, x.shape[axis]) if is_checked else body.bind(position)
    element = after_checks(body, body.load(x, with_size(index, axis, chosen)), [chosen])
    schedule.add_nest(body, loops, [body.store(target, index, element)], [node])
    return target


def _true_positions(schedule: Schedule, node: Node, mask: View, count: Dim) -> View:
    """Also gives the symbol `count` its value."""
    mask = flattened(schedule, mask, node)
    total = View.new(DType.INT64, ())
    positions = View.new(DType.INT64, [count])

    body = schedule.body()
    along, position = body.loop(mask.shape[0])
    flag = is_nonzero(body.load(mask, [position]))
    schedule.add(body.step(CountFlags(along, flag, body.store(total, (), scalars.accumulator(DType.INT64))), [node]))
    schedule.read_size(count, total, node)

    body = schedule.body()
    along, position = body.loop(mask.shape[0])
    flag = is_nonzero(body.load(mask, [position]))
    store = body.store(positions, [position], scalars.accumulator(DType.INT64))
    schedule.add(body.step(ListFlags(along, flag, count, store), [node]))
    return positions


def lower_non_zero(schedule: Schedule, node: Node) -> list[View]:
    x = schedule.view(node.operands[0])
    positions = _true_positions(schedule, node, x, node.output.shape[1])
    if len(x.shape) < 2:
        return [positions.expand(node.output.shape)]
    # Most readers transpose the result, to get a tuple in each row.
    target = schedule.destination(node.output, (1, 0))
    body = schedule.body()
    loops, (column,) = body.loops(positions.shape)
    rest = body.load(positions, [column]).bitcast(DType.UINT64)
    stores = []
    for axis in range(len(x.shape) - 1, 0, -1):
        size = body.index(dims.maximum(x.shape[axis], 1)).bitcast(DType.UINT64)
        quotient = rest / size
        stores.append(body.store(target, (axis, column), (rest - quotient * size).bitcast(DType.INT64)))
        rest = quotient
    stores.append(body.store(target, (0, column), rest.bitcast(DType.INT64)))
    schedule.add_nest(body, loops, stores, [node])
    return [target]


def lower_compress(schedule: Schedule, node: Node) -> list[View]:
    x, condition = map(schedule.view, node.operands)
    axis = node.attributes["axis"]
    if axis is None:
        x = flattened(schedule, x, node)
    axis = (axis or 0) % len(x.shape)
    positions = _true_positions(schedule, node, condition, node.output.shape[axis])
    may_overrun = not dims.is_nonnegative(x.shape[axis] - condition.shape[0])
    return [gather_along(schedule, node, x, positions, axis, is_checked=may_overrun)]


def generate_count(k: Kernel, kernel: CountFlags) -> None:
    k.tasks(1)
    emitter = Emitter(k)
    total = k.variable(0)
    length = k.dim(volume(kernel.along))
    with k.when(length > 0):
        for position, lanes in k.vectors(0, length, _LANES):
            flags = emitter.value(kernel.flag, Point().along(kernel.along[0][0], position, lanes)).splat(lanes)
            total.set(total.get() + k.intrinsic("ctpop.i64", flags.as_bits()))
    emitter.store(kernel.store, Point(acc=total.get()))


def generate_flag_list(k: Kernel, kernel: ListFlags) -> None:
    count = k.dim(kernel.count)
    k.tasks(k.min(count, 1))
    emitter = Emitter(k)
    counter = kernel.along[0][0]
    listed = k.variable(0)

    def append(position: Val) -> None:
        # Another thread may have changed the caller's mask since it was counted.
        emitter.store(kernel.store, Point().along(counter, k.min(listed.get(), count - 1), 1, position))
        listed.set(listed.get() + 1)

    for start, lanes in k.vectors(0, k.dim(volume(kernel.along)), _LANES):
        with k.true_lanes(emitter.value(kernel.flag, Point().along(counter, start, lanes)).splat(lanes)) as lane:
            append(start + lane)
    with k.loop(listed.get(), count):
        append(k.const(0))
