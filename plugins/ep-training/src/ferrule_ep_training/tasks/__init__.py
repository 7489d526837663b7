"""The table of tasks. A task is one file here and one entry in it; nothing else names a task."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ferrule_ep_training.tasks.base import Task

# Where columns fit several tasks, the first is taken. Files are imported on demand, so that `--help` stays quick.
TASKS = {
    "preference": "preference.Preference",
    "question-answering": "question_answering.QuestionAnswering",
    "token-classification": "token_classification.TokenClassification",
    "image-classification": "image_classification.ImageClassification",
    "seq2seq": "seq2seq.SequenceToSequence",
    "causal-lm": "causal_lm.CausalLanguageModel",
    "multi-label": "multi_label.MultiLabel",
    "regression": "regression.Regression",
    "classification": "classification.Classification",
    "embedding": "embedding.Embedding",
}


def task_class(name: str | None) -> type[Task]:
    """None is a graph with its own loss."""
    file, _, kind = ("own_loss.OwnLoss" if name is None else TASKS[name]).partition(".")
    return getattr(importlib.import_module(f"{__name__}.{file}"), kind)
