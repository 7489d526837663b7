"""Object files for a linker, and the C declarations that a host needs to drive them."""

from __future__ import annotations

import copy
import ctypes
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ferrule_ep_cpu.kernels.kernel import Kernel, Routine
from ferrule_ep_cpu.llvm.codegen import emit_object
from ferrule_ep_cpu.llvm.ir import IrFunction, module_text
from ferrule_ep_cpu.runtime import layout
from ferrule_ep_cpu.runtime.driver import driver
from ferrule_ep_cpu.runtime.memory import ALIGNMENT
from ferrule_ep_cpu.runtime.workers import worker_functions
from ferrule_ep_cpu.target import Target


@dataclass(frozen=True)
class KernelText:
    """Two are equal if they compile to the same code."""

    text: str
    function: Kernel = field(compare=False)

    @staticmethod
    def of(function: Kernel) -> KernelText:
        routines = [_routine(name, *entry) for name, entry in function.routines.items()]
        return KernelText(module_text([function, *routines]), function)

    @property
    def draws_random(self) -> bool:
        return self.function.draws_random


@functools.cache
def _routine(name: str, build: Routine, target: Target) -> IrFunction:
    return build(name, target)


def kernels_object(kernels: Mapping[str, KernelText], target: Target) -> bytes:
    """Each kernel is a function of the given name."""
    functions: list[IrFunction] = []
    routines: dict[str, tuple[Routine, Target]] = {}
    for name, kernel in kernels.items():
        functions.append(copy.copy(kernel.function))
        functions[-1].name = name
        routines |= kernel.function.routines
    functions += [_routine(name, *entry) for name, entry in routines.items()]
    return _object(functions, {name: name for name in kernels}, target)


def driver_object(target: Target, *, run: str, work: str) -> bytes:
    """`int64_t run(Frame *)`, and a worker's `int64_t work(Pool *, int64_t number)`, under the given names."""
    return _object([*worker_functions(target), driver()], {"run": run, "work": work}, target)


def _object(functions: Sequence[IrFunction], public: Mapping[str, str], target: Target) -> bytes:
    """Only the functions in `public` are seen by the linker, under their new names, and none outside the library."""

    def define(found: re.Match[str]) -> str:
        name = found[1]
        return f"define hidden i64 @{public[name]}(" if name in public else f"define internal i64 @{name}("

    return emit_object(re.sub(r"^define i64 @(\w+)\(", define, module_text(functions), flags=re.MULTILINE), target)


def layout_header() -> str:
    """The structs and constants of `runtime/layout.py`, in C."""
    lines = [f"#define BUFFER_ALIGNMENT {ALIGNMENT}"]
    lines += [f"#define {name} {getattr(layout, name)}" for name in ("MAX_THREADS", "LONG_SPIN", "PARALLEL_WORK")]
    lines.append(f"enum {{ {', '.join(f'RUN_{status.name} = {status.value}' for status in layout.Status)} }};")
    for struct in (layout.Tensor, layout.Arena, layout.Frame, layout.Pool):
        lines += ["typedef struct {", *_members(struct), f"}} {struct.__name__};"]
    return "\n".join(lines) + "\n"


def _members(struct: type[ctypes.Structure]) -> Iterable[str]:
    for name, kind, *_ in struct._fields_:
        words = ctypes.sizeof(kind) // layout.WORD
        yield f"    int64_t {name};" if words == 1 else f"    int64_t {name}[{words}];"
