"""What the sessions on one adapter share: its device, its memory and its pipelines."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import wgpu

from ferrule.errors import EPFail, Fail
from ferrule_simt import DeviceKernel, MemoryPool, WgslKernel, wgsl_target

WORD = 4  # Bytes. WebGPU binds and copies only whole ones.

_ADVICE = "Use a smaller batch, or another provider."
_LARGEST_BUFFER = 2**31 - 2**16  # Shaders hold an offset in bytes in an i32.
_UNKNOWN_MEMORY = 2**60  # WebGPU does not tell how much there is.
_KEPT_PIPELINES = 2048
_LONGEST_LOG = 2000  # Characters of a driver's message that an error shows.


class WebGpuContext:
    def __init__(self, adapter: Any, index: int, name: str) -> None:
        self.index = index
        self.name = f"the WebGPU adapter '{name}'"
        self.lock = threading.RLock()  # wgpu finds an error by what has happened since a call began.
        self.cuts_loops = "llvmpipe" in name  # Silently, after 65,535 turns in a work-item.
        limits = adapter.limits
        with self.driver():
            self.handle = adapter.request_device_sync(required_limits=limits)
        self.queue = self.handle.queue
        group_size = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
        self.most_buffers = limits["max-storage-buffers-per-shader-stage"]
        if self.cuts_loops:
            self.most_buffers -= 1  # For the alarm.
        self.target = wgsl_target(group_size, limits["max-compute-workgroup-storage-size"], self.most_buffers)
        self.most_groups = limits["max-compute-workgroups-per-dimension"]
        self.uniform_alignment = limits["min-uniform-buffer-offset-alignment"]
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _LARGEST_BUFFER)
        self.largest_buffer = largest // WORD * WORD
        self.pool = MemoryPool(self.name, self._reserve, self.largest_buffer, _UNKNOWN_MEMORY, _ADVICE)
        self.translated = functools.lru_cache(_KEPT_PIPELINES)(WgslKernel)
        self.pipeline = functools.lru_cache(_KEPT_PIPELINES)(self._build)

    @contextlib.contextmanager
    def driver(self) -> Iterator[None]:
        try:
            with self.lock:
                yield
        except wgpu.GPUOutOfMemoryError as error:
            raise Fail(f"{self.name} is out of memory. {_ADVICE}") from error
        except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
            raise EPFail(f"{self.name} failed: {str(error).strip()[:_LONGEST_LOG]}") from error

    def _reserve(self, nbytes: int) -> Any:
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        try:
            return self.handle.create_buffer(size=padded(nbytes), usage=usage)
        except wgpu.GPUError as error:
            raise MemoryError(str(error)) from error

    def _build(self, kernel: DeviceKernel, buffers: tuple[int, ...]) -> tuple[Any, Any]:
        """The pipeline and the layout of its bindings, for tensors that lie in those buffers."""
        shader = self.translated(kernel).shader(buffers, has_alarm=self.cuts_loops)
        kinds = ["uniform", *("storage" if is_written else "read-only-storage" for is_written in shader.writes)]
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(kinds)
        ]
        layout = self.handle.create_bind_group_layout(entries=entries)
        pipeline = self.handle.create_compute_pipeline(
            layout=self.handle.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.handle.create_shader_module(code=shader.text), "entry_point": "main"},
        )
        return pipeline, layout


def padded(nbytes: int, unit: int = WORD) -> int:
    return -(-nbytes // unit) * unit
