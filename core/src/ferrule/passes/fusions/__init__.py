"""Rewrites that replace what an exporter spelled out by the one standard operator that means it."""

from ferrule.passes.fusions import activation, conv, norm  # noqa: F401
from ferrule.passes.fusions.group import fusions

__all__ = ["fusions"]
