"""What a task provides: its columns, its encoding of a row, its head, its loss, its metrics and its predictions."""

from __future__ import annotations

import abc
import dataclasses
import functools
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.generation.text import TextFiles
from ferrule.graph import Array, Builder, Constant, Graph, TensorType, Value
from ferrule.providers import move
from ferrule_ep_training.data.encoding import encode_within
from ferrule_ep_training.data.examples import Example, Examples
from ferrule_ep_training.data.forms import Form, Row
from ferrule_ep_training.data.notices import Notices
from ferrule_ep_training.models.config import USUAL_LENGTH, read_config, read_record, token_limit
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.inputs import TextInputs, logits_name
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.settings import Settings

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

LOWER_IS_BETTER = ("loss", "perplexity", "mae", "rmse")


@dataclass(frozen=True)
class Head:
    """How transformers and peft name a model for the task."""

    auto_class: str
    peft_type: str | None
    outputs: tuple[str, ...] = ("logits",)
    is_always_merged: bool = False  # Its users' library takes no adapter from a folder that has a config.json.

    def request(self, *, has_pairs: bool = False) -> dict[str, Any]:
        """What to export. It names no labels and no seed, so that one export serves all."""
        return {"auto_class": self.auto_class, "outputs": self.outputs, "pairs": has_pairs, "labels": None, "seed": 0}


@dataclass(frozen=True)
class Defaults:
    batch_size: int = 32
    epochs: int = 5
    fewest_steps: int = 300  # A new head needs about this many, however little data there is.
    rate: float | None = None  # In place of one that goes by the model's width.
    rate_factor: float = 1.0  # Of the rate that suits a classifier of the model's width.
    lora_rate: float = 1e-3
    max_length: int = USUAL_LENGTH
    dropout: float | None = None  # The model's own.


@dataclass(frozen=True)
class Report:
    scores: dict[str, float]
    by_class: dict[str, dict[str, float]] = field(default_factory=dict)


