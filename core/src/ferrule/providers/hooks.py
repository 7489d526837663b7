"""The functions that a plugin's entry module may define. They assemble a session, and none is called in a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import click

    from ferrule.passes import Rewrites
    from ferrule.providers.contract import Provider
    from ferrule.providers.devices import DeviceInfo

hookspec = pluggy.HookspecMarker("ferrule")
hookimpl = pluggy.HookimplMarker("ferrule")


@hookspec(firstresult=True)
def ferrule_provider() -> type[Provider] | None:
    """The provider's class. Import heavy libraries here, not at the top of the entry module."""


@hookspec(firstresult=True)
def ferrule_devices() -> Sequence[DeviceInfo] | None:
    """A cheap probe, best device first. An empty list or an exception sets the plugin aside."""


@hookspec
def ferrule_operators() -> None:
    """Define the operators of the manifest's `domains`. Called when a model first uses one."""


@hookspec(firstresult=True)
def ferrule_rewrites() -> Sequence[Rewrites] | None:
    """Rewrites for the optimizer, if the manifest lists the feature `rewrites`.

    An extension's apply to every session, and a provider's to the sessions that use it.
    """


@hookspec(firstresult=True)
def ferrule_commands() -> Sequence[click.Command] | None:
    """The manifest's `commands`. Called when one of them runs."""
