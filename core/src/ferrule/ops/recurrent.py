"""LSTM, GRU and RNN: one matrix product over all the steps, then a scan for each direction."""

from __future__ import annotations

from typing import Any

from ferrule.graph import Builder, Checker, DType, TensorType, Value
from ferrule.graph.rules import composite, type_rule
from ferrule.ops.common import FLOATS, INDICES, Floats, Strings, along, cast, full, reshape, section, transpose, widen

# The defaults of the parameters that each activation takes: alpha, then beta.
ACTIVATIONS: dict[str, Floats] = {
    "relu": (), "tanh": (), "sigmoid": (), "softsign": (), "softplus": (), "leakyrelu": (0.01,), "elu": (1.0,),
    "thresholdedrelu": (1.0,), "affine": (1.0, 0.0), "scaledtanh": (1.0, 1.0), "hardsigmoid": (0.2, 0.5),
}  # fmt: skip


def _scan_types(
    check: Checker,
    count: int,
    gates: Value,
    r: Value,
    h: Value,
    lengths: Value | None,
    functions: int,
    activations: Strings,
    alphas: Floats,
    betas: Floats,
) -> list[TensorType]:
    """What the three scans share.

    `gates` is [steps, batch, count * hidden]: the input's share of each gate, with the biases, in ONNX's order.
    `r` is [count * hidden, hidden], so a step adds `h @ r.T`. States are [batch, hidden]. The results are the state
    after each step, [steps, batch, hidden], and the last states. With `reverse` the steps run from last to first.
    A step at or past a row's entry in `lengths`, which may be any number, keeps the state and outputs zeros.
    `activations` are in lower case, with one alpha and one beta each. A `clip` bounds the gates before them.
    """
    dtype = check.dtype(gates, r, h, among=[DType.FLOAT, DType.DOUBLE])
    steps = check.rank(gates, 3)[0]
    batch, hidden = check.rank(h, 2)
    check.shape(gates, steps, batch, count * hidden)
    check.shape(r, count * hidden, hidden)
    if lengths is not None:
        check.dtype(lengths, among=INDICES)
        check.shape(lengths, batch)
    if not len(activations) == len(alphas) == len(betas) == functions:
        check.fail(f"it must have {functions} activations for each direction")
    for name in activations:
        check.choice("activations", name, *ACTIVATIONS)
    return [TensorType(dtype, (steps, batch, hidden)), h.tensor]


@type_rule("ferrule.RNNScan")
def rnn_scan_type(
    check: Checker,
    gates: Value,
    r: Value,
    h: Value,
    lengths: Value | None = None,
    *,
    reverse: int,
    activations: Strings,
    alphas: Floats,
    betas: Floats,
    clip: float | None = None,
) -> list[TensorType]:
    return _scan_types(check, 1, gates, r, h, lengths, 1, activations, alphas, betas)


@type_rule("ferrule.GRUScan")
def gru_scan_type(
    check: Checker,
    gates: Value,
    r: Value,
    h: Value,
    lengths: Value | None = None,
    bias: Value | None = None,
    *,
    reverse: int,
    activations: Strings,
    alphas: Floats,
    betas: Floats,
    clip: float | None = None,
    linear_before_reset: int = 0,
) -> list[TensorType]:
    """The gates are update, reset, hidden. `bias`, [hidden], joins the hidden gate's product with `r`."""
    types = _scan_types(check, 3, gates, r, h, lengths, 2, activations, alphas, betas)
    if bias is not None:
        check.dtype(h, bias)
        check.shape(bias, h.shape[1])
    return types


@type_rule("ferrule.LSTMScan")
def lstm_scan_type(
    check: Checker,
    gates: Value,
    r: Value,
    h: Value,
    c: Value,
    lengths: Value | None = None,
    peepholes: Value | None = None,
    *,
    reverse: int,
    activations: Strings,
    alphas: Floats,
    betas: Floats,
    clip: float | None = None,
    input_forget: int = 0,
) -> list[TensorType]:
    """The gates are input, output, forget, cell. `peepholes`, [3 * hidden], are for the first three."""
    types = _scan_types(check, 4, gates, r, h, lengths, 3, activations, alphas, betas)
    check.dtype(h, c, peepholes)
    check.shape(c, *h.shape)
    if peepholes is not None:
        check.shape(peepholes, 3 * h.shape[1])
    return [*types, h.tensor]


