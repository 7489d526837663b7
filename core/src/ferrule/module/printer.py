"""Modules as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ferrule.graph import Dim, DType, TensorType
from ferrule.module import statements as s


def format_module(module: s.Module) -> str:
    parameters = f"<{_listed(module.parameters)}>" if module.parameters else ""
    lines = [f"module {module.name}{parameters}({_listed(f'%{x.buffer}' for x in module.inputs)}):"]
    for buffer, array in module.constants.items():
        lines.append(f"  constant %{buffer}: {TensorType(DType.from_numpy(array.dtype), array.shape)}")
    lines += _block(module.prologue, "  ")
    lines += [f"  given {_operand(module.outputs[position])}" for position in module.given]
    lines += _block(module.body, "  ")
    lines.append(f"  return {_listed(map(_operand, module.outputs))}")
    return "\n".join(lines)


def _block(block: s.Block, indent: str) -> Iterator[str]:
    for statement in block:
        yield indent + format_statement(statement)
        for number, region in enumerate(s.regions(statement)):
            if number:
                yield f"{indent}else:"
            yield from _block(region, indent + "  ")


def format_statement(statement: s.Statement) -> str:
    match statement:
        case s.Bind(operand, content):
            return f"bind {_operand(operand)}" + ("" if content is None else f" = {content.tolist()}")
        case s.Let(symbol, size):
            return f"let {symbol} = {size}"
        case s.Require(condition, guard):
            return f"require {condition}  # {guard.subject}"
        case s.Assume(condition, is_guess):
            return f"{'guess' if is_guess else 'assume'} {condition}"
        case s.Alloc(buffer, size, grows):
            return f"{'grow' if grows else 'alloc'} %{buffer}, {size} bytes"
        case s.Launch(kernel, buffers, sizes, _, work):
            shown = f"<{_listed(sizes)}>" if sizes else ""
            return f"launch kernel{kernel}{shown}({_listed(_place(*pair) for pair in buffers)})  # {_work(work)}"
        case s.ReadSize(symbols, source):
            return f"read {_listed(symbols)} from {_operand(source)}"
        case s.Copy(target, source, device):
            shown = _operand(source) if isinstance(source, s.Operand) else f"[{_listed(source)}]"
            return f"copy {_operand(target)} = {shown}" + (f" to {device}" if device else "")
        case s.Call(callee, operands, results, _, work):
            shown = _listed(_place(x.buffer, x.offset) for x in operands)
            return f"call {_listed(map(_operand, results))} = callee{callee}({shown})  # {_work(work)}"
        case s.If(condition):
            return f"if {condition} > 0:"
        case s.While(sizes, buffers, condition):
            carried = [f"{symbol} = {first} then {following}" for symbol, first, following in sizes]
            carried += [f"%{argument} then %{result}" for argument, result in buffers]
            return f"while {condition} > 0 with {_listed(carried)}:"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _place(buffer: int, offset: Dim | None) -> str:
    return f"%{buffer}" if offset in (0, None) else f"%{buffer} + {offset}"


def _operand(operand: s.Operand) -> str:
    return f"{_place(operand.buffer, operand.offset)}: {operand.type}"


def _work(work: s.Work) -> str:
    return f"{work.node} ({work.op})"
