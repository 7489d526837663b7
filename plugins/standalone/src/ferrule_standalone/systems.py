"""The systems that a model compiles for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ferrule.errors import InvalidArgument
from ferrule.toolkit import host_target
from ferrule_ep_cpu.ahead import Target, targets


@dataclass(frozen=True)
class Cpu:
    """An instruction set. One with `bases` adds to those, and is left out of a model that gains nothing by it."""

    name: str
    needs: str  # The features of `code.h`, as a C expression.
    tiles: str  # The CPU provider's target that it starts from.
    extra: frozenset[str] = frozenset()
    bases: tuple[str, ...] = ()
    l2_bytes: int = 1 << 20
    tile_rows: int | None = None

    def target(self, system: System) -> Target:
        plain = replace(targets()[self.tiles], architecture=system.architecture, triple=system.triple)
        rows = self.tile_rows or plain.tile_rows
        return replace(plain, features=plain.features | self.extra, l2_bytes=self.l2_bytes, tile_rows=rows)


@dataclass(frozen=True)
class System:
    """Only `triple` decides the width of a pointer. What Python lays out holds each address in 64 bits."""

    name: str
    triple: str
    object_format: Literal["elf", "coff", "macho", "wasm"]
    services: str  # The C file that provides `system.h`.
    cpus: tuple[Cpu, ...]  # Best first.

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def baseline(self) -> Target:
        """What every processor of the architecture runs."""
        features = _WASM_FEATURES if self.object_format == "wasm" else frozenset()
        return replace(targets()["generic"], architecture=self.architecture, triple=self.triple, features=features)

    def library_file(self, name: str, *, static: bool) -> str:
        shared, archive = _FILE_NAMES[self.object_format]
        return (archive if static else shared).format(name)

    def chosen_cpus(self, names: Sequence[str]) -> tuple[Cpu, ...]:
        known = [cpu.name for cpu in self.cpus]
        for name in names:
            if name not in known:
                raise InvalidArgument(f"{self.name} has no instruction set {name!r}. Choose among {', '.join(known)}.")
        return tuple(cpu for cpu in self.cpus if not names or cpu.name in names)


_FILE_NAMES = {"elf": ("lib{}.so", "lib{}.a"), "coff": ("{}.dll", "{}.lib"), "macho": ("lib{}.dylib", "lib{}.a")}

_HALF_MEGABYTE = 512 << 10  # The second-level cache of many processors without AVX-512.
_X86 = (
    Cpu("avx512-vnni", "CPU_AVX512 | CPU_AVX512VNNI", "avx512", frozenset({"avx512vnni"}), bases=("avx512",)),
    Cpu("avx512", "CPU_AVX512", "avx512"),
    Cpu("avx2-vnni", "CPU_AVX2 | CPU_AVXVNNI", "avx2", frozenset({"avxvnni"}), ("avx2",), _HALF_MEGABYTE),
    Cpu("avx2", "CPU_AVX2", "avx2", l2_bytes=_HALF_MEGABYTE),
)
_AMX = Cpu("amx", "CPU_AVX512 | CPU_AVX512VNNI | CPU_AMX", "amx", bases=("avx512", "avx512-vnni"))
_ARM = (Cpu("neon-dotprod", "CPU_DOTPROD", "neon", frozenset({"dotprod"}), bases=("neon",)), Cpu("neon", "0", "neon"))
_MAC = (Cpu("neon-dotprod", "0", "neon", frozenset({"dotprod"})),)  # Every Mac with an Arm processor has it.
# Every engine with SIMD has the others. Atomic instructions also work on memory that is not shared.
_WASM_FEATURES = frozenset({"simd128", "atomics", "bulk-memory", "mutable-globals", "nontrapping-fptoint", "sign-ext"})
# On x86, V8 spills a tile of six rows.
_WASM = (
    Cpu("relaxed-simd", "0", "generic", _WASM_FEATURES | {"relaxed-simd"}, l2_bytes=_HALF_MEGABYTE, tile_rows=5),
    Cpu("simd", "0", "generic", _WASM_FEATURES, l2_bytes=_HALF_MEGABYTE, tile_rows=5),
)

SYSTEMS = {
    system.name: system
    for system in (
        System("linux-x86_64", "x86_64-unknown-linux-gnu", "elf", "linux.c", (_AMX, *_X86)),
        System("linux-aarch64", "aarch64-unknown-linux-gnu", "elf", "linux.c", _ARM),
        System("windows-x86_64", "x86_64-pc-windows-msvc", "coff", "windows.c", _X86),
        System("macos-arm64", "arm64-apple-macosx11.0.0", "macho", "apple.c", _MAC),
        System("ios-arm64", "arm64-apple-ios13.0.0", "macho", "apple.c", _ARM),
        System("android-arm64", "aarch64-unknown-linux-android24", "elf", "linux.c", _ARM),
        System("wasm32", "wasm32-unknown-unknown", "wasm", "wasm.c", _WASM),
        System("webgpu", "wasm32-unknown-unknown", "wasm", "wasm.c", _WASM),  # With that as its fallback.
    )
}


def find_system(name: str | None) -> System:
    """None is this one. `arm64` and `aarch64` are one architecture, as are `amd64`, `x64` and `x86_64`."""
    name = name or host_target()
    if name.lower() in SYSTEMS:
        return SYSTEMS[name.lower()]
    family, _, machine = name.lower().partition("-")
    machine = {"arm64": "aarch64", "amd64": "x86_64", "x64": "x86_64", "x86-64": "x86_64"}.get(machine, machine)
    for system in SYSTEMS.values():
        if system.name.partition("-")[0] == family and system.architecture == machine:
            return system
    raise InvalidArgument(f"the target {name!r} is unknown. Choose one of {', '.join(SYSTEMS)}.")
