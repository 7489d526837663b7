"""The collectives for tensors that pass through host memory, a stretch at a time."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ferrule.graph import Array, DType
from ferrule.providers import Exchange, assign, move


class Transport(abc.ABC):
    """Carries bytes between workers. It returns the others' parts by rank, which last until the next call."""

    most_bytes: int  # From one worker to another, in one call.

    @abc.abstractmethod
    def deal(self, parts: Mapping[int, Array]) -> list[Array]:
        """There is a part for each other worker, by its rank. All parts of all workers have one size."""

    @abc.abstractmethod
    def share(self, part: Array) -> list[Array]:
        """All other workers get this part."""


class HostExchange(Exchange):
    """With `halves`, gradients travel as bfloat16. Their sums are float32."""

    def __init__(self, transport: Transport, rank: int, size: int, *, halves: bool) -> None:
        self._transport = transport
        self._rank = rank
        self._size = size
        self._others = [other for other in range(size) if other != rank]
        self._gradient_dtype = DType.BFLOAT16.numpy if halves else np.dtype(np.float32)
        self._sent_bytes = 0

    def take_sent_bytes(self) -> int:
        sent = self._sent_bytes
        self._sent_bytes = 0
        return sent

    def _rounds(self, whole: Any) -> Iterator[Array]:
        """Each has a stretch of every worker's part, to be changed in place."""
        host = move(whole, None)
        parts = host.reshape(self._size, -1)
        step = self._transport.most_bytes // host.itemsize
        yield from (parts[:, start : start + step] for start in range(0, parts.shape[1], step))
        if host is not whole:
            assign(whole, host)

    def reduce_scatter(self, whole: Any) -> None:
        dtype = self._gradient_dtype
        for parts in self._rounds(whole):
            own = parts[self._rank]
            sent = {other: parts[other].astype(dtype, copy=False).view(np.uint8) for other in self._others}
            for part in self._transport.deal(sent):
                np.add(own, part.view(dtype), out=own)
                self._sent_bytes += part.nbytes

    def all_gather(self, whole: Any) -> None:
        for parts in self._rounds(whole):
            for other, part in zip(self._others, self._transport.share(parts[self._rank].view(np.uint8)), strict=True):
                parts[other] = part.view(parts.dtype)
                self._sent_bytes += part.nbytes
