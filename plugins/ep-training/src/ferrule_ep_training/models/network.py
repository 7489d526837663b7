"""A model, and the parameters that training changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Constant, Graph, Type, Value
from ferrule_ep_training.models.lora import Adapter, adapter_for, attach
from ferrule_ep_training.models.weights import matching
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.state import Layout


class Network:
    """`weights` are the initializers that may be trained. Those of the `head` are trained whole, even with LoRA."""

    def __init__(self, model: Model, weights: Sequence[str], head: Sequence[str], settings: Settings) -> None:
        self.model = model
        initializers = model.initializers
        if not weights:
            raise InvalidArgument(
                f"{model.source} has no float32 weights. Use an export that is not quantized or half."
            )
        frozen = matching(model, weights, settings.freeze, "the pattern to freeze")
        free = [name for name in weights if name not in frozen]
        self.adapters = _adapters(model, [name for name in free if name not in head], settings) if settings.lora else {}
        self._whole = [name for name in free if name in head or not settings.lora]
        self.parameters = {name: initializers[name] for name in self._whole}
        rng = np.random.default_rng(settings.seed)
        for adapter in self.adapters.values():
            self.parameters |= adapter.initial(settings.lora, rng)
        if not self.parameters:
            raise InvalidArgument("every weight is frozen, so there is nothing to train")
        shapes = {name: constant.shape for name, constant in self.parameters.items()}
        # Biases and the scales of normalisations are vectors, however an exporter has shaped them.
        vectors = {name for name in self._whole if len(shapes[name]) != 2 and sum(n > 1 for n in shapes[name]) < 2}
        self.layout = Layout(shapes, shapes.keys() - vectors)

    def graph(
        self, output: str, types: Mapping[str, Type] | None = None, fixed: Mapping[str, Constant] | None = None
    ) -> Graph:
        """A new untyped graph that takes the model's inputs, but for those in `fixed`, and then the parameters."""
        model = self.model
        types = types or {}
        fixed = fixed or {}
        inputs = [value for value in model.graph.inputs if value.name not in fixed]
        inputs += map(model.value, self._whole)
        changes = {value: Value(value.name, types.get(value.name, value.type)) for value in inputs}
        changes |= {model.value(name): Value.of(constant, name) for name, constant in fixed.items()}
        graph = model.graph.copy(inputs, [model.value(output)], changes)
        added = {name: Value(name, x.type) for name, x in self.parameters.items() if name not in model.values}
        graph.inputs += added.values()
        attach(graph, self.adapters, added)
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
