"""A job from start to end, in the process that the user started."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule.cli.common import parse_provider
from ferrule.errors import Fail, InvalidArgument
from ferrule_ep_training import loop
from ferrule_ep_training.checkpoints import Checkpoints, SavedParameters
from ferrule_ep_training.job import JOB_FOLDER, VERSION, Job
from ferrule_ep_training.listeners import TENSORBOARD_FOLDER, Callback, Listeners
from ferrule_ep_training.metrics import CURVE_FILE, METRICS_FILE, loss_curve, read_metrics
from ferrule_ep_training.models.config import MODEL_FILE
from ferrule_ep_training.models.result import result_files, write_result
from ferrule_ep_training.overview import describe, dry_run
from ferrule_ep_training.places import LocalPlace, Place
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.progress import Progress
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.settings_file import SETTINGS_FILE, is_users_own, job_file
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.worker import Diverged

STATE_FOLDER = "ferrule-checkpoints"
_LOCK_FILE = "lock"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the job, and a checkpoint was saved."""


@dataclass(frozen=True)
class Result:
    model: Path  # For a result in a store, its URL as a string.
    task: str | None
    step: int  # The one whose weights the model has.
    evaluation: dict[str, float]  # At that step. Empty if there was nothing to evaluate on.
    metrics: list[dict[str, Any]]  # The rows of metrics.jsonl.


