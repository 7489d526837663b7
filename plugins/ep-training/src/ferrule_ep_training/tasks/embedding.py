"""A vector for each text, so that texts which belong together lie close.

The loss compares every text of a batch with all others, whichever worker or micro-batch they are in. So a step first
embeds all, then finds the loss's gradient for each vector, and then takes that back to the weights. In a large batch,
each micro-batch runs again for that, with the same dropout, so that memory stays small (Gao et al., 2021).
"""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Builder, DType, TensorType, Value
from ferrule_ep_training import scoring
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.examples import Example, Examples
from ferrule_ep_training.data.forms import SCORE, TEXT, TEXT_PAIR, Form, Role, Row, Sample, only_if_named
from ferrule_ep_training.models.config import beside, read_json
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.heads import PROBE, Appender, features_of
from ferrule_ep_training.models.inputs import BATCH
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Head, Report, TextTask
from ferrule_ep_training.tasks.classes import softmax

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

SCALE = 20.0  # Of cosines in the loss, as in sentence-transformers.
OUTPUT = "sentence_embedding"
_MOST_TEXTS = 1024  # Of one row.
_JUDGED_TOGETHER = 32  # Rows in a batch of the evaluation's loss, which grows with that number.
_QUERIES_AT_ONCE = 256
_SMALLEST_NORM = 1e-12
_POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}
_MODULES_FILE = "modules.json"
_POOLING_FILE = "1_Pooling/config.json"
_LENGTH_FILE = "sentence_bert_config.json"
_PROMPTS_FILE = "config_sentence_transformers.json"


def _texts(value: Any) -> list[str]:
    found = cells.structured(value)
    is_texts = isinstance(found, list) and (cells.is_list(value) or all(isinstance(item, str) for item in found))
    return list(map(cells.text, found)) if is_texts else [cells.text(value)]


def _negatives(columns: dict[str, Any]) -> list[str]:
    try:
        return [text for value in columns.values() if not cells.is_blank(value) for text in _texts(value)]
    except ValueError as error:
        raise ValueError(f"a negative {error}") from None


def _is_negative(name: str, values: list[Any]) -> bool:
    return bool(re.fullmatch(r"(hard)?neg(ative)?s?(passage)?\d*", name))


def _names_positives(sample: Sample) -> bool:
    """Two texts may be anything, such as a test file of pairs without its labels."""
    return any(re.match("pos|anchor", str(name).strip().lower()) for name in sample["columns"])


def _names_queries(sample: Sample) -> bool:
    return any(str(name).strip().lower() in ("query", "question") for name in sample["columns"])


_ANCHOR = dataclasses.replace(TEXT, names=f"anchor query question {TEXT.names} title")
_POSITIVE = Role(
    "positives",
    "the matching text",
    f"positive positives pos positivepassage {TEXT_PAIR.names} answer document context text content body",
    _texts,
    ("text_pair",),
)
_NEGATIVES = Role("negatives", "texts that do not match", "", _negatives, gathers=_is_negative)
_NAMED_NEGATIVES = Role("named negatives", _NEGATIVES.purpose, "", _texts, ("negative",))
_KIND = "texts to embed"


