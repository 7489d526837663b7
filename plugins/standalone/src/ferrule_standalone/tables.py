"""A model's modules and declarations, as the structs of code.h."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ferrule import module as m
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats import Declaration
from ferrule.graph import DType, TensorType
from ferrule_ep_cpu.ahead import KernelText, emit
from ferrule_standalone.c_source import CSource, literal, struct
from ferrule_standalone.causes import causes_of
from ferrule_standalone.systems import Cpu
from ferrule_standalone.weights import WeightsFile

MAX_RANK = 16  # As in ferrule.h.


class Tables:
    """`prefix` starts the name of each function that the linker must find."""

    def __init__(self, prefix: str, weights: WeightsFile) -> None:
        self.source = CSource()
        self.kernels: dict[Cpu, dict[KernelText, str]] = {}  # What each instruction set must compile, with its name.
        self._prefix = prefix
        self._weights = weights
        self._kernel_count = 0
        self._variants: dict[Cpu, list[str]] = {}

    def add(self, cpu: Cpu, modules: Sequence[m.Module]) -> None:
        """A base comes before what adds to it, and lends that its kernels."""
        bases = [other for other in self._variants if other.name in cpu.bases]
        lent = {kernel: name for base in bases for kernel, name in self.kernels[base].items()}
        own = self.kernels[cpu] = {}
        for kernel in itertools.chain.from_iterable(module.kernels for module in modules):
            if kernel not in lent and kernel not in own:
                own[kernel] = f"{self._prefix}kernel{self._kernel_count}"
                self._kernel_count += 1
                self.source.lines.append(f"Kernel {own[kernel]};")
        variants = [self._variant(module, lent | own) for module in modules]
        if bases and variants == self._variants[bases[-1]]:
            del self.kernels[cpu]
        else:
            self._variants[cpu] = variants

    def tier(self, cpu: Cpu) -> str:
        variants = self._variants[cpu]
        listed = self.source.array("const Variant *", variants)
        return struct(name=literal(cpu.name), needs=cpu.needs, variants=listed, variant_count=len(variants))

    def declarations(self, declared: Sequence[Declaration]) -> str:
        return self.source.array("FerruleInfo", map(self._declaration, declared))

    def _declaration(self, found: Declaration) -> str:
        if "\0" in found.name:
            raise Unsupported(f"the name {found.name!r} holds a null character, which C cannot pass. Rename it.")
        shape = found.shape or ()
        _check_rank(f"'{found.name}'", len(shape))
        return struct(
            name=literal(found.name),
            type=dtype_of(found),
            rank=-1 if found.shape is None else len(shape),
            shape=self.source.words(size if isinstance(size, int) else -1 for size in shape),
            axes=self.source.texts(size if isinstance(size, str) else "" for size in shape),
        )

    def _variant(self, module: m.Module, kernels: dict[KernelText, str]) -> str:
        source = self.source
        table = emit(module)
        numbers = [(register, value) for register, value in enumerate(table.registers) if value]
        read = sorted(buffer for buffer in module.constants if buffer in table.buffers)
        weights = [(table.buffers[buffer], self._weights.add(module.constants[buffer])) for buffer in read]
        causes = causes_of(source, table)
        pins = _pins(module)
        variant = struct(
            instructions=source.words(table.instructions.tolist()),
            kernels=source.array("Kernel *", (kernels[kernel] for kernel in module.kernels)),
            kernel_count=len(module.kernels),
            register_count=len(table.registers),
            numbers=source.words(itertools.chain.from_iterable(numbers)),
            number_count=len(numbers),
            weights=source.words(itertools.chain.from_iterable(weights)),
            weight_count=len(weights),
            work=-1 if table.work is None else table.work,
            draws_random=any(kernel.draws_random for kernel in module.kernels),
            results=source.array("Result", _results(module, table.tensor_of)),
            causes=source.array("Cause", causes),
            cause_count=len(causes),
            pins=source.array("Pin", pins),
            pin_count=len(pins),
        )
        return source.array("Variant", [variant])


def dtype_of(found: Declaration) -> DType:
    dtype = getattr(found.type, "dtype", None)
    if dtype is None:
        raise Unsupported(f"the model does not declare the element type of '{found.name}'. Export it with one.")
    return dtype


def _results(module: m.Module, tensor_of: dict[int, int]) -> list[str]:
    results = []
    for position, operand in enumerate(module.outputs):
        assert isinstance(operand.type, TensorType)
        _check_rank(f"output number {position}", len(operand.type.shape))
        in_place = next(iter(module.given.get(position, ())), -1)
        is_given = position in module.given
        results.append(
            struct(tensor=tensor_of[position], type=operand.type.dtype, is_given=is_given, in_place=in_place)
        )
    return results


def _pins(module: m.Module) -> list[str]:
    pinned = {x.input.buffer: x.content for x in module.prologue if isinstance(x, m.Bind)}
    return [
        struct(input=position, bytes=content.nbytes, content=literal(content.tobytes()))
        for position, content in pinned.items()
        if content is not None
    ]


def _check_rank(subject: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise Unsupported(f"{subject} has rank {rank}; a compiled model's limit is {MAX_RANK}")
