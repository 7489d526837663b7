"""The WebGPU execution provider."""

from ferrule.providers import DeviceInfo, Provider, hookimpl


@hookimpl
def ferrule_devices() -> list[DeviceInfo]:
    from ferrule_ep_webgpu.discovery import describe, listed_adapters

    return [describe(adapter) for adapter in listed_adapters()]


@hookimpl
def ferrule_provider() -> type[Provider]:
    from ferrule_ep_webgpu.provider import WebGpuProvider

    return WebGpuProvider
