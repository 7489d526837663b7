"""Plumbing that plugins share with the core: the cache on disk, debugging switches, locks, seeds and cores."""

from ferrule import debug, seeds
from ferrule.cores import usable_cores
from ferrule.host import host_target
from ferrule.locks import Lock, cached_property, hold_during_fork, no_fork
from ferrule.providers import cache

__all__ = [
    "Lock",
    "cache",
    "cached_property",
    "debug",
    "hold_during_fork",
    "host_target",
    "no_fork",
    "seeds",
    "usable_cores",
]
