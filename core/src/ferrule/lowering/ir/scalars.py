"""What a kernel computes for one element, as data that every code generator reads.

Operations, with their arguments and `detail`:

- `const`: the number. `acc`: the sum that a matrix product has just formed.
- `index`: an int64. Its detail is `(dim, names)`; each name is a variable in `dim` that stands for one argument.
- `load(index[, mask])`: the slot. Where the mask is false it reads nothing, and gives zero.
- `reload(index[, mask])`: a load from what this kernel writes. It must not be moved or merged.
- `reduce(x)`: `(combiner, loops)`, where the combiner is add, mul, max, min, and or or.
- `checked(x, ok, limit)`: the number of a check. It gives `x`; where `ok` is false, the run stops and reports.
- `after(check, x)`: `x`, once `check` has been evaluated. It keeps a `checked` alive whose value nothing needs.
- `cast`, `bitcast`, `select(condition, a, b)`, `fma(a, b, c)`, `eq`, `lt`, `le`, `not`, `and`, `or`, `xor`.
- `add`, `sub`, `mul`, `div`, `rem`, `neg`, `abs`, `shl`, `shr`: as in C, but integers wrap. `min`, `max`: NaN wins.
- `at_least(x, bound)`, `at_most(x, bound)`: the same for a bound that is not NaN, which is cheaper.
- `sqrt`, `floor`, `ceil`, `round` (to even), `sin`, `cos`, `pow`, and the functions in `maths.EXPANSIONS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from ferrule.graph import Dim, DType, dims
from ferrule.graph.dims import Symbol
from ferrule.locks import Lock

__all__ = [
    "accumulator",
    "apply",
    "coefficient",
    "const",
    "convert",
    "identity",
    "index",
    "make",
    "merge_loops",
    "reduce",
    "replace",
    "resize",
    "select",
    "step_of",
    "substitute",
    "walk",
]

# Counters with their extents, outermost first.
Loops: TypeAlias = tuple[tuple[Symbol, Dim], ...]

_QUIET_NAN_BIT = 0x40  # Of a bfloat16.

_interned: WeakValueDictionary[tuple[Any, ...], Scalar] = WeakValueDictionary()
_interning = Lock()


def _operator(op: str, *, swap: bool = False) -> Callable[[Scalar, Scalar | float], Scalar]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Scalar:
    """Interned, so equal expressions are one object, and identical layers give one kernel."""

    __slots__ = ("__weakref__", "args", "detail", "dtype", "free", "op")

    op: str
    dtype: DType
    args: tuple[Scalar, ...]
    detail: Any
    free: frozenset[Symbol]  # The loop counters that it depends on.

    __add__ = _operator("add")
    __radd__ = _operator("add", swap=True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swap=True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", swap=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swap=True)
    __lt__ = _operator("lt")
    __gt__ = _operator("lt", swap=True)
    __le__ = _operator("le")
    __ge__ = _operator("le", swap=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a Scalar has no value until the kernel runs; use select()")

    def equals(self, other: Scalar | float) -> Scalar:
        return apply("eq", self, other)

    def cast(self, dtype: DType) -> Scalar:
        return self if dtype is self.dtype else make("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Scalar:
        return self if dtype is self.dtype else make("bitcast", dtype, (self,))

    def __repr__(self) -> str:
        names: dict[Scalar, str] = {}
        lines: list[str] = []
        for x in walk([self]):
            shown = [names[arg] for arg in x.args]
            if x.detail is not None:
                shown.append(str(x.detail))
            if x.op == "const" or (x.op == "index" and not x.args):
                names[x] = str(x.detail if x.op == "const" else x.detail[0])
            else:
                names[x] = f"t{len(lines)}"
                lines.append(f"{names[x]} = {x.op}({', '.join(shown)})")
        return "{" + ("; ".join(lines) or names[self]) + "}"


def make(op: str, dtype: DType, args: tuple[Scalar, ...] = (), detail: Any = None) -> Scalar:
    # -0.0 equals 0.0 and NaN equals nothing, so a constant is known by its spelling.
    key = (op, dtype, args, repr(detail) if op == "const" else detail)
    found = _interned.get(key)
    if found is None:
        new = Scalar()
        new.op = op
        new.dtype = dtype
        new.args = args
        new.detail = detail
        new.free = frozenset().union(*(arg.free for arg in args))
        if op == "index":
            new.free |= {s for s in dims.symbols(detail[0]) if s.is_variable and s not in detail[1]}
        elif op == "reduce":
            new.free -= {counter for counter, _ in detail[1]}
        with _interning.held:
            found = _interned.setdefault(key, new)
    return found


def const(number: float, dtype: DType) -> Scalar:
    if dtype is DType.FLOAT:
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    return make("const", dtype, (), float(number) if dtype.is_float else int(number))


def lift(x: Scalar | float, dtype: DType) -> Scalar:
    return x if isinstance(x, Scalar) else const(x, dtype)


def apply(op: str, *args: Scalar | float) -> Scalar:
    dtype = next(arg.dtype for arg in args if isinstance(arg, Scalar))
    return make(op, DType.BOOL if op in ("eq", "lt", "le") else dtype, tuple(lift(arg, dtype) for arg in args))


def select(condition: Scalar, a: Scalar | float, b: Scalar | float) -> Scalar:
    dtype = next((x.dtype for x in (a, b) if isinstance(x, Scalar)), DType.FLOAT)
    return make("select", dtype, (condition, lift(a, dtype), lift(b, dtype)))


def convert(x: Scalar, dtype: DType) -> Scalar:
    """`cast`, also from and to the 16-bit floats. Only float32 goes to those."""
    if x.dtype is dtype:
        return x
    if x.dtype is DType.BFLOAT16:
        x = (x.bitcast(DType.UINT16).cast(DType.UINT32) << 16).bitcast(DType.FLOAT)
    elif x.dtype is DType.FLOAT16:
        x = x.cast(DType.FLOAT)
    if dtype is DType.BFLOAT16:
        bits = x.bitcast(DType.UINT32)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return select(x.equals(x), nearest, (bits >> 16) | _QUIET_NAN_BIT).cast(DType.UINT16).bitcast(dtype)
    return ~x.equals(0) if dtype is DType.BOOL else x.cast(dtype)


def after(check: Scalar, x: Scalar) -> Scalar:
    return make("after", x.dtype, (check, x))


def index(dim: Dim, bound: Mapping[Symbol, Scalar] | None = None) -> Scalar:
    used = dims.symbols(dim) if bound else frozenset()
    pairs = [(name, x) for name, x in (bound or {}).items() if name in used]
    return make("index", DType.INT64, tuple(x for _, x in pairs), (dim, tuple(name for name, _ in pairs)))


def accumulator(dtype: DType) -> Scalar:
    return make("acc", dtype)


def identity(combiner: str, dtype: DType) -> Scalar:
    """The result of a reduction over nothing."""
    if combiner not in ("max", "min"):
        return const(combiner in ("mul", "and"), dtype)
    if dtype.is_float:
        return const(-np.inf if combiner == "max" else np.inf, dtype)
    limits = np.iinfo(dtype.numpy)
    return const(limits.min if combiner == "max" else limits.max, dtype)


def reduce(combiner: str, x: Scalar, loops: Loops) -> Scalar:
    if x.dtype is DType.BOOL:
        combiner = {"max": "or", "min": "and"}.get(combiner, combiner)
    loops, (x,) = merge_loops(loops, [x])
    return make("reduce", x.dtype, (x,), (combiner, loops)) if loops else x


def walk(roots: Iterable[Scalar]) -> Iterator[Scalar]:
    """Every expression under `roots`, once, after its arguments."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        x, is_ready = stack.pop()
        if is_ready:
            yield x
        elif x not in seen:
            seen.add(x)
            stack += [(x, True), *((arg, False) for arg in reversed(x.args))]


