"""From the names and options that a program gives to open providers."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.errors import EPFail, FallbackWarning, FerruleError, InvalidArgument
from ferrule.providers.contract import Provider, ProviderSettings
from ferrule.providers.discovery import HOST, Plugin, find_provider, usable_providers
from ferrule.providers.engines import EngineProvider
from ferrule.providers.manifest import Manifest

Request = tuple[str, Mapping[str, Any]]

# What pip takes for each of Ferrule's own providers, after the core and the CPU's.
_PACKAGES = {
    "cuda": "./plugins/simt './plugins/ep-cuda[cuda12]'",
    "opencl": "./plugins/simt ./plugins/ep-opencl",
    "openvino": "./plugins/ep-openvino",
    "tensorrt": "./plugins/simt './plugins/ep-cuda[cuda13]' './plugins/ep-tensorrt[cuda13]'",
    "webgpu": "./plugins/simt ./plugins/ep-webgpu",
}


@dataclass(frozen=True, eq=False)
class OpenProvider:
    manifest: Manifest
    provider: Provider
    given: Mapping[str, Any]  # The options as the program gave them, with those that the manifest lacks.
    plugin: Plugin | None = None

    @property
    def name(self) -> str:
        return self.manifest.name


def get_available_providers() -> list[str]:
    """The usable providers, best first, under onnxruntime's names. FERRULE_PROVIDERS replaces the list."""
    forced = _forced()
    found = [find_provider(name) for name in (*forced, HOST)] if forced else usable_providers()
    for plugin in filter(None, found):
        if not plugin.is_usable and plugin.has_crashed:
            plugin.warn("so it is not available")
    return list(dict.fromkeys(plugin.manifest.long_name for plugin in found if plugin and plugin.is_usable))


def requests(providers: Any, provider_options: Any = None) -> list[Request]:
    """Either of onnxruntime's forms: names with a parallel list of options, or (name, options) pairs."""
    providers = [providers] if isinstance(providers, str) else list(providers or ())
    if provider_options:
        if isinstance(provider_options, Mapping) or len(provider_options) != len(providers):
            raise ValueError("'provider_options' must be a list with one dict for each of 'providers'")
        providers = list(zip(providers, provider_options, strict=True))
    found: list[Any] = [(entry, {}) if isinstance(entry, str) else entry for entry in providers]
    for entry in found:
        match entry:
            case (str(), Mapping()):
                continue
        raise ValueError(f"a provider is a name or a (name, dict of options) pair, not {entry!r}")
    return [(name, dict(options)) for name, options in found]


def overridden(asked: Sequence[Request]) -> Sequence[Request]:
    """What FERRULE_PROVIDERS makes of a program's choice. A provider keeps the options that the program gave it."""
    options = {find_provider(name): given for name, given in asked}
    return [(name, options.get(find_provider(name), {})) for name in _forced()] or asked


def open_providers(
    asked: Sequence[Request], threads: int = 0, level: int = 99, *, strict: bool = False
) -> list[OpenProvider]:
    """The providers in order, with the CPU's last unless it is named. With `strict`, none may be unavailable."""
    opened: dict[str, OpenProvider] = {}
    for name, options in asked:
        try:
            plugin = require_provider(name)
            if plugin.name not in opened:
                entry = open_provider(plugin, options, threads, level)
                companions = _companions(entry, asked, opened)
                opened |= {other.name: other for other in (entry, *companions)}
        except EPFail as error:
            if strict:
                raise
            if name.lower() not in (HOST, "cpuexecutionprovider"):
                warnings.warn(f"{error}. The next provider takes its place.", FallbackWarning, stacklevel=4)
    if HOST not in opened and (not opened or find_provider(HOST) is not None):
        opened[HOST] = open_provider(require_provider(HOST), {}, threads, level)
    return list(opened.values())


def _companions(
    entry: OpenProvider, asked: Sequence[Request], opened: Mapping[str, OpenProvider]
) -> list[OpenProvider]:
    """An engine works on its companion's device. The companion gets the engine's options that it also has."""
    engine = entry.provider
    if not isinstance(engine, EngineProvider) or engine.companion is None:
        return []
    plugin = require_provider(engine.companion)
    own = next((options for name, options in asked if find_provider(name) is plugin), {})
    shared = {key: value for key, value in entry.given.items() if key in plugin.manifest.options}
    settings = engine.settings
    companion = opened.get(plugin.name)
    companion = companion or open_provider(plugin, {**shared, **own}, settings.threads, settings.optimization_level)
    for key in shared.keys() & settings.options.keys():
        if settings.options[key] != companion.provider.settings.options[key]:
            raise InvalidArgument(f"'{entry.name}' and '{plugin.name}' share a device, but their '{key}' differs")
    engine._device = companion.provider.device
    return [companion]


def require_provider(name: str) -> Plugin:
    plugin = find_provider(name)
    if plugin is not None:
        return plugin
    if name.lower() in (HOST, "cpuexecutionprovider"):
        raise EPFail("the CPU provider is not installed. Install ferrule-ep-cpu, from plugins/ep-cpu in a checkout.")
    advice = "`ferrule providers` lists those that are"
    if (packages := _PACKAGES.get(name.lower().removesuffix("executionprovider"))) is not None:
        advice = f"in Ferrule's repository, run: pip install ./core ./plugins/ep-cpu {packages}"
    raise EPFail(f"no provider named '{name}' is installed ({advice})")


def open_provider(plugin: Plugin, given: Mapping[str, Any], threads: int = 0, level: int = 99) -> OpenProvider:
    provider_class = plugin.provider_class()
    options = {
        key: option.parse(given[key], f"the option '{key}' of '{plugin.name}'") if key in given else option.default
        for key, option in plugin.manifest.options.items()
    }
    try:
        provider = provider_class(ProviderSettings(options, threads, level))
    except InvalidArgument:
        raise
    except Exception as error:
        cause = error if isinstance(error, FerruleError) else f"{type(error).__name__}: {error}"
        raise EPFail(f"the provider '{plugin.name}' did not start: {cause}") from error
    return OpenProvider(plugin.manifest, provider, given, plugin)


def _forced() -> list[str]:
    return os.environ.get("FERRULE_PROVIDERS", "").replace(",", " ").split()
