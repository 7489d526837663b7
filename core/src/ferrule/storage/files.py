"""A stored plan's file: private to the user, written atomically, and mapped. Any failure is a miss.

It holds `MAGIC`, the header's length and checksum, the header, and from the next page on the arrays. The header is a
line of facts and a line of the plan. Checksumming the arrays would cost what mapping them saves. They are on disk
before the file has its name, and the facts hold its size and time, so one that was cut or written to is refused.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import mmap
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ferrule.graph import Array
from ferrule.providers.cache import is_private
from ferrule.storage.codec import Encoder, decode

MAGIC = b"ferrule plan 1\n\0"
MAX_BYTES = 8 << 30
MAX_PLANS = 256

_START = len(MAGIC) + 8 + 32
_PAGE = 4096
_HUGE_PAGE = 2 << 20
_ABANDONED_SECONDS = 60
# Cutting a mapped file short kills the process. Windows refuses that itself, and cannot remove a read-only file.
_MODE = 0o600 if sys.platform == "win32" else 0o400
# Another machine can take a file away from these, and touching its mapped pages then kills the process.
_REMOTE = ("nfs", "cifs", "smb", "fuse", "9p", "virtiofs", "ceph", "lustre", "gpfs", "beegfs", "afs")

_writer: threading.Thread | None = None


@dataclass(frozen=True)
class StoredPlan:
    facts: dict[str, Any]
    _text: bytes
    _file: BinaryIO
    _start: int

    def load(self) -> Any:
        descriptor, size = self._file.fileno(), self.facts["size"]
        status = os.fstat(descriptor)
        if size < _HUGE_PAGE or _is_remote(status.st_dev):
            block = np.empty(size + _PAGE, np.uint8)
            memory = block[-block.ctypes.data % _PAGE :][:size]
            self._file.seek(self._start)
            if self._file.readinto(memory.data) != size:  # type: ignore[attr-defined]
                raise OSError("the file is cut short")
            memory.flags.writeable = False
        else:
            pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            memory = np.frombuffer(pages, np.uint8, size, self._start)
        with contextlib.suppress(OSError, TypeError):  # Marks it as in use.
            os.utime(descriptor, ns=(time.time_ns(), status.st_mtime_ns))
        return decode(self._text, memory)


@contextlib.contextmanager
def open_plan(path: Path) -> Iterator[StoredPlan]:
    """Raises OSError unless the file is there, and as it was written."""
    with open(path, "rb") as file:
        status, start = os.fstat(file.fileno()), file.read(_START)
        length = int.from_bytes(start[len(MAGIC) : len(MAGIC) + 8], "little")
        header = file.read(min(length, status.st_size))
        if not is_private(path.parent) or start != _preamble(header):
            raise OSError("the file is damaged, or others may write to its folder")
        line, text = header.split(b"\n")
        facts, offset = json.loads(line), _round_up(_START + length)
        if (status.st_size, status.st_mtime) != (offset + facts["size"], facts["time"]):
            raise OSError("the file has changed since it was written")
        yield StoredPlan(facts, text, file, offset)


def write_plan(path: Path, facts: dict[str, Any], data: Any) -> None:
    """Returns once `data` is encoded. A thread does the writing, and the interpreter waits for it at exit."""
    global _writer
    encoder = Encoder()
    text = encoder.text(data)
    # An even second in the past, which any file system can hold and no later write gives.
    facts = facts | {"size": encoder.size + _PAGE, "time": int(time.time()) // 2 * 2 - 2}
    header = f"{json.dumps(facts)}\n{text}".encode()
    earlier = _writer

    def work() -> None:
        if earlier is not None:
            earlier.join()
        with contextlib.suppress(OSError):
            _write(path, header, encoder.arrays, facts)

    with contextlib.suppress(RuntimeError):  # The system gives no more threads, or the interpreter is ending.
        writer = threading.Thread(target=work, name="ferrule-plan-writer", daemon=False)
        writer.start()
        _writer = writer


def wait_for_writes() -> None:
    if _writer is not None:
        _writer.join()


def _preamble(header: bytes) -> bytes:
    return MAGIC + len(header).to_bytes(8, "little") + hashlib.sha256(header).digest()


def _round_up(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _write(path: Path, header: bytes, arrays: list[tuple[int, Array]], facts: dict[str, Any]) -> None:
    start = _round_up(_START + len(header))
    size = start + facts["size"]
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if size > MAX_BYTES or not is_private(path.parent):
        return
    _trim(path.parent, MAX_BYTES - size)
    if shutil.disk_usage(path.parent).free < 4 * size:  # A cache should never be what fills a disk.
        return
    pieces = [(0, np.frombuffer(_preamble(header) + header, np.uint8))]
    pieces += [(start + offset, array.reshape(-1).view(np.uint8)) for offset, array in arrays]
    partial = path.with_suffix(".part")
    # Of the workers that start together, only the first can create it.
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, _MODE)) as file:
        try:
            file.writelines(_blocks(pieces, size))
            file.flush()
            os.fsync(file.fileno())
            file.close()
            os.utime(partial, (time.time(), facts["time"]))
            partial.replace(path)
        except OSError:
            file.close()
            partial.unlink()


def _blocks(pieces: Iterable[tuple[int, Array]], size: int) -> Iterator[memoryview]:
    """The file in writes of one huge page each, which lets Linux cache and map it in such pages."""
    block, start = np.zeros(_HUGE_PAGE, np.uint8), 0
    for offset, data in (*pieces, (size - 1, np.zeros(1, np.uint8))):
        while data.size:
            while offset >= start + _HUGE_PAGE:
                yield block.data
                block[:], start = 0, start + _HUGE_PAGE
            count = min(data.size, start + _HUGE_PAGE - offset)
            block[offset - start : offset - start + count] = data[:count]
            offset, data = offset + count, data[count:]
    yield block[: size - start].data


def _trim(folder: Path, room: int) -> None:
    """Remove what a killed writer left, the plans of models that are gone, and then those unused longest."""
    plans = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            is_abandoned = path.suffix == ".part" and abs(time.time() - status.st_mtime) > _ABANDONED_SECONDS
            if path.suffix == ".plan" and not _is_orphan(path):
                plans.append((status.st_atime, status.st_size, path))
            elif path.suffix == ".plan" or is_abandoned:
                path.unlink()
    for count, (_, size, path) in enumerate(sorted(plans, reverse=True), 1):
        room -= size
        if room < 0 or count >= MAX_PLANS:
            with contextlib.suppress(OSError):
                path.unlink()


def _is_orphan(path: Path) -> bool:
    status = path.stat()
    try:
        with open(path, "rb") as file:
            file.seek(_START)
            return not os.path.exists(json.loads(file.readline())["model"])
    except (LookupError, TypeError, ValueError):
        return True
    finally:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # Looking at it is no use of it.


def _is_remote(device: int) -> bool:
    with contextlib.suppress(AttributeError, OSError):
        number = f"{os.major(device)}:{os.minor(device)}"
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == number:
                return line.partition(" - ")[2].startswith(_REMOTE)
    return False
