"""Gives each job its next token. Jobs share steps, and join and leave between them.

There is no thread of its own: a caller that waits for a token takes the next step, for everyone.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ferrule.errors import Fail
from ferrule.generation import beams
from ferrule.generation.decoder import Batch, Decoder
from ferrule.generation.jobs import Job

KEPT_CACHES = 4  # Of the latest finished jobs, for prompts that begin as they did.


@dataclass
class _Group:
    batch: Batch
    jobs: list[Job]  # One for each of its sequences. The last token of each is still to be read.


class Scheduler:
    def __init__(self, decoder: Decoder, max_batch: int) -> None:
        self._decoder = decoder
        self.max_batch = max_batch
        self._waiting: collections.deque[Job] = collections.deque()
        self._groups: list[_Group] = []
        self._kept: list[Batch] = []
        self._changed = threading.Condition()
        self._stepper: int | None = None  # A thread.

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def wait(self, is_ready: Callable[[], bool]) -> None:
        while True:
            with self._changed:
                if self._stepper == threading.get_ident():
                    raise Fail("process_logits cannot wait for the generator that calls it")
                self._changed.wait_for(lambda: self._stepper is None or is_ready())
                if is_ready():
                    return
                self._stepper = threading.get_ident()
            try:
                self._step()
            finally:
                with self._changed:
                    self._stepper = None
                    self._changed.notify_all()

    def _step(self) -> None:
        for group in self._groups:
            with _ending(group.jobs):
                self._prune(group)
        self._groups = [group for group in self._groups if any(job.finish_reason is None for job in group.jobs)]
        if self._admit():
            return  # First tokens go out at once.
        for group in self._groups:
            with _ending(group.jobs):
                rows = group.batch.step([job.tokens[-1:] for job in group.jobs])
                for job, logits in zip(group.jobs, rows, strict=True):
                    if job.finish_reason is None:
                        job.choose(logits)

    def _prune(self, group: _Group) -> None:
        """Finished jobs leave. So do those whose cache their next token voids: they are read again from the start."""
        rows = []
        for row, job in enumerate(group.jobs):
            if job.finish_reason is None and group.batch.crosses_over(row):
                self._waiting.appendleft(job)
            elif job.finish_reason is None:
                rows.append(row)
            elif job.error is None and job.source is None:
                self._keep(group.batch if len(group.jobs) == 1 else group.batch.select([row]))
        if len(rows) < len(group.jobs):
            group.batch = group.batch.select(rows) if rows else group.batch
            group.jobs = [group.jobs[row] for row in rows]

    def _keep(self, batch: Batch) -> None:
        (tokens,) = batch.tokens
        others = [kept for kept in self._kept if kept.tokens[0] != tokens[: kept.length]]
        self._kept = [batch, *others][:KEPT_CACHES]

    def _admit(self) -> bool:
        arrivals: list[_Group] = []
        has_read = False
        try:
            while self._waiting and sum(len(group.jobs) for group in (*self._groups, *arrivals)) < self.max_batch:
                job = self._waiting.popleft()
                if job.finish_reason is None:
                    has_read = True
                    with _ending([job]):
                        arrivals += self._read_prompt(job, [*(group.batch for group in arrivals), *self._kept])
        finally:
            self._merge(arrivals)
        return has_read

    def _read_prompt(self, job: Job, earlier: Sequence[Batch]) -> list[_Group]:
        prompt = [*job.prompt, *job.tokens]
        matches = [(batch.reusable(prompt), batch) for batch in earlier if job.source is None]
        count, best = max(matches, key=lambda match: match[0], default=(0, None))
        batch = best.rewound(count) if best is not None and count else self._decoder.start(job.source)
        job.reused_tokens = job.reused_tokens or count
        logits = batch.read(prompt[count:])
        if job.beams > 1:
            beams.search(job, batch, logits)
            return []
        job.choose(logits)
        return [_Group(batch, [job])]

    def _merge(self, arrivals: list[_Group]) -> None:
        """Each cache is copied once, however many arrive."""
        parties = [[group] for group in self._groups]
        for arrival in arrivals:
            party = next((party for party in parties if party[0].batch.can_join(arrival.batch)), None)
            if party is None:
                parties.append([arrival])
            else:
                party.append(arrival)
        self._groups = [party[0] for party in parties]
        for first, *others in parties:
            if others:
                first.jobs += [job for group in others for job in group.jobs]
                with _ending(first.jobs):
                    first.batch = first.batch.joined([group.batch for group in others])


@contextlib.contextmanager
def _ending(jobs: Sequence[Job]) -> Iterator[None]:
    """A failure spoils a cache, and so it ends the jobs that share that."""
    try:
        yield
    except BaseException as error:
        for job in jobs:
            job.fail(error if isinstance(error, Exception) else Fail("the generation was interrupted"))
        if not isinstance(error, Exception):
            raise
