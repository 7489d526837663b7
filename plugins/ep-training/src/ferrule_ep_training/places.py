"""Paths and addresses as users give them: on this machine, or in any store that pyarrow or fsspec knows."""

from __future__ import annotations

import abc
import contextlib
import fnmatch
import functools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ferrule.errors import InvalidArgument, NoSuchFile

BLOCK_BYTES = 1 << 25
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")  # `Path` leaves one slash of two. One letter is a drive.
_PASSWORD = re.compile(r"(?<=://)[^/@:]*:[^@]*@")
_SECRET_OPTION = re.compile(r"(?<=[?&])[^=&]*(secret|token|key|sig|password|credential)[^=&]*=[^&]*&?", re.IGNORECASE)
_WITHOUT_FOLDERS = ("s3", "gcs")


def is_url(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and bool(_URL.match(os.fspath(given)))


def without_secrets(url: str) -> str:
    return _SECRET_OPTION.sub("", _PASSWORD.sub("", url)).rstrip("?&")


def local_path(given: str | os.PathLike[str], what: str) -> Path:
    """Refuses a URL, which would otherwise become a folder named after its scheme."""
    if is_url(given):
        raise InvalidArgument(
            f"{what} is the URL '{without_secrets(os.fspath(given))}', but must be a path on this machine. "
            "Mount the store, or use a local path and copy the files."
        )
    return Path(os.path.expanduser(given))


def sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Place(abc.ABC):
    """A file or a folder. Failures are `OSError`s."""

    @staticmethod
    def of(given: str | os.PathLike[str] | Place) -> Place:
        if isinstance(given, Place):
            return given
        if not is_url(given):
            return LocalPlace(Path(os.path.expanduser(given)).absolute())
        url = re.sub(r"^([^:]+):/(?!/)", r"\1://", os.fspath(given)) if isinstance(given, Path) else os.fspath(given)
        system, path = _file_system(url)
        return LocalPlace(Path(path)) if system.type_name == "local" else RemotePlace(url)

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Place: ...

    @abc.abstractmethod
    def is_file(self) -> bool: ...

    @abc.abstractmethod
    def files(self, *, is_deep: bool = True) -> list[str]:
        """Those in this folder, by their paths from it."""

    @abc.abstractmethod
    def open(self) -> IO[bytes]:
        """To read, from any position."""

    @abc.abstractmethod
    def create(self) -> AbstractContextManager[IO[bytes]]:
        """To write. The file is there, and durable, once that has ended well."""

    @abc.abstractmethod
    def remove(self) -> None:
        """With all that is in it, if it exists."""

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write_text(self, text: str) -> None:
        with self.create() as file:
            file.write(text.encode())

    def copy_to(self, target: Place) -> None:
        """A file, or all files in a folder."""
        for source, copy in [(self, target)] if self.is_file() else [(self / x, target / x) for x in self.files()]:
            with source.open() as old, copy.create() as new:
                while block := old.read(BLOCK_BYTES):
                    new.write(block)
                    new.flush()  # A store would queue any number of blocks.

    def take(self, file: Path) -> None:
        """Move a local file here."""
        LocalPlace(file).copy_to(self)
        file.unlink()


@dataclass(frozen=True)
class LocalPlace(Place):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Place:
        return LocalPlace(self.path / name)

    def is_file(self) -> bool:
        return self.path.is_file()

    def files(self, *, is_deep: bool = True) -> list[str]:
        found = self.path.glob("**/*" if is_deep else "*")
        return sorted(path.relative_to(self.path).as_posix() for path in found if path.is_file())

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    @contextlib.contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        partial = self.path.with_name(f".{self.path.name}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
            self.take(partial)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def remove(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)

    def take(self, file: Path) -> None:
        self.path.parent.mkdir(exist_ok=True)
        sync(file)
        file.replace(self.path)
        sync(self.path.parent)


@functools.cache
def _file_system(url: str) -> tuple[Any, str]:
    """Each process finds its own credentials, as its library does."""
    import fsspec  # type: ignore[import-untyped]
    import pyarrow.fs

    try:
        try:
            system, path = pyarrow.fs.FileSystem.from_uri(url)
        except (pyarrow.ArrowInvalid, pyarrow.ArrowNotImplementedError) as error:
            if "filesystem type" not in str(error) and not isinstance(error, NotImplementedError):
                raise
            other, path = fsspec.core.url_to_fs(url)
            system = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(other))
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).replace(url, without_secrets(url))
        raise InvalidArgument(f"cannot use '{without_secrets(url)}': {cause}") from None
    return system, path.rstrip("/")


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # Each of fsspec's stores has errors of its own.
        raise OSError(f"{type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class RemotePlace(Place):
    url: str
    below: str = ""

    def __str__(self) -> str:
        return without_secrets(self.url).partition("?")[0].rstrip("/") + self.below

    def __truediv__(self, name: str) -> Place:
        return RemotePlace(self.url, f"{self.below}/{name}")

    @property
    def _system(self) -> Any:
        return _file_system(self.url)[0]

    @property
    def _path(self) -> str:
        return _file_system(self.url)[1] + self.below

    @_as_os_errors()
    def is_file(self) -> bool:
        return bool(self._system.get_file_info(self._path).is_file)

    @_as_os_errors()
    def files(self, *, is_deep: bool = True) -> list[str]:
        from pyarrow.fs import FileSelector

        found = self._system.get_file_info(FileSelector(self._path, allow_not_found=True, recursive=is_deep))
        names = (x.path.lstrip("/").removeprefix(self._path.lstrip("/")).lstrip("/") for x in found if x.is_file)
        return sorted(name for name in names if name and ".." not in re.split(r"[/\\]", name))

    @_as_os_errors()
    def open(self) -> IO[bytes]:
        file: IO[bytes] = self._system.open_input_file(self._path)
        return file

    @contextlib.contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with _as_os_errors():
            if self._system.type_name not in _WITHOUT_FOLDERS:
                self._system.create_dir(self._path.rpartition("/")[0])
            stream = self._system.open_output_stream(self._path, compression=None)
        try:
            with stream:
                yield stream
        except BaseException:
            with contextlib.suppress(OSError):  # Closing has stored what there was.
                self.remove()
            raise

    @_as_os_errors()
    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (found := self._system.get_file_info(self._path)).is_file:
                self._system.delete_file(self._path)
            elif found.type.name == "Directory":
                self._system.delete_dir(self._path)


def fetched(data: Any, folder: Path) -> Any:
    """`data`, with a copy in `folder` in place of each URL. That names a file, a folder, or files by `*`."""
    if isinstance(data, list | tuple) and any(map(is_url, data)):
        return [fetched(item, folder / str(number)) for number, item in enumerate(data)]
    if not is_url(data):
        return data
    url, mark, options = os.fspath(data).partition("?")
    home = url[: url.index("*")].rpartition("/")[0] if "*" in url else url
    pattern = url[len(home) + 1 :]
    source = Place.of(home + mark + options)
    if isinstance(source, LocalPlace):
        return source.path / pattern
    copy = folder.joinpath(*(part for part in re.split(r"[:/\\]+", str(source)) if part != ".."))
    try:
        if not pattern:
            source.copy_to(LocalPlace(copy))
        for name in source.files(is_deep="/" in pattern) if pattern else ():
            if fnmatch.fnmatchcase(name, pattern.replace("**/", "*")):
                (source / name).copy_to(LocalPlace(copy / name))
    except OSError as error:
        raise InvalidArgument(f"cannot read '{source}': {error}") from None
    if not copy.exists():
        raise NoSuchFile(f"there is no file or folder '{without_secrets(url)}'")
    return copy / pattern


def with_urls(message: str, copies: str) -> str:
    """Names each copy that was `fetched` into a folder under `copies` as its user does."""
    copy = re.escape(copies) + r"[/\\]\w+[/\\](?:\d+[/\\])?([a-zA-Z][\w+.-]*)[/\\]"
    return re.sub(copy, r"\1://", message)
