"""A graph that computes its own loss: one for each sample, or their mean."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Builder, DType, Value
from ferrule.ops import cast
from ferrule_ep_training.data.examples import Examples
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Task


class OwnLoss(Task):
    defaults = Defaults(rate=1e-3)

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        assert settings.loss is not None
        self.outputs = [model.value(settings.loss).name]
        self._names = [found.name for found in model.inputs]

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return [examples.rows(name, samples) for name in self._names]

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        (output,) = outputs
        count = inputs[0].shape[0]
        if not output.dtype.is_float or output.size not in (1, count):
            raise InvalidArgument(
                f"the loss '{self.outputs[0]}' is {output.type}, but must be one float, or one for each sample"
            )
        total = g.ReduceSum(cast(g, output, DType.FLOAT), keepdims=0)
        return total if output.size == count else total * count

    def readout(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        return []

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        rows = {name: examples.rows(name, [sample])[0] for name in self._names}
        return {name: f"{x.dtype}{list(x.shape)}" for name, x in rows.items()}

    def describe(self) -> str:
        return self.outputs[0]

    def suggestion(self, out: str) -> None:
        return None
