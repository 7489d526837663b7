"""A checkpoint is a folder with a safetensors file from each worker. It exists once its header does."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ferrule.errors import Fail, InvalidArgument
from ferrule.graph import Array
from ferrule.providers import assign, move
from ferrule_ep_training.job import VERSION, Job
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.state import TrainingState

HEADER = "checkpoint.json"
_BLOCK_BYTES = 1 << 22
_TENSORS = ("parameters", "first_moment", "second_moment")


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.partial")
    temporary.write_text(text, "utf-8")
    sync(temporary)
    temporary.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return total


def _folder_name(step: int) -> str:
    return f"step-{step:08}"


def _shard_name(rank: int) -> str:
    return f"shard-{rank}.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    header: dict[str, Any]

    @property
    def step(self) -> int:
        return self.header["step"]

    def ends(self, job: Job) -> bool:
        """A job may end before its last step, when it no longer improves."""
        return self.step >= job.steps or bool(self.header.get("is_last"))

    def is_whole(self) -> bool:
        try:
            return all(_checksum(self.folder / _shard_name(n)) == crc for n, crc in enumerate(self.header["checksums"]))
        except OSError:
            return False

    def require_from(self, job: Job) -> None:
        advice = "Resume with the same ones as before, or start again with --overwrite."
        for what in ("model", "data"):
            if self.header["fingerprints"].get(what) != job.fingerprints[what]:
                other = "another model" if what == "model" else "other data"
                if what == "data":
                    advice += " If it used fewer columns or more labels, give --ignore-column or --literal-labels."
                raise InvalidArgument(f"the checkpoint '{self.folder}' was made from {other}. {advice}")
        for name, value in job.settings._deciding().items():
            if (before := (Settings()._deciding() | self.header["settings"])[name]) != value:
                raise InvalidArgument(f"the checkpoint '{self.folder}' has {name}={before!r}, not {value!r}. {advice}")

    def read(self, tensor: str, start: int, size: int) -> Array:
        """Any range of a flat tensor, whichever shards it lies in. Past their end it is zero."""
        result = np.zeros(size, np.float32)
        shard = self.header["shard_size"]
        for rank in range(len(self.header["checksums"])):
            low = max(start, rank * shard)
            high = min(start + size, (rank + 1) * shard)
            if low < high:
                with safetensors.safe_open(self.folder / _shard_name(rank), "np") as file:
                    part = file.get_slice(tensor)[low - rank * shard : high - rank * shard]
                    result[low - start : high - start] = part
        return result

    def restore(self, state: TrainingState) -> None:
        assign(state.parameters, self.read(_TENSORS[0], 0, state.parameters.shape[0]))
        for name, moment in zip(_TENSORS[1:], state.moments, strict=False):
            assign(moment, self.read(name, state.shard_start, state.shard_size))


class Checkpoints:
    """Those of one job, as `root/run/step-N`. Each launch has a run of its own, as Ray Train wants."""

    def __init__(self, root: Path, run: str) -> None:
        self.root = root
        self.run = run

    def all(self) -> list[Checkpoint]:
        """Newest first."""
        found = []
        for path in self.root.glob(f"*/step-*/{HEADER}"):
            try:
                header = json.loads(path.read_bytes())
                if header["version"] not in range(1, VERSION + 1):
                    raise InvalidArgument(
                        f"'{path}' has version {header['version']!r}, but this Ferrule reads up to {VERSION}. "
                        "Resume with the release that wrote it."
                    )
                kinds = {"step": int, "shard_size": int, "checksums": list, "fingerprints": dict, "settings": dict}
                if not all(isinstance(header[key], kind) for key, kind in kinds.items()):
                    raise TypeError
                found.append(Checkpoint(path.parent, header))
            except (KeyError, TypeError, ValueError):
                warnings.warn(f"'{path}' is damaged, so that checkpoint is passed over", stacklevel=2)
        return sorted(found, key=lambda checkpoint: (checkpoint.step, checkpoint.folder), reverse=True)

    def latest(self, step: int | None = None) -> Checkpoint | None:
        for checkpoint in self.all():
            if step in (None, checkpoint.step):
                if checkpoint.is_whole():
                    return checkpoint
                warnings.warn(f"the checkpoint '{checkpoint.folder}' is damaged, and is passed over", stacklevel=2)
        return None

    def save(
        self,
        job: Job,
        state: TrainingState,
        group: ProcessGroup,
        step: int,
        best: dict[str, Any] | None,
        *,
        is_last: bool,
    ) -> None:
        folder = self.root / self.run / _folder_name(step)
        tensors = {name: move(data, None) for name, data in zip(_TENSORS, state.shard(), strict=False)}
        own = folder / _shard_name(group.rank)
        try:
            group.store(folder, lambda place: safetensors.numpy.save_file(tensors, place / own.name))
            sync(own)
            checksums = group.gather(_checksum(own))
            if group.rank == 0:
                header: dict[str, Any] = {"version": job.version, "step": step, "is_last": is_last, "best": best}
                header |= {"shard_size": state.shard_size, "checksums": checksums}
                header |= {"fingerprints": job.fingerprints, "settings": job.settings._deciding()}
                header["layout"] = {name: [state.layout.starts[name], s] for name, s in state.layout.shapes.items()}
                write_atomically(folder / HEADER, json.dumps(header))
        except (OSError, safetensors.SafetensorError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise Fail(
                f"cannot write the checkpoint '{folder}': {error}. Earlier ones are intact. Make room, and --resume."
            ) from None
        if group.rank == 0:
            self._remove_all_but(folder, best["step"] if best else None)

    def _remove_all_but(self, newest: Path, best: int | None) -> None:
        for folder in self.root.glob("*/step-*"):
            if folder != newest and (best is None or folder.name != _folder_name(best)):
                with contextlib.suppress(OSError):
                    (folder / HEADER).unlink()
                shutil.rmtree(folder, ignore_errors=True)
