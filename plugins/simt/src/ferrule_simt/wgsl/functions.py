"""The functions that kernels call, and the library that defines those which WGSL lacks or computes too roughly."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from ferrule_simt.wgsl.values import SIZE, WGSL_TYPES, WIDES, Typed, as_size, at_run_time, binary, choose, convert

# The core's expansions of these round by adding and subtracting a constant, which drivers optimize away.
OWN_FUNCTIONS = frozenset({"exp_weight", "sigmoid", "gelu"})

_BUILT_IN = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "round", "fabs": "abs", "fma": "fma"}
# The name in the library, the type of the operands, and that of the result.
_CONVERSIONS = {
    "AS_FLOAT": ("float_of_bits", "u32", "float"),
    "FLOAT_BITS": ("bitcast<u32>", "float", "u32"),
    "TO_I32": ("i32_of_float", "float", "i32"),
    "TO_I64": ("wide_of_float", "float", "wide"),
    "TO_U64": ("wide_of_float", "float", "uwide"),
    "from_half": ("from_half", "u16", "float"),
    "to_half": ("to_half", "float", "u16"),
}
_CALLED = re.compile(r"\b(\w+)\(")


def call(name: str, operands: Sequence[Typed]) -> Typed:
    if name in ("MAD4", "SCALE4"):
        vector = operands[1].ctype
        product = f"{WGSL_TYPES[vector]}({operands[0].text}) * {operands[1].text}"
        return Typed(f"({' + '.join([product, *(x.text for x in operands[2:])])})", vector)
    if name == "MAD":
        return binary("+", binary("*", *operands[:2]), operands[2])
    if name.startswith("size_"):
        return _of_sizes(name.removeprefix("size_"), *map(as_size, operands))
    function, source, result = _CONVERSIONS.get(name) or (_BUILT_IN.get(name, f"{name}_f32"), "float", "float")
    return Typed(f"{function}({', '.join(at_run_time(convert(x, source)).text for x in operands)})", result)


def _of_sizes(function: str, a: Typed, b: Typed) -> Typed:
    if a.ctype not in WIDES and b.ctype not in WIDES:
        return Typed(f"{function}({a.text}, {b.text})", SIZE)
    if function == "floordiv":
        return Typed(f"floordiv_wide({convert(a, 'wide').text}, {convert(b, 'wide').text})", "wide")
    return choose(binary("<" if function == "min" else ">", a, b), a, b)


@functools.cache
def _library() -> dict[str, str]:
    text = re.sub(r" *//.*", "", Path(__file__).with_name("library.wgsl").read_text("utf-8"))
    definitions = re.split(r"^(?=fn )", text, flags=re.MULTILINE)[1:]
    return {definition[3 : definition.index("(")]: definition.strip() for definition in definitions}


def definitions_for(text: str) -> list[str]:
    """Only those that it needs, since a driver compiles every shader from the start."""
    needed: dict[str, str] = {}
    waiting = [text]
    while waiting:
        for name in _CALLED.findall(waiting.pop()):
            if name in _library() and name not in needed:
                needed[name] = _library()[name]
                waiting.append(needed[name])
    return list(needed.values())
