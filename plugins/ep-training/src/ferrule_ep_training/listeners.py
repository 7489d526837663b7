"""Hands each row of metrics to the progress bar, to TensorBoard and to the user's callbacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ferrule_ep_training.progress import Progress

Callback: TypeAlias = Callable[[dict[str, Any]], object]
TENSORBOARD_FOLDER = "tensorboard"


class Listeners:
    """With `out`, TensorBoard's files are written there."""

    def __init__(self, progress: Progress, callbacks: Sequence[Callback], out: Path | None) -> None:
        self._progress = progress
        self._callbacks = callbacks
        self._out = out
        self._board: Any = None
        self._error: Exception | None = None
        self.is_stopping = False

    def hear(self, event: dict[str, Any]) -> None:
        self._progress.show(event)
        if "note" in event:
            return
        if "start" in event:
            self._open_board(event["start"])
            return
        for name, value in event.items() if self._board else ():
            if name != "step" and math.isfinite(value):
                tag = name.replace("eval_", "eval/") if name.startswith("eval_") else f"train/{name}"
                self._board.add_scalar(tag, value, event["step"])
        for callback in self._callbacks if self._error is None else ():
            try:
                self.is_stopping |= callback(dict(event)) is True
            except Exception as error:  # The job saves first, so a logger that fails costs no training.
                self._error = error
                self.is_stopping = True

    def _open_board(self, step: int) -> None:
        if self._out is None:
            return
        from tensorboardX import SummaryWriter

        self.close()
        # TensorBoard then hides what was logged after the checkpoint that the job goes on from.
        self._board = SummaryWriter(str(self._out / TENSORBOARD_FOLDER), purge_step=step and step + 1, flush_secs=10)

    def raise_error(self) -> None:
        if self._error is not None:
            self._error.add_note("A callback raised this. The job saved a checkpoint, so it can be resumed.")
            raise self._error

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
