"""What the user sees while a job runs."""

from __future__ import annotations

import sys
import time
from collections import deque
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

_AVERAGED_STEPS = 20
_LOG_SECONDS = 30  # Between lines, where the output is a log and not a terminal.


class Progress:
    def __init__(self, *, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._is_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=_AVERAGED_STEPS)
        self._logged_at = time.monotonic()
        self.steps = 0

    def say(self, text: str) -> None:
        if self._is_shown:
            tqdm.write(text, sys.stderr)

    def show(self, event: dict[str, Any]) -> None:
        if "note" in event:
            self.say(event["note"])
        elif "start" in event:
            self._start(event["start"])
        elif "loss" in event:
            self._advance(event)
        else:
            scores = ", ".join(f"{key[5:]} {score:.4f}" for key, score in event.items() if key != "step")
            self.say(f"Evaluation at step {event['step']}: {scores}")

    def _start(self, step: int) -> None:
        if self._bar is not None:
            self.say(f"Going on from step {step}.")
        elif step:
            self.say(f"Resuming from step {step}")
        self.close()
        is_drawn = self._is_shown and self._is_terminal
        layout = "{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left{postfix}"
        self._bar = tqdm(total=self.steps, initial=step, bar_format=layout, smoothing=0.05, disable=not is_drawn)

    def _advance(self, row: dict[str, Any]) -> None:
        self._recent.append(row)
        loss, samples, seconds = (sum(past[key] for past in self._recent) for key in ("loss", "samples", "seconds"))
        summary = f"loss {loss / len(self._recent):.4f}, {samples / seconds:.1f} samples/s"
        self._bar.set_postfix_str(summary, refresh=False)
        self._bar.update()
        if not self._is_terminal and (time.monotonic() - self._logged_at > _LOG_SECONDS or row["step"] == self.steps):
            left = tqdm.format_interval((self.steps - row["step"]) * seconds / len(self._recent))
            self.say(f"Step {row['step']}/{self.steps}: {summary}, {left} left")
            self._logged_at = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
