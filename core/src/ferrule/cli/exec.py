from __future__ import annotations

import os
import subprocess
import sys

import click

import ferrule


@click.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT | -m MODULE [ARGS]...")
def command(arguments: list[str]) -> None:
    """Run a Python program in which `import onnxruntime` gives Ferrule."""
    ferrule.replace_onnxruntime()
    if os.name != "posix":
        raise SystemExit(subprocess.call([sys.executable, *arguments]))
    os.execv(sys.executable, [sys.executable, *arguments])
