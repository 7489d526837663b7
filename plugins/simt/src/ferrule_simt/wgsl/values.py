"""C's types and operators, in a language with no implicit conversions and only 32-bit integers.

Narrow integers are `i32`s, and 64-bit elements are pairs of words. Sizes and addresses are `i32`s too, unless an
element or a large number takes part in them.
"""

from __future__ import annotations

from dataclasses import dataclass

SIZE = "size"
WIDES = ("wide", "uwide")

# By the name in C.
WGSL_TYPES = {
    "bool": "bool", "i8": "i32", "u8": "i32", "i16": "i32", "u16": "i32", "i32": "i32", "int": "i32", SIZE: "i32",
    "u32": "u32", "wide": "vec2u", "uwide": "vec2u", "float": "f32", "float4": "vec4f", "int4": "vec4i",
}  # fmt: skip

_TRUNCATED = {"u8": "({} & 0xFF)", "u16": "({} & 0xFFFF)", "i8": "(({} << 24u) >> 24u)", "i16": "(({} << 16u) >> 16u)"}
_PROMOTIONS = ("i32", SIZE, "u32", "wide", "uwide", "float")  # Two operands get the later of their types.
_NAMES = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "rem", "<<": "shl", ">>": "shr"}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


@dataclass(frozen=True)
class Typed:
    """An expression that needs no parentheses around it."""

    text: str
    ctype: str
    number: float | None = None  # Of a literal.
    exact: str | None = None  # A size in 64 bits, for where it becomes an element and 32 might not hold it.


def fits_word(number: float) -> bool:
    return -(2**31) <= number < 2**31


def constant(number: float, ctype: str) -> Typed:
    if ctype == "float":
        return Typed(f"({float(number)!r}f)", ctype, number)
    if ctype == "bool":
        return Typed("true" if number else "false", ctype, int(bool(number)))
    bits = 64 if ctype in WIDES else {"i8": 8, "u8": 8, "i16": 16, "u16": 16}.get(ctype, 32)
    number = int(number) % 2**bits
    if not ctype.startswith("u") and number >= 2 ** (bits - 1):
        number -= 2**bits
    if ctype in WIDES:
        return Typed(f"vec2u({number % 2**32}u, {(number >> 32) % 2**32}u)", ctype, number)
    return Typed(f"{number}u" if ctype == "u32" else f"{number}i" if number >= 0 else f"i32({number})", ctype, number)


def at_run_time(x: Typed) -> Typed:
    """WGSL refuses a constant expression that overflows or has no finite value, where C gives a result."""
    kind = WGSL_TYPES[x.ctype]
    return Typed(f"same_{kind}({x.text})", x.ctype) if x.number is not None and kind in ("f32", "i32", "u32") else x


def convert(x: Typed, ctype: str) -> Typed:
    """Kernels turn floats into integers only through `TO_I32` and its like."""
    if x.ctype == ctype:
        return x
    if x.number is not None:
        return constant(x.number, ctype)
    source = WGSL_TYPES[x.ctype]
    target = WGSL_TYPES[ctype]
    if x.exact is not None and target in ("vec2u", "f32"):
        return convert(Typed(x.exact, "wide"), ctype)
    if target == "bool":
        return binary("!=", x, constant(0, "i32"))
    if source == "vec2u" and target != source:
        return Typed(f"float_of_{x.ctype}({x.text})", ctype) if target == "f32" else convert(_low_word(x), ctype)
    if target == "vec2u" and source != target:
        return Typed(f"wide_of_i32({x.text})" if source == "i32" else f"vec2u(u32({x.text}), 0u)", ctype)
    text = x.text if source == target else f"{target}({x.text})"
    return Typed(text if source == "bool" else _TRUNCATED.get(ctype, "{}").format(text), ctype)


def _low_word(x: Typed) -> Typed:
    return Typed(f"{x.text}.x", "u32")


def as_size(x: Typed) -> Typed:
    """For C's `i64` and `u64`."""
    if x.ctype not in WIDES:
        return convert(x, SIZE)
    signed = convert(x, "wide")
    return convert(signed, SIZE) if signed.number is not None and fits_word(signed.number) else signed


def promoted(*operands: Typed) -> list[Typed]:
    ctype = max((x.ctype if x.ctype in _PROMOTIONS else "i32" for x in operands), key=_PROMOTIONS.index)
    return [convert(x, ctype) for x in operands]


def choose(condition: Typed, a: Typed, b: Typed) -> Typed:
    """Both are evaluated, which is safe: in WGSL no load or division traps."""
    a, b = promoted(a, b)
    return Typed(f"select({b.text}, {a.text}, {convert(condition, 'bool').text})", a.ctype)


def unary(op: str, x: Typed) -> Typed:
    if op == "!":
        return Typed(f"(!{convert(x, 'bool').text})", "bool")
    (x,) = promoted(x)
    if x.number is not None and op == "-":
        return constant(-x.number, x.ctype)
    return Typed(f"({op}{x.text})", x.ctype)


def binary(op: str, a: Typed, b: Typed) -> Typed:
    if op in ("&&", "||"):
        return Typed(f"({convert(a, 'bool').text} {op[0]} {convert(b, 'bool').text})", "bool")
    if op in ("<<", ">>"):
        return _shift(op, a, b)
    a, b = promoted(a, b)
    if op in _COMPARISONS:
        return Typed(_comparison(op, a, b), "bool")
    if a.ctype in WIDES and op in _NAMES:
        return Typed(f"{_NAMES[op]}_{a.ctype if op in '/%' else 'wide'}({a.text}, {b.text})", a.ctype)
    exact = binary(op, convert(a, "wide"), convert(b, "wide")).text if a.ctype == SIZE and op in "+-*" else None
    if b.number is not None and (a.number is not None or b.number == 0):
        b = at_run_time(b)
    if a.ctype == SIZE and op == "/":  # Of counts, and unsigned division is faster.
        return Typed(f"i32({convert(a, 'u32').text} / {convert(b, 'u32').text})", SIZE)
    return Typed(f"({a.text} {op} {b.text})", a.ctype, exact=exact)


def _shift(op: str, x: Typed, count: Typed) -> Typed:
    (x,) = promoted(convert(x, "wide") if x.ctype == SIZE else x)
    places = convert(count, "u32").text
    if x.ctype in WIDES:
        return Typed(f"{_NAMES[op]}_{x.ctype if op == '>>' else 'wide'}({x.text}, {places})", x.ctype)
    return Typed(f"({at_run_time(x).text} {op} ({places} & 31u))", x.ctype)


def _comparison(op: str, a: Typed, b: Typed) -> str:
    if a.ctype == "float" and a.text == b.text and op in ("==", "!="):  # A driver may assume that there is no NaN.
        return f"is_nan({a.text})" if op == "!=" else f"(!is_nan({a.text}))"
    if a.ctype not in WIDES:
        return f"({a.text} {op} {b.text})"
    if op in ("==", "!="):
        return f"{'all' if op == '==' else 'any'}({a.text} {op} {b.text})"
    first, second = (a, b) if op in ("<", ">=") else (b, a)
    less = f"less_{a.ctype}({first.text}, {second.text})"
    return less if op in ("<", ">") else f"(!{less})"