class Task(abc.ABC):
    """The class methods serve before there is a model. `path` is the model's file, with its tokenizer beside it."""

    forms: ClassVar[tuple[Form, ...]] = ()
    head: ClassVar[Head]
    defaults: ClassVar[Defaults] = Defaults()
    metrics: ClassVar[tuple[str, ...]] = ("loss",)  # The first that an evaluation gives says which weights are best.
    own_settings: ClassVar[tuple[str, ...]] = ()  # Those that only some tasks take.
    side_files: ClassVar[tuple[str, ...]] = ()  # That `adapt` writes for the result.
    compares_with_start: ClassVar[bool] = False  # Whether it needs `Passes.reference`.
    writes_text: ClassVar[bool] = False
    rows_at_once: ClassVar[int] = 256  # To predict for.
    may_pad = True
    max_new_tokens: int | None = None  # In a prediction that is a text.
    max_length: int | None = None

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        """Whether the columns alone may choose this task for a model with this configuration."""
        return True

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        """Whether a model with this configuration, but with no record of its training, is one for this task."""
        ending = cls.head.auto_class.removeprefix("AutoModel")
        return any(ending and str(name).endswith(ending) for name in config.get("architectures") or ())

    @classmethod
    def forms_for(cls, settings: Settings) -> Sequence[Form]:
        return cls.forms

    @classmethod
    def survey(cls, rows: Iterable[Row], settings: Settings) -> Targets:
        """Look at the training data before the model is touched."""
        return Targets()

    @classmethod  # noqa: B027
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        """Give the model its head, or refuse it."""

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        self.settings = settings
        self.path = path
        self.config = read_config(path)
        self.record = read_record(self.config)
        self.notices = Notices(skips_bad_rows=settings.skip_bad_rows)
        self.outputs = [logits_name(model)]
        self.input_types: dict[str, TensorType] = {}
        self.fixed_inputs: dict[str, Constant] = {}
        self.target_types: dict[str, TensorType] = {}

    def encode(self, rows: Iterable[Row]) -> Iterator[Example]:
        for row in rows:
            try:
                yield from list(self.encode_row(row))
            except InvalidArgument as error:
                self.notices.bad_row(InvalidArgument(f"{row['place']}: {error}"))

    def encode_row(self, row: Row) -> Iterable[Example]:
        """A row to predict for has no target. Its examples get any."""
        raise NotImplementedError

    def graph(self, network: Network) -> Graph:
        """A new untyped graph that takes what `batch` gives, and then the weights."""
        graph = network.graph(self.outputs, self.input_types, self.fixed_inputs)
        inputs = len(graph.inputs) - len(network.weights)
        graph.inputs[inputs:inputs] = [Value(f"target.{name}", found) for name, found in self.target_types.items()]
        return graph

    @abc.abstractmethod
    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        """The model's inputs, and then the targets."""

    @abc.abstractmethod
    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        """Summed over the batch. `inputs` are what `batch` gives."""

    def readout(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        """What judging and predicting need, each with a row for each sample."""
        return list(outputs)

    def weight(self, examples: Examples, samples: Array) -> float:
        """What the summed loss is divided by."""
        return float(examples.counts[samples].sum())

    def head_rate(self, rate: float) -> float:
        """The default for a new output layer."""
        return rate

    def backward(self, passes: Passes, examples: Examples, samples: Array, step: int) -> float:
        """Add this worker's part of the gradients of the batch's mean loss, and return its part of that loss."""
        scale = 1 / self.weight(examples, samples)
        pieces = [samples[piece] for piece in passes.pieces(examples.lengths[samples])]
        losses = [
            passes.accumulate(self.batch(examples, x), self.dropout_rows(x), step, scale, is_last=x is pieces[-1])
            for x in pieces
        ]
        return scale * sum(float(move(loss, None)) for loss in losses)

    def dropout_rows(self, samples: Array) -> Array:
        """A number for each row of the batch, on which its masks depend."""
        return samples

    def run(self, passes: Passes, examples: Examples, samples: Array) -> tuple[float, list[tuple[Array, ...]]]:
        """The mean loss, and each sample's readout, from all workers."""
        loss = 0.0
        found: dict[int, tuple[Array, ...]] = {}
        for piece in passes.pieces(examples.lengths[samples]):
            part, *readouts = passes.forward(self.batch(examples, samples[piece]))
            loss += float(part)
            found |= {int(position): tuple(readout[n] for readout in readouts) for n, position in enumerate(piece)}
        return sum(passes.gather(loss)) / (self.weight(examples, samples) or 1), passes.gather_in_order(found)

    def evaluate(self, passes: Passes, examples: Examples, samples: Array) -> Report:
        loss, readouts = self.run(passes, examples, samples)
        report = self.judge(examples, samples, readouts)
        return Report({"loss": loss, **report.scores}, report.by_class)

    def judge(self, examples: Examples, samples: Array, readouts: list[tuple[Array, ...]]) -> Report:
        return Report({})

    def input_forms(self) -> list[Form]:
        """The layouts of data to predict for."""
        forms = [form for form in self.forms if self.record.get("kind") in (None, form.kind)]
        inputs = (tuple(role for role in form.required if not role.is_target) for form in forms)
        return [Form(form.kind, required) for form, required in zip(forms, inputs, strict=True)]

    def encode_input(self, row: Row) -> Iterable[Example]:
        return self.encode_row(row)

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """The columns to add to each row. `examples.groups` says which row an example is from."""
        raise NotImplementedError

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        """An example as the model sees it, and what of it is learnt."""
        return {}

    def describe(self) -> str:
        return str(self.settings.task)

    def suggestion(self, out: str) -> str | None:
        """A command that tries the result."""
        return f"ferrule predict {shlex.quote(out)} --data FILE --out predictions.csv"


class TextTask(Task):
    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.inputs = TextInputs(model, self.config)
        self.input_types = self.inputs.types
        self.fixed_inputs = self.inputs.constants
        self.may_pad = "attention_mask" in self.input_types
        limit = token_limit(self.config)
        asked = settings.max_length
        if asked is not None and limit is not None and asked > limit:
            raise InvalidArgument(f"max_length is {asked}, but the model reads at most {limit} tokens")
        usual = self.record.get("max_length") or self.defaults.max_length
        self.max_length: int = asked or min(limit or usual, usual)

    @functools.cached_property
    def files(self) -> TextFiles:
        return TextFiles(self.path)

    def note_cut(self, place: str) -> None:
        self.notices.note_cut(place, self.max_length)

    def encode_text(self, text: str, place: str) -> Array:
        return self.encode_texts({"text": text, "place": place}, {}).columns["tokens"]

    def encode_texts(self, row: Row, targets: dict[str, Array]) -> Example:
        """A row's text, or its pair of texts as one input."""
        encoded = encode_within(self.files, row["text"], row.get("text_pair"), self.max_length)
        if encoded.is_cut:
            self.note_cut(row["place"])
        columns = {"tokens": np.array(encoded.tokens, np.int32), **targets}
        if "text_pair" in row:
            columns["token_types"] = np.array(encoded.types, np.int8)
        return Example(len(encoded.tokens), 1, columns)

    def feed(self, examples: Examples, samples: Array) -> list[Array]:
        types = examples.cells("token_types", samples) if "token_types" in examples else None
        return list(self.inputs.feed(examples.cells("tokens", samples), types).values())

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self.files.tokenizer.decode(list(map(int, tokens)), skip_special_tokens=False))

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        return {"input": self.decode(examples.rows("tokens", [sample]))}


def unless_literal(forms: Sequence[Form], settings: Settings) -> Sequence[Form]:
    """For a task that is told from classification by its labels: `literal_labels` makes each label a class."""
    if not settings.literal_labels:
        return forms
    return [dataclasses.replace(form, fits=lambda _: False) for form in forms]
