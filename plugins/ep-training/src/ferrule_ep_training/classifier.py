"""Classifies texts with a trained model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import InvalidArgument
from ferrule.formats import read_model
from ferrule.generation.text import TextFiles
from ferrule.graph import Array
from ferrule_ep_training.data.encoding import encode_within
from ferrule_ep_training.models.config import MODEL_FILE, PAIRS_KEY, USUAL_LENGTH, read_record, token_limit
from ferrule_ep_training.models.inputs import TextInputs, logits_name
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.batches import micro_batches
from ferrule_ep_training.tasks.classes import Classes, softmax

_PASS_TOKENS = 2048
_PASS_OVERHEAD = 32  # What one more run costs, in tokens.


class Classifier:
    def __init__(self, path: Path, providers: Any = None) -> None:
        path = path / MODEL_FILE if path.is_dir() else path
        model = read_model(path)
        self._files = TextFiles(path)
        self._inputs = TextInputs(model, self._files.settings)
        self._output = logits_name(model)
        config = self._files.settings
        if config.get("problem_type") not in (None, "single_label_classification"):
            raise InvalidArgument("this model does not choose one class for a text. Use `ferrule predict`.")
        self.labels = Classes(config, read_record(config), Settings()).names
        self.takes_pairs = bool(self._files.settings.get(PAIRS_KEY))
        self._session = ferrule.InferenceSession(path, providers=providers)

    def probabilities(self, texts: Sequence[Sequence[str]]) -> Array:
        """[texts, labels]. Each of `texts` holds one text, or a pair."""
        limit = token_limit(self._files.settings) or USUAL_LENGTH
        encoded = [encode_within(self._files, text, pair[0] if pair else None, limit) for text, *pair in texts]
        if cut := sum(one.is_cut for one in encoded):
            warnings.warn(f"texts cut to the model's {limit} tokens: {cut}", stacklevel=2)
        lengths = np.array([len(one.tokens) for one in encoded])
        order = lengths.argsort()
        scores = np.empty((len(texts), len(self.labels)))
        fixed = {name: constant.read() for name, constant in self._inputs.constants.items()}
        for piece in micro_batches(
            lengths[order], _PASS_TOKENS, _PASS_OVERHEAD, may_pad="attention_mask" in self._inputs.types
        ):
            chosen = order[piece]
            tokens = [np.array(encoded[n].tokens) for n in chosen]
            types = [np.array(encoded[n].types) for n in chosen] if self.takes_pairs else None
            (logits,) = self._session.run([self._output], self._inputs.feed(tokens, types) | fixed)
            if logits.shape[1:] == (1,):  # A reranker's one score stands against 0.
                logits = np.pad(logits, [(0, 0), (1, 0)])
            if logits.shape != (len(chosen), len(self.labels)):
                raise InvalidArgument("this model is no classifier. Use `ferrule predict` or `ferrule generate`.")
            scores[chosen] = logits
        return softmax(scores)
