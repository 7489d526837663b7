"""Keeps NaNs under WebAssembly's relaxed SIMD.

There, LLVM turns a choice between the two vectors that were compared into `relaxed_min` or `relaxed_max`, which may
give either one where there is a NaN.
"""

from __future__ import annotations

import re

_OPERAND = r"(%[\w.]+|splat \([^)]*\))"
_COMPARISON = re.compile(rf"(%\w+) = fcmp (\w+) <\d+ x \w+> {_OPERAND}, {_OPERAND}")
_SELECT = re.compile(rf"(%\w+) = select <\d+ x i1> (%\w+), <(\d+) x (float|double)> {_OPERAND}, <\d+ x \w+> {_OPERAND}")
_REGISTER = "<4 x float>"


def with_exact_extrema(text: str) -> str:
    """`text` is a module, in which a comparison comes before its users."""
    comparisons: dict[str, tuple[str, ...]] = {}
    lines = []
    for line in text.split("\n"):
        if line.startswith("define "):
            comparisons = {}
        elif found := _COMPARISON.fullmatch(line):
            comparisons[found[1]] = found.groups()[1:]
        elif (found := _SELECT.fullmatch(line)) and {found[5], found[6]} == set(comparisons.get(found[2], ())[1:]):
            line = _exact(found, *comparisons[found[2]])
        lines.append(line)
    return "\n".join(lines)


def _exact(select: re.Match[str], relation: str, left: str, right: str) -> str:
    result, condition, lanes, element, chosen, other = select.groups()
    floats = f"<{lanes} x {element}>"
    if floats == _REGISTER and relation in ("olt", "ogt"):
        name = "pmin" if chosen == (left if relation == "olt" else right) else "pmax"
        return f"{result} = call {floats} @llvm.wasm.{name}.v4f32({floats} {other}, {floats} {chosen})"
    bits = f"<{lanes} x i{32 if element == 'float' else 64}>"
    return f"""{result}.a = bitcast {floats} {chosen} to {bits}
{result}.b = bitcast {floats} {other} to {bits}
{result}.bits = select <{lanes} x i1> {condition}, {bits} {result}.a, {bits} {result}.b
{result} = bitcast {bits} {result}.bits to {floats}"""
