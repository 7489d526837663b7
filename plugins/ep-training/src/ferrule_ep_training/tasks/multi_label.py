"""Any number of labels for each text, or for each pair of texts."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Builder, DType, TensorType, Value
from ferrule.ops import cast
from ferrule_ep_training import scoring
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.examples import Example, Examples
from ferrule_ep_training.data.forms import LABEL, Form, Role, Row, Sample, texts_and
from ferrule_ep_training.data.labels import LabelCounts
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.heads import fit_head
from ferrule_ep_training.models.inputs import BATCH
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Head, Report, TextTask, unless_literal
from ferrule_ep_training.tasks.classes import Classes, chosen_weights

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

# Each label's loss is small beside the mean over all, and a head at the body's rate learns only to say no.
_HEAD_RATE = 1e-2
_PLURALS = "labels intents tags categories classes topics genres"


def _labels(value: Any) -> list[str]:
    """A list, or a text with one kind of separator between its labels."""
    found = cells.structured(value)
    if cells.is_blank(found):
        return []
    if isinstance(found, str):
        mark = next((mark for mark in "\n|;," if mark in found), ",")
        found = [part for part in found.split(mark) if part.strip()]
    if not isinstance(found, list):
        return [cells.label(found)]
    if any(cells.is_list(item) for item in found):
        raise ValueError("is a list of lists, but must be one of labels")
    if len(found) > 2 and all(item in (0, 1) for item in found):  # A 0 or 1 for each label.
        return [str(position) for position, item in enumerate(found) if item]
    return list(dict.fromkeys(map(cells.label, found)))


def _has_sets(sample: Sample) -> bool:
    """A class's name may hold a comma. A set shares a member with another label."""
    if any(isinstance(cells.structured(value), list) for value in sample["label"]):
        return True
    texts = {value for value in sample["label"] if isinstance(value, str) and not isinstance(value, cells.ClassName)}
    if any(re.fullmatch(r"\s*[-+]?\d+,\d+\s*", text) for text in texts):  # Or is it a decimal comma?
        return False
    sets = [_labels(text) for text in texts if cells.passes(_labels, text)]
    uses = Counter(label for found in sets for label in found)
    is_plural = str(sample["columns"][-1]).strip().lower() in _PLURALS.split()
    enough = any if is_plural else all
    return any(len(found) > 1 and enough(uses[x] > 1 for x in found) for found in sets)


def _is_flag(name: str, values: list[Any]) -> bool:
    return bool(values) and all(
        str(x).strip().lower().removesuffix(".0") in ("0", "1", "true", "false") for x in values
    )


def _flagged(flags: dict[str, Any]) -> list[str]:
    for name, value in flags.items():
        if not cells.is_blank(value) and not _is_flag(name, [value]):
            raise ValueError(f"{name!r} is {str(value)[:40]!r}, but must be 0 or 1")
    return [str(name) for name, value in flags.items() if not cells.is_blank(value) and cells.verdict(value)]


_LABELS = dataclasses.replace(LABEL, purpose="the labels", names=f"{LABEL.names} {_PLURALS}", check=_labels)
_FLAGS = Role("label", "the labels", "", _flagged, is_target=True, gathers=_is_flag)


def _has_several_flags(sample: Sample) -> bool:
    return len(sample["columns"]) > 3 or (len(sample["columns"]) == 3 and "text_pair" not in sample)


class MultiLabel(TextTask):
    forms = (
        *texts_and(_LABELS, "label", fits=_has_sets),
        *texts_and(_FLAGS, "label", fits=_has_several_flags, is_last_resort=True),
    )
    head = Head("AutoModelForSequenceClassification", "SEQ_CLS")
    defaults = Defaults(epochs=8, fewest_steps=450)
    metrics = ("f1", "macro_f1", "precision", "recall", "accuracy", "loss")
    own_settings = ("class_weights",)

    @classmethod
    def forms_for(cls, settings: Settings) -> Sequence[Form]:
        return unless_literal(cls.forms, settings)

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        return config.get("problem_type") == "multi_label_classification"

    @classmethod
    def survey(cls, rows: Iterable[Row], settings: Settings) -> Targets:
        counts = LabelCounts()
        total = 0
        for row in rows:
            total += 1
            for label in row["label"]:
                counts.add(label, row["place"])
        if not (labels := counts.ordered()):
            raise InvalidArgument("no row has a label")
        log_odds = [math.log((counts[label] + 0.5) / (total - counts[label] + 0.5)) for label in labels]
        facts = chosen_weights(settings, labels, counts, lambda count: max(total - count, 1) / count)
        return Targets(labels, log_odds, facts=facts)

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        fit_head(draft, targets)
        draft.config["problem_type"] = "multi_label_classification"

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.classes = Classes(self.config, self.record, settings)
        self.target_types = {"labels": TensorType(DType.FLOAT, [BATCH, len(self.classes.names)])}

    def head_rate(self, rate: float) -> float:
        return max(rate, _HEAD_RATE)

    def encode_row(self, row: Row) -> Iterable[Example]:
        numbers = sorted(self.classes.number(label) for label in row.get("label", ()))
        return [self.encode_texts(row, {"labels": np.array(numbers, np.int32)})]

    def _flags(self, examples: Examples, samples: Array) -> Array:
        flags = np.zeros((len(samples), len(self.classes.names)), np.float32)
        for row, numbers in zip(flags, examples.cells("labels", samples), strict=True):
            row[numbers] = 1
        return flags

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return [*self.feed(examples, samples), self._flags(examples, samples)]

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        """Binary cross-entropy, as a mean over the labels. A class's weight counts where a row has it."""
        scores = cast(g, outputs[0], DType.FLOAT)
        flags = inputs[-1]
        losses = flags * g.constant(self.classes.weights, DType.FLOAT) * g.Softplus(-scores)
        losses += (1 - flags) * g.Softplus(scores)
        return g.ReduceSum(losses, keepdims=0) / len(self.classes.names)

    def judge(self, examples: Examples, samples: Array, readouts: list[tuple[Array, ...]]) -> Report:
        wanted = self._flags(examples, samples) > 0
        found = np.array([scores > 0 for (scores,) in readouts])
        names = self.classes.names
        scores, by_class = scoring.overlap(*([(names[x], n) for n, x in np.argwhere(side)] for side in (wanted, found)))
        return Report(scores | {"accuracy": float((wanted == found).all(1).mean())}, by_class)

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        found = []
        for (scores,) in self.run(passes, examples, np.arange(len(examples)))[1]:
            chosen = [n for n in np.argsort(-scores, kind="stable") if scores[n] > 0]
            chances = [1 / (1 + math.exp(-scores[n])) for n in chosen]
            found.append({"prediction": [self.classes.names[n] for n in chosen], "confidence": chances})
        return found

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        labels = [self.classes.names[number] for number in examples.rows("labels", [sample])]
        return super().show(examples, sample) | {"learnt": ", ".join(labels) or "no label"}

    def describe(self) -> str:
        return f"{super().describe()} with {self.classes}"
