"""The CUDA execution provider."""

from ferrule.providers import DeviceInfo, Provider, hookimpl


@hookimpl
def ferrule_devices() -> list[DeviceInfo]:
    from ferrule_ep_cuda.discovery import device_names

    return [DeviceInfo("gpu", name) for name in device_names()]


@hookimpl
def ferrule_provider() -> type[Provider]:
    from ferrule_ep_cuda.provider import CudaProvider

    return CudaProvider
