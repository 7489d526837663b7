"""A frame as Python sees it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule.graph import Array, Sizes, TensorType
from ferrule_ep_cpu.runtime.emitter import InstructionTable, Place
from ferrule_ep_cpu.runtime.layout import Frame, Tensor, register
from ferrule_ep_cpu.runtime.memory import ALIGNMENT, RECYCLED_BYTES, Recycler
from ferrule_ep_cpu.runtime.pool import WorkerPool
from ferrule_ep_cpu.runtime.workspace import POISON, Workspace

# A view of any address is made fastest from one array that spans them all.
_FIRST_ADDRESS = 4096
_ALL_BYTES = (ctypes.c_char * (sys.maxsize - _FIRST_ADDRESS)).from_address(_FIRST_ADDRESS)
_ALL_MEMORY = np.frombuffer(memoryview(_ALL_BYTES), np.uint8)


@dataclass(frozen=True)
class Threads:
    """How a session uses the process's workers."""

    pool: WorkerPool
    count: int
    idle_spins: int


@dataclass(frozen=True, slots=True, eq=False)
class Binding:
    """What the prologue finds for inputs of one shape."""

    parameters: Sizes
    results: list[tuple[tuple[int, ...], np.dtype[Any], int]]  # The shape, type and bytes of each given output.
    threads: int
    is_long: bool  # Whether a run may last long enough for someone to press Ctrl-C.


@dataclass(eq=False, slots=True)
class HostFrame:
    """One module's frame, for the runs in one workspace."""

    table: InstructionTable
    workspace: Workspace
    words: Array
    header: Frame
    address: int
    tensors: Any
    recyclers: list[Recycler]
    binding: Binding | None = None
    results: list[Any] = field(default_factory=list)  # How to make each given output: (function, shape, type).

    @staticmethod
    def of(table: InstructionTable, workspace: Workspace, fixed: Mapping[int, int], given: int) -> HostFrame:
        """`fixed` has the registers that are the same in all of the module's frames."""
        words = np.array(table.registers, np.int64)
        words[list(fixed)] = list(fixed.values())
        header = Frame.from_buffer(words.data)
        tensors = (Tensor * len(table.tensors))()
        for tensor, operand in zip(tensors, table.tensors, strict=True):
            tensor.dtype = operand.type.dtype if isinstance(operand.type, TensorType) else 0
        header.tensors = ctypes.addressof(tensors)
        header.arena = workspace.address
        return HostFrame(
            table, workspace, words, header, words.ctypes.data, tensors, [Recycler() for _ in range(given)]
        )

    def set_sizes(self, sizes: Sizes) -> None:
        for symbol, size in sizes.items():
            self.words[self.table.symbols[symbol]] = size

    def sizes(self) -> Sizes:
        """Those that the run has not come to yet have any value."""
        return {symbol: int(self.words[number]) for symbol, number in self.table.symbols.items()}

    def adopt(self, binding: Binding) -> None:
        self.set_sizes(binding.parameters)
        self.header.threads = binding.threads
        self.header.pause_after = 0
        self.results = [
            (recycler.take if length >= RECYCLED_BYTES else np.empty, shape, dtype)
            for recycler, (shape, dtype, length) in zip(self.recyclers, binding.results, strict=True)
        ]
        self.binding = binding

    def view(self, place: Place, dtype: np.dtype[Any]) -> Array:
        shape = self.words[place.shape].tolist()
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, _ALL_MEMORY, int(self.words[place.address]) - _FIRST_ADDRESS)

    def check_sentinels(self) -> None:
        for slot in (*self.table.slots, register(Frame.scratch)):
            address, capacity = self.words[slot : slot + 2].tolist()
            if capacity:
                end = address + capacity - _FIRST_ADDRESS
                assert (_ALL_MEMORY[end : end + ALIGNMENT] == POISON).all(), "a kernel wrote past the end of its buffer"
