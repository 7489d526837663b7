"""What is released keeps working. `python tests/test_public_surface.py` prints today's surface."""

import importlib.util
import inspect
from pathlib import Path

import click
import pytest

from ferrule.cli import main
from ferrule.providers.manifest import check_api, parse_manifest

FIXTURES = Path(__file__).parent / "fixtures"
MODULES = ["ferrule", "ferrule.backend", "ferrule.graph", "ferrule.passes", "ferrule.providers", "ferrule.testing"]
MODULES += [
    "ferrule.errors",
    "ferrule.generation",
    "ferrule.generation.chat",
    "ferrule.generation.text",
    "ferrule.cli.common",
]
MODULES += [f"ferrule.{name}" for name in ("graph.dims", "ops", "formats", "lowering", "module", "runtime", "toolkit")]
TRAINING = ("ferrule_ep_training", "ferrule classify", "ferrule export", "ferrule finetune")
TRAINING += ("ferrule evaluate", "ferrule predict")
# What each optional package pins. `nox -s lint` has them all.
OPTIONAL = {
    "ferrule_simt": (),
    "ferrule_ep_cuda.sharing": (),
    "ferrule_standalone": ("ferrule compile",),
    "ferrule_quantize": ("ferrule quantize",),
}
MODULES += ["ferrule_ep_cpu.ahead"]


def parameters(name, function):
    yield name
    if inspect.isfunction(function):
        for position, found in enumerate(inspect.signature(function).parameters.values()):
            place = position if found.kind is found.POSITIONAL_OR_KEYWORD else found.kind.name.lower()
            yield f"{name}({found.name}, {place})"
            if found.default is not found.empty:  # A parameter may become optional, and must then stay so.
                yield f"{name}({found.name}, {place}, optional)"


def surface(modules):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            item = getattr(module, name)
            yield from parameters(f"{module.__name__}.{name}", item)
            is_class = inspect.isclass(item) and not name.endswith("Suite")
            for key, member in vars(item).items() if is_class else ():
                if key == "__init__" or not key.startswith("_"):
                    yield from parameters(f"{module.__name__}.{name}.{key}", member)
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            yield from (f"ferrule {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


def released():
    return (FIXTURES / "surface.txt").read_text().splitlines()


def test_nothing_that_was_released_is_gone():
    """training/test_surface.py checks the rest, where the trainer and PyTorch are installed."""
    installed = [name for name in OPTIONAL if importlib.util.find_spec(name.partition(".")[0])]
    absent = [start for name, commands in OPTIONAL.items() if name not in installed for start in (name, *commands)]
    pinned = {line for line in released() if not line.startswith((*TRAINING, *absent))}
    assert pinned - set(surface([*MODULES, *installed])) == set()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("manifest-*.toml")), ids=lambda path: path.stem)
def test_every_released_manifest_opens(path):
    manifest = parse_manifest(path.read_text())
    check_api(manifest)
    assert (manifest.name, manifest.options["device_id"].default) == ("toy", 0)
    assert "MatMul" in manifest.kernels


if __name__ == "__main__":
    print(*sorted(set(surface([*MODULES, *OPTIONAL, "ferrule_ep_training"]))), sep="\n")
