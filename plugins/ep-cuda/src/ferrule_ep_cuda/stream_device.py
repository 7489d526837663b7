"""What buffers and the gradient exchange need of their GPU: its stream, with the copies and the order on it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ferrule.graph import Array
from ferrule_ep_cuda.stream import Stream
from ferrule_simt import SimtBuffer, SimtDevice


class StreamDevice(SimtDevice):
    stream: Stream

    def copy_in(self, target: SimtBuffer, source: Array) -> None:
        self.stream.copy_in(target.data_ptr(), source)

    def copy_across(self, target: SimtBuffer, source: SimtBuffer) -> None:
        self.stream.copy_across(target.data_ptr(), source.data_ptr(), source.nbytes)

    def copy_out(self, target: Array, source: SimtBuffer) -> None:
        self.stream.copy_out(target, source.data_ptr())

    def wait_for(self, buffers: Iterable[Any]) -> None:
        for stream in {x.device.stream for x in buffers if x is not None and x.device is not self}:
            stream.precede(self.stream)

    def synchronize(self) -> None:
        self.stream.synchronize()
