"""A checkpoint is a folder with a safetensors file from each worker. It exists once its header does."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import math
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import Fail, InvalidArgument
from ferrule.graph import Array
from ferrule.providers import move
from ferrule_ep_training.job import Job
from ferrule_ep_training.places import BLOCK_BYTES, Place
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.state import FLOAT_BYTES, Store, TrainingState
from ferrule_ep_training.tensor_files import Tensor, tensor_starts, write_tensors

HEADER = "checkpoint.json"
# Up to version 2, the shards were equal parts of one flat tensor, and the version was also the job's.
VERSION = 3
_TENSORS = ("parameters", "first_moment", "second_moment")


def _checksum(place: Place) -> int:
    total = 0
    with place.open() as file:
        while block := file.read(BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return total


def _folder_name(step: int) -> str:
    return f"step-{step:08}"


def _shard_name(rank: int) -> str:
    return f"shard-{rank}.safetensors"


def _stores(state: TrainingState) -> dict[str, Store]:
    return dict(zip(_TENSORS, [state.parameters, *state.moments], strict=False))


@dataclass(frozen=True)
class Checkpoint:
    folder: Place
    header: dict[str, Any]

    @property
    def step(self) -> int:
        return self.header["step"]

    @property
    def job_version(self) -> int:
        return self.header.get("job_version", self.header["version"])

    def ends(self, job: Job) -> bool:
        """A job may end before its last step, when it no longer improves."""
        return self.step >= job.steps or bool(self.header.get("is_last"))

    def is_whole(self) -> bool:
        try:
            return all(_checksum(self.folder / _shard_name(n)) == crc for n, crc in enumerate(self.header["checksums"]))
        except (FileNotFoundError, IsADirectoryError):
            return False
        except OSError as error:  # A store that does not answer has not lost it.
            raise Fail(f"cannot read the checkpoint '{self.folder}': {error}") from None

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

    @functools.cached_property
    def _pieces(self) -> dict[str, list[tuple[int, int, int, int]]]:
        """Each of a parameter's has its first element, its size, its shard and its place there."""
        found: dict[str, list[tuple[int, int, int, int]]] = {}
        if self.header["version"] >= 3:
            for rank, pieces in enumerate(self.header["pieces"]):
                place = 0
                for name, first, size in pieces:
                    found.setdefault(name, []).append((first, size, rank, place))
                    place += size
            return found
        size = self.header["shard_size"]
        ranks = range(len(self.header["checksums"]))
        return {
            name: [(n * size - start, size, n, 0) for n in ranks] for name, (start, _) in self.header["layout"].items()
        }

    @functools.cached_property
    def _starts(self) -> dict[int, dict[str, int]]:
        return {}

    def read(self, tensor: str, name: str, first: int, size: int) -> Array:
        """A stretch of a flattened parameter or of its moment, whichever shards it lies in."""
        result = np.empty(size, np.float32)
        for start, length, rank, place in self._pieces.get(name, ()):
            low = max(first, start)
            high = min(first + size, start + length)
            if low < high:
                with (self.folder / _shard_name(rank)).open() as file:
                    if rank not in self._starts:
                        self._starts[rank] = tensor_starts(file)
                    file.seek(self._starts[rank][tensor] + (place + low - start) * FLOAT_BYTES)
                    for done in range(low, high, BLOCK_BYTES // FLOAT_BYTES):
                        block = np.frombuffer(file.read(min(BLOCK_BYTES, (high - done) * FLOAT_BYTES)), np.float32)
                        result[done - first :][: len(block)] = block
        return result

    def restore(self, state: TrainingState) -> None:
        for tensor, store in _stores(state).items():
            store.fill(functools.partial(self.read, tensor))


class SavedParameters(Mapping[str, Array]):
    """Each is read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._checkpoint = checkpoint
        self._shapes = shapes

    def __getitem__(self, name: str) -> Array:
        shape = self._shapes[name]
        return self._checkpoint.read(_TENSORS[0], name, 0, math.prod(shape)).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class Checkpoints:
    """Those of one job, as `root/run/step-N`. Each launch has a run of its own."""

    def __init__(self, root: Place | os.PathLike[str], run: str) -> None:
        self.root = Place.of(root)
        self.run = run

    def _folders(self, name: str = "*") -> list[str]:
        """Those that hold such a file."""
        files = fnmatch.filter(self.root.files(), f"*/step-*/{name}")
        return sorted({file.rpartition("/")[0] for file in files})

    def exist(self) -> bool:
        return bool(self._folders(HEADER))

    def all(self) -> list[Checkpoint]:
        """Newest first."""
        found = []
        for folder in self._folders(HEADER):
            path = self.root / folder / HEADER
            try:
                header = json.loads(path.read_bytes())
                if header["version"] not in range(1, VERSION + 1):
                    raise InvalidArgument(
                        f"'{path}' has version {header['version']!r}, but this Ferrule reads up to {VERSION}. "
                        "Resume with the release that wrote it."
                    )
                kinds = {"step": int, "checksums": list, "fingerprints": dict, "settings": dict}
                kinds |= {"pieces": list} if header["version"] >= 3 else {"shard_size": int, "layout": dict}
                if not all(isinstance(header[key], kind) for key, kind in kinds.items()):
                    raise TypeError
                found.append(Checkpoint(self.root / folder, header))
            except (KeyError, TypeError, ValueError):
                warnings.warn(f"'{path}' is damaged, so that checkpoint is passed over", stacklevel=2)
        return sorted(found, key=lambda checkpoint: (checkpoint.step, str(checkpoint.folder)), reverse=True)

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
        name = f"{self.run}/{_folder_name(step)}"
        folder = self.root / name
        pieces = list(state.parameters.buckets.pieces(group.rank))
        shape = (sum(piece.size for piece in pieces),)
        tensors = {
            tensor: Tensor(np.dtype(np.float32), shape, (move(data, None) for data in map(store.piece, pieces)))
            for tensor, store in _stores(state).items()
        }
        try:
            with (folder / _shard_name(group.rank)).create() as file:
                checksum = write_tensors(file, tensors)
            checksums, owned = zip(*group.gather((checksum, [piece[:3] for piece in pieces])), strict=True)
            if group.rank == 0:
                header: dict[str, Any] = {"version": VERSION, "job_version": job.version, "step": step}
                header |= {"is_last": is_last, "best": best, "checksums": checksums, "pieces": owned}
                header |= {"fingerprints": job.fingerprints, "settings": job.settings._deciding()}
                header["shapes"] = state.parameters.buckets.shapes
                (folder / HEADER).write_text(json.dumps(header))
        except OSError as error:
            with contextlib.suppress(OSError):
                folder.remove()
            raise Fail(
                f"cannot write the checkpoint '{folder}': {error}. Earlier ones are intact. Make room, and --resume."
            ) from None
        if group.rank == 0:
            with contextlib.suppress(OSError):  # The next checkpoint tries again.
                self.remove(keeping=(name, f"/{_folder_name(best['step'])}") if best else (name,))

    def remove(self, keeping: tuple[str, ...] = ()) -> None:
        """All but the folders whose paths end so."""
        for folder in self._folders():
            if not folder.endswith(keeping):
                (self.root / folder / HEADER).remove()
                (self.root / folder).remove()
