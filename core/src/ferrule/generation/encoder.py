"""Runs the encoder of a model that has one."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.generation import speech
from ferrule.generation.signature import numpy_type
from ferrule.graph import Array
from ferrule.session.session import InferenceSession

_SOUNDS = ("input_features", "audio_features")
_USUAL_BANDS = 80


class PromptEncoder:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = {found.name: found for found in session._engine.interface.inputs}
        self._sound = next((name for name in _SOUNDS if name in self._inputs), None)
        for name in self._inputs.keys() - {"input_ids", "attention_mask", self._sound}:
            raise InvalidArgument(f"the encoder has the input '{name}', but Ferrule gives one only text or sound")

    @property
    def hears(self) -> bool:
        return self._sound is not None

    def read(self, tokens: list[int]) -> dict[str, Array]:
        mask = np.ones((1, len(tokens)), np.int64)
        return self._run({"input_ids": np.array([tokens]), "attention_mask": mask}) | {"encoder_attention_mask": mask}

    def hear(self, sound: Any, bands: int | None) -> dict[str, Array]:
        assert self._sound is not None
        declared = (self._inputs[self._sound].shape or (None, None))[1]
        bands = declared if isinstance(declared, int) else bands or _USUAL_BANDS
        return self._run({self._sound: speech.features(speech.samples_of(sound), bands)[None]})

    def _run(self, given: dict[str, Array]) -> dict[str, Array]:
        """The hidden states, or the keys and values that the decoder's layers make of them."""
        feed = {name: np.asarray(given[name], numpy_type(found)) for name, found in self._inputs.items()}
        names = (found.name for found in self._session.get_outputs())
        results = zip(names, self._session.run(None, feed), strict=True)
        return {"encoder_hidden_states" if "hidden_state" in name else name: x for name, x in results}
