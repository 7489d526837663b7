"""What is learnt: how examples become a graph's inputs, and how its output becomes a loss."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Declaration, Model
from ferrule.graph import Array, Builder, Constant, DType, Graph, TensorType, Value, dims
from ferrule.ops import cast, reshape
from ferrule_ep_training.data.examples import IGNORED, Examples
from ferrule_ep_training.models.network import Network

_BATCH = dims.symbol("batch")
_LENGTH = dims.symbol("length")
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


class Task(abc.ABC):
    metrics: tuple[str, ...] = ("loss",)
    may_pad = True

    @abc.abstractmethod
    def graph(self, network: Network) -> Graph:
        """A new untyped graph of one output. It takes what `batch` gives, and then the parameters."""

    @abc.abstractmethod
    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        """Arrays whose first axis counts the samples."""

    @abc.abstractmethod
    def totals(self, g: Builder, output: Value, batch: Sequence[Value]) -> list[Value]:
        """Each of `metrics`, summed over the batch."""


class OwnLoss(Task):
    """The model computes its loss: one for each sample, or their mean."""

    def __init__(self, model: Model, loss: str) -> None:
        self._names = [found.name for found in model.inputs]
        self._loss = model.value(loss).name

    def graph(self, network: Network) -> Graph:
        return network.graph(self._loss)

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return [examples.rows(name, samples) for name in self._names]

    def totals(self, g: Builder, output: Value, batch: Sequence[Value]) -> list[Value]:
        count = batch[0].shape[0]
        if not output.dtype.is_float or output.size not in (1, count):
            raise InvalidArgument(
                f"the loss '{self._loss}' is {output.type}, but must be one float, or one for each sample"
            )
        total = g.ReduceSum(cast(g, output, DType.FLOAT), keepdims=0)
        return [total if output.size == count else total * count]


class TextInputs:
    """Feeds tokens to a model. A decoder's cache is empty."""

    def __init__(self, model: Model, settings: Mapping[str, object]) -> None:
        names = [found.name for found in model.inputs]
        if "input_ids" not in names:
            raise InvalidArgument(f"{model.source} has no input 'input_ids', so it is not a model of text")
        self.types: dict[str, TensorType] = {}
        self.constants: dict[str, Constant] = {}
        self._caches: dict[str, tuple[int, int, int]] = {}
        for found in model.inputs:
            dtype = getattr(found.type, "dtype", None) or DType.INT64
            if found.name in _TOKEN_INPUTS:
                if any(isinstance(size, int) for size in found.shape or ()):
                    raise InvalidArgument(
                        f"the input '{found.name}' has the fixed shape {list(found.shape or ())}. "
                        "Export the model with a dynamic batch size and length."
                    )
                self.types[found.name] = TensorType(dtype, [_BATCH, _LENGTH])
            elif found.name == "use_cache_branch":
                self.constants[found.name] = Constant.of([False])
            else:
                self._caches[found.name] = _empty_cache(found, settings)
                self.types[found.name] = TensorType(dtype, [_BATCH, *self._caches[found.name]])

    def feed(self, tokens: Array, mask: Array, token_types: Array | None = None) -> dict[str, Array]:
        given = {
            "input_ids": tokens,
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(tokens) if token_types is None else token_types,
            "position_ids": np.indices(tokens.shape)[1],
        }
        given |= {name: np.zeros((len(tokens), *shape)) for name, shape in self._caches.items()}
        return {name: np.ascontiguousarray(given[name], found.dtype.numpy) for name, found in self.types.items()}


def _empty_cache(found: Declaration, settings: Mapping[str, object]) -> tuple[int, int, int]:
    if not found.name.startswith("past") or len(found.shape or ()) != 4 or found.shape is None:
        raise InvalidArgument(
            f"the model has the input '{found.name}', but text gives only {', '.join(_TOKEN_INPUTS)} and an empty cache"
        )
    decoder = settings.get("decoder")
    known = {**settings, **(decoder if isinstance(decoder, dict) else {})}
    heads = found.shape[1] if isinstance(found.shape[1], int) else known.get("num_key_value_heads")
    size = found.shape[3] if isinstance(found.shape[3], int) else known.get("head_size", known.get("head_dim"))
    if not isinstance(heads, int) or not isinstance(size, int):
        raise InvalidArgument(f"config.json must give num_key_value_heads and head_dim, for the input '{found.name}'")
    return heads, 0, size


def logits_name(model: Model) -> str:
    names = [found.name for found in model.outputs]
    return "logits" if "logits" in names else names[0]


class _TextTask(Task):
    _labels: TensorType

    def __init__(self, model: Model, settings: Mapping[str, object]) -> None:
        self._inputs = TextInputs(model, settings)
        self._output = logits_name(model)

    def graph(self, network: Network) -> Graph:
        graph = network.graph(self._output, self._inputs.types, self._inputs.constants)
        graph.inputs.insert(0, Value("labels", self._labels))
        return graph


class Classification(_TextTask):
    metrics = ("loss", "accuracy")
    _labels = TensorType(DType.INT64, [_BATCH])

    def __init__(self, model: Model, settings: Mapping[str, object]) -> None:
        super().__init__(model, settings)
        self.may_pad = "attention_mask" in self._inputs.types

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        types = examples.padded("token_types", samples, 0)[0] if "token_types" in examples else None
        feed = self._inputs.feed(*examples.padded("tokens", samples, examples.pad_token), types)
        return [examples.rows("labels", samples), *feed.values()]

    def totals(self, g: Builder, output: Value, batch: Sequence[Value]) -> list[Value]:
        is_right = g.Equal(g.ArgMax(output, axis=1, keepdims=0), batch[0])
        loss = g.SoftmaxCrossEntropyLoss(cast(g, output, DType.FLOAT), batch[0], reduction="sum")
        return [loss, g.ReduceSum(cast(g, is_right, DType.FLOAT), keepdims=0)]


class CausalLanguageModel(_TextTask):
    _labels = TensorType(DType.INT64, [_BATCH, _LENGTH])

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        feed = self._inputs.feed(*examples.padded("tokens", samples, examples.pad_token))
        return [examples.padded("targets", samples, IGNORED)[0], *feed.values()]

    def totals(self, g: Builder, output: Value, batch: Sequence[Value]) -> list[Value]:
        rows = batch[0].size
        scores = reshape(g, cast(g, output, DType.FLOAT), [rows, output.shape[-1]])
        labels = reshape(g, batch[0], [rows])
        return [g.SoftmaxCrossEntropyLoss(scores, labels, ignore_index=IGNORED, reduction="sum")]
