"""A tag for each word: named entities, or parts of speech. A word is tagged by its first piece."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Builder, DType, TensorType, Value
from ferrule.ops import reshape
from ferrule_ep_training import scoring
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.examples import IGNORED, Example, Examples
from ferrule_ep_training.data.forms import TEXT, Form, Role, Row, Sample, mostly
from ferrule_ep_training.data.labels import LabelCounts
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.heads import fit_head
from ferrule_ep_training.models.inputs import BATCH, LENGTH
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Head, Report, TextTask
from ferrule_ep_training.tasks.classes import Classes, chosen_weights

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

_OUTSIDE = "O"
_WORD = re.compile(r"\w+|[^\w\s]")  # Of a text that comes unsplit.


def _items(value: Any) -> list[Any]:
    """A list, or a text with spaces between its items."""
    found = cells.structured(value)
    if not (items := found if isinstance(found, list) else cells.text(found).split()):
        raise ValueError("is empty")
    return items


def _words(value: Any) -> list[str]:
    return [word if isinstance(word, str) and not word.strip() else cells.text(word) for word in _items(value)]


def _tags(value: Any) -> list[str]:
    return list(map(cells.label, _items(value)))


def _has_lists(sample: Sample) -> bool:
    return mostly(sample["words"], lambda value: isinstance(cells.structured(value), list))


def _has_entity_tags(sample: Sample) -> bool:
    rows = [_tags(value) for value in sample["tags"] if cells.passes(_tags, value)]
    tags = {tag for row in rows for tag in row}
    return any(len(row) > 1 for row in rows) and all(x == _OUTSIDE or scoring.ENTITY_TAG.fullmatch(x) for x in tags)


_WORDS = Role("words", "the words", "tokens words text sentence", _words, ("text",))
_TAGS = Role("tags", "the tags", "nertags tags labels ner label tag upos postags", _tags, ("label",), is_target=True)


class TokenClassification(TextTask):
    forms = (Form("words to tag", (_WORDS, _TAGS), fits=lambda x: _has_lists(x) or _has_entity_tags(x)),)
    head = Head("AutoModelForTokenClassification", "TOKEN_CLS")
    defaults = Defaults(epochs=3)
    metrics = ("f1", "macro_f1", "precision", "recall", "accuracy", "loss")
    own_settings = ("class_weights",)

    @classmethod
    def survey(cls, rows: Iterable[Row], settings: Settings) -> Targets:
        counts = LabelCounts()
        for row in rows:
            for tag in row["tags"]:
                if tag != str(IGNORED):
                    counts.add(tag, row["place"])
        if len(labels := counts.ordered()) < 2:
            raise InvalidArgument(f"the words have only the tags {labels}, but there must be two or more")
        return Targets(labels, facts=chosen_weights(settings, labels, counts))

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        fit_head(draft, targets, per_token=True)

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.classes = Classes(self.config, self.record, settings)
        self.target_types = {"tags": TensorType(DType.INT64, [BATCH, LENGTH])}
        self._has_entities = any(map(scoring.ENTITY_TAG.fullmatch, self.classes.names))

    def encode_row(self, row: Row) -> Iterator[Example]:
        """A sentence that is too long makes several examples."""
        text, spans = _spans(row)
        if len(tags := row.get("tags", [self.classes.names[0]] * len(spans))) != len(spans):
            raise InvalidArgument(f"it has {len(spans)} words, but {len(tags)} tags")
        numbers = np.array([IGNORED if tag == str(IGNORED) else self.classes.number(tag) for tag in tags], np.int32)
        tokenizer = self.files.tokenizer
        whole = tokenizer.encode(text, add_special_tokens=False)
        if not whole.ids:
            raise InvalidArgument("the text has no tokens")
        # A piece belongs to the word in which it ends. A lone mark for a space ends just before its word.
        ends = np.array([end for _, end in whole.offsets])
        owners = np.searchsorted(spans[:, 0], ends, "left") - 1
        is_inside = (owners >= 0) & (ends <= spans[owners, 1])
        words, first = np.unique(owners[is_inside], return_index=True)
        starts = np.full(len(spans), -1)
        starts[words] = np.flatnonzero(is_inside)[first]
        framed = tokenizer.post_process(whole)
        inner = [n for n, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        before, after = framed.ids[: inner[0]], framed.ids[inner[-1] + 1 :]
        room = max(self.max_length - len(before) - len(after), 1)
        for count, (low, high) in enumerate(_windows(starts, len(ends), room)):
            own = starts[low:high]
            offset = 0 if low == 0 else own[0]
            tokens = before + whole.ids[offset : starts[high] if high < len(starts) else None][:room] + after
            places = np.where((own >= 0) & (own - offset < room), own - offset + len(before), -1).astype(np.int32)
            targets = np.full(len(tokens), IGNORED, np.int32)
            targets[places[places >= 0]] = numbers[low:high][places >= 0]
            columns = {"tokens": np.array(tokens, np.int32), "targets": targets, "places": places}
            columns["tags"] = numbers[low:high]
            yield Example(len(tokens), int((targets != IGNORED).sum()), columns, continues=count > 0)

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return [*self.feed(examples, samples), examples.padded("targets", samples, IGNORED)[0]]

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        tokens = inputs[-1].size
        scores = reshape(g, outputs[0], [tokens, len(self.classes.names)])
        return self.classes.cross_entropy(g, scores, reshape(g, inputs[-1], [tokens]))

    def readout(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        return [g.ArgMax(outputs[0], axis=2, keepdims=0)]

    def weight(self, examples: Examples, samples: Array) -> float:
        return self.classes.total_weight(examples.rows("targets", samples)) or 1

    def _sentences(self, examples: Examples, samples: Array, readouts: list[tuple[Array, ...]]) -> Iterator[Array]:
        """For each, its words' tags [2, words]: the right ones and those found. A word with no piece is outside."""
        outside = self.classes.number(_OUTSIDE) if _OUTSIDE in self.classes else 0
        for positions in examples.by_row(samples):
            places = examples.cells("places", samples[positions])
            found = [np.where(at >= 0, readouts[n][0][at], outside) for n, at in zip(positions, places, strict=True)]
            yield np.stack([examples.rows("tags", samples[positions]), np.concatenate(found)])

    def judge(self, examples: Examples, samples: Array, readouts: list[tuple[Array, ...]]) -> Report:
        names = self.classes.names
        sentences = [tags[:, tags[0] != IGNORED] for tags in self._sentences(examples, samples, readouts)]
        wanted, found = np.concatenate(sentences, axis=1)
        by_word = Report(*scoring.one_class(wanted, found, names))
        if not self._has_entities:
            return by_word

        def entities(side: int) -> Iterator[tuple[str, tuple[int, ...]]]:
            for n, tags in enumerate(sentences):
                yield from ((kind, (n, *span)) for kind, *span in scoring.entities([names[x] for x in tags[side]]))

        scores, by_class = scoring.overlap(entities(0), entities(1))
        return Report(scores | {"accuracy": by_word.scores["accuracy"]}, by_class)

    def input_forms(self) -> list[Form]:
        words = dataclasses.replace(_WORDS, key="text", check=_words_or_text, names=f"tokens words {TEXT.names}")
        return [Form(self.forms[0].kind, (words,))]

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        samples = np.arange(len(examples))
        found = []
        for row, numbers in zip(
            rows, self._sentences(examples, samples, self.run(passes, examples, samples)[1]), strict=True
        ):
            text, spans = _spans(row)
            tags = [self.classes.names[number] for number in numbers[1]]
            added: dict[str, Any] = {"prediction": tags}
            if isinstance(row["text"], str):
                added["words"] = [text[start:end] for start, end in spans]
            if self._has_entities:
                places = [
                    (kind, int(spans[low, 0]), int(spans[high - 1, 1])) for kind, low, high in scoring.entities(tags)
                ]
                added["entities"] = [{"text": text[a:b], "label": kind, "start": a, "end": b} for kind, a, b in places]
            found.append(added)
        return found

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        pairs = zip(examples.rows("tokens", [sample]), examples.rows("targets", [sample]), strict=True)
        tagged = [f"{self.decode([token]).strip()}/{self.classes.names[tag]}" for token, tag in pairs if tag != IGNORED]
        return super().show(examples, sample) | {"learnt": " ".join(tagged)}

    def describe(self) -> str:
        return f"{super().describe()} into {self.classes}"


def _words_or_text(value: Any) -> list[str] | str:
    return _words(value) if isinstance(cells.structured(value), list) else cells.text(value)


def _spans(row: Row) -> tuple[str, Array]:
    """The sentence, and where each word starts and ends in it."""
    words = row.get("words") or row["text"]
    if isinstance(words, str):
        return words, np.array([found.span() for found in _WORD.finditer(words)])
    lengths = np.array([len(word) for word in words])
    ends = np.cumsum(lengths + 1) - 1
    return " ".join(words), np.stack([ends - lengths, ends], axis=1)


def _windows(starts: Array, total: int, room: int) -> Iterator[tuple[int, int]]:
    """Runs of words with at most `room` pieces, unless one word has more. `starts` is -1 for a word with none."""
    words = np.flatnonzero(starts >= 0)
    low = 0
    offset = 0
    for word, end in zip(words[1:], [*starts[words[2:]], total], strict=False):
        if end - offset > room:
            yield low, int(word)
            low = int(word)
            offset = starts[word]
    yield low, len(starts)
