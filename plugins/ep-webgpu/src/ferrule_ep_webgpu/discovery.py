"""Finds adapters, and opens each at most once."""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING, Any

import wgpu

from ferrule.errors import EPFail
from ferrule.providers import DeviceInfo

if TYPE_CHECKING:
    from ferrule_ep_webgpu.context import WebGpuContext

_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")  # Best first.

_opened: dict[int, WebGpuContext] = {}
_lock = threading.Lock()


@functools.cache
def listed_adapters() -> list[Any]:
    """Without OpenGL's, which are the same devices again with lower limits."""
    adapters = [x for x in wgpu.gpu.enumerate_adapters_sync() if not x.info["backend_type"].startswith("OpenGL")]
    if not adapters:
        raise EPFail(
            "no device has Metal, Direct3D 12 or Vulkan. Install your GPU's driver, or lavapipe (the package "
            "mesa-vulkan-drivers) to run on the CPU"
        )
    ranks = {kind: rank for rank, kind in enumerate(_KINDS)}
    return sorted(adapters, key=lambda adapter: ranks.get(adapter.info["adapter_type"], ranks["Unknown"]))


def describe(adapter: Any) -> DeviceInfo:
    info = adapter.info
    return DeviceInfo("cpu" if info["adapter_type"] == "CPU" else "gpu", f"{info['device']} ({info['backend_type']})")


def choose(index: int, name: str) -> WebGpuContext:
    """The first adapter whose name holds `name`, or without one, the adapter at `index`."""
    from ferrule_ep_webgpu.context import WebGpuContext

    with _lock:
        names = [describe(adapter).name for adapter in listed_adapters()]
        for number, own in enumerate(names):
            if name.lower() in own.lower() if name else number == index:
                if number not in _opened:
                    _opened[number] = WebGpuContext(listed_adapters()[number], number, own)
                return _opened[number]
    wanted = f"a name with {name!r}" if name else f"the index {index}"
    listed = "; ".join(f"{number}: {own}" for number, own in enumerate(names))
    raise EPFail(f"no WebGPU adapter has {wanted}. The adapters are {listed}")
