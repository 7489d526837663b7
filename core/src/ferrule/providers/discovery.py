"""Finds installed plugins. One that is broken is set aside with a reason, and the others keep working."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pluggy

from ferrule.errors import EPFail, InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.locks import Lock, cached_property, no_fork
from ferrule.providers import hooks
from ferrule.providers.contract import Provider
from ferrule.providers.devices import DeviceInfo
from ferrule.providers.manifest import BadManifest, Manifest, check_api, parse_manifest
from ferrule.terminal import printable

# The provider that takes what the others leave.
HOST = "cpu"


@dataclass(eq=False)
class Plugin:
    manifest: Manifest
    distribution: str
    module: Any  # The entry module's name, or any object with hooks.
    manifest_path: Path | None = None
    problem: str | None = None  # Why it is set aside. More may come to light when it is imported or probed.
    _manager: pluggy.PluginManager | None = field(default=None, repr=False)
    has_crashed: bool = False  # Its code raised, rather than saying with an EPFail what it lacks.
    requirements: Sequence[str] = ()  # Of its distribution.

    @property
    def name(self) -> str:
        return self.manifest.name

    def call(self, hook: str) -> Any:
        """A hook's result, or None if the plugin lacks that hook or is set aside."""
        with no_fork:  # Hooks import.
            found = self._call(hook)
            return self._checked_rewrites(found) if hook == "ferrule_rewrites" else found

    def _checked_rewrites(self, found: Any) -> Any:
        """A session can do without rewrites, but not in silence."""
        from ferrule.passes import Rewrites

        if self.problem is None:
            if found is None:
                self.problem = "its manifest lists the feature 'rewrites', but no hook ferrule_rewrites gives any"
            elif not isinstance(found, list | tuple) or not all(isinstance(group, Rewrites) for group in found):
                self.problem = f"its hook ferrule_rewrites returned {found!r}, not a list of Rewrites"
        if self.problem is not None:
            self.warn("so its rewrites are not applied")
            return None
        for group in found:
            group.plugin = self.name
        return found

    def warn(self, consequence: str) -> None:
        message = f"the plugin '{self.name}' from {self.distribution} is set aside, {consequence}: {self.problem}"
        warnings.warn(printable(message), stacklevel=3)

    def _call(self, hook: str) -> Any:
        if self.problem is not None:
            return None
        doing = "importing it"
        try:
            if self._manager is None:
                manager = pluggy.PluginManager("ferrule")
                manager.add_hookspecs(hooks)
                module = importlib.import_module(self.module) if isinstance(self.module, str) else self.module
                manager.register(module, self.name)
                manager.check_pending()
                self._manager = manager
            doing = f"its hook {hook}"
            return getattr(self._manager.hook, hook)()
        except EPFail as error:  # The plugin's own word on what is missing.
            self.problem = str(error)
            return None
        except (Exception, SystemExit) as error:
            self.problem = f"{doing} raised {type(error).__name__}: {' '.join(str(error).split())}"
            if (mismatch := _mismatched_release(self.requirements)) is not None:
                self.problem = (
                    f"{self.distribution} {self.manifest.version} {mismatch}. Install the two from the same release "
                    f"({self.problem})"
                )
            self.has_crashed = True
            return None

    @cached_property
    def devices(self) -> list[DeviceInfo]:
        """Imports the plugin and runs its probe."""
        found = self.call("ferrule_devices")
        if self.problem is not None or self.manifest.kind != "provider":
            return []
        if self._manager is not None and not self._manager.hook.ferrule_provider.get_hookimpls():
            self.problem = "it has no hook ferrule_provider"
        elif found is None:
            return [DeviceInfo(kind) for kind in self.manifest.devices or ("cpu",)]
        elif not isinstance(found, list | tuple) or not all(isinstance(device, DeviceInfo) for device in found):
            self.problem = f"its hook ferrule_devices returned {found!r}, not a list of DeviceInfo"
        elif not found:
            self.problem = "it found no device"
        return [] if self.problem else list(found)

    @property
    def is_usable(self) -> bool:
        return (bool(self.devices) or self.manifest.kind != "provider") and self.problem is None

    def provider_class(self) -> type[Provider]:
        found = self.call("ferrule_provider") if self.is_usable else None
        if isinstance(found, type) and issubclass(found, Provider):
            return found
        self.problem = self.problem or f"its hook ferrule_provider returned {found!r}, not a subclass of Provider"
        raise EPFail(f"the provider '{self.name}' cannot be used: {self.problem}")


def _mismatched_release(requirements: Sequence[str]) -> str | None:
    """Upgrading one of Ferrule's packages leaves the others in place, and pip only warns of that."""
    from importlib.metadata import PackageNotFoundError, version

    from packaging.requirements import InvalidRequirement, Requirement

    for text in requirements:
        with contextlib.suppress(InvalidRequirement, PackageNotFoundError):
            needed = Requirement(text)
            if needed.marker is None and needed.name.partition("-")[0] == "ferrule":
                found = version(needed.name)
                if not needed.specifier.contains(found, prereleases=True):
                    return f"needs {needed}, but {needed.name} {found} is installed"
    return None