def substitute(roots: Sequence[Scalar], mapping: Mapping[Symbol, Dim]) -> list[Scalar]:
    new: dict[Scalar, Scalar] = {}
    for x in walk(roots):
        if x.free.isdisjoint(mapping):
            new[x] = x
        else:
            detail = (dims.substitute(x.detail[0], mapping), x.detail[1]) if x.op == "index" else x.detail
            new[x] = make(x.op, x.dtype, tuple(new[arg] for arg in x.args), detail)
    return [new[root] for root in roots]


def resize(roots: Sequence[Scalar], change: Callable[[Dim], Dim]) -> list[Scalar]:
    """With `change` applied to every size and index."""
    new: dict[Scalar, Scalar] = {}
    for x in walk(roots):
        detail = x.detail
        if x.op == "index":
            detail = change(detail[0]), detail[1]
        elif x.op == "reduce":
            detail = detail[0], tuple((counter, change(extent)) for counter, extent in detail[1])
        new[x] = make(x.op, x.dtype, tuple(new[arg] for arg in x.args), detail)
    return [new[root] for root in roots]


def replace(root: Scalar, old: Scalar, new: Scalar) -> Scalar:
    made = {old: new}
    for x in walk([root]):
        if x is not old:
            made[x] = make(x.op, x.dtype, tuple(made[arg] for arg in x.args), x.detail)
    return made[root]


def coefficient(dim: Dim, counter: Symbol) -> Dim | None:
    """How much `dim` grows with each step of `counter`, if that is always the same."""
    terms = []
    for monomial, factor in dims.terms_of(dim):
        holders = [atom for atom in monomial if counter in atom.symbols]
        if holders and holders != [counter]:
            return None
        if holders:
            terms.append((tuple(atom for atom in monomial if atom is not counter), factor))
    return dims.from_terms(terms)


def step_of(address: Scalar, counter: Symbol) -> Dim | None:
    """`coefficient`, for an `index` expression. None also where data decides."""
    return None if any(counter in arg.free for arg in address.args) else coefficient(address.detail[0], counter)


def merge_loops(loops: Loops, roots: Sequence[Scalar]) -> tuple[Loops, list[Scalar]]:
    """Make one loop of neighbours that every index walks through as one."""
    if len(loops) < 2:
        return loops, list(roots)
    indices = [x.detail[0] for x in walk(roots) if x.op == "index"]
    merged = [loops[-1]]
    gone = dict[Symbol, Dim]()
    for outer, extent in reversed(loops[:-1]):
        inner, inner_extent = merged[-1]
        steps = ((coefficient(dim, outer), coefficient(dim, inner)) for dim in indices)
        if all(a is not None and b is not None and a == b * inner_extent for a, b in steps):
            merged[-1] = (inner, inner_extent * extent)
            gone[outer] = 0
        else:
            merged.append((outer, extent))
    return tuple(reversed(merged)), substitute(roots, gone) if gone else list(roots)
