"""A number for each text, or for each pair of texts."""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Builder, DType, TensorType, Value
from ferrule.ops import cast, reshape
from ferrule_ep_training import scoring
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.examples import Example, Examples
from ferrule_ep_training.data.forms import LABEL, SCORE, Form, Row, Sample, mostly, texts_and
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.heads import fit_head
from ferrule_ep_training.models.inputs import BATCH
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Head, Report, TextTask, unless_literal

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes


def _has_numbers(sample: Sample) -> bool:
    return mostly(sample["label"], lambda value: cells.passes(cells.number, value))


def _has_fractions(sample: Sample) -> bool:
    """Whole numbers are classes. "0,2" may be two classes, if 0 and 2 are labels too."""
    texts = {str(value).strip() for value in sample["label"]}
    fractions = {text for text in texts if cells.passes(cells.number, text) and cells.number(text) % 1}
    return _has_numbers(sample) and any("," not in text or not texts >= set(text.split(",")) for text in fractions)


class Regression(TextTask):
    forms = (
        *texts_and(dataclasses.replace(SCORE, names=LABEL.names), "score", fits=_has_fractions),
        *texts_and(SCORE, "score", fits=_has_numbers, is_last_resort=True),
    )
    head = Head("AutoModelForSequenceClassification", "SEQ_CLS")
    defaults = Defaults(epochs=4, rate_factor=1 / 3)
    metrics = ("spearman", "pearson", "mae", "rmse", "loss")

    @classmethod
    def forms_for(cls, settings: Settings) -> Sequence[Form]:
        return cls.forms[2:] + cls.forms[:2] if settings.task else unless_literal(cls.forms, settings)

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        return super().recognizes(config) and len(config.get("id2label") or ()) == 1

    @classmethod
    def survey(cls, rows: Iterable[Row], settings: Settings) -> Targets:
        """A new head starts at the mean, and moves in steps of the spread, so that prices train as ratings do."""
        scores = np.array(array("d", (row["label"] for row in rows)))
        if scores.min() == scores.max():
            raise InvalidArgument(f"every row has the score {scores[0]:g}, so there is nothing to learn")
        return Targets(["score"], [float(scores.mean())], float(scores.std()), {"spread": float(scores.std())})

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        fit_head(draft, targets, keeps=lambda known: len(known) == 1)
        draft.config["problem_type"] = "regression"

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.target_types = {"scores": TensorType(DType.FLOAT, [BATCH])}

    def head_rate(self, rate: float) -> float:
        return rate * self.record["spread"]

    def encode_row(self, row: Row) -> Iterable[Example]:
        return [self.encode_texts(row, {"scores": np.array([row.get("label", 0)], np.float32)})]

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return [*self.feed(examples, samples), examples.rows("scores", samples)]

    def readout(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        if outputs[0].size != inputs[-1].size:
            raise InvalidArgument(f"the model gives {outputs[0].type}, not one score for each row")
        return [reshape(g, cast(g, outputs[0], DType.FLOAT), inputs[-1].shape)]

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        error = self.readout(g, outputs, inputs)[0] - inputs[-1]
        return g.ReduceSum(error * error, keepdims=0)

    def judge(self, examples: Examples, samples: Array, readouts: list[tuple[Array, ...]]) -> Report:
        wanted = examples.rows("scores", samples).astype(np.float64)
        found = np.array([score for (score,) in readouts], np.float64)
        errors = {"mae": float(np.abs(found - wanted).mean()), "rmse": math.sqrt(np.square(found - wanted).mean())}
        return Report(scoring.correlations(wanted, found) | errors)

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{"prediction": float(score)} for (score,) in self.run(passes, examples, np.arange(len(examples)))[1]]

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        return super().show(examples, sample) | {"learnt": f"{examples.rows('scores', [sample])[0]:g}"}
