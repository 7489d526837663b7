"""The TensorRT execution provider."""

from ferrule.providers import DeviceInfo, Provider, hookimpl


@hookimpl
def ferrule_devices() -> list[DeviceInfo]:
    from ferrule_ep_cuda.sharing import device_names
    from ferrule_ep_tensorrt.library import require_installed

    names = device_names()
    require_installed()
    return [DeviceInfo("gpu", name) for name in names]


@hookimpl
def ferrule_provider() -> type[Provider]:
    from ferrule_ep_tensorrt.provider import TensorRtProvider

    return TensorRtProvider
