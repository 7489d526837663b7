"""A module as the executable of one segment, for a session in which other providers run the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.graph import Sizes
from ferrule.module import Entry, Run
from ferrule.providers import Executable, KernelTime, fill


class SegmentExecutable(Executable):
    allows_overlap = True

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._bound: tuple[Sizes | None, Any] = None, None

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        return self._run(inputs, sizes, None, outputs)

    def run_until(
        self, stop_address: int, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None
    ) -> list[Any]:
        return self._run(inputs, sizes, Run(stop_address), outputs)

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        run = Run(events=[])
        results = self._run(inputs, sizes, run, None)
        return results, [kernel for event in run.events or () for kernel in event.kernels]

    def kernels(self) -> list[KernelTime]:
        return self.entry.kernels()

    def release_memory(self) -> None:
        self.entry.release_memory()

    def _run(self, inputs: Sequence[Any], sizes: Sizes, run: Run | None, outputs: Sequence[Any] | None) -> list[Any]:
        known_for, binding = self._bound
        if known_for is not sizes:
            binding = self.entry.bind(inputs, sizes)
            self._bound = sizes, binding
        return fill(outputs, self.entry.run(inputs, binding, run, outputs))
