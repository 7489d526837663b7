"""Runs a compiled folder from a C program: natively, under qemu or under wine. benchmarks/standalone.py uses it too."""

import json
import os
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ferrule.graph import DType
from ferrule_standalone.systems import find_system
from ferrule_standalone.toolchain import Toolchain

PROGRAMS = Path(__file__).parent / "programs"
BINDINGS = Path(__file__).parents[2] / "plugins/standalone/bindings"
ARM_ROOT = Path("/usr/aarch64-linux-gnu")  # Of Debian's libc6-arm64-cross.

MOST_SECONDS = 300  # For any one program.
VALGRIND = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"]

REQUEST = struct.Struct("<qqq32s")
TENSOR = struct.Struct("<qii16q")


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@dataclass
class Outcome:
    outputs: list
    cpu: str
    seconds: np.ndarray


def _run(command, **options):
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8"}
    return subprocess.run(command, timeout=MOST_SECONDS, **streams, **options)


def call(*command, **options):
    done = _run(command, **options)
    assert done.returncode == 0, f"{command} gave {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def build(source, folder, program, *options, compiler="gcc"):
    """With the system's compiler, as a user would."""
    library = folder / json.loads((folder / "ferrule.json").read_text())["library"]
    linked = [library, f"-Wl,-rpath,{folder}", "-lm", "-pthread"]
    call(compiler, "-O1", "-g", "-Wall", "-Werror", f"-I{folder}", source, *options, *linked, "-o", program)
    return program


class Runner:
    """Builds programs/runner.c in the compiled `folder`. wine keeps its state in `wine_prefix`."""

    def __init__(self, folder, wine_prefix=None, c_options=()):
        self.folder = folder = Path(folder).absolute()
        described = json.loads((folder / "ferrule.json").read_text())
        self.environment = dict(os.environ)
        source = PROGRAMS / "runner.c"
        tools = Toolchain(find_system(described["target"]), folder)
        if described["target"] == "linux-aarch64":
            libraries = [described["library"], *(str(ARM_ROOT / f"lib/lib{name}.so.6") for name in "cm")]
            options = ["-e", "start", "-pie", "-dynamic-linker", "/lib/ld-linux-aarch64.so.1", "-rpath", "$ORIGIN"]
            tools.run("ld.lld", *options, "--allow-shlib-undefined", tools.compile(source), *libraries, "-o", "runner")
            self.command = ["qemu-aarch64", "-L", ARM_ROOT, folder / "runner"]
        elif described["target"] == "windows-x86_64":
            functions = ["fopen", "fread", "fwrite", "fclose", "puts", "calloc", "free", "memcpy", "memset", "exit"]
            names = "\n".join(["LIBRARY ucrtbase.dll", "EXPORTS", *functions, ""])
            tools.run("dlltool", "-m", "i386:x86-64", "-d", tools.write("c.def", names), "-l", "c.lib")
            options = ["-entry:start", "-subsystem:console", "-nodefaultlib", "-out:runner.exe"]
            tools.run("lld-link", *options, tools.compile(source), "c.lib", described["library"][:-4] + ".lib")
            self.environment |= {"WINEPREFIX": str(wine_prefix), "WINEDEBUG": "-all"}
            if not wine_prefix.exists():
                call("wineboot", "-i", env=self.environment)
            self.command = [shutil.which("wine"), folder / "runner.exe"]
        else:
            self.command = [build(source, folder, folder / "runner", "-fno-builtin", *c_options)]

    def prepare(self, feed, *, threads=0, cpu="", timed_runs=0):
        with (self.folder / "feeds.bin").open("wb") as file:
            file.write(REQUEST.pack(threads, timed_runs, len(feed), cpu.encode()))
            for name, x in feed.items():
                shape = [*x.shape, *[0] * (16 - x.ndim)]
                file.write(TENSOR.pack(x.nbytes, DType.from_numpy(x.dtype), x.ndim, *shape))
                file.write(name.encode().ljust(256, b"\0") + x.tobytes())

    def start(self, command=None):
        """Returns the instruction set that was used."""
        done = _run(command or self.command, cwd=self.folder, env=self.environment)
        if not 0 <= done.returncode < 10 or not done.stdout:
            raise Refused(done.returncode, done.stdout + done.stderr)
        last = done.stdout.splitlines()[-1]
        if done.returncode:
            raise Refused(done.returncode, last)
        return last

    def run(self, feed, command=None, **settings):
        self.prepare(feed, **settings)
        cpu = self.start(command)
        with (self.folder / "results.bin").open("rb") as file:
            outputs = []
            for _ in range(int.from_bytes(file.read(8), "little")):
                length, code, rank, *shape = TENSOR.unpack(file.read(TENSOR.size))
                outputs.append(np.frombuffer(file.read(length), DType(code).numpy).reshape(shape[:rank]))
            return Outcome(outputs, cpu, np.frombuffer(file.read(), np.int64) / 1e9)
