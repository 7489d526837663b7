"""Adds a fine-tuned model's predictions to a table.

The table is read whole before the model runs, so a fault in its last line shows at once. It waits on disk, in chunks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from ferrule.errors import Fail, InvalidArgument
from ferrule_ep_training.data.columns import Matcher
from ferrule_ep_training.data.decoded_file import Record
from ferrule_ep_training.data.examples import Examples
from ferrule_ep_training.data.folders import TESTING
from ferrule_ep_training.data.forms import Row
from ferrule_ep_training.data.records import records, source_name, sources_of
from ferrule_ep_training.data.rows import checked_row, first_records
from ferrule_ep_training.data.writers import Spool, Table, require_room, writer_for
from ferrule_ep_training.places import local_path
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks import TASKS, task_class
from ferrule_ep_training.tasks.base import Task
from ferrule_ep_training.trained import Trained

_UNUSABLE = "rows that get no prediction"
_LOG_SECONDS = 30  # Between updates of the bar, where the output is no terminal.


def predict(
    model: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    max_new_tokens: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> int:
    """Write `data` to the file `out`, with the predictions of the result in the folder `model`. Returns the rows.

    `data` and `settings` are given as to `Trainer`. With `workers` or `address`, the model runs on Ray Data.
    """
    path = local_path(out, "the output").absolute()
    write = writer_for(path)
    if path.is_dir() or (path.exists() and not overwrite):
        raise InvalidArgument(f"'{out}' exists. Choose another name, or replace the file with --overwrite.")
    trained = Trained(model, Settings(**settings))
    name = trained.settings.task or next((x for x in TASKS if task_class(x).recognizes(trained.config)), None)
    if name is None:
        raise InvalidArgument(f"'{model}' does not say what it was trained for. Name its --task.")
    task = trained.task(name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            # Workers on other nodes read their chunks from here.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".ferrule-", dir=path.parent)))
            given, added = (stack.enter_context(Spool(folder)) for _ in range(2))
            chunks = _spool(_read(data, task), given, folder, task.rows_at_once)
            require_room(path, given.count)
            make = functools.partial(_Predictor, trained.path, task.settings, max_new_tokens)
            bar = stack.enter_context(_bar(given.count, is_shown=progress))
            for found, counted in _run(make, chunks, trained.settings, stack):
                added.add(found)
                task.notices.add(counted)
                bar.update(len(found))
            bar.close()
            task.notices.report()
            write(Table(given, added), folder / path.name)
            (folder / path.name).replace(path)
    except OSError as error:
        raise Fail(f"cannot write '{out}': {error}") from None
    return given.count


def _bar(rows: int, *, is_shown: bool) -> Any:
    interval = 0.1 if os.isatty(2) else _LOG_SECONDS
    return tqdm(total=rows, unit=" rows", mininterval=interval, disable=not is_shown)


def _run(make: Any, chunks: list[str], settings: Settings, stack: contextlib.ExitStack) -> Iterator[Any]:
    if settings.workers == 1 and settings.address is None:
        return map(make(settings.threads), chunks)
    from ferrule_ep_training.cluster.launch import connect

    return stack.enter_context(connect(settings)).map(make, chunks)


def _lines(found: Iterable[Record]) -> Iterator[Record]:
    """Each line of a plain text is a row."""
    line = ""
    number = 0
    place = ""
    for place, record in found:
        if not isinstance(record, str):
            yield place, record
        elif (line := line + record).endswith("\n"):
            number += 1
            yield f"{place} line {number}", {"text": line[:-1]}
            line = ""
    if line:
        yield f"{place} line {number + 1}", {"text": line}


def _read(data: Any, task: Task) -> Iterator[tuple[dict[str, Any], Row | None]]:
    """Each record, with the model's input if it has a usable one."""
    settings = task.settings
    forms = [(str(settings.task), form) for form in task.input_forms()]
    matcher = Matcher(forms, settings, task.record.get("columns"))
    for source in sources_of(data, TESTING):
        found = _lines(records(source, settings, matcher.is_header))
        if not (first := first_records(found, task.notices)):
            raise InvalidArgument(f"{source_name(source)} has no rows")
        columns = matcher.match(first[0][0], [x for _, x in first if isinstance(x, dict)], is_named=True)
        for place, record in itertools.chain(first, found):
            if isinstance(record, InvalidArgument):
                task.notices.bad_row(record)
                continue
            assert isinstance(record, dict)
            try:
                yield record, checked_row(place, record, columns.roles(place, record), columns.form, source)
            except InvalidArgument as error:
                task.notices.count(_UNUSABLE, str(error))
                yield record, None


def _spool(rows: Iterator[tuple[dict[str, Any], Row | None]], given: Spool, folder: Path, size: int) -> list[str]:
    """Returns where each chunk of inputs lies: an offset, and the file."""
    chunks = []
    with (path := folder / "inputs").open("wb") as file:
        while chunk := list(itertools.islice(rows, size)):
            given.add([record for record, _ in chunk])
            chunks.append(f"{file.tell()}:{path}")
            file.write(json.dumps([row for _, row in chunk]).encode() + b"\n")
    return chunks


class _Predictor:
    def __init__(self, model: Path, settings: Settings, max_new_tokens: int | None, threads: int) -> None:
        trained = Trained(model, dataclasses.replace(settings, threads=threads))
        self._task = trained.task(settings.task)
        self._task.max_new_tokens = max_new_tokens
        self._passes = trained.passes(self._task)

    def __call__(self, chunk: str) -> tuple[list[dict[str, Any]], Any]:
        """The columns to add to each row, and what is to be reported."""
        offset, _, path = chunk.partition(":")
        try:
            with open(path, "rb") as file:
                file.seek(int(offset))
                rows = json.loads(file.readline())
        except FileNotFoundError:
            raise Fail(f"a worker cannot see '{path}'. Choose an output folder that all nodes share.") from None
        task = self._task
        notices = task.notices
        encoded = {}
        for number, row in enumerate(rows):
            try:
                if row is not None:
                    encoded[number] = list(task.encode_input(row))
            except InvalidArgument as error:
                notices.count(_UNUSABLE, f"{row['place']}: {error}")
        found = {}
        if encoded:
            examples = Examples.of(itertools.chain.from_iterable(encoded.values()))
            found = dict(zip(encoded, task.predict(self._passes, examples, [rows[n] for n in encoded]), strict=True))
        return [found.get(number, {}) for number in range(len(rows))], notices.take()