_registered: list[Plugin] = []
_defining = Lock()  # An operator can be defined only once.


def plugins() -> list[Plugin]:
    """Every plugin, usable or not. Only manifests are read."""
    with no_fork:
        return [*_installed(), *_registered]


def find_provider(name: str) -> Plugin | None:
    matches = [p for p in plugins() if p.manifest.kind == "provider" and name.lower() in p.manifest.names]
    return min(matches, key=lambda plugin: plugin.problem is not None, default=None)


def usable_providers() -> list[Plugin]:
    """Accelerators with their engines first, then the CPU provider, then others that also run on the CPU."""
    providers = [plugin for plugin in plugins() if plugin.manifest.kind == "provider"]
    usable = [plugin for plugin in providers if plugin.is_usable]
    for plugin in providers:
        if plugin.has_crashed:
            plugin.warn("so it is not available")
    return sorted(
        usable, key=lambda p: (p.devices[0].kind == "cpu", p.name != HOST, "engine" not in p.manifest.features, p.name)
    )


def load_domain(domain: str) -> None:
    """Raises if the domain has plugins and none of them works."""
    offering = [plugin for plugin in plugins() if domain in plugin.manifest.domains]
    for plugin in offering:
        with _defining.held:
            _define_operators(plugin)
    broken = [plugin for plugin in offering if plugin.problem is not None]
    if broken and broken == offering:
        raise Unsupported(
            f"the operators of the domain '{domain}' come from the plugin '{broken[0].name}' "
            f"({broken[0].distribution}), which is set aside: {broken[0].problem}. Repair or reinstall it."
        )
    for plugin in broken:
        plugin.warn(f"so it defines no operators of the domain '{domain}'")


@functools.cache
def _define_operators(plugin: Plugin) -> None:
    plugin.call("ferrule_operators")


def register_provider(provider: type[Provider], name: str, **manifest: Any) -> None:
    """Make a provider available in this process, without packaging it. Keywords are fields of its `Manifest`."""
    if not isinstance(provider, type) or not issubclass(provider, Provider):
        raise TypeError(f"{provider!r} is not a subclass of ferrule.providers.Provider")
    found = Manifest(name, **{"kernels": provider.kernel_list() or {}, **manifest})
    others = [plugin for plugin in _registered if plugin.name != name]  # A notebook's cell may run twice.
    if (twin := _namesake(found, [*_installed(), *others])) is not None:
        raise InvalidArgument(f"the name '{name}' is taken by {twin.distribution}")
    module = SimpleNamespace(ferrule_provider=hooks.hookimpl(lambda: provider))
    _registered[:] = [*others, Plugin(found, "this program", module)]


def unregister_provider(name: str) -> None:
    _registered[:] = [plugin for plugin in _registered if plugin.name != name]


@functools.cache
def _installed() -> list[Plugin]:
    from importlib.metadata import entry_points

    found: list[Plugin] = []
    read = [_read(entry) for entry in entry_points(group="ferrule")]
    # Of two that share a name, the one whose distribution is named after it wins, whatever the order on disk.
    for plugin in sorted(read, key=lambda p: (p.distribution != f"ferrule-ep-{p.name}", p.distribution)):
        if plugin.problem is None and (twin := _namesake(plugin.manifest, found)) is not None:
            plugin.problem = f"it repeats a name of the plugin '{twin.name}' from {twin.distribution}"
        found.append(plugin)
    return found


def _namesake(manifest: Manifest, others: list[Plugin]) -> Plugin | None:
    return next((other for other in others if other.problem is None and other.manifest.names & manifest.names), None)


def _read(entry: Any) -> Plugin:
    metadata = entry.dist.metadata
    version = metadata.get("Version", "")
    plugin = Plugin(Manifest(entry.name, version=version), metadata.get("Name", "?"), entry.value)
    plugin.requirements = metadata.get_all("Requires-Dist", ())
    try:
        plugin.manifest_path = _manifest_path(entry.value)
        plugin.manifest = parse_manifest(plugin.manifest_path.read_text("utf-8-sig"), version)
        check_api(plugin.manifest)
    except BadManifest as error:
        plugin.problem = str(error)
    except (ImportError, OSError, ValueError) as error:
        plugin.problem = f"its ferrule.toml cannot be read: {error}"
    return plugin


def _manifest_path(module: str) -> Path:
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top)  # Imports nothing, for a name without a dot.
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, *inner, "ferrule.toml")).is_file():
            return path
    raise BadManifest(f"its entry point names '{module}', which is no package with a ferrule.toml")
