"""Recurrent layers over one step, as decoders and streaming models run them.

A scan gives each sample to one thread. As a plain product, the step is shared between threads and copies no state.
"""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value
from ferrule.ops import reshape, section, transpose
from ferrule.passes import Rewrites

single_steps = Rewrites("single recurrent steps")


def _is_plain_step(node: Node, activations: tuple[str, ...], lengths: Value | None) -> bool:
    gates, weight = node.operands[:2]
    options = node.attributes
    is_usual = options["activations"] == activations and options["clip"] is None and lengths is None
    return is_usual and gates.shape[0] == 1 and gates.dtype is DType.FLOAT and weight.is_known and weight.size != 0


def _gates(g: Builder, x: Value, count: int) -> list[Value]:
    hidden = x.shape[1] // count
    return [section(g, x, 1, n * hidden, (n + 1) * hidden) for n in range(count)]


@single_steps("ferrule.LSTMScan")
def lstm_step(g: Builder, node: Node) -> list[Value] | None:
    lengths = node.input(4)
    peepholes = node.input(5)
    if not _is_plain_step(node, ("sigmoid", "tanh", "tanh"), lengths):
        return None
    if peepholes is not None or node.attributes["input_forget"]:
        return None
    given, weight, h, c = node.operands[:4]
    enter, leave, keep, candidate = _gates(g, h @ transpose(g, weight, 1, 0) + reshape(g, given, given.shape[1:]), 4)
    c = g.Sigmoid(keep) * c + g.Sigmoid(enter) * g.Tanh(candidate)
    h = g.Sigmoid(leave) * g.Tanh(c)
    return [reshape(g, h, node.outputs[0].shape), h, c]


@single_steps("ferrule.GRUScan")
def gru_step(g: Builder, node: Node) -> list[Value] | None:
    if not _is_plain_step(node, ("sigmoid", "tanh"), node.input(3)) or not node.attributes["linear_before_reset"]:
        return None
    gates, weight, h = node.operands[:3]
    bias = node.input(4)
    given = _gates(g, reshape(g, gates, gates.shape[1:]), 3)
    sums = _gates(g, h @ transpose(g, weight, 1, 0), 3)
    update, reset = (g.Sigmoid(given[n] + sums[n]) for n in (0, 1))
    candidate = g.Tanh(given[2] + reset * (sums[2] if bias is None else sums[2] + bias))
    h = (1 - update) * candidate + update * h
    return [reshape(g, h, node.outputs[0].shape), h]
