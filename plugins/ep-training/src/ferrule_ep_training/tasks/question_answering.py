"""Finds the answer to a question in a passage. A long passage is read in windows that overlap."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from ferrule_ep_training.data.forms import Form, Role, Row, Sample, always, mostly
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.heads import PROBE, add_linear
from ferrule_ep_training.models.inputs import BATCH, LENGTH
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Head, Report, TextTask
from ferrule_ep_training.tasks.classes import softmax

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

_OVERLAP = 128  # Tokens that a window shares with the one before.
_LONGEST_ANSWER = 30  # Tokens.
_MASKED = -1e30


def _answers(value: Any) -> list[tuple[str, int | None]]:
    """Each text, and where it starts if that is given. There is none if the passage does not answer the question."""
    found = cells.structured(value)
    if isinstance(found, Mapping):  # As `datasets` keeps them: a list for each field.
        texts, starts = (cells.structured(found.get(key)) for key in ("text", "answer_start"))
        if isinstance(texts, list):
            starts = starts if isinstance(starts, list) and len(starts) == len(texts) else [None] * len(texts)
            found = [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=True)]
    items = found if isinstance(found, list) else [] if cells.is_blank(found) else [found]
    answers = [item if isinstance(item, Mapping) else {"text": item} for item in items]
    return [(cells.text(answer.get("text")), _start(answer.get("answer_start"))) for answer in answers]


def _start(value: Any) -> int | None:
    return None if cells.is_blank(value) else int(cells.number(value))


def _has_spans(sample: Sample) -> bool:
    """A plain answer is a language model's to write, unless a column says where it starts."""
    return mostly(sample["answers"], lambda value: isinstance(cells.structured(value), Mapping | list))


_QUESTION = Role("text", "the question", "question query", flags=("text", "prompt"))
_PASSAGE = Role("text_pair", "the passage", "context passage paragraph document text", flags=("context", "text_pair"))
_ANSWERS = Role(
    "answers", "the answers", "answers answer answertext", _answers, ("completion", "label"), is_target=True
)
_START = Role("start", "the answer's start", "answerstart start", _start, is_target=True)
_KIND = "a question on a passage"