class Embedding(TextTask):
    """An example holds a row's texts: the anchor, its match, and any that do not match."""

    forms = (
        Form(_KIND, (_ANCHOR, _POSITIVE, SCORE), fits=only_if_named),
        Form(_KIND, (_ANCHOR, _POSITIVE), (_NAMED_NEGATIVES, _NEGATIVES), _names_positives, _names_queries),
    )
    head = Head("AutoModel", None, ("last_hidden_state",), is_always_merged=True)
    defaults = Defaults(epochs=3, fewest_steps=0, rate_factor=1 / 6, lora_rate=5e-4)
    metrics = ("spearman", "mrr", "recall_at_1", "recall_at_5", "recall_at_10", "pearson", "loss")
    side_files = (_MODULES_FILE, _POOLING_FILE, _LENGTH_FILE, _PROMPTS_FILE)

    @classmethod
    def survey(cls, rows: Iterable[Row], settings: Settings) -> Targets:
        if len({"label" in row for row in rows}) > 1:
            raise InvalidArgument("some files score their pairs and others do not. Train on one kind at a time.")
        return Targets()

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        """Pool as the model's files for sentence-transformers say, or else by the mean, and write such files."""
        pooling, is_normalized = _read_modules(draft.path)
        names = [found.name for found in draft.model.outputs]
        if draft.exported is not None:
            hidden, width = names[0], draft.model.outputs[0].shape[-1]  # type: ignore[index]
        else:
            hidden, (*_, width) = features_of(draft, draft.text_feed(PROBE))
        if OUTPUT not in names:
            if draft.exported is None and len(draft.probe(hidden, draft.text_feed(PROBE)).shape) != 3:
                raise InvalidArgument(
                    f"'{hidden}' has no vector for each token. Export the model with its hidden states."
                )
            _add_pooling(draft, hidden, int(width or 0), pooling, is_normalized=is_normalized)
        _write_modules(draft, int(width or 0), pooling, is_normalized=is_normalized)

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.outputs = [OUTPUT]
        declared = next((found.shape for found in model.outputs if found.name == OUTPUT), None)
        if declared is None:
            raise InvalidArgument(f"the model has no output '{OUTPUT}', so it was not trained to embed")
        width = declared[-1] if isinstance(declared[-1], int) else self.config.get("hidden_size")
        self._width = int(width or 0)
        self.target_types = {"gradients": TensorType(DType.FLOAT, [BATCH, self._width])}
        # sentence-transformers cuts there, so what lies past it would be learnt but never read.
        own_limit = read_json(beside(path, _LENGTH_FILE)).get("max_seq_length")
        if settings.max_length is None and "max_length" not in self.record and isinstance(own_limit, int):
            self.max_length = min(self.max_length, own_limit)

    def encode_row(self, row: Row) -> Iterable[Example]:
        """A row with several matches makes an example for each."""
        negatives = row.get("named negatives", []) + row.get("negatives", [])
        if row.get("positives") == [] or len(negatives) > _MOST_TEXTS - 2:
            raise InvalidArgument(f"it must have a matching text, and at most {_MOST_TEXTS - 2} that do not match")
        for count, match in enumerate([[text] for text in row.get("positives", ())] or [[]]):
            texts = [self.encode_text(text, row["place"]) for text in (row["text"], *match, *negatives)]
            columns = {"tokens": np.concatenate(texts), "ends": np.cumsum([len(text) for text in texts])}
            columns["score"] = np.array([row["label"]] if "label" in row else [], np.float64)
            yield Example(len(columns["tokens"]), 1, columns, continues=count > 0)

    @staticmethod
    def _texts_of(examples: Examples, samples: Array) -> tuple[list[Array], Array, Array]:
        """The tokens of all texts, and for each its sample and its position there."""
        rows = zip(examples.cells("tokens", samples), examples.cells("ends", samples), strict=True)
        texts = [np.split(tokens, ends[:-1]) for tokens, ends in rows]
        positions = np.concatenate([np.arange(len(row)) for row in texts])
        return [text for row in texts for text in row], np.repeat(samples, [len(row) for row in texts]), positions

    def _batch(self, texts: Sequence[Array], gradients: Array | None = None) -> list[Array]:
        given = np.zeros((len(texts), self._width)) if gradients is None else gradients
        return [*self.inputs.feed(texts).values(), given.astype(np.float32)]

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return self._batch(self._texts_of(examples, samples)[0])

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        """A stand-in with the gradients of the real one."""
        return g.ReduceSum(outputs[0] * inputs[-1], keepdims=0)

    def _embed(self, passes: Passes, texts: Sequence[Array]) -> Array:
        found: dict[int, Array] = {}
        for piece in passes.pieces(np.array([len(text) for text in texts])):
            _, vectors = passes.forward(self._batch([texts[n] for n in piece]))
            found.update(zip(piece.tolist(), vectors, strict=True))
        return np.array(passes.gather_in_order(found), np.float64)

    def backward(self, passes: Passes, examples: Examples, samples: Array, step: int) -> float:
        texts, owners, positions = self._texts_of(examples, samples)
        keys = owners * _MOST_TEXTS + positions
        lengths = np.array([len(text) for text in texts])
        tokens = int(lengths.sum()) // passes.workers
        found: dict[int, Array] = {}
        waiting = []
        for piece in passes.pieces(lengths):
            vectors, finish = passes.begin(self._batch([texts[n] for n in piece]), keys[piece], step, tokens)
            found.update(zip(piece.tolist(), vectors, strict=True))
            waiting.append((piece, finish))
        vectors = np.array(passes.gather_in_order(found), np.float64)
        loss, gradients = _loss(vectors, positions, examples.rows("score", samples))
        for piece, finish in waiting:
            finish(self._batch([texts[n] for n in piece], gradients[piece]))
        return loss / passes.workers

    def evaluate(self, passes: Passes, examples: Examples, samples: Array) -> Report:
        texts, _, positions = self._texts_of(examples, samples)
        numbers: dict[bytes, int] = {}
        which = np.array([numbers.setdefault(text.tobytes(), len(numbers)) for text in texts])
        vectors = _unit(self._embed(passes, [np.frombuffer(text, np.int32) for text in numbers]))[0]
        scores = examples.rows("score", samples)
        batches = (np.cumsum(positions == 0) - 1) // _JUDGED_TOGETHER
        losses = []
        for batch, chosen in enumerate(np.split(np.arange(len(texts)), np.flatnonzero(np.diff(batches)) + 1)):
            own_scores = scores[batch * _JUDGED_TOGETHER :][:_JUDGED_TOGETHER]
            losses += [_loss(vectors[which[chosen]], positions[chosen], own_scores)[0]] * (positions[chosen] == 0).sum()
        anchors, matches = which[positions == 0], which[positions == 1]
        if len(scores):
            found = scoring.correlations(scores, (vectors[anchors] * vectors[matches]).sum(1))
        else:
            found = _retrieval(vectors, anchors, matches, np.unique(which[positions > 0]))
        return Report({"loss": float(np.mean(losses)), **found})

    def input_forms(self) -> list[Form]:
        second = dataclasses.replace(_POSITIVE, check=lambda value: [cells.text(value)])
        alone = dataclasses.replace(_ANCHOR, names=f"{_ANCHOR.names} {_POSITIVE.names}")
        return [Form(_KIND, (_ANCHOR, second)), Form(_KIND, (alone,))]

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        texts, _, positions = self._texts_of(examples, np.arange(len(examples)))
        found = np.split(self._embed(passes, texts), np.flatnonzero(positions == 0)[1:])
        return [
            {"similarity": float(_unit(row)[0].prod(0).sum())} if len(row) > 1 else {"embedding": row[0].tolist()}
            for row in found
        ]

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        anchor, match, *negatives = map(self.decode, self._texts_of(examples, np.array([sample]))[0])
        scores = examples.rows("score", [sample])
        shown = {"input": anchor, f"as similar as {scores[0]:g} to" if len(scores) else "drawn to": match}
        return shown | {f"kept from ({n})": text for n, text in enumerate(negatives[:3], 1)}


