"""Run Ferrule's tests on another platform's own Python: Linux on Arm under qemu, or Windows under wine.

    python tests/emulated.py {arm,windows} FOLDER [PYTEST ARGUMENTS]

FOLDER gets that Python, from conda-forge, and the packages. It needs micromamba and uv, and Debian's qemu-user and
libc6-arm64-cross, or wine.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PYTHON = "3.11"  # From 3.12 on, it asks Windows for its version in a way that wine lacks.
# conda's name and uv's.
PLATFORMS = {"arm": ("linux-aarch64", "aarch64-manylinux_2_31"), "windows": ("win-64", "x86_64-pc-windows-msvc")}


def prepare(platform, folder):
    conda, uv = PLATFORMS[platform]
    if not (folder / "python").exists():
        create = ["micromamba", "create", "-y", "-q", "-c", "conda-forge", "--platform", conda, "--no-pyc"]
        subprocess.run([*create, "-p", folder / "python", f"python={PYTHON}"], check=True, stdout=subprocess.DEVNULL)
    install = ["uv", "pip", "install", "-q", "--target", folder / "site", "--python-platform", uv]
    install += ["--python-version", PYTHON, "--reinstall-package", "ferrule", "--reinstall-package", "ferrule-ep-cpu"]
    subprocess.run(
        [*install, ROOT / "core", ROOT / "plugins/ep-cpu", "pytest", "scipy", "onnxruntime", "pillow"], check=True
    )


def launcher(platform, folder):
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    if platform == "arm":
        environment |= {"PYTHONPATH": str(folder / "site"), "OPENBLAS_CORETYPE": "ARMV8"}
        # With the dot products of bytes and of bfloat16, and without what qemu emulates slowly.
        qemu = ["qemu-aarch64", "-cpu", "max,sve=off,pauth=off", "-L", "/usr/aarch64-linux-gnu"]
        return [*qemu, folder / "python/bin/python"], environment
    # NumPy needs functions that wine's own C library lacks, and a crash must not wait for a debugger.
    environment |= {
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",
        "WINEDEBUG": "-all",
        "WINEPREFIX": str(folder / "wine"),
    }
    environment["PYTHONPATH"] = f"Z:{folder / 'site'}"
    if not (folder / "wine").exists():
        subprocess.run(["wineboot", "-i"], env=environment, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return ["wine", folder / "python/python.exe"], environment


def main(platform, folder, *arguments):
    folder = Path(folder).absolute()
    prepare(platform, folder)
    python, environment = launcher(platform, folder)
    command = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    # Windows' Python takes only pipes and consoles for its standard streams.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        for line in process.stdout:
            print(line.decode(errors="replace"), end="", flush=True)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
