"""The processors that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from ferrule.errors import InvalidArgument
from ferrule.graph import Dim
from ferrule_ep_cpu import processor

_EMULATED = ("avx512-split", "amx-split")
# The time that a column takes, by the vectors in a tile's row.
_TILE_COSTS = {4: 1.0, 3: 1.03, 2: 1.1, 1: 1.6}


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str  # LLVM's name, which picks the instruction scheduler.
    features: frozenset[str]
    lanes: int  # float32s in a vector register.
    tile_rows: int  # The matrix kernel keeps `tile_rows * tile_vectors` sums in registers.
    tile_vectors: int
    l2_bytes: int = 1 << 20
    triple: str = ""  # LLVM's name for the system, where that is not this process's.

    @property
    def tile_columns(self) -> int:
        return self.lanes * self.tile_vectors

    def fitted(self, width: Dim) -> Target:
        """With the tile that wastes least on a product of `width` columns. A narrower one loads more for each sum."""
        if not isinstance(width, int):
            return self

        def cost(vectors: int) -> float:
            return -(-width // (vectors * self.lanes)) * vectors * _TILE_COSTS[vectors]

        return replace(self, tile_vectors=min(range(self.tile_vectors, 0, -1), key=cost))

    @property
    def has_fma(self) -> bool:
        return not self.features.isdisjoint({"fma", "neon"})

    @property
    def converts_halves(self) -> bool:
        return not self.features.isdisjoint({"f16c", "neon", "simd128"})  # WebAssembly's host has the functions.

    @property
    def has_bfloat16_dot(self) -> bool:
        on_x86 = "avx512bf16" in self.features and self.lanes == 16
        return on_x86 or "bf16" in self.features or self.is_emulated

    @property
    def has_lane_masks(self) -> bool:
        """Whether loading or storing some lanes of a vector is as fast as all of them."""
        return self.lanes == 16  # AVX-512.

    @property
    def has_matrix_unit(self) -> bool:
        return "amx-tile" in self.features or self.name == "amx-split"

    @property
    def is_emulated(self) -> bool:
        return self.name in _EMULATED

    def __str__(self) -> str:
        return self.name


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AMX = _AVX512 | {"avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"}
_USEFUL = frozenset({"avx512vnni", "avxvnni", "avx512bf16", "dotprod", "bf16"})
# Bytes of second-level cache that blocking counts on, whatever the system reports.
_LEAST_L2 = 256 << 10
_USUAL_L2 = 1 << 20
_MOST_L2 = 2 << 20


@functools.cache
def targets() -> dict[str, Target]:
    """Best first."""
    return {
        "amx": Target("amx", "x86_64", "x86-64", _AMX, lanes=16, tile_rows=6, tile_vectors=4),
        "avx512": Target("avx512", "x86_64", "x86-64", _AVX512, lanes=16, tile_rows=6, tile_vectors=4),
        "avx2": Target("avx2", "x86_64", "x86-64", _AVX2, lanes=8, tile_rows=6, tile_vectors=2),
        "neon": Target("neon", "aarch64", "generic", frozenset({"neon"}), lanes=4, tile_rows=6, tile_vectors=4),
        "generic": Target(
            "generic", processor.architecture(), "generic", frozenset(), lanes=4, tile_rows=4, tile_vectors=2
        ),
    }


def can_run(target: Target) -> bool:
    return target.architecture == processor.architecture() and target.features <= processor.features()


def _l2_bytes() -> int:
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip()
        return min(max(int(text[:-1]) << {"K": 10, "M": 20}[text[-1]], _LEAST_L2), _MOST_L2)
    except (OSError, ValueError, KeyError, IndexError):
        return _USUAL_L2


@functools.cache
def find_target(name: str = "") -> Target:
    """The best target that this machine runs, or the named one.

    "avx512-split" has AVX-512's vectors and tiles in whatever instructions the machine has, to test them anywhere.
    "amx-split" also has a matrix unit, made of loops.
    """
    best = next(target for target in targets().values() if can_run(target))
    if name in _EMULATED:
        return replace(best, name=name, features=best.features - {"amx-tile"}, lanes=16, tile_rows=6, tile_vectors=4)
    if name and name not in targets():
        raise InvalidArgument(f"the CPU target '{name}' is unknown; choose one of {', '.join(targets())}")
    chosen = targets()[name] if name else best
    if not can_run(chosen):
        raise InvalidArgument(f"this processor cannot run the CPU target '{name}'; its best is '{best}'")
    extra = processor.features() & _USEFUL if chosen.lanes == best.lanes and chosen.name != "generic" else frozenset()
    return replace(chosen, features=chosen.features | extra, l2_bytes=_l2_bytes())
