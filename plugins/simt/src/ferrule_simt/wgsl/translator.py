"""Reads a kernel's statements in C, and writes them in WGSL, in one pass."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ferrule_simt.wgsl import values
from ferrule_simt.wgsl.functions import call
from ferrule_simt.wgsl.values import SIZE, WGSL_TYPES, Typed, as_size, binary, constant, convert

_TOKEN = re.compile(r"0x[0-9a-f]+\w*|\d+\.?\d*(?:e[-+]?\d+)?\w*|\w+|<<|>>|&&|\|\||[-+*/<>=!]=|\S")
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops.split()}
_ASSIGNMENTS = ("=", "+=", "*=", "/=")
_SIZES = ("i64", "u64")
_TYPES = frozenset({*WGSL_TYPES, *_SIZES})
_INDEX = re.compile(r"a\d+")  # What `expressions` names the value of an `index`, which may become an element.


class Translator:
    """`arrays` has the element types of shared memory, and `tensors` those of the parameters.

    A tensor `s0` is reached through the functions `read_s0` and `write_s0`.
    """

    def __init__(
        self, body: str, variables: Mapping[str, Typed], arrays: Mapping[str, str], tensors: Mapping[str, str]
    ) -> None:
        self.lines: list[str] = []
        self.written: set[str] = set()
        self._tokens = _TOKEN.findall(body)
        self._position = 0
        self._variables = {"true": constant(1, "bool"), "false": constant(0, "bool"), **variables}
        self._arrays = arrays
        self._tensors = tensors
        self._depth = 1
        triples = zip(self._tokens, self._tokens[1:], self._tokens[2:], strict=False)
        self._changed = {name for before, name, op in triples if op in _ASSIGNMENTS and before not in _TYPES}
        while self._position < len(self._tokens):
            self._statement()

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._position + ahead]

    def _next(self) -> str:
        self._position += 1
        return self._tokens[self._position - 1]

    def _accept(self, token: str) -> bool:
        is_there = self._peek() == token
        self._position += is_there
        return is_there

    def _expect(self, *tokens: str) -> None:
        for token in tokens:
            assert self._peek() == token, f"no '{token}' at: {' '.join(self._tokens[self._position :][:20])}"
            self._position += 1

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _statement(self) -> None:
        if self._peek() == "{":
            self._block("")
        elif self._accept("if"):
            self._expect("(")
            self._block(f"if {convert(self._expression_until(')'), 'bool').text} ")
        elif self._accept("for"):
            self._expect("(")
            start = self._declaration()
            self._expect(";")
            condition = self._expression_until(";")
            step = self._assignment()
            self._expect(")")
            self._block(f"for ({start}; {condition.text}; {step}) ")
        else:
            self._line(self._simple_statement() + ";")
            self._expect(";")

    def _block(self, header: str) -> None:
        self._line(header + "{")
        self._depth += 1
        if self._accept("{"):
            while not self._accept("}"):
                self._statement()
        else:
            self._statement()
        self._depth -= 1
        self._line("}")

    def _simple_statement(self) -> str:
        if self._accept("return"):
            return "return"
        if self._accept("BARRIER"):
            self._expect("(", ")")
            return "workgroupBarrier()"
        if self._accept("report"):
            self._expect("(", "status", ",")
            self.written.add("status")
            return f"report({', '.join(convert(x, 'wide').text for x in self._operands())})"
        return self._declaration() if self._peek() in _TYPES else self._assignment()

    def _declaration(self) -> str:
        ctype = self._next()
        name = self._next()
        self._expect("=")
        x = as_size(self._expression()) if ctype in _SIZES else convert(self._expression(), ctype)
        self._variables[name] = Typed(name, x.ctype, exact=x.exact if _INDEX.fullmatch(name) else None)
        return f"{'var' if name in self._changed else 'let'} {name}: {WGSL_TYPES[x.ctype]} = {x.text}"

    def _assignment(self) -> str:
        name = self._next()
        index = self._subscript() if self._accept("[") else ""
        target = self._element(name, index) if index else self._variables[name]
        op = self._next().removesuffix("=")
        x = convert(binary(op, target, self._expression()) if op else self._expression(), target.ctype)
        if name not in self._tensors:
            return f"{target.text} = {x.text}"
        self.written.add(name)
        return f"write_{name}({index}, {x.text})"

    def _subscript(self) -> str:
        return convert(self._expression_until("]"), SIZE).text

    def _element(self, name: str, index: str) -> Typed:
        if name in self._tensors:
            return Typed(f"read_{name}({index})", self._tensors[name])
        return Typed(f"{name}[{index}]", self._arrays[name])

    def _expression_until(self, token: str) -> Typed:
        x = self._expression()
        self._expect(token)
        return x

    def _expression(self) -> Typed:
        x = self._operation(0)
        return values.choose(x, self._expression_until(":"), self._expression()) if self._accept("?") else x

    def _operation(self, lowest: int) -> Typed:
        x = self._operand()
        while (level := _PRECEDENCE.get(self._peek(), -1)) >= lowest:
            x = binary(self._next(), x, self._operation(level + 1))
        return x

    def _operand(self) -> Typed:
        token = self._next()
        if token in ("-", "!", "~"):
            return values.unary(token, self._operand())
        if token == "(":
            return self._cast() if self._peek() in _TYPES else self._expression_until(")")
        if token[0].isdigit():
            return _literal(token)
        if self._accept("("):
            return self._vector(token) if token in ("ZERO4", "LOAD4") else call(token, self._operands())
        if self._accept("["):
            return self._element(token, self._subscript())
        x = self._variables[token]
        return Typed(f"{x.text}.{self._next()}", x.ctype.removesuffix("4")) if self._accept(".") else x

    def _cast(self) -> Typed:
        ctype = self._next()
        self._expect(")")
        x = self._operand()
        is_small_literal = ctype == "wide" and x.number is not None  # Masks compare sizes with these.
        return as_size(x) if ctype in _SIZES or is_small_literal else convert(x, ctype)

    def _operands(self) -> list[Typed]:
        found = [self._expression()]
        while self._accept(","):
            found.append(self._expression())
        self._expect(")")
        return found

    def _vector(self, function: str) -> Typed:
        ctype = self._next() + "4"
        parts = []
        if function == "LOAD4":
            self._expect(",")
            array = self._next()
            self._expect("+")
            first = self._expression().text
            parts = [f"{array}[{first} + {n}]" for n in range(4)]
        self._expect(")")
        return Typed(f"{WGSL_TYPES[ctype]}({', '.join(parts)})", ctype)


def _literal(token: str) -> Typed:
    if token.startswith("0x"):
        return constant(int(token.rstrip("uUL"), 16), "uwide" if token.endswith("L") else "u32")
    if token.endswith("f"):
        return constant(float(token[:-1]), "float")
    return constant(int(token), "i32" if values.fits_word(int(token)) else "wide")
