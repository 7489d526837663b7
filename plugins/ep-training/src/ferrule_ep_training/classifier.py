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
from ferrule_ep_training.models.config import PAIRS_KEY, USUAL_LENGTH, class_names, pad_token, token_limit
from ferrule_ep_training.step.batches import micro_batches
from ferrule_ep_training.tasks import TextInputs, logits_name

_PASS_TOKENS = 2048
_PASS_OVERHEAD = 32  # What one more run costs, in tokens.


class Classifier:
    def __init__(self, path: Path, providers: Any = None) -> None:
        path = path / "model.onnx" if path.is_dir() else path
        model = read_model(path)
        self._files = TextFiles(path)
        self._inputs = TextInputs(model, self._files.settings)
        self._output = logits_name(model)
        try:
            self.labels = class_names(self._files.settings)
        except (KeyError, TypeError):
            raise InvalidArgument(f"there is no config.json with id2label beside '{path}'") from None
        self.takes_pairs = bool(self._files.settings.get(PAIRS_KEY))
        self._session = ferrule.InferenceSession(path, providers=providers)

    def probabilities(self, texts: Sequence[Sequence[str]]) -> Array:
        """[texts, labels]. Each of `texts` holds one text, or a pair."""
        limit = token_limit(self._files) or USUAL_LENGTH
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
            mask = np.arange(lengths[chosen].max()) < lengths[chosen, None]
            padded = np.full(mask.shape, pad_token(self._files.settings))
            padded[mask] = np.concatenate([encoded[n].tokens for n in chosen])
            types = np.zeros_like(padded)
            if self.takes_pairs:
                types[mask] = np.concatenate([encoded[n].types for n in chosen])
            (logits,) = self._session.run([self._output], self._inputs.feed(padded, mask, types) | fixed)
            if logits.shape != (len(chosen), len(self.labels)):
                raise InvalidArgument("this model is no classifier. To continue a text, use `ferrule generate`.")
            scores[chosen] = logits
        powers = np.exp(scores - scores.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)
