"""One session's use of a GPU: its stream, its pool, its launches and its graphs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.graph import Array
from ferrule.providers import Exchange
from ferrule.toolkit import cache
from ferrule_ep_cuda import nvrtc
from ferrule_ep_cuda.blas import Blas, Gemm
from ferrule_ep_cuda.buffers import CudaBuffer, import_tensor, wrap
from ferrule_ep_cuda.dialect import TARGET
from ferrule_ep_cuda.discovery import require_device
from ferrule_ep_cuda.exchange import NcclExchange
from ferrule_ep_cuda.handles import MEMORY_ADVICE, Handle, capturing, reserve, settle
from ferrule_ep_cuda.libraries import cuda
from ferrule_ep_cuda.stream import Stream
from ferrule_ep_cuda.stream_device import StreamDevice
from ferrule_simt import (
    BoundLaunch,
    DeviceCall,
    DeviceKernel,
    MemoryPool,
    SimtTarget,
    program_text,
)

# The bytes that NVIDIA recommends for cuBLAS, before and from the architecture sm_90.
_WORKSPACE = 4 << 20
_HOPPER_WORKSPACE = 32 << 20
_HOPPER = 90
_ADDRESS_DIGITS = 19  # Any number of this many digits fits 64 bits.


@dataclass(frozen=True)
class _CudaFunction:
    handle: Handle  # It keeps its module loaded.
    block_size: int
    arguments: Array  # Every parameter takes eight bytes. A launch copies them, so the next one may reuse them.
    table: Array  # The address of each.

    @staticmethod
    def of(module: Handle, kernel: DeviceKernel) -> _CudaFunction:
        arguments = np.zeros(sum(kernel.counts), np.int64)
        table = arguments.ctypes.data + 8 * np.arange(arguments.size, dtype=np.int64)
        handle = Handle(cuda.driver.moduleGetFunction(module.address, kernel.name), owner=module)
        return _CudaFunction(handle, kernel.group_size, arguments, table)

    @functools.cached_property
    def parameters(self) -> int:
        return self.table.ctypes.data


class CudaDevice(StreamDevice):
    buffer_type = CudaBuffer
    target: SimtTarget = TARGET

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__("cuda", options["device_id"])
        require_device(self.index)
        if options["gpu_mem_limit"] < 0:
            raise InvalidArgument(f"gpu_mem_limit is {options['gpu_mem_limit']}, but must be a number of bytes")
        address = options["user_compute_stream"]
        if address and not (address.isdecimal() and len(address) <= _ADDRESS_DIGITS):
            raise InvalidArgument(f"user_compute_stream is {address!r}, but must be a stream's address, in decimal")
        properties = cuda.runtime.getDeviceProperties(self.index)
        self.architecture: int = 10 * properties["major"] + properties["minor"]
        self._nvrtc_target = nvrtc.target_option(self.architecture)
        self._cache_folder = cache.cache_folder("cuda", options["cache_dir"])
        self._allows_tf32 = options["use_tf32"]
        self.stream = Stream(self.index, int(address) if address else None)
        whole = properties["totalGlobalMem"]
        allocate = functools.partial(reserve, self.index)
        limit = options["gpu_mem_limit"] or whole
        self.pool = MemoryPool(
            f"the GPU {self}", allocate, whole, limit, MEMORY_ADVICE, functools.partial(settle, self.index)
        )
        self.replays_repeats = options["replay_repeated_runs"]
        self._exchange_seconds = options["exchange_timeout"]
        self._blas: Blas | None = None

    def load(self, calls: Sequence[DeviceCall]) -> list[Any]:
        if any(isinstance(call, Gemm) for call in calls):
            self._start_blas()
        if not any(isinstance(call, DeviceKernel) for call in calls):
            return list(calls)
        image = nvrtc.cached_image(program_text(self.target, calls), self._nvrtc_target, self._cache_folder)
        with self.stream.held():
            module = Handle(cuda.driver.moduleLoadData(image), cuda.driver.moduleUnload)
            return [_CudaFunction.of(module, call) if isinstance(call, DeviceKernel) else call for call in calls]

    def _start_blas(self) -> None:
        with self.stream.held():
            if self._blas is None:
                nbytes = _HOPPER_WORKSPACE if self.architecture >= _HOPPER else _WORKSPACE
                self._blas = Blas(reserve(self.index, nbytes), nbytes, allows_tf32=self._allows_tf32)

    def launch(self, launches: Sequence[BoundLaunch]) -> None:
        with self.stream.held():
            self._queue(launches, self.stream.address)

    def _queue(self, launches: Iterable[BoundLaunch], stream: int) -> None:
        start = cuda.driver.launchKernel
        for function, groups, pointers, numbers in launches:
            addresses = [memory.address + offset for memory, offset in pointers]
            if isinstance(function, Gemm):
                assert self._blas is not None
                self._blas.multiply(function, addresses, numbers, stream)
            else:
                function.arguments[:] = addresses + numbers
                start(
                    function.handle.address, groups, 1, 1, function.block_size, 1, 1, 0, stream, function.parameters, 0
                )

    def record(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        """The graph is captured on a stream of its own, so that nobody else's work can end up in it."""
        runtime = cuda.runtime
        with self.stream.held():
            side = Handle(runtime.streamCreateWithFlags(runtime.streamNonBlocking), runtime.streamDestroy)
            with capturing():
                runtime.streamBeginCapture(side.address, runtime.streamCaptureModeThreadLocal)
                try:
                    self._queue(launches, side.address)
                finally:
                    graph = Handle(runtime.streamEndCapture(side.address), runtime.graphDestroy)
            functions = [launch.function for launch in launches]
            executable = Handle(runtime.graphInstantiate(graph.address), runtime.graphExecDestroy, owner=functions)

        def replay() -> None:
            with self.stream.held():
                runtime.graphLaunch(executable.address, self.stream.address)

        return replay

    def time(self, launches: Sequence[BoundLaunch]) -> list[float]:
        runtime = cuda.runtime
        stream = self.stream.address

        def mark() -> Handle:
            event = Handle(runtime.eventCreateWithFlags(runtime.eventDefault), runtime.eventDestroy)
            runtime.eventRecord(event.address, stream)
            return event

        with self.stream.held():
            marks = [mark()]
            for launch in launches:
                self._queue([launch], stream)
                marks.append(mark())
            self.stream.synchronize()
            return [runtime.eventElapsedTime(a.address, b.address) * 1e-3 for a, b in itertools.pairwise(marks)]

    def from_dlpack(self, tensor: Any) -> CudaBuffer:
        return import_tensor(self, tensor)

    def from_pointer(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> CudaBuffer:
        return wrap(self, address, shape, dtype)

    def connect(self, rank: int, workers: int, share: Callable[[bytes], bytes]) -> Exchange:
        return NcclExchange(self, rank, workers, share, self._exchange_seconds)
