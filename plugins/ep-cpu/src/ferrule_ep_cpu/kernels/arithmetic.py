"""The instructions for each scalar operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule.graph import DType, Table
from ferrule.lowering import Scalar
from ferrule_ep_cpu.kernels.exponential import exp_double
from ferrule_ep_cpu.kernels.trigonometry import sine_or_cosine
from ferrule_ep_cpu.llvm.ir import BYTES, IrFunction, Val

# `rule(f, x, *operands)`, where the operands have one number of lanes.
_rule: Table[Callable[..., Val]] = Table()

# For floats, signed and unsigned integers.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"), "sub": ("fsub", "sub", "sub"), "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"), "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"), "or": ("", "or", "or"), "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"), "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"), "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}  # fmt: skip


def element_of(dtype: DType) -> str:
    """Types that kernels only move are integers of their size."""
    return {DType.FLOAT: "float", DType.DOUBLE: "double", DType.BOOL: "i1"}.get(dtype) or f"i{8 * dtype.itemsize}"


def compute(f: IrFunction, x: Scalar, operands: Sequence[Val]) -> Val:
    return _rule[x.op](f, x, *(operands if x.op == "select" else f.alike(*operands)))


def _is_unsigned(dtype: DType) -> bool:
    return dtype.is_unsigned or dtype is DType.BOOL


def _instruction(f: IrFunction, op: str, dtype: DType, a: Val, b: Val) -> Val:
    name = _INSTRUCTIONS[op][0 if a.is_float else 2 if _is_unsigned(dtype) else 1]
    return f.binary(name, a, b, "i1" if "cmp" in name else None)


@_rule(*_INSTRUCTIONS)
def binary(f: IrFunction, x: Scalar, a: Val, b: Val) -> Val:
    return _instruction(f, x.op, x.args[0].dtype, a, b)


@_rule("min", "max", "at_most", "at_least")
def extremum(f: IrFunction, x: Scalar, a: Val, b: Val) -> Val:
    b_wins = _instruction(f, "lt", x.dtype, *((b, a) if x.op in ("min", "at_most") else (a, b)))
    return f.select(b_wins | b.differs(b) if a.is_float and x.op in ("min", "max") else b_wins, b, a)


@_rule("neg")
def negate(f: IrFunction, x: Scalar, a: Val) -> Val:
    return f.pure(f"fneg {a}", a.element, a.lanes, a) if a.is_float else 0 - a


@_rule("abs")
def absolute(f: IrFunction, x: Scalar, a: Val) -> Val:
    if a.is_float:
        return f.intrinsic(f"fabs.{a.suffix}", a)
    return a if x.dtype.is_unsigned else f.select(a < 0, 0 - a, a)


@_rule("not")
def invert(f: IrFunction, x: Scalar, a: Val) -> Val:
    return ~a


@_rule("select")
def select(f: IrFunction, x: Scalar, condition: Val, a: Val, b: Val) -> Val:
    return f.select(condition, a, b)


@_rule("after")
def after(f: IrFunction, x: Scalar, check: Val, a: Val) -> Val:
    """A new name in the check's scope, so that nothing that uses it can move ahead of the check."""
    return f.pure(f"freeze {a} ; after {check.name}", a.element, a.lanes, check, a)


@_rule("fma")
def fma(f: IrFunction, x: Scalar, a: Val, b: Val, c: Val) -> Val:
    return f.fma(a, b, c)


@_rule("sin", "cos")
def trigonometric(f: IrFunction, x: Scalar, a: Val) -> Val:
    return sine_or_cosine(f, x.op, a) if f.has_fma and x.dtype is DType.FLOAT else intrinsic(f, x, a)


@_rule("exp")
def exponential(f: IrFunction, x: Scalar, a: Val) -> Val:
    return exp_double(f, a) if f.has_fma and x.dtype is DType.DOUBLE else intrinsic(f, x, a)


@_rule("sqrt", "floor", "ceil", "pow", "log", "tanh")
def intrinsic(f: IrFunction, x: Scalar, *operands: Val) -> Val:
    """Those that no instruction does become calls to the C library, lane by lane."""
    return f.intrinsic(f"{x.op}.{operands[0].suffix}", *operands)


@_rule("round")
def round_to_even(f: IrFunction, x: Scalar, a: Val) -> Val:
    return f.intrinsic(f"rint.{a.suffix}", a)


@_rule("bitcast")
def bitcast(f: IrFunction, x: Scalar, a: Val) -> Val:
    return a.convert("bitcast", element_of(x.dtype))


@_rule("cast")
def cast(f: IrFunction, x: Scalar, a: Val) -> Val:
    source = x.args[0].dtype
    element = element_of(x.dtype)
    if source is DType.FLOAT16:
        return a.convert("bitcast", "half").convert("fpext", element)
    if x.dtype is DType.FLOAT16:
        return a.convert("fptrunc", "half").convert("bitcast", element)
    if x.dtype.is_float:
        resize = "fpext" if x.dtype is DType.DOUBLE else "fptrunc"
        return a.convert(resize if a.is_float else "uitofp" if _is_unsigned(source) else "sitofp", element)
    if a.is_float:
        # Through a wider integer, so that a value somewhat out of range wraps, as in other runtimes.
        is_narrow = x.dtype.itemsize < 4 or x.dtype is DType.INT32
        whole = a.convert("fptoui" if x.dtype is DType.UINT64 else "fptosi", "i32" if is_narrow else "i64")
        a = f.pure(f"freeze {whole}", whole.element, whole.lanes, whole)
    grows = a.element == "i1" or BYTES[element] > BYTES[a.element]
    return a.convert("trunc" if not grows else "zext" if _is_unsigned(source) else "sext", element)
