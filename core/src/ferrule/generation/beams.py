"""Beam search, which gives the tokens that transformers' does."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.generation.decoder import Batch
from ferrule.generation.jobs import Job
from ferrule.generation.sampling import log_softmax, top
from ferrule.graph import Array


@dataclass(frozen=True)
class _Beam:
    tokens: tuple[int, ...] = ()
    score: float = 0.0
    steps: tuple[Array, ...] = ()  # Each token's scores, if the caller has asked for them.


def search(job: Job, batch: Batch, logits: Array) -> None:
    """`batch` has read the prompt, and `logits` follow it."""
    if batch.is_long(job.room) != batch.is_long():
        raise InvalidArgument("a beam search cannot cross the length at which the model changes its positions' table")
    width = job.beams
    penalty = 1.0 if job.own.get("length_penalty") is None else job.own["length_penalty"]
    beams = [_Beam()]
    finished: list[tuple[float, _Beam]] = []
    every = logits[None]
    for length in range(1, job.room + 1):
        scores = np.stack([job.rules(beam.tokens, log_softmax(row)) for beam, row in zip(beams, every, strict=True)])
        totals = (scores + np.array([[beam.score] for beam in beams], np.float32)).reshape(-1)
        alive: list[tuple[int, _Beam]] = []
        for rank, place in enumerate(top(totals, width * max(2, 1 + len(job.ends))).tolist()):
            row, token = divmod(place, scores.shape[1])
            steps = () if job.settings.log_probabilities is None else (*beams[row].steps, scores[row].copy())
            beam = _Beam((*beams[row].tokens, token), float(totals[place]), steps)
            if token in job.ends or length == job.room:
                if rank < width:
                    finished.append((beam.score / length**penalty, beam))
            elif len(alive) < width and beam.score > -np.inf:
                alive.append((row, beam))
        finished = sorted(finished, key=lambda entry: -entry[0])[:width]
        if not alive or job.finish_reason is not None:
            break
        is_hopeless = len(finished) == width and alive[0][1].score / length**penalty <= finished[-1][0]
        if is_hopeless or (len(finished) == width and job.own.get("early_stopping") is True):
            break
        beams = [beam for _, beam in alive]
        batch = batch.select([row for row, _ in alive])
        every = batch.step([beam.tokens[-1:] for beam in beams])
    best = finished[0][1] if finished else beams[0]
    for n, token in enumerate(best.tokens):
        if job.finish_reason is None:
            job.add(token, best.steps[n] if best.steps else None)
    job.finish("end")
