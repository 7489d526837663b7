"""How far a quantized model is from its source, and how much faster."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import InvalidArgument
from ferrule.graph import Array
from ferrule_quantize.samples import Samples

_RACE_SECONDS = 1.0
_LEAST_TURNS = 3


def open_session(path: Path) -> ferrule.InferenceSession:
    """It stores no plan, which would hold the weights of every model that is tried."""
    return ferrule.InferenceSession(path, providers=[("cpu", {"store_plans": False})])


def _floats(result: Any) -> Iterator[Array]:
    if isinstance(result, dict):
        yield np.array(list(result.values()))
    elif isinstance(result, list):
        for item in result:
            yield from _floats(item)
    elif isinstance(result, np.ndarray) and result.dtype.kind == "f":
        yield result


class Judge:
    def __init__(self, session: ferrule.InferenceSession, samples: Samples) -> None:
        self._session = session
        self._samples = samples
        self._right = [session.run(None, feed) for feed in samples]
        if not any(True for _ in _floats(self._right)):
            raise InvalidArgument(
                "the model has no output of floats, so its error cannot be measured. Give no samples."
            )

    def error(self, session: ferrule.InferenceSession) -> float:
        """Of the worst output: the root mean square of its difference, over that of its values."""
        sums = np.zeros((len(self._right[0]), 2))
        for feed, right in zip(self._samples, self._right, strict=True):
            for total, ours, theirs in zip(sums, session.run(None, feed), right, strict=True):
                found = list(_floats(ours))
                expected = list(_floats(theirs))
                if [x.shape for x in found] != [x.shape for x in expected]:
                    return np.inf
                for x, y in zip(found, expected, strict=True):
                    is_same = (x == y) | (np.isnan(x) & np.isnan(y))
                    total += (
                        np.square(x[~is_same].astype(np.float64) - y[~is_same]).sum(),
                        np.square(y[np.isfinite(y)], dtype=np.float64).sum(),
                    )
        differences, magnitudes = sums.T
        errors = np.sqrt(differences / np.maximum(magnitudes, 1e-300))
        return np.inf if np.isnan(errors).any() else float(errors.max())

    def speedup(self, session: ferrule.InferenceSession) -> float:
        """The median over turns, on the first batch."""
        feed = next(iter(self._samples))
        ratios: list[float] = []
        end = time.perf_counter() + _RACE_SECONDS
        while time.perf_counter() < end or len(ratios) < _LEAST_TURNS:
            ratios.append(_seconds(self._session, feed) / _seconds(session, feed))
        return statistics.median(ratios)


def _seconds(session: ferrule.InferenceSession, feed: Mapping[str, Any]) -> float:
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start
