"""Launches and copies on a WebGPU queue."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import EPFail, Fail
from ferrule.graph import Array, DType, dims
from ferrule.lowering import Nest, Store, scalars
from ferrule_ep_webgpu.context import WORD, Context, padded
from ferrule_simt import BoundLaunch, DeviceCall, DeviceKernel, SimtBuffer, SimtDevice, SimtTarget, load, nest_kernel

_UNIFORM_UNIT = 16  # Bytes that a struct's size is rounded to.
_BYTE = np.dtype(np.uint8)


class _Dispatch(NamedTuple):
    pipeline: Any
    bindings: Any
    grid: tuple[int, int]


@functools.cache
def _byte_copy(target: SimtTarget) -> DeviceKernel:
    """For what WebGPU's own copies refuse: parts of words, and two places in one buffer."""
    position = dims.variable("byte")
    (counter,) = dims.symbols(position)
    store = Store(1, scalars.index(position), load(0, DType.UINT8, position))
    return nest_kernel(Nest(((counter, dims.symbol("bytes")),), (store,)), target, "copy")


def _is_in_words(x: SimtBuffer) -> bool:
    return x.offset % WORD == 0 and x.nbytes % WORD == 0


class WebGpuDevice(SimtDevice):
    replays_repeats = True

    def __init__(self, context: Context) -> None:
        super().__init__("webgpu", context.index)
        self.context = context
        self.target = context.target
        self.pool = context.pool
        self._alarm = self.allocate((WORD,), _BYTE)  # See `WgslKernel.shader`.
        self._reset_alarm()

    def _reset_alarm(self) -> None:
        self.copy_in(self._alarm, np.zeros(WORD, _BYTE))

    def load(self, calls: Sequence[DeviceCall]) -> list[Any]:
        """A pipeline depends on which tensors share a buffer, so the first launch builds it."""
        return list(calls)

    def _prepare(self, launches: Sequence[BoundLaunch]) -> list[_Dispatch]:
        if not launches:
            return []
        context = self.context
        words: list[int] = []
        ranges = []
        for _, groups, pointers, numbers in launches:
            if (worst := max(groups, *map(abs, numbers), 0)) >= 2**31:
                raise Fail(f"a size is {worst}, but WebGPU's kernels count in 32 bits. Use another provider.")
            own = [groups, *(offset for _, offset in pointers), *numbers]
            ranges.append({"offset": WORD * len(words), "size": padded(WORD * len(own), _UNIFORM_UNIT)})
            words += own + [0] * (-len(own) % (max(context.uniform_alignment, _UNIFORM_UNIT) // WORD))
        content = np.array(words, np.int64).astype(np.int32)  # Only an empty view's offset wraps.
        uniforms = context.handle.create_buffer(size=content.nbytes, usage="UNIFORM|COPY_DST")
        context.queue.write_buffer(uniforms, 0, content)
        return [self._bind(x, {"buffer": uniforms, **own}) for x, own in zip(launches, ranges, strict=True)]

    def _bind(self, launch: BoundLaunch, uniform: dict[str, Any]) -> _Dispatch:
        context = self.context
        buffers = list(dict.fromkeys(memory for memory, _ in launch.pointers))
        sharing = tuple(buffers.index(memory) for memory, _ in launch.pointers)
        pipeline, layout = context.pipeline(launch.function, sharing)
        if context.cuts_loops:
            buffers.append(self._alarm.block.memory)
        resources = [uniform, *({"buffer": buffer, "offset": 0, "size": buffer.size} for buffer in buffers)]
        entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
        rows = -(-launch.groups // context.most_groups)
        grid = -(-launch.groups // rows), rows
        return _Dispatch(pipeline, context.handle.create_bind_group(layout=layout, entries=entries), grid)

    def _submit(self, dispatches: Sequence[_Dispatch]) -> None:
        with self.context.driver():
            encoder = self.context.handle.create_command_encoder()
            work = encoder.begin_compute_pass()
            for pipeline, bindings, grid in dispatches:
                work.set_pipeline(pipeline)
                work.set_bind_group(0, bindings)
                work.dispatch_workgroups(*grid)
            work.end()
            self.context.queue.submit([encoder.finish()])

    def launch(self, launches: Sequence[BoundLaunch]) -> None:
        self.record(launches)()

    def record(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        with self.context.driver():
            return functools.partial(self._submit, self._prepare(launches))

    def time(self, launches: Sequence[BoundLaunch]) -> list[float]:
        """From the host, one launch at a time: wgpu does not tell how long a tick of the device's clock is."""
        seconds = []
        for launch in launches:
            queue = self.record([launch])
            self.synchronize()
            start = time.perf_counter()
            queue()
            self.synchronize()
            seconds.append(time.perf_counter() - start)
        return seconds

    def copy_in(self, target: SimtBuffer, source: Array) -> None:
        if _is_in_words(target):
            with self.context.driver():
                self.context.queue.write_buffer(*target.pointer, source)
        else:
            staged = self.allocate((padded(source.nbytes),), _BYTE)
            self.copy_in(staged, np.pad(source, (0, staged.nbytes - source.nbytes)))
            self._copy_bytes(target, staged, source.nbytes)

    def copy_across(self, target: SimtBuffer, source: SimtBuffer) -> None:
        if target.block.memory is source.block.memory or not (_is_in_words(target) and _is_in_words(source)):
            self._copy_bytes(target, source, source.nbytes)
            return
        with self.context.driver():
            encoder = self.context.handle.create_command_encoder()
            encoder.copy_buffer_to_buffer(*source.pointer, *target.pointer, source.nbytes)
            self.context.queue.submit([encoder.finish()])

    def _copy_bytes(self, target: SimtBuffer, source: SimtBuffer, nbytes: int) -> None:
        kernel = _byte_copy(self.target)
        self.launch([BoundLaunch(kernel, -(-nbytes // kernel.group_size), [source.pointer, target.pointer], [nbytes])])

    def copy_out(self, target: Array, source: SimtBuffer) -> None:
        if self.context.cuts_loops:
            self.synchronize()
        target[:] = self._read(source)

    def _read(self, source: SimtBuffer) -> Array:
        memory, offset = source.pointer
        skipped = offset % WORD
        with self.context.driver():
            content = self.context.queue.read_buffer(memory, offset - skipped, padded(skipped + source.nbytes))
        return np.frombuffer(content, np.uint8, source.nbytes, skipped)

    def synchronize(self) -> None:
        if self._read(self._alarm).any():  # WebGPU waits for its queue only to give back bytes.
            self._reset_alarm()
            raise EPFail(f"{self.context.name} ended a loop early, as it does past 65,535 turns. Use the CPU provider.")