def _unit(vectors: Array) -> tuple[Array, Array]:
    norms = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _SMALLEST_NORM)
    return vectors / norms, norms


def _loss(vectors: Array, positions: Array, scores: Array) -> tuple[float, Array]:
    """And its gradient for each vector."""
    units, norms = _unit(vectors)
    is_anchor = positions == 0
    anchors, others = units[is_anchor], units[~is_anchor]
    cosines = anchors @ others.T
    matches = np.arange(len(anchors)), np.flatnonzero(positions[~is_anchor] == 1)
    if len(scores):
        slopes = np.zeros_like(cosines)
        loss, slopes[matches] = _ranking_loss(cosines[matches], scores)
    else:  # Each anchor has to pick its own match from all texts of the batch.
        chances = softmax(SCALE * cosines)
        loss = float(-np.log(chances[matches]).mean())
        chances[matches] -= 1
        slopes = chances * (SCALE / len(anchors))
    gradients = np.empty_like(units)
    gradients[is_anchor] = slopes @ others
    gradients[~is_anchor] = slopes.T @ anchors
    return loss, (gradients - units * (gradients * units).sum(1, keepdims=True)) / norms


def _ranking_loss(cosines: Array, scores: Array) -> tuple[float, Array]:
    """CoSENT: of two pairs, that with the higher score should have the higher cosine. So scores may have any scale."""
    excess = np.where(scores[:, None] < scores, np.exp(SCALE * (cosines[:, None] - cosines)), 0)
    total = 1 + excess.sum()
    return float(np.log(total)), SCALE * (excess.sum(1) - excess.sum(0)) / total


