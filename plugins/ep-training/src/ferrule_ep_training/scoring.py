"""The usual metrics, each as a fraction. One that the data does not define, as a constant's correlation, is NaN."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from ferrule.graph import Array

ByClass: TypeAlias = dict[str, dict[str, float]]
Entity: TypeAlias = tuple[str, int, int]  # Its kind, its first word and the word after its last.

ENTITY_TAG = re.compile(r"([BIESLU])[-_](.+)", re.DOTALL)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u9fff"  # Thai, Japanese and Chinese count by characters.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _rates(hits: float, found: float, wanted: float) -> dict[str, float]:
    precision = hits / found if found else 0.0
    recall = hits / wanted if wanted else 0.0
    return {"precision": precision, "recall": recall, "f1": 2 * hits / (found + wanted) if hits else 0.0}


def overlap(
    wanted: Iterable[tuple[str, Hashable]], found: Iterable[tuple[str, Hashable]]
) -> tuple[dict[str, float], ByClass]:
    """Each item is a class and where it occurs. Gives the micro averages with `macro_f1`, and each class's figures."""
    truth = set(wanted)
    claimed = set(found)
    hits, claims, support = (Counter(name for name, _ in items) for items in (truth & claimed, claimed, truth))
    by_class = {
        name: _rates(hits[name], claims[name], support[name]) | {"support": support[name]}
        for name in sorted(support | claims)
    }
    macro = float(np.mean([rates["f1"] for rates in by_class.values()])) if by_class else 0.0
    return _rates(hits.total(), len(claimed), len(truth)) | {"macro_f1": macro}, by_class


def one_class(wanted: Array, found: Array, names: Sequence[str]) -> tuple[dict[str, float], ByClass]:
    scores, by_class = overlap(*([(names[x], n) for n, x in enumerate(side)] for side in (wanted, found)))
    return {"accuracy": float(np.mean(wanted == found)), "f1": scores["macro_f1"]}, by_class


def entities(tags: Sequence[str]) -> list[Entity]:
    """As conlleval reads tags: an entity may also start with I. BIOES and BILOU end one with E, S, L or U."""
    found: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        if (parts := ENTITY_TAG.fullmatch(tag)) is None:
            is_open = False
            continue
        mark, kind = parts.groups()
        if is_open and mark in "IEL" and found[-1][0] == kind:
            found[-1] = kind, found[-1][1], position + 1
        else:
            found.append((kind, position, position + 1))
        is_open = mark in "BI"
    return found


def pearson(a: Array, b: Array) -> float:
    a, b = (side.astype(np.float64) - side.mean(dtype=np.float64) for side in (a, b))
    spread = math.sqrt((a @ a) * (b @ b))
    return float(a @ b / spread) if spread else math.nan


def _ranks(x: Array) -> Array:
    """Ties share the mean of their ranks."""
    _, where, counts = np.unique(x, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[where]


def correlations(wanted: Array, found: Array) -> dict[str, float]:
    return {"spearman": pearson(_ranks(wanted), _ranks(found)), "pearson": pearson(wanted, found)}


def perplexity(loss: float) -> float:
    return math.exp(min(loss, math.log(np.finfo(np.float64).max) - 1))


def _shared_f1(wanted: Sequence[Hashable], found: Sequence[Hashable]) -> float:
    return _rates((Counter(wanted) & Counter(found)).total(), len(found), len(wanted))["f1"]


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def answer_match(answers: Sequence[str], found: str) -> dict[str, float]:
    """SQuAD's figures, against the answer that fits best. With no answers, only an empty one is right."""
    words = _answer_words(found)
    wanted = list(filter(None, map(_answer_words, answers))) or [[]]
    f1 = max(_shared_f1(answer, words) if answer else float(not words) for answer in wanted)
    return {"exact_match": float(words in wanted), "f1": f1}


def _common_subsequence(a: Sequence[str], b: Sequence[str]) -> int:
    """The length of the longest."""
    lengths = np.zeros(len(b) + 1, np.int64)
    words = np.array(b, object)
    for word in a:
        lengths[1:] = np.maximum.accumulate(np.maximum(lengths[1:], lengths[:-1] + (words == word)))
    return int(lengths[-1])


def rouge(reference: str, found: str) -> dict[str, float]:
    """F-measures, without stemming."""
    a, b = (_WORD.findall(text.lower()) for text in (reference, found))
    return {
        "rouge1": _shared_f1(a, b),
        "rouge2": _shared_f1(list(itertools.pairwise(a)), list(itertools.pairwise(b))),
        "rougeL": _rates(_common_subsequence(a, b), len(b), len(a))["f1"],
    }


def means(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
