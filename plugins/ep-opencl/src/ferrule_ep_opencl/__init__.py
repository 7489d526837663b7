"""The OpenCL execution provider."""

from ferrule.providers import DeviceInfo, Provider, hookimpl


@hookimpl
def ferrule_devices() -> list[DeviceInfo]:
    from ferrule_ep_opencl.discovery import describe, listed_devices

    return [describe(device) for device in listed_devices()]


@hookimpl
def ferrule_provider() -> type[Provider]:
    from ferrule_ep_opencl.provider import OpenClProvider

    return OpenClProvider