def _retrieval(vectors: Array, anchors: Array, matches: Array, candidates: Array) -> dict[str, float]:
    """Each distinct anchor searches all other texts of the data, but for itself."""
    relevant: dict[int, set[int]] = {}
    for anchor, match in zip(anchors.tolist(), np.searchsorted(candidates, matches).tolist(), strict=True):
        relevant.setdefault(anchor, set()).add(match)
    queries = list(relevant)
    corpus = vectors[candidates]
    rows = []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        chosen = queries[start : start + _QUERIES_AT_ONCE]
        for query, cosines in zip(chosen, vectors[chosen] @ corpus.T, strict=True):
            wanted = list(relevant[query])
            rivals = cosines[(candidates != query) | (query in candidates[wanted])]
            ranks = np.array([(rivals >= cosine).sum() for cosine in cosines[wanted]])
            rows.append({f"recall_at_{k}": float((ranks <= k).mean()) for k in (1, 5, 10)} | {"mrr": 1 / ranks.min()})
    return scoring.means(rows)


def _read_modules(model: Path) -> tuple[str, bool]:
    """The pooling, and whether vectors get the length 1."""
    if (listed := beside(model, _MODULES_FILE)) is None:
        return "mean", True
    try:
        kinds = [str(module["type"]).rpartition(".")[2] for module in json.loads(listed.read_bytes())]
    except (KeyError, TypeError, ValueError):
        raise InvalidArgument(f"'{listed}' is no list of sentence-transformers' modules") from None
    config = read_json(beside(model, _POOLING_FILE))
    flagged = [key.removeprefix("pooling_mode_") for key, value in config.items() if "_mode_" in key and value is True]
    named = config.get("pooling_mode", [])
    modes = flagged or ([named] if isinstance(named, str) else named) or ["mean"]
    pooling = next((short for short, long in _POOLINGS.items() if modes in ([short], [long])), None)
    if pooling is None or kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InvalidArgument(
            f"the model has the modules {', '.join(kinds)}, and pools by {' and '.join(modes)}. Only a transformer "
            "that pools by the mean, the first token or the last can be trained to embed. Choose another model."
        )
    return pooling, "Normalize" in kinds


def _add_pooling(draft: Draft, hidden: str, width: int, pooling: str, *, is_normalized: bool) -> None:
    head = Appender(draft.proto, hidden, "pooling")
    emit = head.emit
    row = head.real_tokens()
    if pooling == "mean":
        vectors = head.mean(hidden, row)
    elif pooling == "lasttoken" and row is not None:
        later = emit("CumSum", row, head.tensor("axis", 2, np.int64), reverse=1, exclusive=1)
        vectors = head.mean(hidden, emit("Relu", emit("Sub", row, later)))
    else:
        vectors = emit("Gather", hidden, head.tensor("token", 0 if pooling == "cls" else -1, np.int64), axis=1)
    if is_normalized:
        vectors = emit("LpNormalization", vectors, axis=1, p=2)
    head.finish({"last_hidden_state": (hidden, [None, width]), OUTPUT: (vectors, [width])})


def _write_modules(draft: Draft, width: int, pooling: str, *, is_normalized: bool) -> None:
    """In the layout that every release of sentence-transformers reads."""
    for name in (_LENGTH_FILE, _PROMPTS_FILE):
        if draft.exported is None and (found := beside(draft.path, name)) is not None:
            shutil.copyfile(found, draft.folder / name)
    folders = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if is_normalized else {})
    modules = [
        {"idx": n, "name": str(n), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, folder) in enumerate(folders.items())
    ]
    modes = {f"pooling_mode_{long}": short == pooling for short, long in _POOLINGS.items()}
    (draft.folder / _POOLING_FILE).parent.mkdir(exist_ok=True)
    for name, content in ((_MODULES_FILE, modules), (_POOLING_FILE, {"word_embedding_dimension": width, **modes})):
        (draft.folder / name).write_text(json.dumps(content, indent=2))
