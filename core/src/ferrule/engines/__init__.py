"""What the core does for an `EngineProvider`: it claims nodes, exports them, and builds, caches and runs engines."""

from ferrule.engines.claims import Claims

__all__ = ["Claims"]
