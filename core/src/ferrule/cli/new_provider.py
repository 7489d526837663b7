from __future__ import annotations

import re
from pathlib import Path
from string import Template

import click

from ferrule.cli.common import echo
from ferrule.errors import InvalidArgument
from ferrule.providers.discovery import find_provider


@click.command("new-provider")
@click.argument("name")
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--engine", is_flag=True, help="For a compiler that takes whole subgraphs, in place of kernels.")
def command(name: str, folder: Path | None, engine: bool) -> None:
    """Write an installable provider package that works, with its tests.

    FOLDER is ferrule-ep-NAME unless you give one.
    """
    name = name.lower().replace("-", "_")
    if not re.fullmatch("[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise InvalidArgument(f"{name!r} cannot name a provider: use letters, digits and _, and start with a letter")
    if (twin := find_provider(name)) is not None:
        raise InvalidArgument(f"the name '{name}' is taken by {twin.distribution}")
    words = {"name": name, "dashed": name.replace("_", "-"), "title": name.title().replace("_", "")}
    folder = folder or Path(f"ferrule-ep-{words['dashed']}")
    if folder.exists() and any(folder.iterdir()):
        raise InvalidArgument(f"'{folder}' exists and is not empty")
    scaffold = Path(__file__).with_name("scaffold")
    for template in (*scaffold.glob("common/**/*.in"), *scaffold.glob(f"{'engine' if engine else 'kernels'}/**/*.in")):
        relative = Path(*template.relative_to(scaffold).parts[1:]).with_suffix("").as_posix()
        target = folder / relative.replace("package/", f"src/ferrule_ep_{name}/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(Template(template.read_text("utf-8")).substitute(words), "utf-8")
    path = folder if folder.is_absolute() else f"./{folder}"
    echo(f"wrote {folder}. Next:\n  pip install -e {path} pytest\n  ferrule providers\n  pytest {folder}")
