"""Object code for each distinct kernel, cached by its structure."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

from ferrule.graph import Dim, dims
from ferrule.lowering import Arguments, Step, canonical
from ferrule_ep_cpu.compiler.families import share
from ferrule_ep_cpu.compiler.generators import GENERATORS
from ferrule_ep_cpu.kernels.kernel import Kernel, Routine
from ferrule_ep_cpu.llvm import jit
from ferrule_ep_cpu.runtime.code import runtime_code
from ferrule_ep_cpu.runtime.loading import KERNEL, KernelCode
from ferrule_ep_cpu.target import Target


@dataclass
class Generated:
    """A kernel under standard names for its sizes. `function` goes once it is compiled."""

    sizes: list[dims.Symbol]
    scratch: Dim
    function: Kernel | None
    own_code: bytes | None = None
    code: KernelCode | None = None


class KernelCache:
    """Of one session, so that a further variant or body generates only what is new. The disk serves other sessions."""

    def __init__(self, target: Target, folder: Path | None) -> None:
        self.target = target
        self._folder = folder
        self._generated: dict[Hashable, Generated] = {}

    def generate(self, kernel: Hashable) -> Generated:
        if kernel not in self._generated:
            k = Kernel(KERNEL, self.target)
            GENERATORS[type(kernel)](k, kernel)
            self._generated[kernel] = Generated(list(k.symbols), k.scratch_bytes, k)
        return self._generated[kernel]

    def _own_code(self, generated: Generated) -> bytes:
        if generated.own_code is None:
            assert generated.function is not None
            generated.own_code = jit.object_code([generated.function], self.target, self._folder)
        return generated.own_code

    def jobs(self, kernels: list[Generated]) -> list[Callable[[], bytes]]:
        """What LLVM has yet to do for these, in parts that different threads may take."""
        functions = [generated.function for generated in kernels if generated.function is not None]
        if not functions:
            return []
        routines = {name: entry for k in functions for name, entry in k.routines.items()}
        return [
            functools.partial(runtime_code, self._folder),
            *(functools.partial(_routine, name, *entry, self._folder) for name, entry in routines.items()),
            *(functools.partial(self._own_code, generated) for generated in kernels),
        ]

    def compile(self, generated: Generated) -> KernelCode:
        if generated.code is None:
            k = generated.function
            assert k is not None
            routines = tuple((name, _routine(name, *entry, self._folder)) for name, entry in k.routines.items())
            generated.code = KernelCode(self._own_code(generated), routines, k.draws_random)
            generated.function = None
        return generated.code


class ModuleKernels:
    """Numbers the kernels of one module."""

    def __init__(self, cache: KernelCache, steps: list[Step]) -> None:
        self._cache = cache
        self._arguments: dict[Hashable, Arguments] = {}
        self._generated: list[Generated] = []
        numbers: dict[Hashable, int] = {}
        renamed = {kernel: canonical(kernel) for kernel in dict.fromkeys(step.kernel for step in steps)}
        members = share(dict.fromkeys(standard for standard, _ in renamed.values()), cache.target)
        for kernel, (standard, free_sizes) in renamed.items():
            member = members[standard]
            meanings = {**free_sizes, **member.arguments}
            generated = cache.generate(member.kernel)
            number = numbers.setdefault(member.kernel, len(numbers))
            if number == len(self._generated):
                self._generated.append(generated)
            sizes = tuple(meanings[symbol] for symbol in generated.sizes)
            self._arguments[kernel] = Arguments(number, sizes, dims.substitute(generated.scratch, meanings))

    def arguments(self, step: Step) -> Arguments:
        return self._arguments[step.kernel]

    def compile(self) -> list[KernelCode]:
        return [self._cache.compile(generated) for generated in self._generated]

    def jobs(self) -> list[Callable[[], bytes]]:
        return self._cache.jobs(self._generated)


@functools.cache
def _routine(name: str, build: Routine, target: Target, folder: Path | None) -> bytes:
    return jit.object_code([build(name, target)], target, folder)
