"""Checks that a module is closed: each symbol and buffer has a value wherever it is used. Tests run it on all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from ferrule import debug
from ferrule.graph import Dim, TensorType, dims
from ferrule.graph.dims import Symbol
from ferrule.module import statements as s
from ferrule.module.printer import format_module, format_statement

# Symbols, and buffers by number.
Names: TypeAlias = set[Symbol | int]

_IN_PROLOGUE = (s.Bind, s.ReadSize, s.Let, s.Require, s.Assume)


def finished(module: s.Module) -> s.Module:
    """Printed and verified, if the debugging switches ask for that."""
    if debug.enabled("module"):
        debug.show("module", module.name, format_module(module))
    if debug.enabled("verify"):
        verify(module)
    return module


def verify(module: s.Module) -> None:
    def insist(holds: object, statement: s.Statement | None, problem: str) -> None:
        if not holds:
            subject = "the result" if statement is None else f"`{format_statement(statement)}`"
            raise AssertionError(f"{subject} {problem} in\n{format_module(module)}")

    def use(statement: s.Statement | None, names: Names, known: Names) -> None:
        insist(names <= known, statement, f"uses {names - known}, which has no value there,")

    def check(block: s.Block, known: Names) -> Names:
        known = set(known)
        for statement in block:
            made = _defined(statement, known)
            insist(known.isdisjoint(made), statement, "defines a name again")
            if isinstance(statement, s.While):
                use(statement, _symbols(first for _, first, _ in statement.sizes), known)
            is_self_defining = isinstance(statement, s.Bind | s.Call | s.While)
            use(statement, _used(statement), known | made if is_self_defining else known)
            known |= made
            if isinstance(statement, s.Launch):
                insist(statement.kernel < len(module.kernels), statement, "names no kernel")
            elif isinstance(statement, s.If):
                known = check(statement.branches[0], known) & check(statement.branches[1], known)
            elif isinstance(statement, s.While):
                following = _symbols(size for _, _, size in statement.sizes)
                use(statement, following | {result for _, result in statement.buffers}, check(statement.body, known))
        return known

    for statement in module.prologue:
        insist(isinstance(statement, _IN_PROLOGUE), statement, "belongs in the body")
    early = check(module.prologue, {*module.parameters, *module.constants, *range(len(module.inputs))})
    given = [module.outputs[position] for position in module.given]
    use(None, _symbols(size for operand in given for size in sizes_of(operand)), early)
    use(None, _names(module.outputs), check(module.body, early | {operand.buffer for operand in given}))


def free_symbols(block: s.Block, outputs: Iterable[s.Operand]) -> tuple[Symbol, ...]:
    """Those that a block without guards needs from its caller."""
    used = _names(outputs)
    defined: Names = set()
    for statement in s.walk(block):
        used |= _used(statement)
        if isinstance(statement, s.Launch | s.Call):
            used |= _symbols([statement.work.flops, statement.work.bytes])
        defined |= _defined(statement, set())
    return tuple(sorted((name for name in used - defined if isinstance(name, Symbol)), key=lambda name: name.order))


def sizes_of(operand: s.Operand) -> Iterator[Dim]:
    if isinstance(operand.type, TensorType):
        yield from operand.type.shape
    if operand.offset is not None:
        yield operand.offset


def _symbols(sizes: Iterable[Dim]) -> Names:
    return {symbol for size in sizes for symbol in dims.symbols(size)}


def _names(operands: Iterable[s.Operand]) -> Names:
    return {name for operand in operands for name in (operand.buffer, *_symbols(sizes_of(operand)))}


def _defined(statement: s.Statement, known: Names) -> Names:
    match statement:
        case s.Bind(operand):
            return {symbol for symbol in map(dims.as_symbol, sizes_of(operand)) if symbol and symbol not in known}
        case s.Let(symbol):
            return {symbol}
        case s.ReadSize(symbols):
            return set(symbols)
        case s.Alloc(buffer, _, False) | s.Copy(s.Operand(buffer)):
            return {buffer}
        case s.Call():
            return {*statement.defines, *(result.buffer for result in statement.results)}
        case s.While():
            return {symbol for symbol, _, _ in statement.sizes}
    return set()


def _used(statement: s.Statement) -> Names:
    match statement:
        case s.Let(_, size) | s.Alloc(_, size, False) | s.If(size):
            return _symbols([size])
        case s.Alloc(buffer, size):
            return {buffer, *_symbols([size])}
        case s.Require(condition) | s.Assume(condition):
            return _symbols([condition.dim])
        case s.Launch(_, buffers, sizes, scratch):
            return {*(buffer for buffer, _ in buffers), *_symbols([*sizes, scratch, *(at for _, at in buffers)])}
        case s.ReadSize(_, source):
            return {source.buffer, *_symbols(() if source.offset is None else [source.offset])}
        case s.Copy(_, s.Operand() as source):
            return {source.buffer}
        case s.Copy(_, tuple() as sizes):
            return _symbols(sizes)
        case s.Call(_, operands, results):
            return _names((*operands, *results))
        case s.While(_, buffers, condition):
            return {*(argument for argument, _ in buffers), *_symbols([condition])}
    return set()
