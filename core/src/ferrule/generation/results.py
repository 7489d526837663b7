"""What a caller holds of one prompt's text."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from ferrule.generation.jobs import Job
from ferrule.generation.scheduler import Scheduler


class Generation:
    """Iterate over it for the text in pieces, as it comes. Reading a property first lets it run to its end."""

    def __init__(self, _job: Job, _scheduler: Scheduler) -> None:
        self._job = _job
        self._scheduler = _scheduler
        weakref.finalize(self, _job.finish, "closed")

    def __iter__(self) -> Iterator[str]:
        job = self._job
        shown = 0

        def has_news() -> bool:
            return shown < len(job.pieces) or job.finish_reason is not None

        while True:
            self._scheduler.wait(has_news)
            if shown == len(job.pieces):
                self._finished()
                return
            shown += 1
            yield job.pieces[shown - 1]

    def _finished(self) -> Job:
        job = self._job
        self._scheduler.wait(lambda: job.finish_reason is not None)
        if job.error is not None:
            raise job.error
        return job

    def close(self) -> None:
        """Generate no more, and leave the batch. Dropping the last reference does that too."""
        self._job.finish("closed")

    def __str__(self) -> str:
        return self.text

    @property
    def text(self) -> str:
        """Without the prompt, special tokens or the stop text."""
        return "".join(self._finished().pieces)

    @property
    def tokens(self) -> list[int]:
        """Without the end token."""
        return list(self._finished().tokens)

    @property
    def log_probabilities(self) -> list[dict[int, float]]:
        """If the setting asks for them: for each of `tokens`, its own and then the likeliest ones', before sampling."""
        return list(self._finished().log_probabilities)

    @property
    def finish_reason(self) -> str:
        """One of "end" for an end token, "stop" for a stop text, "length" and "closed"."""
        return str(self._finished().finish_reason)

    @property
    def reused_tokens(self) -> int:
        """How many of the prompt's tokens came from the cache of an earlier one."""
        return self._finished().reused_tokens