_CELLS = {"RNN": (1, ("tanh",)), "GRU": (3, ("sigmoid", "tanh")), "LSTM": (4, ("sigmoid", "tanh", "tanh"))}


def _layer(
    g: Builder,
    cell: str,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    states: list[Value | None],
    peepholes: Value | None = None,
    *,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    activations: Strings = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    **options: Any,
) -> list[Value]:
    check = g.check
    count, usual = _CELLS[cell]
    ways = 1 + (direction == "bidirectional")
    check.choice("direction", direction, "forward", "reverse", "bidirectional")
    dtype = check.dtype(x, w, r, bias, peepholes, *states, among=FLOATS)
    check.rank(x, 3)
    x = widen(g, transpose(g, x, 1, 0, 2) if layout else x)
    steps, batch, width = x.shape
    hidden = hidden_size or check.rank(r, 3)[2]
    size = count * hidden
    expected = [(w, (ways, size, width)), (r, (ways, size, hidden)), (bias, (ways, 2 * size))]
    expected += [(s, (batch, ways, hidden) if layout else (ways, batch, hidden)) for s in states]
    for value, shape in [*expected, (peepholes, (ways, 3 * hidden))]:
        if value is not None:
            check.shape(value, *shape)
    names = tuple(name.lower() for name in activations) or usual * ways
    alphas, betas = (_parameters(names, given, i) for i, given in enumerate((activation_alpha, activation_beta)))

    def part(value: Value, way: int, axis: int = 0) -> Value:
        return widen(g, g.Squeeze(section(g, value, axis, way, way + 1), [axis]))

    runs = []
    for way in range(ways):
        gates = x @ transpose(g, part(w, way), 1, 0)
        extra = peepholes and part(peepholes, way)
        if bias is not None:
            outer, inner = (section(g, part(bias, way), 0, i * size, (i + 1) * size) for i in (0, 1))
            if options.get("linear_before_reset"):
                extra = section(g, inner, 0, 2 * hidden, size)
                inner = g.Pad(section(g, inner, 0, 0, 2 * hidden), [0, hidden])
            gates = gates + (outer + inner)
        start = [
            full(g, [batch, hidden], 0, x.dtype) if s is None else part(s, way, 1 if layout else 0) for s in states
        ]
        mine = slice(way * len(usual), (way + 1) * len(usual))
        y, *last = g.emit(
            f"ferrule.{cell}Scan",
            gates,
            part(r, way),
            *start,
            lengths,
            extra,
            outputs=1 + len(states),
            reverse=int(way == 1 or direction == "reverse"),
            activations=names[mine],
            alphas=alphas[mine],
            betas=betas[mine],
            **options,
        )
        if lengths is not None:
            last = [g.Where(g.Less(0, along(g, lengths, 0, 2)), s, 0) for s in last]
        runs.append([reshape(g, y, [steps, 1, batch, hidden]), *(reshape(g, s, [1, batch, hidden]) for s in last)])
    y, *last = (g.Concat(*parts, axis=-3) if ways == 2 else parts[0] for parts in zip(*runs, strict=True))
    if layout:
        y = transpose(g, y, 2, 0, 1, 3)
        last = [transpose(g, s, 1, 0, 2) for s in last]
    return [cast(g, value, dtype) for value in (y, *last)]


def _parameters(names: Strings, given: Floats, position: int) -> Floats:
    """Each activation that takes this parameter uses up the next given one."""
    left = iter(given)
    defaults = (ACTIVATIONS.get(name, ()) for name in names)
    return tuple(next(left, own[position]) if position < len(own) else 0.0 for own in defaults)


@composite("RNN", "GRU")
def rnn_or_gru(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    return _layer(g, g.check.op, x, w, r, bias, sequence_lens, [initial_h], **attributes)


@composite("LSTM")
def lstm(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    return _layer(g, "LSTM", x, w, r, bias, sequence_lens, [initial_h, initial_c], peepholes, **attributes)
