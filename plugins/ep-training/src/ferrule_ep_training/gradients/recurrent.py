"""Recurrent layers, unrolled. So each new number of steps compiles another graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule.graph import Builder, DType, Value
from ferrule.ops import along, cast, reshape, section, transpose
from ferrule_ep_training.gradients.rules import equivalent

_ACTIVATIONS: dict[str, Callable[[Builder, Value, float, float], Value]] = {
    "relu": lambda g, x, a, b: g.Relu(x),
    "tanh": lambda g, x, a, b: g.Tanh(x),
    "sigmoid": lambda g, x, a, b: g.Sigmoid(x),
    "softsign": lambda g, x, a, b: g.Softsign(x),
    "softplus": lambda g, x, a, b: g.Softplus(x),
    "leakyrelu": lambda g, x, a, b: g.LeakyRelu(x, alpha=a),
    "elu": lambda g, x, a, b: g.Elu(x, alpha=a),
    "thresholdedrelu": lambda g, x, a, b: g.ThresholdedRelu(x, alpha=a),
    "affine": lambda g, x, a, b: x * a + b,
    "scaledtanh": lambda g, x, a, b: g.Tanh(x * b) * a,
    "hardsigmoid": lambda g, x, a, b: g.HardSigmoid(x, alpha=a, beta=b),
}


class _Cell:
    def __init__(self, g: Builder, h: Value, options: dict[str, Any]) -> None:
        self._g = g
        self._width = h.shape[1]
        self._options = options

    def gates(self, x: Value, first: int, count: int = 1) -> Value:
        """Some of the gates that lie side by side along the last axis."""
        return section(self._g, x, -1, first * self._width, (first + count) * self._width)

    def activate(self, position: int, x: Value, *, clips: bool = True) -> Value:
        g = self._g
        limit = self._options["clip"]
        if clips and limit is not None:
            x = g.Min(g.Max(x, -limit), limit)
        name, alpha, beta = (self._options[key][position] for key in ("activations", "alphas", "betas"))
        return _ACTIVATIONS[name](g, x, alpha, beta)

    def unroll(
        self, gates: Value, lengths: Value | None, step: Callable[..., list[Value]], *start: Value
    ) -> list[Value]:
        g = self._g
        states = list(start)
        outputs: list[Value] = []
        order = -1 if self._options["reverse"] else 1
        for t in range(g.check.concrete(gates.shape[0]))[::order]:
            new = step(g.Gather(gates, t), *states)
            if lengths is None:
                output = new[0]
                states = new
            else:
                is_live = g.Less(t, along(g, cast(g, lengths, DType.INT64), 0, 2))
                output = g.Where(is_live, new[0], 0)
                states = [g.Where(is_live, now, before) for now, before in zip(new, states, strict=True)]
            outputs.append(reshape(g, output, [1, *output.shape]))
        return [g.Concat(*outputs[::order], axis=0), *states]


@equivalent("ferrule.RNNScan")
def rnn(g: Builder, gates: Value, r: Value, h: Value, lengths: Value | None, **options: Any) -> list[Value]:
    cell = _Cell(g, h, options)
    weights = transpose(g, r, 1, 0)
    return cell.unroll(gates, lengths, lambda x, h: [cell.activate(0, x + h @ weights)], h)


@equivalent("ferrule.GRUScan")
def gru(
    g: Builder, gates: Value, r: Value, h: Value, lengths: Value | None, bias: Value | None, **options: Any
) -> list[Value]:
    cell = _Cell(g, h, options)
    weights = transpose(g, r, 1, 0)
    of_gates = cell.gates(weights, 0, 2)
    of_memory = cell.gates(weights, 2)
    offset = bias or 0

    def step(x: Value, h: Value) -> list[Value]:
        both = cell.activate(0, cell.gates(x, 0, 2) + h @ of_gates)
        update = cell.gates(both, 0)
        reset = cell.gates(both, 1)
        memory = (
            reset * (h @ of_memory + offset) if options["linear_before_reset"] else (reset * h) @ of_memory + offset
        )
        return [(1 - update) * cell.activate(1, cell.gates(x, 2) + memory) + update * h]

    return cell.unroll(gates, lengths, step, h)


@equivalent("ferrule.LSTMScan")
def lstm(
    g: Builder,
    gates: Value,
    r: Value,
    h: Value,
    c: Value,
    lengths: Value | None,
    peepholes: Value | None,
    **options: Any,
) -> list[Value]:
    cell = _Cell(g, h, options)
    weights = transpose(g, r, 1, 0)

    def step(x: Value, h: Value, c: Value) -> list[Value]:
        x = x + h @ weights

        def gate(n: int, c: Value) -> Value:
            return cell.activate(0, cell.gates(x, n) + (0 if peepholes is None else cell.gates(peepholes, n) * c))

        admit = gate(0, c)
        c = (1 - admit if options["input_forget"] else gate(2, c)) * c + admit * cell.activate(1, cell.gates(x, 3))
        return [gate(1, c) * cell.activate(2, c, clips=False), c]

    return cell.unroll(gates, lengths, step, h, c)
