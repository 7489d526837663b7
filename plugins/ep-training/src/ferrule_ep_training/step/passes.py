"""The graphs that a micro-batch runs: one adds to the gradients, the other evaluates."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import ferrule
from ferrule import passes
from ferrule.cli.common import parse_provider
from ferrule.errors import InvalidArgument
from ferrule.graph import Array, Builder, DType, Graph, Node, TensorType, Value, dims
from ferrule.runtime import Runtime
from ferrule_ep_training.gradients import differentiate
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.dropout import dropout_keys, hash_dropouts, switch_dropouts
from ferrule_ep_training.step.recompute import recompute
from ferrule_ep_training.step.state import TrainingState
from ferrule_ep_training.tasks import Task

_SCALAR = TensorType(DType.FLOAT, [])
_ONE = np.array(1, np.float32)

half_products = passes.Rewrites("mixed precision")


@half_products("MatMul")
def round_factors(g: Builder, node: Node) -> Value | None:
    if node.output.dtype is not DType.FLOAT or not any(value.rank == 2 for value in node.operands):
        return None  # Attention scores and position angles need all their bits.
    a, b = (g.Cast(value, to=DType.BFLOAT16) for value in node.operands)
    return g.Cast(a @ b, to=DType.FLOAT)


def open_runtime(settings: Settings) -> tuple[Runtime, bool]:
    """The runtime, and whether its graphs should ask for bfloat16 products."""
    name, options = parse_provider(settings.provider)
    casts = settings.precision == "bfloat16" and ferrule.has_kernel(name, "MatMul", types=["bfloat16"])
    if settings.precision == "bfloat16" and not casts:
        if "precision" in ferrule.get_manifest(name).options:
            options = {"precision": "bfloat16", **options}
        warnings.warn(f"'{name}' has no bfloat16 product of tensors that change, so those stay float32", stacklevel=2)
    return Runtime([(name, options)], settings.threads), casts


class Passes:
    """Both graphs take a micro-batch and the parameters. Training also takes keys, a scale, 1 and the gradients."""

    def __init__(
        self,
        runtime: Runtime,
        network: Network,
        task: Task,
        state: TrainingState,
        settings: Settings,
        *,
        casts: bool = False,
    ) -> None:
        self._task = task
        self._state = state
        self._settings = settings
        self._casts = casts
        training = task.graph(network)
        evaluation = task.graph(network)
        self._sites = switch_dropouts(training, settings.dropout, is_training=True)
        switch_dropouts(evaluation, None, is_training=False)
        self._fed = len(training.inputs) - len(state.parameter_views)
        training.inputs += [
            Value("dropout keys", TensorType(DType.UINT32, [self._sites, dims.symbol("keys")])),
            Value("loss scale", _SCALAR),
            Value("one", _SCALAR),
            *(Value(f"{value.name}.gradient", value.type) for value in training.inputs[self._fed :]),
        ]
        self._train = runtime.compile(training, self._add_backward)
        self._evaluate = runtime.compile(evaluation, self._add_totals)

    def _add_totals(self, graph: Graph) -> None:
        with Builder(graph) as g:
            totals = self._task.totals(g, graph.outputs[0], graph.inputs[: self._fed])
        graph.nodes += g.nodes
        graph.set_outputs(totals)

    def _add_backward(self, graph: Graph) -> None:
        count = len(self._state.parameter_views)
        parameters = graph.inputs[self._fed :][:count]
        keys, scale, one, *sums = graph.inputs[self._fed + count :]
        Builder(graph).check.equal(keys.shape[1], graph.inputs[0].shape[0] + 1, "each sample needs a key")
        graph.refresh_types()
        hash_dropouts(graph, keys)
        self._add_totals(graph)
        graph.set_outputs(graph.outputs[:1])
        graph.remove_dead_nodes()
        passes.optimize(graph, 2)  # Fused operators have the better gradients.
        (loss,) = graph.outputs
        forward_count = len(graph.nodes)
        totals = differentiate(graph, {loss: scale}, parameters, into=sums)
        if totals == sums:
            raise InvalidArgument("the loss does not depend on any of the trained weights")
        graph.set_outputs([*filter(None, totals), loss])
        if self._settings.recompute:
            recompute(graph, forward_count, one)
        if self._casts:
            passes.decompose(graph, lambda node: node.op == "Gemm")
            passes.apply(graph, half_products)

    def accumulate(self, batch: Sequence[Array], samples: Array, step: int, scale: float) -> Any:
        """Add `scale` times the gradients of the summed loss, and return that sum, which may lie on the device."""
        keys = dropout_keys(self._settings.seed, step, samples, self._sites)
        sums = self._state.gradient_views.values()
        numbers = [keys, np.array(scale, np.float32), _ONE]
        return self._train([*batch, *self._state.parameter_views.values(), *numbers, *sums], list(sums))[-1]

    def evaluate(self, batch: Sequence[Array]) -> list[Any]:
        return self._evaluate([*batch, *self._state.parameter_views.values()])
