"""The OpenVINO execution provider."""

from ferrule.providers import DeviceInfo, Provider, hookimpl


@hookimpl
def ferrule_devices() -> list[DeviceInfo]:
    from ferrule_ep_openvino.library import core

    names = core().available_devices
    return [DeviceInfo(name[:3].lower(), core().get_property(name, "FULL_DEVICE_NAME").strip()) for name in names]


@hookimpl
def ferrule_provider() -> type[Provider]:
    from ferrule_ep_openvino.provider import OpenVinoProvider

    return OpenVinoProvider