class Trainer:
    """Fine-tunes `model` on `data`, and writes the result into `out`: a folder, or a URL such as s3://b/f.

    `model` is an ONNX file or folder, or a Hugging Face name or folder. `data` and `eval_data` are each a path or a
    URL, a list of them, a data set of Ray or Hugging Face, a pandas frame, an Arrow table, a dict of columns or an
    iterable of dicts. Each of `callbacks` gets each row of metrics.jsonl, and ends the job early by returning True.
    `settings` are the fields of `Settings`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        data: Any,
        out: str | os.PathLike[str],
        *,
        eval_data: Any = None,
        progress: bool = True,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        self.settings = Settings(**settings)
        self._model = os.fspath(model)
        self._data = data
        self._eval_data = eval_data
        self._out = Place.of(out)
        self._out_as_given = os.fspath(out)
        self._suggestion: str | None = None  # A command that tries the result.
        self._shows_progress = progress
        self._callbacks = list(callbacks)

    def dry_run(self) -> str:
        """What the job would do, as text. It checks the data and the model, and writes nothing into `out`."""
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            if self._has_ray_data():
                self._launcher(stack)
            said: list[str] = []
            job = prepare(self._model, self._data, self._eval_data, Path(folder, "job"), self.settings, said.append)
            return "\n".join([*said, dry_run(job)])

    def _has_ray_data(self) -> bool:
        return any(type(data).__module__.startswith("ray.") for data in (self._data, self._eval_data))

    def fit(self, *, resume: bool = False, overwrite: bool = False) -> Result:
        """`resume` goes on from the latest checkpoint in `out`. `overwrite` replaces a job or a result there."""
        if resume and overwrite:
            raise InvalidArgument("give resume or overwrite, not both")
        parse_provider(self.settings.provider)
        checkpoints = Checkpoints(self._out / STATE_FOLDER, f"run-{time.time_ns()}")
        try:
            self._require_room(checkpoints, resume, overwrite)
            with contextlib.ExitStack() as stack:
                return self._fit(stack, checkpoints, overwrite=overwrite)
        except OSError as error:
            if isinstance(self._out, LocalPlace) or hasattr(error, "__notes__"):  # Such as a callback's.
                raise
            raise Fail(f"cannot use '{self._out}': {error}") from None

    def _fit(self, stack: contextlib.ExitStack, checkpoints: Checkpoints, *, overwrite: bool) -> Result:
        progress = stack.enter_context(contextlib.closing(Progress(is_shown=self._shows_progress)))
        run = self._launcher(stack)
        home = stack.enter_context(_owning(self._out, checkpoints))
        start = None if overwrite else checkpoints.latest()
        version = start.job_version if start else VERSION
        folder = home / STATE_FOLDER / JOB_FOLDER
        job = prepare(self._model, self._data, self._eval_data, folder, self.settings, progress.say, version)
        progress.steps = job.steps
        progress.say(describe(job))
        if overwrite:
            checkpoints.remove()
        elif start is not None:
            start.require_from(job)
        elif checkpoints.exist():
            raise InvalidArgument(f"every checkpoint in '{self._out}' is damaged. Start again with --overwrite.")
        log = self._out / METRICS_FILE
        (self._out / SETTINGS_FILE).write_text(job_file(job, self.settings, self._data, self._eval_data))
        listeners = Listeners(progress, self._callbacks, home if self.settings.tensorboard else None)
        with _catching_interrupts(progress) as stop, contextlib.closing(listeners):
            try:
                run(job, checkpoints, log, listeners.hear, lambda: stop.is_set() or listeners.is_stopping)
            except Diverged as error:
                kept = f"The checkpoint of step {last.step} is intact. " if (last := checkpoints.latest()) else ""
                raise Fail(f"{error}. {kept}Lower the learning rate, or look for bad values in the data.") from None
        progress.close()
        listeners.raise_error()
        if stop.is_set() and not checkpoints.exist():
            raise Interrupted("Stopped before the first checkpoint.")
        return self._finish(job, checkpoints, log, progress, is_ended=listeners.is_stopping)

    def _require_room(self, checkpoints: Checkpoints, resume: bool, overwrite: bool) -> None:
        out = self._out
        if out.is_file():
            raise InvalidArgument(f"'{out}' is a file, but the result is a folder")
        source = Path(self._model).resolve()
        homes = (source, source.parent if source.is_file() else None)
        if source.exists() and isinstance(out, LocalPlace) and out.path.resolve() in homes:
            raise InvalidArgument(f"'{out}' holds the model to train. Choose another folder for the result.")
        if is_users_own(out / SETTINGS_FILE):
            raise InvalidArgument(f"the job would replace your '{out / SETTINGS_FILE}' with its own. Rename that file.")
        is_unfinished = checkpoints.exist()
        if is_unfinished and not (resume or overwrite):
            raise InvalidArgument(
                f"'{out}' holds an unfinished job. Go on with --resume, or start again with --overwrite."
            )
        taken = result_files(out, CURVE_FILE)
        if (out / METRICS_FILE).is_file() and not (checkpoints.root / _LOCK_FILE).is_file():
            taken.append(METRICS_FILE)
        if taken and not overwrite and not is_unfinished:
            problem = "holds a finished job, so there is nothing to resume" if resume else f"already holds {taken[0]}"
            raise InvalidArgument(f"'{out}' {problem}. Choose another folder, or replace it with --overwrite.")

    def _launcher(self, stack: contextlib.ExitStack) -> Callable[..., None]:
        settings = self.settings
        if settings.workers == 1 and settings.address is None and not self._has_ray_data():
            return _run_here
        from ferrule_ep_training.cluster.launch import connect

        cluster = stack.enter_context(connect(settings))
        return _run_here if settings.workers == 1 and settings.address is None else cluster.run

    def _finish(self, job: Job, checkpoints: Checkpoints, log: Place, progress: Progress, *, is_ended: bool) -> Result:
        last = checkpoints.latest()
        rows = read_metrics(log)
        if last is None:
            raise Fail(f"the workers left no checkpoint in '{checkpoints.root}'")
        if not last.ends(job) and not is_ended:
            raise Interrupted(f"Stopped, and saved step {last.step} of {job.steps}. Go on with --resume.")
        best = last.header.get("best")
        final = checkpoints.latest(best["step"]) or last if best else last
        if last.step < job.steps:
            progress.say(f"Stopped early, at step {last.step} of {job.steps}")
        network = job.network()
        staged = job.folder / "result"
        try:
            staged.mkdir()
            shapes = {name: weight.shape for name, weight in network.parameters.items()}
            write_result(job, network, SavedParameters(final, shapes), staged)
            (staged / CURVE_FILE).write_text(loss_curve(rows), "utf-8")
            # The model goes first and comes last, so a folder that has one is whole.
            for name in result_files(self._out):
                (self._out / name).remove()
            for name in sorted(LocalPlace(staged).files(), key=lambda name: name == MODEL_FILE):
                (self._out / name).take(staged / name)
        except OSError as error:
            raise Fail(f"cannot write the result: {error}. Make room, and use --resume.") from None
        model: Any = str(self._out / MODEL_FILE)
        if isinstance(self._out, LocalPlace):
            model = self._out.path / MODEL_FILE
            self._suggestion = job.task(network.model).suggestion(self._out_as_given)
        network.model.close()
        checkpoints.root.remove()
        scores = {key[5:]: x for row in rows if row["step"] == final.step for key, x in row.items() if "eval_" in key}
        return Result(model, job.settings.task, final.step, scores, rows)


def _run_here(
    job: Job, checkpoints: Checkpoints, log: Place, show: Callable[[dict[str, Any]], None], stops: Callable[[], bool]
) -> None:
    loop.train(job, checkpoints, log, ProcessGroup(show, stops))


@contextlib.contextmanager
def _owning(out: Place, checkpoints: Checkpoints) -> Iterator[Path]:
    """Gives a local folder to work in: `out` itself, if it can. Leaves nothing that a resumed job would not use."""
    with contextlib.ExitStack() as stack:
        if isinstance(out, LocalPlace):
            home = out.path
            stack.enter_context(_locked(home / STATE_FOLDER))
        else:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ferrule-")))
            (checkpoints.root / _LOCK_FILE).write_text("")  # A store has no locks, but this shows that it is writable.
        (checkpoints.root / JOB_FOLDER).remove()
        try:
            yield home
        finally:
            with contextlib.suppress(OSError):
                if not isinstance(out, LocalPlace):
                    LocalPlace(home / TENSORBOARD_FOLDER).copy_to(out / TENSORBOARD_FOLDER)
                has_started = (out / METRICS_FILE).is_file() or checkpoints.exist()
                (checkpoints.root / JOB_FOLDER if has_started else checkpoints.root).remove()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps a second job out."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK_FILE).open("w") as lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidArgument(f"another job is writing to '{folder.parent}'") from None
            except OSError:
                pass  # Some network file systems have no locks.
        yield


@contextlib.contextmanager
def _catching_interrupts(progress: Progress) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, and a second ends the job at once."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()
        with contextlib.suppress(RuntimeError):  # The signal may have come in the middle of a write.
            progress.say("Saving after this step. Press Ctrl-C again to stop without saving.")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
