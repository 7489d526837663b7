"""A module's kernels as object code, and in this process."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.module import record
from ferrule.toolkit import seeds
from ferrule_ep_cpu.llvm import jit

KERNEL = "kernel"  # The one function of each object file.


@record
@dataclass(frozen=True)
class KernelCode:
    code: bytes
    routines: tuple[tuple[str, bytes], ...]  # The name and the code of each function that it calls.
    draws_random: bool = False


class LoadedKernels:
    def __init__(self, kernels: Sequence[KernelCode]) -> None:
        self._libraries = [jit.shared_library(kernel.code, KERNEL, kernel.routines) for kernel in kernels]
        self._table = (ctypes.c_int64 * len(kernels))(*(library.address(KERNEL) for library in self._libraries))
        self.address = ctypes.addressof(self._table)
        self.draws_random = any(kernel.draws_random for kernel in kernels)
        self._generator = seeds.generator(None, "") if self.draws_random else None

    def next_seed(self) -> int:
        assert self._generator is not None
        return int(self._generator.integers(2**63))
