"""What this machine's processor can do, in LLVM's names."""

from __future__ import annotations

import ctypes
import functools
import sys

import llvmlite.binding as llvm

# Linux's auxiliary vector: the entry (AT_HWCAP, AT_HWCAP2) and the bit.
_ARM_HWCAPS = {"dotprod": (16, 20), "bf16": (26, 14)}
_ARM_SYSCTLS = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "bf16": b"hw.optional.arm.FEAT_BF16"}
_REQUEST_TILE_DATA = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


def architecture() -> str:
    name: str = llvm.get_process_triple().split("-")[0]
    return "aarch64" if name == "arm64" else name


@functools.cache
def features() -> frozenset[str]:
    if architecture() == "aarch64":  # LLVM reports few of Arm's extensions, and none on macOS.
        return frozenset({"neon", *_arm_extensions()})
    try:
        found = frozenset(name for name, is_on in llvm.get_host_cpu_features().items() if is_on)
    except RuntimeError:  # LLVM cannot tell on every system.
        return frozenset()
    return found if "amx-tile" in found and _may_use_matrix_unit() else found - {"amx-tile"}


def _may_use_matrix_unit() -> bool:
    """Linux wants to be asked, once for a process and its forks."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILE_DATA)) == 0


def _arm_extensions() -> list[str]:
    if sys.platform == "darwin":
        return [name for name, key in _ARM_SYSCTLS.items() if _sysctl(key)]
    if sys.platform in ("linux", "android"):
        read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return [name for name, (entry, bit) in _ARM_HWCAPS.items() if read(entry) >> bit & 1]
    return []


def _sysctl(key: bytes) -> int:
    """0 for one that this version of macOS lacks."""
    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.CDLL(None).sysctlbyname(key, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
