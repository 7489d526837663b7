"""The metrics, against scikit-learn, SciPy and cases that are worked out here."""

import math

import numpy as np
import pytest
import scipy.stats

from ferrule_ep_training import scoring
from ferrule_ep_training.tasks.embedding import _retrieval


def test_classes_are_scored_as_scikit_learn_does(rng):
    metrics = pytest.importorskip("sklearn.metrics")
    wanted, found = rng.integers(0, 4, 200), rng.integers(1, 5, 200)  # One is never found, and one never wanted.
    scores, by_class = scoring.one_class(wanted, found, "abcdef")
    assert scores["accuracy"] == metrics.accuracy_score(wanted, found)
    assert scores["f1"] == pytest.approx(metrics.f1_score(wanted, found, average="macro"))
    table = metrics.precision_recall_fscore_support(wanted, found, zero_division=0)
    np.testing.assert_allclose([list(row.values()) for row in by_class.values()], np.transpose(table))


def test_several_labels_are_scored_as_scikit_learn_does(rng):
    metrics = pytest.importorskip("sklearn.metrics")
    wanted, found = rng.random((2, 50, 4)) < [0.1, 0.3, 0.5, 0.7]
    scores, _ = scoring.overlap(*([(str(x), n) for n, x in np.argwhere(side)] for side in (wanted, found)))
    assert scores["f1"] == pytest.approx(metrics.f1_score(wanted, found, average="micro"))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(wanted, found, average="macro"))


def test_correlations_allow_for_ties(rng):
    wanted = rng.integers(0, 5, 100).astype(float)
    found = np.round(wanted + rng.normal(size=100), 1)
    expected = {"spearman": scipy.stats.spearmanr(wanted, found)[0], "pearson": scipy.stats.pearsonr(wanted, found)[0]}
    assert scoring.correlations(wanted, found) == pytest.approx(expected)
    assert math.isnan(scoring.correlations(wanted, np.ones(100))["spearman"])


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a I-a O B-a B-a", [("a", 0, 2), ("a", 3, 4), ("a", 4, 5)]),
        ("I-a I-b I-b O I-b", [("a", 0, 1), ("b", 1, 3), ("b", 4, 5)]),
        ("S-a B-a E-a I-a", [("a", 0, 1), ("a", 1, 3), ("a", 3, 4)]),
        ("B-creative-work L-creative-work U-x", [("creative-work", 0, 2), ("x", 2, 3)]),
    ],
)
def test_entities_are_read_as_conlleval_does(tags, expected):
    assert scoring.entities(tags.split()) == expected


def test_an_answer_is_held_against_the_reference_that_fits_best():
    assert scoring.answer_match(["x", "The Eiffel Tower."], "eiffel  tower") == {"exact_match": 1, "f1": 1}
    assert scoring.answer_match(["old iron tower"], "a tower") == {"exact_match": 0, "f1": 0.5}
    assert scoring.answer_match([], "") == {"exact_match": 1, "f1": 1}
    assert scoring.answer_match([], "tower") == {"exact_match": 0, "f1": 0}


def test_rouge_counts_words_pairs_and_the_longest_common_run():
    found = scoring.rouge("The cat sat on the mat.", "on the mat a cat")
    assert found == pytest.approx({"rouge1": 8 / 11, "rouge2": 4 / 9, "rougeL": 6 / 11})


def test_a_query_ranks_its_match_among_all_texts():
    angles = np.radians([0, 90, 10, 5, 80])  # Two queries, their matches, and a negative.
    vectors = np.stack([np.cos(angles), np.sin(angles)], 1)
    found = _retrieval(vectors, np.array([0, 1]), np.array([3, 2]), np.array([2, 3, 4]))
    assert found == {"recall_at_1": 0.5, "recall_at_5": 1, "recall_at_10": 1, "mrr": 0.75}
