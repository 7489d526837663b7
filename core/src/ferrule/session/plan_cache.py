"""Finds the plan that an earlier session compiled for this very model, and keeps this session's for later ones."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from ferrule import debug
from ferrule.errors import FerruleError
from ferrule.formats.files import ModelSource
from ferrule.graph import OPERATORS, decomposition
from ferrule.graph.graphs import all_nodes
from ferrule.module import ModuleProvider
from ferrule.providers.custom import CustomOperators
from ferrule.providers.discovery import Plugin, plugins
from ferrule.providers.selection import OpenProvider
from ferrule.session.options import SessionOptions
from ferrule.storage import Unstorable
from ferrule.storage.files import open_plan, write_plan

logger = logging.getLogger("ferrule")

# Storing a plan writes all of its weights, so a session that keeps compiling variants stops doing it.
MAX_SAVES = 4


class PlanCache:
    """The file's name says what it is for: a model's path, on one installation, with one choice of options.

    Its facts say whether it still holds. So a changed model replaces its plan, and does not add one.
    """

    def __init__(
        self, source: ModelSource, providers: Sequence[OpenProvider], options: SessionOptions, *, captures: bool
    ) -> None:
        self._source = source
        self._saves = 0
        self._path: Path | None = None
        obstacle = _obstacle(source, providers, options, captures=captures)
        self.report = f"no plan is kept, since {obstacle}"  # What `ferrule explain` says.
        if obstacle is None:
            entry = providers[0]
            provider = entry.provider
            assert isinstance(provider, ModuleProvider) and provider.plan_folder and entry.plugin
            involved = [entry.plugin, *_rewriting_plugins()]
            folders = (plugin.manifest_path.parent for plugin in involved if plugin.manifest_path)
            self._packages = (Path(ferrule.__file__).parent, *folders)
            settings = int(options.graph_optimization_level), options._sizes, options._denoted_sizes
            purpose = source.path, self._packages, provider.fingerprint, provider.settings.options, settings
            self._path = provider.plan_folder / f"{_digest(purpose)}.plan"

    @property
    def is_open(self) -> bool:
        return self._path is not None

    def load(self) -> Any:
        if self._path is None:
            return None
        try:
            with open_plan(self._path) as plan:
                reason = self._change(plan.facts)
                if reason is None:
                    stored = plan.load()
                    self.report = f"restored from '{self._path}'"
                    return stored
        except FileNotFoundError:
            reason = "no plan was stored for this path, with these options, on this processor"
        except (OSError, FerruleError, ValueError) as error:
            reason = f"the stored plan cannot be used: {error}"
        self.report = f"compiled, since {reason}"
        logger.debug("%s is %s", self._source.name, self.report)
        return None

    def _change(self, facts: dict[str, Any]) -> str | None:
        """The model's own file comes first, since opening another model's data files would make them this one's."""
        if (facts["model"], facts["software"]) != (str(self._source.path), _software_at_start(self._packages)):
            return "Ferrule, a plugin, NumPy or Python has changed after the plan was stored"
        for name, identity in facts["files"]:
            if self._source.identity(name) != identity:
                return f"{'the model' if name is None else repr(name)} has changed after the plan was stored"
        return None

    def save(self, make_plan: Callable[[], Any]) -> None:
        path = self._path
        source = self._source
        assert path is not None
        self._saves += 1
        if self._saves >= MAX_SAVES:
            self._path = None
        try:
            software = _software_at_start(self._packages)
            if software != _software(self._packages):
                raise Unstorable("Ferrule was upgraded while this process ran")
            _require_nothing_foreign(source)
            files = [(name, source.identity(name)) for name in (None, *source.data_files)]
            write_plan(path, {"model": str(source.path), "software": software, "files": files}, make_plan())
        except (Unstorable, FerruleError, OSError) as reason:
            self.report = f"no plan is kept, since {reason}"
            logger.info("for %s, %s", source.name, self.report)
            self._path = None


def _obstacle(
    source: ModelSource, providers: Sequence[OpenProvider], options: SessionOptions, *, captures: bool
) -> str | None:
    """None if the plan follows from nothing but the model's files and the options."""
    entry, *others = providers
    if source.path is None:  # It may have been decrypted, so its weights are never written out.
        return "the model was given as bytes"
    if others or not isinstance(entry.provider, ModuleProvider) or not entry.plugin or not entry.plugin.manifest_path:
        return f"the provider '{entry.name}' is not the only one, or keeps none"
    if entry.provider.plan_folder is None:
        return "the cache is turned off"
    if captures:
        return "graph capture is on"
    if options._initializers:
        return "the options replace initializers"
    if debug.watches_compiler():
        return "a debugging switch watches the compiler"
    return None


def _rewriting_plugins() -> list[Plugin]:
    """A provider's rewrites apply only to the sessions that use it."""
    extensions = (plugin for plugin in plugins() if plugin.manifest.kind == "extension")
    return [plugin for plugin in extensions if "rewrites" in plugin.manifest.features]


def _require_nothing_foreign(source: ModelSource) -> None:
    from ferrule.formats.upgrades import OPSETS

    if any(version > OPSETS.get(domain, version) for domain, version in source.model.opsets.items()):
        raise Unstorable("its opset is newer than Ferrule's, which every load should warn of")
    custom = CustomOperators.kernel_list()
    for op in {node.op for node in all_nodes(source.model.graph.nodes)}:
        rules = filter(None, (OPERATORS[op].rule, decomposition.get(op)))
        if op in custom or not all(rule.__module__.startswith("ferrule.") for rule in rules):
            raise Unstorable(f"{op} is defined outside Ferrule")


def _digest(subject: object) -> str:
    return hashlib.sha256(ascii(subject).encode()).hexdigest()[:40]


def _software(packages: tuple[Path, ...]) -> str:
    return _digest([sys.version, np.__version__, *map(_source_stamps, packages)])


_software_at_start = functools.cache(_software)


def _source_stamps(folder: str | Path) -> list[Any]:
    """A checkout changes without a new version."""
    stamps = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_file() and not entry.name.endswith(".pyc"):
            stamps.append((entry.name, entry.stat().st_size, entry.stat().st_mtime_ns))
        elif entry.is_dir() and entry.name != "__pycache__":
            stamps += _source_stamps(entry.path)
    return stamps
