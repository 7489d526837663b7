"""The errors of a module's instructions, as the `Cause`s of code.h."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from ferrule import module as m
from ferrule.errors import InvalidArgument
from ferrule.graph import Dim, Expr, dims
from ferrule_ep_cpu.ahead import InstructionTable
from ferrule_standalone.c_source import CSource, literal, struct

_LARGEST = 2**63 - 1
_MOST_WORDS = 1000  # Of one expression. A longer one is shown by its formula.
_MARKS = {finding: "\1" + chr(ord("B") + n) for n, finding in enumerate(m.Finding)}  # In the order of code.h.
_SIZE_MARK = "\1A"

_WRONG_GUESS = (
    "sizes that depend on data broke what the library assumes of them ({}). "
    "ferrule.InferenceSession can run the ONNX file on these inputs, since it compiles as it goes."
)


def causes_of(source: CSource, table: InstructionTable) -> list[str]:
    causes = []
    for position, cause in table.causes.items():
        if isinstance(cause, m.Require):
            causes.append(_cause(source, table, m.message_of(cause), position))
        elif isinstance(cause, m.Launch):
            for number, check in enumerate(cause.checks, 1):
                causes.append(_cause(source, table, m.message_of(check), position, number, check.input))
        elif isinstance(cause, m.Assume) and cause.is_guess:
            text = literal(_WRONG_GUESS.format(ascii(str(cause.condition)[:200])))
            causes.append(struct(position=position, status="FERRULE_NOT_COMPILED", text=text))
    return causes


def _cause(
    source: CSource,
    table: InstructionTable,
    message: m.Message,
    position: int,
    check: int = 0,
    holder: int | None = None,
) -> str:
    text = ""
    sizes: list[str] = []
    for part in message.parts:
        if isinstance(part, m.Finding):
            text += _MARKS[part]
        elif isinstance(part, Expr) and (words := _short_expression(part, table.symbols)):
            text += _SIZE_MARK
            sizes += words
        else:
            text += part if isinstance(part, str) else ascii(str(part))[1:-1]
    return struct(
        position=position,
        check=check,
        status="FERRULE_INVALID_ARGUMENT" if issubclass(message.kind, InvalidArgument) else "FERRULE_FAIL",
        input=-1 if holder is None else holder,
        text=literal(text),
        sizes=source.array("int64_t", sizes),
    )


def _short_expression(size: Expr, registers: Mapping[dims.Symbol, int]) -> list[str]:
    if not dims.symbols(size) <= registers.keys():
        return []
    words = list(itertools.islice(_expression(size, registers), _MOST_WORDS + 1))
    return words if len(words) <= _MOST_WORDS else []


def _expression(size: Dim, registers: Mapping[dims.Symbol, int]) -> Iterator[str]:
    terms = dims.terms_of(size) or (((), 0),)
    yield from ["EXPRESSION_ADD"] * (len(terms) - 1)
    for monomial, factor in terms:
        has_factor = factor != 1 or not monomial
        yield from ["EXPRESSION_MULTIPLY"] * (len(monomial) + has_factor - 1)
        if has_factor:
            yield from ("EXPRESSION_NUMBER", str(max(-_LARGEST, min(factor, _LARGEST))))
        for atom in monomial:
            if isinstance(atom, dims.Operation):
                yield f"EXPRESSION_{atom.function.upper()}"
                yield from _expression(atom.left, registers)
                yield from _expression(atom.right, registers)
            else:
                assert isinstance(atom, dims.Symbol)
                yield from ("EXPRESSION_REGISTER", str(registers[atom]))
