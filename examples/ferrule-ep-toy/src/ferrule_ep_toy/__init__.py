"""A provider for a make-believe accelerator."""

from ferrule.providers import DeviceInfo, Provider, hookimpl


@hookimpl
def ferrule_devices() -> list[DeviceInfo]:
    return [DeviceInfo("cpu", "toy accelerator")]  # Real hardware says "gpu" or "npu", and is listed first.


@hookimpl
def ferrule_provider() -> type[Provider]:
    from ferrule_ep_toy.provider import ToyProvider

    return ToyProvider