class QuestionAnswering(TextTask):
    forms = (
        Form(_KIND, (_QUESTION, _PASSAGE, _ANSWERS, _START)),
        Form(_KIND, (_QUESTION, _PASSAGE, _ANSWERS), fits=_has_spans, fits_encoder=always),
    )
    head = Head("AutoModelForQuestionAnswering", "QUESTION_ANS", ("start_logits", "end_logits"))
    defaults = Defaults(batch_size=16, epochs=2, fewest_steps=150, max_length=384)
    metrics = ("f1", "exact_match", "loss")

    @classmethod
    def survey(cls, rows: Iterable[Row], settings: Settings) -> Targets:
        has_answer = {bool(row["answers"]) for row in rows}
        if True not in has_answer:
            raise InvalidArgument("no question has an answer")
        return Targets(["start", "end"], facts={"may_decline": False in has_answer})

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        if {found.name for found in draft.model.outputs} >= set(cls.head.outputs):
            return
        head, scores = add_linear(draft, draft.text_feed(PROBE), targets, per_token=True)
        sides = [
            head.emit("Gather", scores, head.tensor(side, n, np.int64), axis=2) for n, side in enumerate(targets.labels)
        ]
        head.finish({name: (side, [None]) for name, side in zip(cls.head.outputs, sides, strict=True)})

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.outputs = list(self.head.outputs)
        position = TensorType(DType.INT64, [BATCH])
        self.target_types = {"real": TensorType(DType.BOOL, [BATCH, LENGTH]), "starts": position, "ends": position}

    def _span(self, row: Row) -> tuple[int, int] | None:
        """Of the first answer, in characters."""
        if not row.get("answers"):
            return None
        passage = row["text_pair"]
        text, start = row["answers"][0]
        start = row.get("start") if start is None else start
        if start is not None and passage.startswith(text, start):
            start += len(text) - len(text.lstrip())
        else:
            places = [n for n in range(len(passage)) if passage.startswith(text.strip(), n)]
            if not places:
                raise InvalidArgument(f"the answer {text[:40]!r} is not in the passage")
            if start is not None:
                self.notices.count(
                    "answers that are not at their start, and are taken from the nearest place", row["place"]
                )
            start = min(places, key=lambda place: abs(place - (start or 0)))
        return start, start + len(text.strip())

    def encode_row(self, row: Row) -> Iterator[Example]:
        span = self._span(row)
        tokenizer = self.files.tokenizer
        question, passage = (tokenizer.encode(row[role], add_special_tokens=False) for role in ("text", "text_pair"))
        room = self.max_length - tokenizer.num_special_tokens_to_add(True)
        if not passage.ids or room < 2:
            raise InvalidArgument("the passage has no tokens, or --max-length leaves no room for them")
        if len(question) > room // 2 and len(question) + len(passage) > room:
            self.note_cut(row["place"])
            question.truncate(room // 2)
        room -= len(question)
        offsets = np.array(passage.offsets, np.int32)
        framed = tokenizer.post_process(question, passage)
        # The passage is the last run of tokens that the template did not add.
        end = max(n for n, is_added in enumerate(framed.special_tokens_mask) if not is_added) + 1
        begin = end - len(passage)
        tokens = np.array(framed.ids, np.int32)
        types = np.array(framed.type_ids, np.int8)
        first = last = -1
        if span is not None:
            first = int(np.searchsorted(offsets[:, 1], span[0], "right"))
            last = int(np.searchsorted(offsets[:, 0], span[1], "left")) - 1
        overlap = min(_OVERLAP, room // 2)
        for low in range(0, max(len(passage) - overlap, 1), room - overlap):
            high = min(low + room, len(passage))
            kept = np.r_[:begin, begin + low : begin + high, end : len(framed)]
            # A window without the whole answer points to its first token.
            target = np.array([first, last]) + begin - low if low <= first <= last < high else np.zeros(2)
            window: dict[str, Array] = {"tokens": tokens[kept], "token_types": types[kept]}
            window |= {"span": target.astype(np.int64), "offsets": offsets[low:high], "begin": np.array([begin])}
            note = {"passage": row["text_pair"], "answers": [text for text, _ in row.get("answers", ())]}
            yield Example(len(kept), 1, window, None if low else note, continues=low > 0)

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        spans = np.ascontiguousarray(examples.rows("span", samples).reshape(-1, 2).T)
        return [*self.feed(examples, samples), examples.padded("tokens", samples, 0)[1], *spans]

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        """Padding is no candidate, or the loss would depend on how a batch is cut."""
        real, *positions = inputs[-3:]
        start, end = (
            g.SoftmaxCrossEntropyLoss(g.Where(real, cast(g, scores, DType.FLOAT), _MASKED), wanted, reduction="sum")
            for scores, wanted in zip(outputs, positions, strict=True)
        )
        return (start + end) * 0.5

    def _found(
        self, examples: Examples, samples: Array, readouts: list[tuple[Array, ...]]
    ) -> Iterator[tuple[Any, Any]]:
        """Each question's note, and the best span of all its windows."""
        for positions in examples.by_row(samples):
            note = examples.note(samples[positions[0]])
            windows = [self._best_span(examples, samples[n], *readouts[n]) for n in positions]
            score, _, start, end, chance = max(windows)
            if self.record.get("may_decline") and min(window[1] for window in windows) > score:
                yield note, {"prediction": "", "confidence": None, "start": None}
            else:
                text = note["passage"][start:end]
                start += len(text) - len(text.lstrip())
                yield note, {"prediction": text.strip(), "confidence": chance, "start": start}

    @staticmethod
    def _best_span(examples: Examples, sample: int, starts: Array, ends: Array) -> tuple[float, float, int, int, float]:
        """Its score, that of no answer, its characters and its probability."""
        offsets = examples.rows("offsets", [sample])
        begin = int(examples.rows("begin", [sample])[0])
        inside = slice(begin, begin + len(offsets))
        length = np.arange(len(offsets)) - np.arange(len(offsets))[:, None]
        scores = np.where((length >= 0) & (length < _LONGEST_ANSWER), starts[inside, None] + ends[inside], -math.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        real = examples.lengths[sample]
        chance = softmax(starts[:real])[begin + first] * softmax(ends[:real])[begin + last]
        return (
            float(scores.max()),
            float(starts[0] + ends[0]),
            int(offsets[first, 0]),
            int(offsets[last, 1]),
            float(chance),
        )

    def judge(self, examples: Examples, samples: Array, readouts: list[tuple[Array, ...]]) -> Report:
        found = self._found(examples, samples, readouts)
        return Report(scoring.means([scoring.answer_match(note["answers"], x["prediction"]) for note, x in found]))

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        samples = np.arange(len(examples))
        return [found for _, found in self._found(examples, samples, self.run(passes, examples, samples)[1])]

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        first, last = examples.rows("span", [sample])
        answer = self.decode(examples.rows("tokens", [sample])[first : last + 1])
        return super().show(examples, sample) | {
            "learnt": f"{answer} (tokens {first} to {last})" if last else "no answer here"
        }
