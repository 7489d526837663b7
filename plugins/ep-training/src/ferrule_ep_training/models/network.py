"""A model, and the parameters that training changes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Constant, Graph, Type, Value
from ferrule_ep_training.models.lora import Adapter, adapter_for, attach, products
from ferrule_ep_training.models.weights import matching, uses
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.packing import BITS, Packing


class Network:
    """A model as it is, with nothing to train."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.adapters: dict[str, Adapter] = {}
        self.parameters: dict[str, Constant] = {}
        self.decayed: set[str] = set()
        # Matrices that are not trained. A graph takes them as inputs, since a provider would copy a constant.
        self.frozen: dict[str, Constant] = {}
        self.packings: dict[str, Packing] = {}

    @classmethod
    def trainable(cls, model: Model, weights: Sequence[str], head: Sequence[str], settings: Settings) -> Network:
        """`weights` are the initializers that may be trained. Those of the `head` are trained whole, even with LoRA."""
        network = cls(model)
        initializers = model.initializers
        if not weights:
            raise InvalidArgument(
                f"{model.source} has no float32 weights. Use an export that is not quantized or half."
            )
        frozen = matching(model, weights, settings.freeze, "the pattern to freeze")
        free = [name for name in weights if name not in frozen]
        if settings.lora:
            network.adapters = _adapters(model, [name for name in free if name not in head], settings)
        whole = [name for name in free if name in head or not settings.lora]
        network.parameters = {name: initializers[name] for name in whole}
        rng = np.random.default_rng(settings.seed)
        for adapter in network.adapters.values():
            network.parameters |= adapter.initial(settings.lora, rng)
        if not network.parameters:
            raise InvalidArgument("every weight is frozen, so there is nothing to train")
        shapes = {name: constant.shape for name, constant in network.parameters.items()}
        # Biases and the scales of normalisations are vectors, however an exporter has shaped them.
        vectors = {name for name in whole if len(shapes[name]) != 2 and sum(n > 1 for n in shapes[name]) < 2}
        network.decayed = shapes.keys() - vectors
        network._freeze([name for name in weights if name not in network.parameters], BITS[settings.frozen_weights])
        if settings.frozen_weights != "float32" and not network.frozen:
            raise InvalidArgument("frozen_weights is set, but no matrix is frozen. Give --lora or --freeze.")
        return network

    def _freeze(self, names: Sequence[str], bits: int) -> None:
        for name in names:
            value = self.model.values[name]
            assert value.constant is not None
            shape = value.constant.shape
            if len(shape) < 2 or not value.size or any("Conv" in node.op for node, _ in uses(value)):
                continue  # These are small, and a provider does more with a constant filter.
            self.frozen[name] = value.constant
            if bits < BITS["float32"]:
                is_inner_layer = products(value) and not name.startswith("lm_head")
                self.packings[name] = Packing(bits if is_inner_layer else max(bits, BITS["8bit"]), shape)

    def at_start(self) -> Network:
        """The model before training. It shares the frozen weights."""
        start = Network(self.model)
        start.frozen = dict(self.frozen)
        start.packings = self.packings
        start._freeze([name for name in self.parameters if name in self.model.values], BITS["float32"])
        return start

    @property
    def weights(self) -> dict[str, Constant]:
        """What a graph takes after the model's inputs."""
        return self.parameters | self.frozen

    @functools.cached_property
    def first_uses(self) -> dict[str, int]:
        """For each weight, the position of the first node that computes with it."""
        position = {node: n for n, node in enumerate(self.model.graph.nodes)}
        values = self.model.values
        found = {
            x: min((position[node] for node, _ in uses(values[x])), default=0) for x in self.weights if x in values
        }
        return found | {name: found[x.weight] for x in self.adapters.values() for name in x.names}

    def stored(self, name: str, first: int, size: int) -> Array:
        """A stretch of a weight's flat tensor as a worker holds it at the start."""
        weight = self.weights[name].read()
        if (packing := self.packings.get(name)) is not None:
            width = packing.packed_shape[1]
            weight = packing.pack(weight[first // width : math.ceil((first + size) / width)])
            first %= width
        return weight.reshape(-1)[first : first + size]

    def graph(
        self,
        outputs: Sequence[str],
        types: Mapping[str, Type] | None = None,
        fixed: Mapping[str, Constant] | None = None,
        model: Model | None = None,
    ) -> Graph:
        """A new untyped graph that takes the model's inputs, but for those in `fixed`, and then the `weights`.

        Another `model` may stand in, which has the same weights under the same names.
        """
        model = model or self.model
        types = types or {}
        fixed = fixed or {}
        inputs = [value for value in model.graph.inputs if value.name not in fixed]
        inputs += [model.values[name] for name in self.weights if name in model.values]
        changes = {value: Value(value.name, types.get(value.name, value.type)) for value in inputs}
        changes |= {model.value(name): Value.of(constant, name) for name, constant in fixed.items()}
        graph = model.graph.copy(inputs, list(map(model.value, outputs)), changes)
        copied = {value.name: value for value in graph.inputs}
        parameters = {name: copied.get(name) or Value(name, x.type) for name, x in self.weights.items()}
        graph.inputs = [*(value for value in graph.inputs if value.name not in parameters), *parameters.values()]
        attach(graph, self.adapters, parameters)
        return graph

    def initializer(self, name: str, trained: Mapping[str, Array]) -> Array:
        """What an initializer holds in the result."""
        if name in trained:
            return trained[name]
        original = self.model.values[name].read({})
        return self.adapters[name].merged(original, trained) if name in self.adapters else original


def _adapters(model: Model, weights: Sequence[str], settings: Settings) -> dict[str, Adapter]:
    scale = 2 if settings.lora_alpha is None else settings.lora_alpha / settings.lora
    found = {name: adapter for name in weights if (adapter := adapter_for(model.values[name], scale))}
    if not found:
        raise InvalidArgument("the model has no linear layer that LoRA can adapt")
    if settings.lora_targets:
        chosen = matching(model, list(found), settings.lora_targets, "the LoRA target")
    else:  # All but an output layer over the vocabulary.
        chosen = {name for name in found if not name.startswith("lm_head")}
    return {name: adapter for name, adapter in found.items() if name in chosen}
