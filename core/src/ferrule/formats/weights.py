"""The files that weights are read from, on demand."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import stat
import threading
import time
import weakref
from contextlib import AbstractContextManager
from pathlib import Path, PureWindowsPath

import numpy as np

from ferrule.errors import Fail, InvalidGraph, NoSuchFile
from ferrule.graph import Array

# A model may have a file for each tensor. Only this many stay open; the others are opened for each read.
MAX_OPEN_FILES = 32

# How long a second write may leave a file's times as they are, where those have fractions of a second and where not.
_FINE_TICK_NS, _COARSE_TICK_NS = 50_000_000, 2_000_000_000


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
        return hashlib.sha256(self._data).hexdigest()

    def close(self) -> None:
        self._data = b""


class WeightFile:
    """An open file survives being deleted or replaced. One that is written to in place is refused."""

    def __init__(self, path: Path, *, keep_open: bool = True) -> None:
        self.path = path.absolute()
        descriptor = self._open()
        self._opened_ns, self._changed_ns = time.time_ns(), os.fstat(descriptor).st_ctime_ns
        self._stamp = _stamp(descriptor)
        self.size = self._stamp[0]
        self._seek_lock = threading.Lock()
        self.descriptor = descriptor if keep_open else None
        self._release = weakref.finalize(self, os.close, descriptor)
        self._release.atexit = False
        if not keep_open:
            self._release()

    def close(self) -> None:
        """Each later read opens the file anew."""
        self.descriptor = None
        self._release()

    def whole(self) -> AbstractContextManager[mmap.mmap]:
        assert self.descriptor is not None
        self.read(0, 0)  # Refuses a file that has changed.
        mapped = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        with contextlib.suppress(AttributeError, OSError):
            mapped.madvise(mmap.MADV_RANDOM)  # The parser skips the weights, and so should read-ahead.
        return mapped

    def identity(self) -> str | None:
        """Differs for each content that the file has had. None if it was too new to tell when it was opened.

        It has a sample of the bytes too, since some images and mounts give all files the same times.
        """
        if self._opened_ns - self._changed_ns < (_FINE_TICK_NS if self._changed_ns % 10**9 else _COARSE_TICK_NS):
            return None
        digest, samples = hashlib.sha256(repr((self._stamp, self._changed_ns)).encode()), min(2 + (self.size >> 20), 64)
        for offset in (self.size * n // samples for n in range(samples)):
            digest.update(self.read(offset, min(256, self.size - offset)).data)
        return digest.hexdigest()

    def _open(self) -> int:
        try:
            # Opening a named pipe would otherwise wait for a writer.
            descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
        except (OSError, ValueError) as error:
            raise NoSuchFile(f"cannot open '{self.path}': {getattr(error, 'strerror', error)}") from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise NoSuchFile(f"'{self.path}' is a folder or a device, where a file is needed")
        return descriptor

    def read(self, offset: int, length: int) -> Array:
        descriptor = self._open() if self.descriptor is None else self.descriptor
        try:
            data, done = np.empty(length, np.uint8), 0
            while done < length and (count := self._read_into(descriptor, data[done : done + 2**30], offset + done)):
                done += count
            if done < length or _stamp(descriptor) != self._stamp:
                raise Fail(f"'{self.path}' has changed since the model was loaded. Make a new session.")
            return data
        except OSError as error:
            raise Fail(f"cannot read '{self.path}': {error.strerror}") from None
        finally:
            if self.descriptor is None:
                os.close(descriptor)

    def _read_into(self, descriptor: int, target: Array, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(descriptor, [target.data], offset)
        with self._seek_lock, open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(target.data)


def _stamp(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ino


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
                self.files[location] = WeightFile(path, keep_open=len(self.files) < MAX_OPEN_FILES)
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
