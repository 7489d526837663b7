"""Finds devices. Choosing one runs a kernel on it, since some drivers list what they cannot use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from ferrule.errors import EPFail
from ferrule.providers import DeviceInfo

if TYPE_CHECKING:
    from ferrule_ep_opencl.context import Context

_FIX = "Install your GPU's OpenCL driver, or PoCL (the package pocl-opencl-icd) to run on the CPU"

_tried: dict[Any, Context | str] = {}  # Each device's context, or why it has none.
_lock = threading.Lock()
_LONGEST_REASON = 400  # Characters. A list of devices shows one for each.


def listed_devices() -> list[Any]:
    """GPUs first, and among them those with memory of their own."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    if not platforms:
        raise EPFail(f"no OpenCL driver is installed. {_FIX}")
    devices = []
    for platform in platforms:
        try:
            devices += [device for device in platform.get_devices() if device.available and device.compiler_available]
        except cl.Error:  # A driver for hardware that is not there.
            continue
    if not devices:
        raise EPFail(f"the OpenCL drivers ({', '.join(p.name for p in platforms)}) have no device. {_FIX}")
    return sorted(devices, key=lambda device: (describe(device).kind != "gpu", bool(device.host_unified_memory)))


def describe(device: Any) -> DeviceInfo:
    is_gpu = device.type & cl.device_type.GPU and not device.type & cl.device_type.CPU
    return DeviceInfo("gpu" if is_gpu else "cpu", device.name.strip())


def choose(index: int, name: str) -> Context:
    """The first working device whose name holds `name`, or without one, the working device at `index`."""
    with _lock:
        working = []
        for context in _working():
            if name.lower() in context.name.lower() if name else context.index == index:
                return context
            working.append(f"{context.index}: {context.name}")
        broken = "".join(
            f". '{d.name.strip()}' is unusable: {why}" for d, why in _tried.items() if isinstance(why, str)
        )
    if not working:
        raise EPFail(f"no OpenCL device can run a kernel{broken}. {_FIX}")
    wanted = f"a name with {name!r}" if name else f"the index {index}"
    raise EPFail(f"no OpenCL device has {wanted}. The devices are {'; '.join(working)}{broken}")


def _working() -> Iterator[Context]:
    from ferrule_ep_opencl.context import Context

    count = 0
    for device in listed_devices():
        if device not in _tried:
            try:
                _tried[device] = Context(device, count)
            except (cl.Error, EPFail) as error:
                _tried[device] = " ".join(str(error).split())[:_LONGEST_REASON]
        if not isinstance(found := _tried[device], str):
            count += 1
            yield found
