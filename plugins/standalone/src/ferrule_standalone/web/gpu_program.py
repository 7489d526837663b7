"""A model's GPU modules as the JSON that js/gpu_plan.js reads.

Sizes and shaders are listed once, and named by their numbers. Integers in sizes are strings, since they have 64 bits.
"""

from __future__ import annotations

import bisect
import functools
import json
from collections.abc import Sequence
from typing import Any, TypeAlias

from ferrule import module as m
from ferrule.errors import FerruleError, InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Dim, Evaluator, Expr, NeedsExample, TensorType, dims
from ferrule.runtime import AheadCompiler
from ferrule_simt import DeviceCall, DeviceKernel, WgslKernel
from ferrule_standalone import web
from ferrule_standalone.toolchain import Toolchain
from ferrule_standalone.web.gpu_compiler import GpuProvider, NotForGpus, not_for_gpus
from ferrule_standalone.weights import WeightsFile

_USUAL_BUFFER = 128 << 20  # Every adapter binds this much.
_LARGEST_BUFFER = 2**31 - 2**16  # Shaders hold an offset in bytes in an i32.

# A buffer's name, which says what it holds, and an offset in bytes.
Place: TypeAlias = tuple[str, int]


def write_gpu_files(tools: Toolchain, name: str, compiler: AheadCompiler, evaluator: Evaluator) -> dict[str, Any]:
    """Returns their entries in the folder's description."""
    try:
        modules = [*compiler.modules(GpuProvider(evaluator)), *compiler.refusals]
    except NotForGpus:
        raise
    except (Unsupported, NeedsExample) as error:  # The CPU's modules were made, so sizes from data are in the way.
        raise not_for_gpus(str(error).partition(", so ")[0]) from None
    weights_path = tools.folder / f"{name}.webgpu.weights"
    with weights_path.open("wb") as file:
        weights = WeightsFile(file)
        offsets = [{buffer: weights.add(array) for buffer, array in module.constants.items()} for module in modules]
        identity = weights.finish()
    cuts = _cuts(sorted({offset for own in offsets for offset in own.values()}), weights.size)
    program = _Program(cuts)
    variants = [program.variant(module, own) for module, own in zip(modules, offsets, strict=True)]
    content = {"sizes": program.sizes, "shaders": program.shaders, "weightCuts": cuts, "variants": variants}
    program_file = tools.write(f"{name}.webgpu.json", json.dumps(content, separators=(",", ":")))
    return {
        "program": web.describe_code(tools.folder / program_file),
        "weights": web.describe_weights(weights_path, identity),
    }


def _cuts(starts: Sequence[int], total: int) -> list[int]:
    """Where in the file each buffer of weights starts, and where the last one ends."""
    cuts = [0]
    for start, end in zip(starts, [*starts[1:], total], strict=False):
        if end - cuts[-1] > _USUAL_BUFFER:
            cuts.append(start)
        if end - start > _LARGEST_BUFFER:
            raise not_for_gpus(f"no buffer holds its weight of {(end - start) / 2**30:.2f} GiB")
    return [*cuts, total]


def _status(kind: type[FerruleError]) -> str:
    return "invalidArgument" if issubclass(kind, InvalidArgument) else "fail"


