"""A stored plan's file: private to the user, written atomically, checksummed and mapped. Any failure is a miss.

It holds `MAGIC`, the header's length and checksum, the header, from the next page on the arrays, and a checksum of all
that. The header is a line of facts and a line of the plan, so a plan for another model is refused without reading more.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from ferrule.graph import Array
from ferrule.providers.cache import atomically, is_private
from ferrule.storage.codec import Encoder, decode

MAGIC = b"ferrule plan 2\n\0"
MAX_BYTES = 8 << 30
MAX_PLANS = 256

_CHECKSUM = 16  # Bytes.
_START = len(MAGIC) + 8 + _CHECKSUM
_PAGE = 4096
_HUGE_PAGE = 2 << 20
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
        descriptor = self._file.fileno()
        status = os.fstat(descriptor)
        if status.st_size < _HUGE_PAGE or _is_remote(status.st_dev):
            block = np.zeros(status.st_size + _PAGE, np.uint8)
            memory = block[-block.ctypes.data % _PAGE :][: status.st_size]
            self._file.seek(0)
            self._file.readinto(memory.data)  # type: ignore[attr-defined]
        else:
            memory = _mapped(descriptor, status.st_size)
        memory.flags.writeable = False
        if xxhash.xxh3_128_digest(memory[:-_CHECKSUM].data) != memory[-_CHECKSUM:].tobytes():
            raise OSError("the file is damaged")
        with contextlib.suppress(OSError, TypeError):  # Marks it as in use.
            os.utime(descriptor, ns=(time.time_ns(), status.st_mtime_ns))
        return decode(self._text, memory[self._start :])


def _mapped(descriptor: int, size: int) -> Array:
    """Through the C library, since Python's map would keep a descriptor open for each plan."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    length = ctypes.c_size_t(size)
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_int64(0))
    if address == -1:
        raise OSError(os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    if hasattr(mmap, "MADV_HUGEPAGE"):
        libc.madvise(ctypes.c_void_p(address), length, mmap.MADV_HUGEPAGE)
    return np.frombuffer(memoryview(pages), np.uint8)


@contextlib.contextmanager
def open_plan(path: Path) -> Iterator[StoredPlan]:
    """Raises OSError unless the file is there, and its header is as it was written."""
    with open(path, "rb") as file:
        if not is_private(path.parent):
            raise OSError("others may write to its folder")
        start = file.read(_START)
        length = int.from_bytes(start[len(MAGIC) : len(MAGIC) + 8], "little")
        header = file.read(min(length, os.fstat(file.fileno()).st_size))
        if start != _preamble(header):
            raise OSError("the file is damaged")
        line, text = header.split(b"\n")
        yield StoredPlan(json.loads(line), text, file, _round_up(_START + length))


def write_plan(path: Path, facts: dict[str, Any], data: Any) -> None:
    """Returns once `data` is encoded. A thread does the writing, and the interpreter waits for it at exit."""
    global _writer
    encoder = Encoder()
    text = encoder.text(data)
    header = f"{json.dumps(facts)}\n{text}".encode()
    earlier = _writer

    def work() -> None:
        if earlier is not None:
            earlier.join()
        with contextlib.suppress(OSError):
            _write(path, header, encoder.arrays, encoder.size)

    with contextlib.suppress(RuntimeError):  # The system gives no more threads, or the interpreter is ending.
        writer = threading.Thread(target=work, name="ferrule-plan-writer", daemon=False)
        writer.start()
        _writer = writer


def wait_for_writes() -> None:
    if _writer is not None:
        _writer.join()


def _preamble(header: bytes) -> bytes:
    return MAGIC + len(header).to_bytes(8, "little") + xxhash.xxh3_128_digest(header)


def _round_up(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _write(path: Path, header: bytes, arrays: list[tuple[int, Array]], array_bytes: int) -> None:
    start = _round_up(_START + len(header))
    size = start + array_bytes + _PAGE  # A kernel may prefetch a little past its weights.
    if size > MAX_BYTES:
        return
    pieces = [(0, np.frombuffer(_preamble(header) + header, np.uint8))]
    pieces += [(start + offset, array.reshape(-1).view(np.uint8)) for offset, array in arrays]
    checksum = xxhash.xxh3_128()
    # Of the workers that start together, only the first can create it.
    with atomically(path, path.parent.parent, path.name, _MODE) as file:
        _trim(path.parent, MAX_BYTES - size)
        if shutil.disk_usage(path.parent).free < 4 * size:
            raise OSError("a cache should never be what fills a disk")
        for block in _blocks(pieces, size):
            checksum.update(block)
            file.write(block)
        file.write(checksum.digest())


def _blocks(pieces: Iterable[tuple[int, Array]], size: int) -> Iterator[memoryview]:
    """The file in writes of one huge page each, which lets Linux cache and map it in such pages."""
    block = np.zeros(_HUGE_PAGE, np.uint8)
    start = 0
    for offset, data in (*pieces, (size - 1, np.zeros(1, np.uint8))):
        while data.size:
            while offset >= start + _HUGE_PAGE:
                yield block.data
                block[:] = 0
                start += _HUGE_PAGE
            count = min(data.size, start + _HUGE_PAGE - offset)
            block[offset - start : offset - start + count] = data[:count]
            offset += count
            data = data[count:]
    yield block[: size - start].data


def _trim(folder: Path, room: int) -> None:
    """Remove the plans of models that are gone, and then those unused longest."""
    plans = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.suffix == ".plan" and not _is_orphan(path):
                plans.append((status.st_atime, status.st_size, path))
            elif path.suffix in (".plan", ".part"):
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
