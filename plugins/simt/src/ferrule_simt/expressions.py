"""Prints scalar expressions as statements, reductions included."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.graph import Dim, DType
from ferrule.lowering import Scalar, Store, maths, scalars, volume
from ferrule_simt.arithmetic import RULES, function, literal
from ferrule_simt.source import Counters, Source
from ferrule_simt.target import C_TYPES

_RUN = 256  # A long float sum is taken in runs of this many terms, which bounds its rounding error.


@dataclass(frozen=True)
class Team:
    """The work-items that share a reduction: those of a group whose lanes are equal modulo `across`."""

    across: int = 1


def variable(name: str, dtype: DType) -> Scalar:
    """A C variable, as an expression."""
    return scalars.make("variable", dtype, (), name)


def load(slot: int, dtype: DType, address: Dim, mask: Scalar | None = None) -> Scalar:
    return scalars.make("load", dtype, (scalars.index(address), *(() if mask is None else (mask,))), slot)


def with_sum(store: Store, total: Scalar) -> Store:
    return Store(store.slot, replace_sum(store.address, total), replace_sum(store.value, total))


def replace_sum(root: Scalar, total: Scalar) -> Scalar:
    """`root`, with `total` in the place of a product's `acc`."""
    new: dict[Scalar, Scalar] = {}
    for x in scalars.walk([root]):
        new[x] = total if x.op == "acc" else scalars.make(x.op, x.dtype, tuple(new[arg] for arg in x.args), x.detail)
    return new[root]


def value(k: Source, x: Scalar, at: Counters, team: Team | None = None) -> str:
    """A name or literal for `x`. If `x` is a reduction, `team` shares it, and the whole group must get here."""
    if x.op in ("const", "variable"):
        return literal(x.detail, x.dtype) if x.op == "const" else x.detail
    key = (x, *(at[counter] for counter in x.free))
    if key not in k.known:
        if x.op == "reduce":
            found = _reduce(k, x, at, team)
        elif x.op in _STRUCTURAL:
            found = _STRUCTURAL[x.op](k, x, at)
        elif x.op in RULES or x.op in k.target.functions:
            rule = RULES.get(x.op, function)
            found = k.let(C_TYPES[x.dtype], rule(x, *[value(k, arg, at) for arg in x.args]))
        else:
            found = value(k, maths.EXPANSIONS[x.op](*x.args), at)
        k.known[key] = found
    return k.known[key]


def store(k: Source, stores: Sequence[Store], at: Counters) -> None:
    for own, address, x in [(s, value(k, s.address, at), value(k, s.value, at)) for s in stores]:
        guard = "if (sound) " if _is_checked(own.address) else ""
        k.line(f"{guard}{k.slot(own.slot, own.value.dtype)}[{address}] = {x};")


def _is_checked(address: Scalar) -> bool:
    return any(x.op == "checked" for x in scalars.walk(address.args))


def _index(k: Source, x: Scalar, at: Counters) -> str:
    dim, names = x.detail
    bound = {name: value(k, arg, at) for name, arg in zip(names, x.args, strict=True)}
    return k.let("i64", k.dim(dim, {**at, **bound}), "a")


def _load(k: Source, x: Scalar, at: Counters) -> str:
    address, *conditions = (value(k, arg, at) for arg in x.args)
    if _is_checked(x.args[0]):
        conditions.append("sound")
    text = f"{k.slot(x.detail, x.dtype)}[{address}]"
    if x.dtype is DType.BOOL:
        text += " != 0"
    return k.let(C_TYPES[x.dtype], f"{' && '.join(conditions)} ? {text} : 0" if conditions else text)


def _checked(k: Source, x: Scalar, at: Counters) -> str:
    """A work-item cannot leave while others wait at a barrier. It goes on, but touches no address from data."""
    found, ok, limit = (value(k, arg, at) for arg in x.args)
    k.has_checks = True
    k.line(f"if (!{ok} && sound) {{ report(status, step_number, {x.detail}, {found}, {limit}); sound = false; }}")
    return k.let(C_TYPES[x.dtype], f"{ok} ? {found} : 1")


_STRUCTURAL = {"index": _index, "load": _load, "reload": _load, "checked": _checked}


def combine(combiner: str, dtype: DType, a: str, b: str) -> str:
    return RULES[combiner](scalars.make(combiner, dtype), a, b)


def _reduce(k: Source, x: Scalar, at: Counters, team: Team | None) -> str:
    (term,) = x.args
    combiner, loops = x.detail
    ctype = C_TYPES[x.dtype]
    own = {counter for counter, _ in loops}
    for inner in scalars.walk([term]):
        if inner.op == "reduce" and inner.free <= at.keys() - own:
            value(k, inner, at, team)
    first, stride = ("0", 1) if team is None else (f"lane / {team.across}", k.group_size // team.across)
    size = volume(loops)
    count = k.dim(size)
    start = value(k, scalars.identity(combiner, x.dtype), at)
    total = k.let(ctype, start, "total")

    def accumulate(into: str, begin: str, end: str) -> None:
        with k.loop(begin, end, stride) as position:
            inside = {**at, **k.decode(loops, position)}
            if (combiner, term.op, x.dtype) == ("add", "mul", DType.FLOAT):
                a, b = (value(k, factor, inside) for factor in term.args)
                k.line(f"{into} = MAD({a}, {b}, {into});")
            else:
                k.line(f"{into} = {combine(combiner, x.dtype, into, value(k, term, inside))};")

    is_short = isinstance(size, int) and size <= _RUN * stride
    if is_short or (combiner, x.dtype) != ("add", DType.FLOAT):
        accumulate(total, first, count)
    else:
        with k.loop(first, count, _RUN * stride) as run:
            part = k.let(ctype, start, "part")
            accumulate(part, run, k.let("i64", f"size_min({run} + {_RUN * stride}, {count})"))
            k.line(f"{total} += {part};")
    return total if team is None else share(k, combiner, x.dtype, total, team)


def share(k: Source, combiner: str, dtype: DType, part: str, team: Team) -> str:
    """Combine each work-item's `part`, in a fixed order, and give the whole team the result."""
    ctype = C_TYPES[dtype]
    size = k.group_size
    warp = k.target.warp
    total = k.let(ctype, part, "whole")
    has_warps = warp and size >= warp
    if has_warps:
        with k.block(f"for (i32 d = {warp // 2}; d >= {team.across}; d /= 2)"):
            k.line(f"{total} = {combine(combiner, dtype, total, k.let(ctype, f'SHUFFLE_XOR({total}, d)'))};")
        if size == warp:
            return total
    parts = k.shared(ctype, size, "parts")
    k.line(f"{parts}[lane] = {total};")
    k.barrier()
    # Without shuffles, the first few work-items gather the others' parts, so that a second round is short.
    width = size if has_warps else min(size, 8 * team.across)
    if width < size:
        with k.block(f"if (lane < {width})"):
            with k.loop(f"lane + {width}", size, width, "i32") as other:
                k.line(f"{total} = {combine(combiner, dtype, total, f'{parts}[{other}]')};")
            k.line(f"{parts}[lane] = {total};")
        k.barrier()
    first = f"lane % {team.across}"
    step = warp if has_warps else team.across
    k.line(f"{total} = {parts}[{first}];")
    with k.loop(f"{first} + {step}", width, step, "i32") as other:
        k.line(f"{total} = {combine(combiner, dtype, total, f'{parts}[{other}]')};")
    k.barrier()
    return total