class _Program:
    def __init__(self, cuts: Sequence[int]) -> None:
        self.sizes: list[Any] = []
        self.shaders: list[dict[str, Any]] = []
        self._cuts = cuts
        self._size = functools.cache(self._add_size)
        self._shader = functools.cache(self._add_shader)
        self._translated = functools.cache(WgslKernel)

    def _add_size(self, size: Dim) -> int:
        atom = dims.as_atom(size)
        entry: list[Any]
        if isinstance(atom, dims.Symbol):
            entry = ["symbol"]
        elif isinstance(atom, dims.Operation):
            entry = [atom.function, self._size(atom.left), self._size(atom.right)]
        else:
            terms = dims.terms_of(size)
            entry = ["sum", *([str(factor), *(self._size(dims.of_atom(x)) for x in atoms)] for atoms, factor in terms)]
        self.sizes.append(entry)
        return len(self.sizes) - 1

    def _sizes(self, sizes: Sequence[Dim]) -> list[int]:
        return [self._size(size) for size in sizes]

    def _add_shader(self, kernel: DeviceKernel, buffers: tuple[int, ...]) -> int:
        shader = self._translated(kernel).shader(buffers)
        self.shaders.append({"code": shader.text, "writes": shader.writes})
        return len(self.shaders) - 1

    def variant(self, module: m.Module, weights: dict[int, int]) -> dict[str, Any]:
        if len(module.given) < len(module.outputs):
            raise not_for_gpus("an output's size depends on computed data")
        slots = m.assign_slots(module)
        places: dict[int, Place] = {buffer: (f"arena{slot}", 0) for buffer, slot in slots.number.items()}
        places |= {x.buffer: (f"input{n}", 0) for n, x in enumerate(module.inputs)}
        places |= {y.buffer: (f"output{n}", 0) for n, y in enumerate(module.outputs)}
        places |= {x.target.buffer: (f"sizes{x.target.buffer}", 0) for x in module.body if isinstance(x, m.Copy)}
        for buffer, offset in weights.items():
            part = bisect.bisect_right(self._cuts, offset) - 1
            places[buffer] = f"weights{part}", offset - self._cuts[part]
        return {
            "prologue": [self._statement(x, module, places) for x in module.prologue],
            "body": [self._statement(x, module, places) for x in module.body],
            "outputs": [self._tensor(y) for y in module.outputs],
        }

    def _tensor(self, operand: m.Operand) -> dict[str, Any]:
        assert isinstance(operand.type, TensorType)
        return {"type": str(operand.type.dtype), "shape": self._sizes(operand.type.shape)}

    def _statement(self, statement: m.Statement, module: m.Module, places: dict[int, Place]) -> dict[str, Any]:
        match statement:
            case m.Bind(operand, content):
                pinned = None if content is None else list(content.tobytes())
                return {"kind": "bind", "input": operand.buffer, "content": pinned, **self._tensor(operand)}
            case m.ReadSize(symbols, source) if source.buffer < len(module.inputs):
                return {"kind": "read", "input": source.buffer, "symbols": self._sizes([*map(dims.of_atom, symbols)])}
            case m.Let(symbol, size):
                return {"kind": "let", "symbol": self._size(dims.of_atom(symbol)), "size": self._size(size)}
            case m.Require(condition) | m.Assume(condition):
                error = self._message(statement) if isinstance(statement, m.Require) else None
                return {"kind": "check", "size": self._size(condition.dim), "is": condition.relation, "error": error}
            case m.Alloc(buffer, size):
                return {"kind": "alloc", "buffer": places[buffer][0], "size": self._size(size)}
            case m.Copy(target, tuple() as sizes):
                name, _ = places[target.buffer]
                return {"kind": "fill", "buffer": name, "sizes": self._sizes(sizes), **self._tensor(target)}
            case m.Launch():
                algorithms = [
                    {"needs": self._sizes(x.needs), "calls": [self._call(call, statement, places) for call in x.calls]}
                    for x in module.kernels[statement.kernel]
                ]
                checks = [{"input": check.input, **self._message(check)} for check in statement.checks]
                return {"kind": "launch", "algorithms": algorithms, "checks": checks}
        raise not_for_gpus("its sizes or branches depend on computed data")

    def _call(self, call: DeviceCall, launch: m.Launch, places: dict[int, Place]) -> dict[str, Any]:
        assert isinstance(call, DeviceKernel)
        tensors = [
            (places[buffer][0], places[buffer][1] + at) for buffer, at in (launch.buffers[n] for n in call.slots)
        ]
        if call.has_checks:
            tensors.append(("status", 0))
        buffers = list(dict.fromkeys(name for name, _ in tensors))
        return {
            "shader": self._shader(call, tuple(buffers.index(name) for name, _ in tensors)),
            "buffers": buffers,
            "groups": self._size(call.groups),
            "offsets": self._sizes([offset for _, offset in tensors]),
            "numbers": self._sizes(call.numbers),
        }

    def _message(self, cause: m.Require | m.Check) -> dict[str, Any]:
        def encoded(part: str | Expr | m.Finding) -> Any:
            if isinstance(part, m.Finding):
                return {"finding": part.value}
            return self._size(part) if isinstance(part, Expr) else part

        message = m.message_of(cause)
        return {"status": _status(message.kind), "parts": [encoded(part) for part in message.parts]}
