"""The scans of RNN, GRU and LSTM. A task takes a few samples through all the steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ferrule.graph import Constant, Dim, DType, Node, Value
from ferrule.lowering import Loops, Scalar, Schedule, Store, View, scalars, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.packing import Panels
from ferrule_ep_cpu.kernels.tile import FLOAT32, RowTiles, multiply_tile

SCANS = ("ferrule.RNNScan", "ferrule.GRUScan", "ferrule.LSTMScan")

# Of the input, alpha and beta.
_ACTIVATIONS: dict[str, Callable[[Scalar, float, float], Scalar]] = {
    "sigmoid": lambda x, a, b: scalars.apply("sigmoid", x),
    "tanh": lambda x, a, b: scalars.apply("tanh", x),
    "relu": lambda x, a, b: scalars.apply("at_least", x, 0),
    "hardsigmoid": lambda x, a, b: scalars.apply("at_most", scalars.apply("at_least", x * a + b, 0), 1),
    "leakyrelu": lambda x, a, b: scalars.select(x < 0, x * a, x),
    "thresholdedrelu": lambda x, a, b: scalars.select(x > a, x, 0),
    "elu": lambda x, a, b: scalars.select(x < 0, scalars.apply("expm1", x) * a, x),
    "affine": lambda x, a, b: x * a + b,
    "scaledtanh": lambda x, a, b: scalars.apply("tanh", x * b) * a,
    "softsign": lambda x, a, b: x / (scalars.apply("abs", x) + 1),
    "softplus": lambda x, a, b: (
        scalars.apply("at_least", x, 0) + scalars.apply("log1p", scalars.apply("exp", -scalars.apply("abs", x)))
    ),
}
_ROOM = 64  # A multiple of every panel's width.


@dataclass(frozen=True)
class ScanStage:
    """Multiply [batch, hidden] by panels into the scan's sums, then make the stores for each sample and unit."""

    left: int
    panels: int
    width: int
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class RecurrentScan:
    steps: Loops
    batch: Loops
    units: Loops
    sums: int
    sums_stride: int
    stages: tuple[ScanStage, ...]


def takes_scan(node: Node) -> bool:
    weight = node.operands[1].constant
    is_known = weight is not None and weight.size > 0 and weight.dtype is DType.FLOAT
    return is_known and _ACTIVATIONS.keys() >= set(node.attributes["activations"])


