"""Finds the plan that an earlier session compiled for this very model, and keeps this session's for later ones."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from ferrule import debug
from ferrule.errors import FerruleError
from ferrule.formats.files import ModelSource
from ferrule.graph import OPERATORS, decomposition
from ferrule.graph.nodes import all_nodes
from ferrule.providers.custom import CustomOperators
from ferrule.providers.discovery import plugins
from ferrule.providers.selection import OpenProvider
from ferrule.session.options import SessionOptions
from ferrule.storage import StoringProvider, Unstorable
from ferrule.storage.files import open_plan, write_plan

logger = logging.getLogger("ferrule")


class PlanCache:
    """The file's name says what it is for: a model's path, on one installation, with one choice of options.

    Its facts say whether it still holds. So a changed model replaces its plan, and does not add one.
    """

    def __init__(self, source: ModelSource, entry: OpenProvider, folder: Path, settings: Any) -> None:
        assert isinstance(entry.provider, StoringProvider) and entry.plugin and entry.plugin.manifest_path
        packages = Path(ferrule.__file__).parent, entry.plugin.manifest_path.parent
        purpose = source.path, packages, entry.provider.fingerprint, entry.provider.settings.options, settings
        self._source, self._path = source, folder / f"{_digest(purpose)}.plan"
        self._packages = packages

    @staticmethod
    def of(source: ModelSource, providers: Sequence[OpenProvider], options: SessionOptions) -> PlanCache | None:
        """None unless the plan follows from nothing but the model's files and the options.

        A model that is given as bytes may have been decrypted, so its weights are never written out.
        """
        entry, *others = providers
        if others or source.path is None or options._initializers or debug.watches_compiler():
            return None
        if any("rewrites" in plugin.manifest.features for plugin in plugins()):
            return None
        is_installed = entry.plugin is not None and entry.plugin.manifest_path is not None
        if not is_installed or not isinstance(entry.provider, StoringProvider) or not entry.provider.plan_folder:
            return None
        settings = int(options.graph_optimization_level), options._sizes, options._denoted_sizes
        return PlanCache(source, entry, entry.provider.plan_folder, settings)

    def _holds(self, facts: dict[str, Any]) -> bool:
        """The model's own file comes first, since opening another model's data files would make them this one's."""
        return (facts["model"], facts["software"]) == (
            str(self._source.path),
            _software_at_start(self._packages),
        ) and all(self._source.identity(name) == identity for name, identity in facts["files"])

    def load(self) -> Any:
        try:
            with open_plan(self._path) as plan:
                if self._holds(plan.facts):
                    return plan.load()
        except (OSError, FerruleError, ValueError) as error:
            logger.debug("no stored plan for %s: %s", self._source.name, error)
        return None

    def save(self, data: Any) -> None:
        """Raises `Unstorable`."""
        source, software = self._source, _software_at_start(self._packages)
        files = [(name, source.identity(name)) for name in (None, *source.data_files)]
        if any(identity is None for _, identity in files):
            raise Unstorable("it was written too recently for a later change to show")
        if software != _software(self._packages):
            raise Unstorable("Ferrule was upgraded while this process ran")
        _require_nothing_foreign(source)
        write_plan(self._path, {"model": str(source.path), "software": software, "files": files}, data)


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
        if entry.name.endswith(".py"):
            stamps.append((entry.name, entry.stat().st_size, entry.stat().st_mtime_ns))
        elif entry.is_dir() and entry.name != "__pycache__":
            stamps += _source_stamps(entry.path)
    return stamps
