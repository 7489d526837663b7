"""What all sessions on one device share: its queue, its memory and its compiler."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from ferrule.errors import EPFail
from ferrule.toolkit import cache
from ferrule_ep_opencl.dialect import target_of
from ferrule_simt import SMALLEST_GROUP, MemoryPool

MEMORY_ADVICE = "Use a smaller batch, close other sessions, or use another provider."

_PROBE = "KERNEL(1) probe(GLOBAL i64* x) { x[0] = size_floordiv(x[0], 2); }"
# It caches builds itself, and asking it for a binary compiles every kernel a second time.
_POCL = "Portable Computing Language"
_LONGEST_LOG = 2000  # Characters of a driver's build log that an error shows.


class Context:
    def __init__(self, device: Any, index: int) -> None:
        self.device = device
        self.index = index
        self.name = device.name.strip()
        self.handle = cl.Context([device])
        self.queue = cl.CommandQueue(self.handle)
        self.pool = MemoryPool(
            f"the OpenCL device '{self.name}'",
            self._reserve,
            device.max_mem_alloc_size,
            device.global_mem_size,
            MEMORY_ADVICE,
        )
        self.caches_binaries = device.platform.name != _POCL
        self._options = ["-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._probe()

    def _reserve(self, nbytes: int) -> Any:
        try:
            return cl.Buffer(self.handle, cl.mem_flags.READ_WRITE, nbytes)
        except cl.Error as error:
            raise MemoryError(str(error)) from error

    def _probe(self) -> None:
        target = target_of(self.device)
        number = np.array([-(2**40) - 1], np.int64)
        if target.group_size < SMALLEST_GROUP:
            raise EPFail(f"its work-groups hold fewer than {SMALLEST_GROUP} work-items")
        memory = cl.Buffer(self.handle, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=number)
        kernel = cl.Kernel(self.build(target.header + _PROBE, None), "probe")
        kernel.set_arg(0, memory)
        cl.enqueue_nd_range_kernel(self.queue, kernel, (1,), (1,))
        cl.enqueue_copy(self.queue, number, memory)
        if number[0] != -(2**39) - 1:
            raise EPFail("a test kernel gave a wrong result")

    def build(self, text: str, folder: Path | None) -> Any:
        device = self.device
        folder = folder if self.caches_binaries else None
        identity = (device.platform.version, device.name, device.driver_version, self._options, text)
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        if folder is not None and (binary := cache.read(folder, key)) is not None:
            with contextlib.suppress(cl.Error):  # Another version of the driver may refuse it.
                return self._build(cl.Program(self.handle, [device], [binary]))
        try:
            program = self._build(cl.Program(self.handle, text))
        except cl.Error as error:
            raise EPFail(
                f"the OpenCL driver of '{self.name}' failed to build kernels. Update it, or choose another device or "
                f"provider. It said: {str(error)[:_LONGEST_LOG]}"
            ) from error
        if folder is not None:
            cache.write(folder, key, bytes(program.get_info(cl.program_info.BINARIES)[0]))
        return program

    def _build(self, program: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(self._options, cache_dir=False)
