"""Recurrences. Python loops run over time steps only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.graph import Array, Node
from ferrule_ep_cpu.numpy_ops.table import kernel

_ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "relu": lambda x, a, b: np.maximum(x, 0),
    "tanh": lambda x, a, b: np.tanh(x),
    "sigmoid": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "softsign": lambda x, a, b: x / (1 + np.abs(x)),
    "softplus": lambda x, a, b: np.logaddexp(x, 0),
    "leakyrelu": lambda x, a, b: np.where(x < 0, x * a, x),
    "elu": lambda x, a, b: np.where(x < 0, np.expm1(x) * a, x),
    "thresholdedrelu": lambda x, a, b: np.where(x > a, x, 0),
    "affine": lambda x, a, b: x * a + b,
    "scaledtanh": lambda x, a, b: np.tanh(x * b) * a,
    "hardsigmoid": lambda x, a, b: np.clip(x * a + b, 0, 1),
}


def _activation(node: Node, position: int, *, clipped: bool = True) -> Callable[[Array], Array]:
    name, alpha, beta = (node.attributes[key][position] for key in ("activations", "alphas", "betas"))
    function = _ACTIVATIONS[name]
    clip = node.attributes["clip"] if clipped else None
    return lambda x: function(x if clip is None else np.clip(x, -clip, clip), alpha, beta)


def _scan(
    node: Node, gates: Array, lengths: Array | None, step: Callable[..., list[Array]], *start: Array
) -> tuple[Array, ...]:
    states = list(start)
    y = np.empty((len(gates), *states[0].shape), gates.dtype)
    for t in range(len(gates))[:: -1 if node.attributes["reverse"] else 1]:
        new = step(gates[t], *states)
        if lengths is None:
            y[t] = new[0]
            states = new
        else:
            live = (t < lengths)[:, None]
            y[t] = np.where(live, new[0], 0)
            states = [np.where(live, a, b) for a, b in zip(new, states, strict=True)]
    return y, *states


@kernel("ferrule.RNNScan")
def rnn(node: Node, gates: Array, r: Array, h: Array, lengths: Array | None = None, **_: object) -> tuple[Array, ...]:
    f = _activation(node, 0)
    return _scan(node, gates, lengths, lambda x, h: [f(x + h @ r.T)], h)


@kernel("ferrule.GRUScan")
def gru(
    node: Node,
    gates: Array,
    r: Array,
    h: Array,
    lengths: Array | None = None,
    bias: Any = None,
    *,
    linear_before_reset: int,
    **_: object,
) -> tuple[Array, ...]:
    f = _activation(node, 0)
    g = _activation(node, 1)
    n = h.shape[1]
    bias = 0 if bias is None else bias

    def step(x: Array, h: Array) -> list[Array]:
        both = f(x[:, : 2 * n] + h @ r[: 2 * n].T)
        update = both[:, :n]
        reset = both[:, n:]
        memory = reset * (h @ r[2 * n :].T + bias) if linear_before_reset else (reset * h) @ r[2 * n :].T + bias
        return [(1 - update) * g(x[:, 2 * n :] + memory) + update * h]

    return _scan(node, gates, lengths, step, h)


@kernel("ferrule.LSTMScan")
def lstm(
    node: Node,
    gates: Array,
    r: Array,
    h: Array,
    c: Array,
    lengths: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int,
    **_: object,
) -> tuple[Array, ...]:
    f = _activation(node, 0)
    g = _activation(node, 1)
    squash = _activation(node, 2, clipped=False)
    n = h.shape[1]

    def step(x: Array, h: Array, c: Array) -> list[Array]:
        x = x + h @ r.T

        def gate(i: int, c: Array) -> Array:
            part = slice(i * n, (i + 1) * n)
            return f(x[:, part] if peepholes is None else x[:, part] + peepholes[part] * c)

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(x[:, 3 * n :])
        return [gate(1, c) * squash(c), c]

    return _scan(node, gates, lengths, step, h, c)


@kernel("ferrule.LinearAttentionScan")
def linear_attention(
    node: Node, q: Array, k: Array, v: Array, state: Array, keep: Array | None = None, beta: Array | None = None
) -> tuple[Array, ...]:
    batch, heads, length, size = k.shape
    width = v.shape[3]
    queries = q.reshape(batch, heads, q.shape[1] // heads, length, size)
    y = np.empty((*queries.shape[:4], width), np.float32)
    history = np.empty((batch, length if len(node.outputs) > 2 else 0, heads, size, width), np.float32)
    for t in range(length):
        state = state if keep is None else state * keep[:, :, t, :, None]
        update = v[:, :, t, None]
        if beta is not None:
            update = beta[:, :, t, None] * (update - k[:, :, t, None] @ state)
        state = state + k[:, :, t, :, None] * update
        y[:, :, :, t] = queries[:, :, :, t] @ state
        history[:, t : t + 1] = state[:, None]
    return y.reshape(*q.shape[:3], width), state, history