def lower_scan(schedule: Schedule, node: Node) -> list[View]:
    gates, weight = node.operands[:2]
    options = node.attributes
    body = schedule.body()
    assert weight.constant is not None
    is_lstm = node.op == SCANS[2]
    total, hidden = weight.constant.shape
    batch = gates.shape[1]
    lengths = node.input(3 + is_lstm)
    extra = node.input(4 + is_lstm)
    states = [View.new(DType.FLOAT, (batch, hidden)) for _ in range(1 + is_lstm)]
    for state, initial in zip(states, node.operands[2:], strict=False):
        schedule.copy(schedule.view(initial), state, node)
    y = schedule.destination(node.output)
    stride = -(-total // _ROOM) * _ROOM
    sums = View.new(DType.FLOAT, (batch, stride))
    (steps, turn), (samples, sample), (units, unit) = (body.loop(n) for n in (gates.shape[0], batch, hidden))
    time: Dim = gates.shape[0] - 1 - turn if options["reverse"] else turn

    def current(view: View, gate: int = 0) -> Scalar:
        return body.load(view, (sample, gate * hidden + unit), op="reload")

    def given(gate: int) -> Scalar:
        return body.at(gates, (time, sample, gate * hidden + unit))

    def activate(which: int, x: Scalar, *, clipped: bool = True) -> Scalar:
        if clipped and options["clip"] is not None:
            x = scalars.apply("at_most", scalars.apply("at_least", x, -options["clip"]), options["clip"])
        return _ACTIVATIONS[options["activations"][which]](x, options["alphas"][which], options["betas"][which])

    def stage(left: View, first: int, count: int, stores: list[Store]) -> ScanStage:
        rows = schedule.view(weight).slice(0, first * hidden, count * hidden).transpose((1, 0)).as_constant()
        assert isinstance(rows, Constant)
        panels = View.of(Value.of(Panels(rows)))
        return ScanStage(body.locate(left, (0, 0))[0], body.locate(panels, (0, 0))[0], count * hidden, tuple(stores))

    def advance(*new: Scalar) -> list[Store]:
        output = new[0]
        kept = list(new)
        if lengths is not None:
            is_live = body.index(time) < body.at(lengths, (sample,)).cast(DType.INT64)
            output = scalars.select(is_live, output, 0)
            kept = [scalars.select(is_live, x, current(state)) for x, state in zip(new, states, strict=True)]
        stores = [body.store(state, (sample, unit), x) for x, state in zip(kept, states, strict=True)]
        return [*stores, body.store(y, (time, sample, unit), output)]

    h = current(states[0])
    if is_lstm:

        def gate(n: int, cell: Scalar) -> Scalar:
            x = given(n) + current(sums, n)
            return activate(0, x if extra is None else x + body.at(extra, (n * hidden + unit,)) * cell)

        c = current(states[1])
        keep = 1 - gate(0, c) if options["input_forget"] else gate(2, c)
        c = keep * c + gate(0, c) * activate(1, given(3) + current(sums, 3))
        stages = [stage(states[0], 0, 4, advance(gate(1, c) * activate(2, c, clipped=False), c))]
    elif node.op == SCANS[0]:
        stages = [stage(states[0], 0, 1, advance(activate(0, given(0) + current(sums))))]
    else:
        update, reset = (activate(0, given(n) + current(sums, n)) for n in (0, 1))
        bias = 0.0 if extra is None else body.at(extra, (unit,))
        if options["linear_before_reset"]:
            candidate = activate(1, given(2) + reset * (current(sums, 2) + bias))
            stages = [stage(states[0], 0, 3, advance((1 - update) * candidate + update * h))]
        else:
            updates, damped = (View.new(DType.FLOAT, (batch, hidden)) for _ in range(2))
            stores = [body.store(updates, (sample, unit), update), body.store(damped, (sample, unit), reset * h)]
            candidate = activate(1, given(2) + (current(sums) + bias))
            update = current(updates)
            stages = [
                stage(states[0], 0, 2, stores),
                stage(damped, 2, 1, advance((1 - update) * candidate + update * h)),
            ]
    kernel = RecurrentScan(steps, samples, units, body.locate(sums, (0, 0))[0], stride, tuple(stages))
    schedule.add(body.step(kernel, [node], 2 * gates.size * hidden))
    return [y, *states]


def generate_scan(k: Kernel, scan: RecurrentScan) -> None:
    tiles = RowTiles(k, k.dim(volume(scan.batch)))
    hidden = k.dim(volume(scan.units))
    columns = k.target.tile_columns
    task = k.tasks(tiles.count)
    top = tiles.start(task)
    bottom = tiles.start(task + 1)
    table = k.scratch(8 * k.target.tile_rows)
    with k.loop(0, k.dim(volume(scan.steps))) as turn:
        for stage in scan.stages:
            with k.loop(top, bottom) as row:
                k.store(table.at(row - top, "ptr"), k.slot(stage.left).at(row * hidden, "float"))
            with k.loop(0, stage.width, columns) as first:
                multiply_tile(
                    k,
                    FLOAT32,
                    table=table,
                    rows=bottom - top,
                    depth=hidden,
                    panel=k.slot(stage.panels).at(first * hidden, "float"),
                    out=k.slot(scan.sums).at(top * scan.sums_stride + first, "float"),
                    out_stride=4 * scan.sums_stride,
                )
            emitter = Emitter(k)
            with k.loop(top, bottom) as row:
                for unit, lanes in k.vectors(0, hidden, k.target.lanes):
                    at = Point({scan.steps[0][0]: turn, scan.batch[0][0]: row}).along(scan.units[0][0], unit, lanes)
                    for store in stage.stores:  # All that they read is read before any of it changes.
                        emitter.value(store.value, at)
                    for store in stage.stores:
                        emitter.store(store, at)
