"""One class for each text, or for each pair of texts."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Builder, DType, TensorType, Value
from ferrule_ep_training import scoring
from ferrule_ep_training.data.examples import Example, Examples
from ferrule_ep_training.data.forms import LABEL, Row, texts_and
from ferrule_ep_training.data.labels import LITERAL_ADVICE, LabelCounts, marks_no_label
from ferrule_ep_training.models.config import PAIRS_KEY
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.heads import fit_head
from ferrule_ep_training.models.inputs import BATCH
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Head, Report, Task, TextTask
from ferrule_ep_training.tasks.classes import Classes, chosen_weights, softmax

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

_NO_AND_YES = (["0", "1"], ["false", "true"], ["no", "yes"])


class OneClass(Task):
    """Whatever the model reads."""

    metrics = ("accuracy", "f1", "loss")
    own_settings = ("class_weights",)

    @classmethod
    def survey(cls, rows: Iterable[Row], settings: Settings) -> Targets:
        counts = LabelCounts()
        for row in rows:
            counts.add(row["label"], row["place"])
        labels = counts.classes(is_literal=settings.literal_labels)
        is_verdict = [label.lower() for label in labels] in _NO_AND_YES
        facts = chosen_weights(settings, labels, counts) | ({"two_labels": labels} if is_verdict else {})
        return Targets(labels, facts=facts)

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.classes = Classes(self.config, self.record, settings)
        self.target_types = {"labels": TensorType(DType.INT64, [BATCH])}

    def label_column(self, row: Row) -> dict[str, Array]:
        return {"labels": np.array([self.classes.number(row["label"]) if "label" in row else 0], np.int64)}

    def encode(self, rows: Iterable[Row]) -> Iterator[Example]:
        return super().encode(filter(self._has_label, rows))

    def _has_label(self, row: Row) -> bool:
        label = row["label"]
        if label in self.classes or self.settings.literal_labels or not marks_no_label(label):
            return True
        self.notices.count(f"rows left out because {label!r} marks them as unlabelled", row["place"], LITERAL_ADVICE)
        return False

    def readout(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        (scores,) = outputs
        if scores.rank == 2 and scores.shape[1] == 1:  # A reranker's one score stands against 0.
            scores = g.Pad(scores, [0, 1, 0, 0])
        if scores.rank != 2 or (isinstance(scores.shape[1], int) and scores.shape[1] != len(self.classes.names)):
            raise InvalidArgument(f"the model gives {scores.type}, not a score for each of {self.classes}")
        return [scores]

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        return self.classes.cross_entropy(g, self.readout(g, outputs, inputs)[0], inputs[-1])

    def weight(self, examples: Examples, samples: Array) -> float:
        return self.classes.total_weight(examples.rows("labels", samples))

    def judge(self, examples: Examples, samples: Array, readouts: list[tuple[Array, ...]]) -> Report:
        found = np.array([scores.argmax() for (scores,) in readouts])
        return Report(*scoring.one_class(examples.rows("labels", samples), found, self.classes.names))

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        chances = [softmax(scores) for (scores,) in self.run(passes, examples, np.arange(len(examples)))[1]]
        found = [{"prediction": self.classes.names[x.argmax()], "confidence": float(x.max())} for x in chances]
        if "two_labels" in self.record and len(self.classes.names) == 2:  # What a reranker sorts by.
            yes = self.classes.number(self.record["two_labels"][1])
            found = [row | {"probability": float(x[yes])} for row, x in zip(found, chances, strict=True)]
        return found

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        return super().show(examples, sample) | {"learnt": self.classes.names[examples.rows("labels", [sample])[0]]}

    def describe(self) -> str:
        return f"{super().describe()} into {self.classes}"


class Classification(OneClass, TextTask):
    forms = texts_and(LABEL, "classify")
    head = Head("AutoModelForSequenceClassification", "SEQ_CLS")

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        """A new head on an ONNX model leaves no architecture's name."""
        return super().recognizes(config) or ("id2label" in config and not config.get("architectures"))

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        is_verdict = "two_labels" in targets.facts and draft.version > 1
        fit_head(draft, targets, keeps=lambda known: is_verdict and len(known) == 1)
        if len(draft.config["id2label"]) > 1:
            draft.config["problem_type"] = "single_label_classification"

    def encode_row(self, row: Row) -> Iterable[Example]:
        return [self.encode_texts(row, self.label_column(row))]

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return [*self.feed(examples, samples), examples.rows("labels", samples)]

    def suggestion(self, out: str) -> str:
        texts = "'some text' 'its pair'" if self.config.get(PAIRS_KEY) else "'some text'"
        return f"ferrule classify {shlex.quote(out)} {texts}"
