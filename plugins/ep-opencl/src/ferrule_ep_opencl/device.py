"""Launches and copies on an OpenCL queue."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from ferrule.errors import EPFail, Fail
from ferrule.graph import Array
from ferrule_ep_opencl.context import MEMORY_ADVICE, Context
from ferrule_simt import BoundLaunch, DeviceCall, DeviceKernel, SimtBuffer, SimtDevice, SimtTarget, program_text

# Up to this size, copying an array aside costs less than waiting for the device to take it.
_STAGED_BYTES = 1 << 20
_MOST_STAGED = 128
_EXHAUSTED = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


class GroupsTooLarge(EPFail):
    """A kernel with many registers may allow fewer work-items in a group than its device does."""

    def __init__(self, largest: int) -> None:
        super().__init__(
            f"the OpenCL device runs a kernel only in groups of {largest}. Use another device or provider."
        )
        self.largest = largest


@dataclass(frozen=True)
class _OpenClFunction:
    program: Any
    kernel: DeviceKernel

    @functools.cached_property
    def shared(self) -> Any:
        return self.instance()

    def instance(self) -> Any:
        """A kernel object, with arguments of its own."""
        handle = cl.Kernel(self.program, self.kernel.name)
        tensors, numbers = self.kernel.counts
        handle.set_scalar_arg_dtypes([None, np.int64] * tensors + [np.int64] * numbers)
        return handle


def _bind(handle: Any, launch: BoundLaunch) -> tuple[Any, tuple[int], tuple[int]]:
    handle.set_args(*[part for pointer in launch.pointers for part in pointer], *launch.numbers)
    size = launch.function.kernel.group_size
    return handle, (launch.groups * size,), (size,)


class OpenClDevice(SimtDevice):
    replays_repeats = True

    def __init__(self, context: Context, target: SimtTarget, cache_folder: Path | None) -> None:
        super().__init__("opencl", context.index)
        self.context = context
        self.target = target
        self.pool = context.pool
        self.queue = context.queue
        self._cache_folder = cache_folder
        # An event keeps its copy's source alive, and waits for the copy if it is dropped early.
        self._staged: collections.deque[Any] = collections.deque(maxlen=_MOST_STAGED)

    @contextlib.contextmanager
    def _driver(self) -> Iterator[None]:
        """Drivers allocate lazily, so any call may find the memory exhausted."""
        try:
            yield
        except cl.Error as error:
            if error.code in _EXHAUSTED:
                raise Fail(f"the OpenCL device '{self.context.name}' is out of memory. {MEMORY_ADVICE}") from error
            raise EPFail(
                f"the OpenCL device '{self.context.name}' failed: {error}. Try a smaller batch, or a smaller "
                "max_group_size in the provider's options."
            ) from error

    def load(self, calls: Sequence[DeviceCall]) -> list[Any]:
        program = self.context.build(program_text(self.target, calls), self._cache_folder) if calls else None
        functions = [_OpenClFunction(program, call) for call in calls if isinstance(call, DeviceKernel)]
        with self._driver():
            limits = [size for x in functions if (size := self._largest_group(x)) < x.kernel.group_size]
        if limits:
            raise GroupsTooLarge(min(limits))
        return functions

    def _largest_group(self, function: _OpenClFunction) -> int:
        return int(function.shared.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.context.device))

    def launch(self, launches: Sequence[BoundLaunch]) -> None:
        with self._driver():
            for launch in launches:
                cl.enqueue_nd_range_kernel(self.queue, *_bind(launch.function.shared, launch))

    def record(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        bound = [(self.queue, *_bind(launch.function.instance(), launch)) for launch in launches]

        def replay() -> None:
            with self._driver():
                for arguments in bound:
                    cl.enqueue_nd_range_kernel(*arguments)

        return replay

    def time(self, launches: Sequence[BoundLaunch]) -> list[float]:
        with self._driver():
            self.queue.finish()
            timed = cl.CommandQueue(self.context.handle, properties=cl.command_queue_properties.PROFILING_ENABLE)
            events: list[Any] = [cl.enqueue_nd_range_kernel(timed, *_bind(x.function.shared, x)) for x in launches]
            timed.finish()
            return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def copy_in(self, target: SimtBuffer, source: Array) -> None:
        memory, offset = target.pointer
        with self._driver():
            if source.nbytes > _STAGED_BYTES:
                cl.enqueue_copy(self.queue, memory, source, dst_offset=offset)
            else:
                event = cl.enqueue_copy(self.queue, memory, source.copy(), dst_offset=offset, is_blocking=False)
                self._staged.append(event)

    def copy_across(self, target: SimtBuffer, source: SimtBuffer) -> None:
        with self._driver():
            cl.enqueue_copy(
                self.queue,
                target.block.memory,
                source.block.memory,
                byte_count=source.nbytes,
                src_offset=source.offset,
                dst_offset=target.offset,
            )

    def copy_out(self, target: Array, source: SimtBuffer) -> None:
        with self._driver():
            cl.enqueue_copy(self.queue, target, source.block.memory, src_offset=source.offset)
        self._staged.clear()

    def synchronize(self) -> None:
        with self._driver():
            self.queue.finish()
        self._staged.clear()
