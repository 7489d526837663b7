"""What the author of a provider or another plugin needs."""

from ferrule.providers.contract import Executable, KernelList, KernelTime, Provider, ProviderSettings, Replay
from ferrule.providers.devices import Buffer, Device, DeviceInfo, Exchange, assign, duplicate, fill, move
from ferrule.providers.engines import EngineModel, EngineProvider, NodesRefused, ShapeRange
from ferrule.providers.hooks import hookimpl
from ferrule.providers.kernels import KernelProvider, data_type
from ferrule.providers.manifest import API_VERSION, Manifest, Option

__all__ = [
    "API_VERSION",
    "Buffer",
    "Device",
    "DeviceInfo",
    "EngineModel",
    "EngineProvider",
    "Exchange",
    "Executable",
    "KernelList",
    "KernelProvider",
    "KernelTime",
    "Manifest",
    "NodesRefused",
    "Option",
    "Provider",
    "ProviderSettings",
    "Replay",
    "ShapeRange",
    "assign",
    "data_type",
    "duplicate",
    "fill",
    "hookimpl",
    "move",
]
