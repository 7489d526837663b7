"""The files that weights are read from, on demand.

A file's content is fixed by a checksum for each block, taken when it is first read. A later read gives those very
bytes or fails. Nothing is mapped, since touching a mapped file that was cut short kills the process.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
import weakref
from contextlib import AbstractContextManager
from pathlib import Path, PureWindowsPath

import numpy as np
import xxhash

from ferrule.errors import Fail, InvalidGraph, NoSuchFile
from ferrule.graph import Array
from ferrule.locks import Lock

# Of the whole process. Further files are opened for each read.
MAX_OPEN_FILES = 128

_BLOCK = 1 << 16
_CHUNK = 8 * _BLOCK  # Stays in the processor's cache from reading to checksumming.
_ALIGNMENT = 64


class WeightBytes:
    """A model that lies in memory. Reads are views."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def read(self, offset: int, length: int) -> Array:
        if not self._data:
            raise Fail("the model's weights are gone, since its session is")
        return np.frombuffer(self._data, np.uint8, length, offset)

    def whole(self) -> AbstractContextManager[bytes]:
        return contextlib.nullcontext(self._data)

    def identity(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._data)

    def close(self) -> None:
        self._data = b""


class _OpenFile:
    """Closed with its last reference."""

    def __init__(self, path: Path) -> None:
        try:
            # Opening a named pipe would otherwise wait for a writer.
            self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
        except (OSError, ValueError) as error:
            raise NoSuchFile(f"cannot open '{path}': {getattr(error, 'strerror', error)}") from None
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.status = os.fstat(self.descriptor)
        self._seeking = Lock()
        if not stat.S_ISREG(self.status.st_mode):
            raise NoSuchFile(f"'{path}' is a folder or a device, where a file is needed")

    def read_into(self, target: Array, offset: int) -> bool:
        """Whether the file had that many bytes."""
        done = 0
        while done < target.size and (count := self._read_some(target[done : done + 2**30], offset + done)):
            done += count
        return done == target.size

    def _read_some(self, target: Array, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [target.data], offset)
        with self._seeking.held, open(self.descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(target.data)


# By device and inode, so that the sessions of one model take one descriptor.
_kept_open: weakref.WeakValueDictionary[tuple[int, int], _OpenFile] = weakref.WeakValueDictionary()


class WeightFile:
    """A file that stays open survives being deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        file = _OpenFile(self.path)
        self.size = file.status.st_size
        self._modified_ns = file.status.st_mtime_ns
        self._checksums: list[int] | None = None
        key = file.status.st_dev, file.status.st_ino
        self._file: _OpenFile | None = None
        if key in _kept_open or len(_kept_open) < MAX_OPEN_FILES:
            self._file = _kept_open.setdefault(key, file) if file.status.st_ino else file

    def close(self) -> None:
        """Each later read opens the file anew."""
        self._file = None

    def whole(self) -> PagedFile:
        return PagedFile.of(self)

    def identity(self) -> str:
        """A checksum of the content."""
        return xxhash.xxh3_128_hexdigest(np.array([self.size, *self._fixed_content()], np.uint64).data)

    def read(self, offset: int, length: int) -> Array:
        checksums = self._fixed_content()
        first = offset // _BLOCK * _BLOCK
        stop = min(-(-(offset + length) // _BLOCK) * _BLOCK, self.size)
        memory = np.empty(stop - first + _ALIGNMENT, np.uint8)
        blocks = memory[-(memory.ctypes.data + offset - first) % _ALIGNMENT :][: stop - first]
        file = self._file or _OpenFile(self.path)
        for start in range(0, blocks.size, _CHUNK):
            found = self._read_blocks(file, blocks[start : start + _CHUNK], first + start)
            number = (first + start) // _BLOCK
            if found != checksums[number : number + len(found)]:
                raise self._changed()
        data = blocks[offset - first :][:length]
        return data.copy() if length < _BLOCK else data

    def _fixed_content(self) -> list[int]:
        if self._checksums is None:
            file = self._file or _OpenFile(self.path)
            chunk = np.empty(_CHUNK, np.uint8)
            starts = range(0, self.size, _CHUNK)
            found = [x for start in starts for x in self._read_blocks(file, chunk[: self.size - start], start)]
            status = os.fstat(file.descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self._modified_ns):
                raise self._changed()
            self._checksums = found
        return self._checksums

    def _read_blocks(self, file: _OpenFile, target: Array, offset: int) -> list[int]:
        """Returns their checksums."""
        try:
            if not file.read_into(target, offset):
                raise self._changed()
        except OSError as error:
            raise Fail(f"cannot read '{self.path}': {error.strerror}") from None
        data = target.data
        return [xxhash.xxh3_64_intdigest(data[start : start + _BLOCK]) for start in range(0, target.size, _BLOCK)]

    def _changed(self) -> Fail:
        return Fail(f"'{self.path}' has changed since the model was loaded. Make a new session.")


class PagedFile(mmap.mmap):
    """Memory as long as a file, in which only the parts that were asked for hold its bytes and take any room."""

    _file: WeightFile
    _missing: list[bool]

    @staticmethod
    def of(file: WeightFile) -> PagedFile:
        paged = PagedFile(-1, file.size, access=mmap.ACCESS_COPY)
        paged._file = file
        paged._missing = [True] * -(-file.size // _BLOCK)
        return paged

    def load(self, start: int, end: int) -> int:
        """Returns a position, not before `end`, up to which the bytes from `start` on are there."""
        stop = -(-end // _BLOCK)
        for block in range(start // _BLOCK, min(stop, len(self._missing))):
            if self._missing[block]:
                length = min(_BLOCK, len(self) - block * _BLOCK)
                self[block * _BLOCK : block * _BLOCK + length] = self._file.read(block * _BLOCK, length).data
                self._missing[block] = False
        return stop * _BLOCK


class ExternalFiles:
    """Opens the data files that a model names, and no file outside its folder."""

    def __init__(self, folder: Path | None, model: Path | None = None) -> None:
        self._folder = folder
        self._roots = [] if folder is None else [folder.resolve()]
        if model is not None and model.is_symlink():
            self._roots.append(_store_of(model))
        self.files: dict[str, WeightFile] = {}

    def open(self, location: str, subject: str) -> WeightFile:
        if location not in self.files:
            path = self._locate(location, subject)
            try:
                self.files[location] = WeightFile(path)
            except NoSuchFile as error:
                raise NoSuchFile(
                    f"{subject} keeps its data in '{location}': {error}. Copy that file along with the model."
                ) from None
        return self.files[location]

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def _locate(self, location: str, subject: str) -> Path:
        if self._folder is None:
            raise NoSuchFile(
                f"{subject} keeps its data in '{location}', but a model given as bytes has no folder. Load it by "
                "path, or set the session entry 'session.model_external_initializers_file_folder_path'."
            )
        written = PureWindowsPath(location)  # Knows both kinds of separator.
        if location and "\0" not in location and not written.anchor and ".." not in written.parts:
            path = Path(os.path.realpath(self._folder / location))
            if any(path.is_relative_to(root) for root in self._roots):
                return path
        raise InvalidGraph(
            f"{subject} keeps its data in {location!r}, which is outside the model's folder. "
            "Put the file itself beside the model, and name it by a relative path."
        )


def _store_of(model: Path) -> Path:
    """Where a linked model really lies. The Hugging Face cache may spread its `blobs` over subfolders."""
    folder = model.resolve().parent
    return next((parent for parent in (folder, *folder.parents[:2]) if parent.name == "blobs"), folder)
