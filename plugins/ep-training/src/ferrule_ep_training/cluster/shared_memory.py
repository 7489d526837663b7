"""Workers on one Linux machine meet through pipes, and exchange tensors in memory that all of them map.

Each opens the first worker's files under /proc. So only that user's processes can, and a killed job leaves nothing.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.graph import Array
from ferrule_ep_training.cluster.host_exchange import Transport
from ferrule_ep_training.step.process_group import PeerLost

_BYTES_AT_ONCE = 1 << 24  # Between all pairs of workers.
_LEAST_BYTES = 1 << 16  # Between two.
_TURNS = 2  # A worker may fill one half of the memory while a slower one still reads the other.

Gather: TypeAlias = Callable[[Any], list[Any]]


class _Address(NamedTuple):
    """Of a file that the first worker holds open."""

    path: str
    inode: int

    @classmethod
    def of(cls, descriptor: int) -> _Address:
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino)

    def open(self, flags: int) -> int:
        if os.stat(self.path).st_ino != self.inode:
            raise FileNotFoundError("that process number is another container's")
        return os.open(self.path, flags)


class Channel:
    """The first worker has a pair of pipes to each other. Those of a worker that ends are closed, so none hangs."""

    def __init__(self, rank: int, pipes: Sequence[tuple[Connection, Connection]]) -> None:
        self._rank = rank
        self._pipes = pipes

    def gather(self, item: Any) -> list[Any]:
        try:
            if self._rank:
                ((incoming, outgoing),) = self._pipes
                outgoing.send(item)
                return list(incoming.recv())
            items = [item, *(incoming.recv() for incoming, _ in self._pipes)]
            for _, outgoing in self._pipes:
                outgoing.send(items)
            return items
        except (EOFError, OSError):
            raise PeerLost("another worker has ended") from None


class SharedMemory(Transport):
    def __init__(self, rank: int, size: int, pages: mmap.mmap, channel: Channel) -> None:
        self._rank = rank
        self._others = [other for other in range(size) if other != rank]
        self._slots = np.frombuffer(pages, np.uint8).reshape(_TURNS, size, size, -1)  # [turn, sender, receiver, byte]
        self._channel = channel
        self._turn = 0
        self.most_bytes = self._slots.shape[-1]

    def _next_slots(self, count: int) -> Array:
        self._turn = (self._turn + 1) % _TURNS
        return self._slots[self._turn, :, :, :count]

    def deal(self, parts: Mapping[int, Array]) -> list[Array]:
        slots = self._next_slots(parts[self._others[0]].size)
        for other in self._others:
            slots[self._rank, other] = parts[other]
        self._channel.gather(None)
        return [slots[other, self._rank] for other in self._others]

    def share(self, part: Array) -> list[Array]:
        slots = self._next_slots(part.size)
        slots[self._rank, self._rank] = part
        self._channel.gather(None)
        return [slots[other, other] for other in self._others]


def meet(rank: int, size: int, gather: Gather) -> tuple[Channel, SharedMemory] | None:
    """A channel for small items, and the transport, which another thread may use. None unless all can have them."""
    if sys.platform != "linux":
        return None
    items, signals = (_open_channel(rank, size, gather) for _ in range(2))
    slot_bytes = max(_BYTES_AT_ONCE // size**2 // _LEAST_BYTES, 1) * _LEAST_BYTES
    pages = _map(rank, _TURNS * size**2 * slot_bytes, gather)
    if items is None or signals is None or pages is None:
        return None
    return items, SharedMemory(rank, size, pages, signals)


def _open_channel(rank: int, size: int, gather: Gather) -> Channel | None:
    pipes: list[tuple[Connection, Connection]] = []
    offers: list[tuple[_Address, _Address]] = []
    with contextlib.ExitStack() as far_ends:
        with contextlib.suppress(OSError):
            for _ in range(size - 1 if rank == 0 else 0):
                incoming, far_outgoing = os.pipe()
                far_incoming, outgoing = os.pipe()
                far_ends.callback(os.close, far_outgoing)
                far_ends.callback(os.close, far_incoming)
                pipes.append((Connection(incoming, writable=False), Connection(outgoing, readable=False)))
                offers.append((_Address.of(far_incoming), _Address.of(far_outgoing)))
        offers = gather(offers)[0]
        if 0 < rank <= len(offers):
            source, sink = offers[rank - 1]
            with contextlib.suppress(OSError):
                reader = Connection(source.open(os.O_RDONLY), writable=False)
                pipes.append((reader, Connection(sink.open(os.O_WRONLY), readable=False)))
        return Channel(rank, pipes) if all(gather(bool(pipes))) else None


def _map(rank: int, size: int, gather: Gather) -> mmap.mmap | None:
    """Not in /dev/shm, of which a container has little."""
    offer = pages = None
    with contextlib.ExitStack() as files:
        if rank == 0:
            with contextlib.suppress(OSError, AttributeError):  # Some builds of Python lack the call.
                files.callback(os.close, made := os.memfd_create("ferrule"))
                os.ftruncate(made, size)
                offer = _Address.of(made)
        if (offer := gather(offer)[0]) is not None:
            with contextlib.suppress(OSError):
                files.callback(os.close, opened := offer.open(os.O_RDWR))
                pages = mmap.mmap(opened, size)
        return pages if all(gather(pages is not None)) else None
