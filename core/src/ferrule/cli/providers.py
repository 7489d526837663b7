from __future__ import annotations

import contextlib
import dataclasses
import json
import warnings

import click

from ferrule.cli.common import echo
from ferrule.errors import EPFail
from ferrule.providers.discovery import Plugin, plugins, usable_providers


@click.command("providers")
@click.option("--json", "as_json", is_flag=True, help="Print the manifests.")
def command(as_json: bool) -> None:
    """List every installed plugin, usable or not, and why."""
    warnings.filterwarnings("ignore", "the plugin .* is set aside")  # The list says so.
    for plugin in usable_providers():
        with contextlib.suppress(EPFail):
            plugin.provider_class()  # Goes further than the probe, and records what fails.
    found = list(dict.fromkeys([*usable_providers(), *plugins()]))
    if as_json:
        echo(json.dumps([plugin.manifest.as_json() | _state(plugin) for plugin in found], indent=1, default=str))
        return
    if not found:
        echo("No plugin is installed. Install ferrule-ep-cpu, from plugins/ep-cpu in a checkout.")
    for plugin in found:
        manifest = plugin.manifest
        state = "usable" if plugin.is_usable else f"set aside: {plugin.problem}"
        echo(f"{plugin.name} ({plugin.distribution} {manifest.version}): {state}")
        is_provider = manifest.kind == "provider"
        details = {
            "name": manifest.long_name if is_provider else "",
            "devices": ", ".join(
                f"{device.name} ({device.kind})" if device.name else device.kind for device in plugin.devices
            ),
            "kernels": str(len(manifest.kernels)) if is_provider else "",
            "features": ", ".join(manifest.features),
            "options": ", ".join(f"{key}={option.default!r}" for key, option in manifest.options.items()),
            "domains": ", ".join(manifest.domains),
            "commands": ", ".join(manifest.commands),
        }
        for title, text in details.items():
            if text and plugin.is_usable:
                echo(f"  {title:9}{text}")


def _state(plugin: Plugin) -> dict[str, object]:
    devices = [dataclasses.asdict(device) for device in plugin.devices]
    return {
        "distribution": plugin.distribution,
        "usable": plugin.is_usable,
        "problem": plugin.problem,
        "found": devices,
    }
