"""Emits scalar expressions, for one element or for a vector of neighbours."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ferrule.graph import DType, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Loops, Scalar, Store, maths, scalars, volume
from ferrule_ep_cpu.kernels.arithmetic import compute, element_of
from ferrule_ep_cpu.kernels.kernel import Counters, Kernel
from ferrule_ep_cpu.llvm.ir import BYTES, ZEROS_BYTES, Val, ValLike

_UNROLLED = 25  # A window of up to this many taps is written out.
_UNROLLED_SCALARS = 7  # For a single result. A longer reduction can fill a vector itself.
_LONGEST_FLOAT_SUM = 4096  # For each lane. A longer sum is kept in float64.


@dataclass(frozen=True)
class Point:
    """Where an expression is evaluated. With a `vector` counter, at `lanes` values of it, from the one given."""

    counters: Counters = field(default_factory=dict)
    vector: Symbol | None = None
    lanes: int = 1
    acc: Val | None = None
    live: Val | None = None  # Which lanes of a row's last vector lie inside the row.

    def along(self, counter: Symbol, position: Val, lanes: int, acc: Val | None = None) -> Point:
        return Point({**self.counters, counter: position}, counter if lanes > 1 else None, lanes, acc)


def may_mask(k: Kernel, roots: Iterable[Scalar], counter: Symbol) -> bool:
    """Whether a row's rest can be one vector. The lanes past its end then compute on zeros, which must do no harm."""
    for x in scalars.walk(roots):
        if counter not in x.free:
            continue
        if x.op in ("checked", "reload", "reduce") or (x.op in ("div", "rem") and not x.dtype.is_float):
            return False
        if x.op == "load" and (len(x.args) > 1 or scalars.step_of(x.args[0], counter) != 1):
            return False
    return k.target.has_lane_masks


def masked_vectors(k: Kernel, first: ValLike, stop: Val, lanes: int) -> Iterator[tuple[Val, Val | None]]:
    """As `Kernel.vectors`, but what is left is one vector. Yields positions, and `Point.live`."""
    middle = (stop - first) // lanes * lanes + first
    with k.loop(first, middle, lanes) as position:
        yield position, None
    with k.loop(middle, stop, lanes) as position:
        yield position, k.first_lanes(stop - position, lanes)


def strided_loads(roots: Iterable[Scalar], counter: Symbol) -> tuple[int, int]:
    """How many loads move by one element with `counter`, and how many jump."""
    loads = (x for x in scalars.walk(roots) if x.op in ("load", "reload"))
    steps = [scalars.step_of(x.args[0], counter) for x in loads]
    return sum(step == 1 for step in steps), sum(step not in (0, 1) for step in steps)


def _parts(address: Scalar, counter: Symbol) -> tuple[Scalar, Scalar]:
    """`address` as a sum: what stays the same with `counter`, and what changes."""
    dim, names = address.detail
    bound = dict(zip(names, address.args, strict=True))
    moving = {counter, *(name for name, arg in bound.items() if counter in arg.free)}
    own = dims.from_terms(term for term in dims.terms_of(dim) if any(atom.symbols & moving for atom in term[0]))
    return scalars.index(dim - own, bound), scalars.index(own, bound)


def has_work_by_column(roots: Iterable[Scalar], column: Symbol, row: Symbol) -> bool:
    """Whether a check of positions, or a mask's comparison, changes with `column` but not with `row`."""
    checks = (x for x in scalars.walk(roots) if x.op == "checked" or (x.op == "lt" and x.args[0].dtype is DType.UINT64))
    return any(column in x.free and row not in x.free for x in checks)


class Emitter:
    def __init__(self, k: Kernel, loops: Loops = ()) -> None:
        """`loops` are those whose extents may help it."""
        self.k = k
        self._extents = dict(loops)
        self._memo: dict[tuple[object, ...], Val] = {}
        self._uses_acc: dict[Scalar, bool] = {}

    def value(self, x: Scalar, at: Point) -> Val:
        """A vector only if `x` varies along it."""
        if x not in self._uses_acc:
            for part in scalars.walk([x]):
                self._uses_acc[part] = part.op == "acc" or any(self._uses_acc[arg] for arg in part.args)
        along = (at.vector, at.lanes) if at.vector in x.free else None
        key = (x, along, at.acc if self._uses_acc[x] else None, *[at.counters[counter].name for counter in x.free])
        if key not in self._memo:
            self._memo[key] = self._emit(x, at)
        return self._memo[key]

    def _emit(self, x: Scalar, at: Point) -> Val:
        if x.op == "const":
            return self.k.const(x.detail, element_of(x.dtype))
        if x.op == "acc":
            assert at.acc is not None
            return at.acc
        if x.op in _STRUCTURAL:
            return _STRUCTURAL[x.op](self, x, at)
        if x.op in maths.EXPANSIONS and x.dtype is DType.FLOAT:
            return self.value(maths.EXPANSIONS[x.op](*x.args), at)
        return compute(self.k, x, [self.value(arg, at) for arg in x.args])

    def _index(self, x: Scalar, at: Point) -> Val:
        dim, names = x.detail
        counters = {**at.counters, **{name: self.value(arg, at) for name, arg in zip(names, x.args, strict=True)}}
        if at.vector is not None and at.vector in x.free:
            counters[at.vector] = counters[at.vector] + self.k.numbers(range(at.lanes))
        return self.k.dim(dim, counters)

    def _addresses(self, slot: int, address: Scalar, element: str, at: Point) -> list[Val]:
        """One pointer if the lanes lie side by side or do not vary; otherwise one for each lane."""
        base = self.k.slot(slot)
        if at.vector is None or at.vector not in address.free:
            return [base.at(self.value(address, at), element)]
        step = scalars.step_of(address, at.vector)
        if step is None:
            shared, own = _parts(address, at.vector)
            corner = base.at(self.value(shared, at), element)
            offsets = self.value(own, at)
            return [corner.at(offsets.lane(lane), element) for lane in range(at.lanes)]
        first = base.at(self.value(address, replace(at, vector=None)), element)
        return [first.at(self.k.dim(step, at.counters) * n, element) for n in range(1 if step == 1 else at.lanes)]

    def _load(self, x: Scalar, at: Point) -> Val:
        k = self.k
        element = "i8" if x.dtype is DType.BOOL else element_of(x.dtype)
        read = k.read if x.op == "load" else k.load
        pointers = self._addresses(x.detail, x.args[0], element, at)
        lanes = at.lanes if at.vector in x.args[0].free else 1
        mask = self.value(x.args[1], at) if len(x.args) > 1 else None
        if at.live is not None and lanes > 1:
            result = k.load_where(pointers[0], at.live, k.const(0, element, lanes))
        elif mask is not None and mask.lanes > 1 and lanes > len(pointers) and BYTES[element] >= 4:
            zero = k.const(0, element, lanes)
            result = k.intrinsic(f"masked.load.{zero.suffix}.p0", pointers[0], mask, zero, element=element, lanes=lanes)
        elif mask is not None and mask.lanes == 1 and lanes > len(pointers) and self._fits_zeros(at, element):
            # The choice is then made once, outside the loop.
            assert at.vector is not None
            start = self._addresses(x.detail, x.args[0], element, at.along(at.vector, k.const(0), 1))[0]
            result = read(k.select(mask, start, k.zeros).at(at.counters[at.vector], element), element, lanes)
        elif len(pointers) == 1 and (mask is None or mask.lanes == 1):
            result = read(pointers[0] if mask is None else k.select(mask, pointers[0], k.zeros), element, lanes)
        else:
            if len(pointers) == 1:
                pointers = [pointers[0].at(n if lanes > 1 else 0, element) for n in range(at.lanes)]
            result = Val(k, "poison", element, at.lanes, k.top)
            for n, pointer in enumerate(pointers):
                item = read(pointer if mask is None else k.select(mask.lane(n), pointer, k.zeros), element)
                result = k.pure(f"insertelement {result}, {item}, i32 {n}", element, at.lanes, result, item)
        return result.differs(0) if x.dtype is DType.BOOL else result

    def _fits_zeros(self, at: Point, element: str) -> bool:
        extent = None if at.vector is None else self._extents.get(at.vector)
        return extent is not None and dims.is_nonnegative(ZEROS_BYTES - extent * BYTES[element])

    def store(self, store: Store, at: Point) -> None:
        x = self.value(store.value, at).splat(at.lanes)
        x = x.convert("zext", "i8") if x.element == "i1" else x
        pointers = self._addresses(store.slot, store.address, x.element, at)
        if at.live is not None:
            return self.k.store_where(pointers[0], at.live, x)
        if at.vector not in store.address.free:
            x = x.lane(x.lanes - 1)
        for lane, pointer in enumerate(pointers):
            self.k.store(pointer, x if len(pointers) == 1 else x.lane(lane))

    def prefetch(self, store: Store, at: Point, row: Symbol) -> None:
        """What `store` writes, and the whole rows that it reads."""
        loads = [(x.detail, x.args[0], x.dtype) for x in scalars.walk([store.value]) if x.op == "load"]
        for slot, address, dtype in [(store.slot, store.address, store.value.dtype), *loads]:
            if at.vector and not address.args and row in address.free and scalars.step_of(address, at.vector) == 1:
                self.k.prefetch(self._addresses(slot, address, f"i{8 * dtype.itemsize}", at)[0])

    def _checked(self, x: Scalar, at: Point) -> Val:
        k = self.k
        found, ok, limit = (self.value(arg, at) for arg in x.args)
        with k.within(max(found.scope, ok.scope, key=lambda scope: scope.depth)):
            with k.when(~ok.in_all_lanes()):
                culprit = found
                if found.lanes > 1:
                    lane = k.intrinsic(
                        f"experimental.cttz.elts.i64.{ok.suffix}", ~ok, k.const(0, "i1"), element="i64", lanes=1
                    )
                    culprit = k.effect(f"extractelement {found}, {lane}", found.element)
                k.fail(x.detail, culprit.convert("sext", "i64"), limit)
            # A new name in this scope, so that nothing that uses it can move ahead of the check.
            return k.effect(f"freeze {found}", found.element, found.lanes)

    def _reduce(self, x: Scalar, at: Point) -> Val:
        k = self.k
        (term,) = x.args
        combiner, loops = x.detail
        at = at if at.vector in x.free else replace(at, vector=None, lanes=1, live=None)
        count = volume(loops)
        if isinstance(count, int) and 0 < count <= (_UNROLLED if at.lanes > 1 else _UNROLLED_SCALARS):
            total = None
            for point in itertools.product(*(range(extent) for _, extent in loops)):
                fixed = {counter: k.const(n) for (counter, _), n in zip(loops, point, strict=True)}
                inner = replace(at, counters={**at.counters, **fixed})
                total = self.value(term, inner) if total is None else self._combine(combiner, total, term, inner)
            assert total is not None
            return total
        scope = max((at.counters[counter].scope for counter in x.free), key=lambda s: s.depth, default=k.top)
        with k.within(scope):
            return self._accumulate(combiner, term, loops, at)

    def _accumulate(self, combiner: str, term: Scalar, loops: Loops, at: Point) -> Val:
        k = self.k
        last, extent = loops[-1]
        count = volume(loops)
        lanes = 1
        if at.lanes == 1 and dims.estimate(extent) >= k.target.lanes:
            # Several vectors at once hide the latency of an addition.
            fits = (n for n in (4, 2, 1) if isinstance(extent, int) and extent % (n * k.target.lanes) == 0)
            lanes = k.target.lanes * next(fits, 2 if dims.estimate(extent) >= 4 * k.target.lanes else 1)
        is_long = not isinstance(count, int) or count > _LONGEST_FLOAT_SUM * lanes
        wide = term.cast(DType.DOUBLE) if is_long and combiner == "add" and term.dtype is DType.FLOAT else term
        start = self.value(scalars.identity(combiner, wide.dtype), at)
        totals = {n: k.variable(start.splat(n * at.lanes)) for n in {lanes, 1}}
        with contextlib.ExitStack() as stack:
            outer = {counter: stack.enter_context(k.loop(0, k.dim(size))) for counter, size in loops[:-1]}
            inner = replace(at, counters={**at.counters, **outer})
            if lanes > 1 and extent % lanes != 0 and may_mask(k, [term], last):
                for position, live in masked_vectors(k, 0, k.dim(extent), lanes):
                    before = totals[lanes].get()
                    point = replace(inner.along(last, position, lanes), live=live)
                    after = self._combine(combiner, before, wide, point)
                    totals[lanes].set(after if live is None else k.select(live, after, before))
            else:
                for position, n in k.vectors(0, k.dim(extent), lanes):
                    point = (
                        inner.along(last, position, n)
                        if lanes > 1
                        else replace(inner, counters={**inner.counters, last: position})
                    )
                    totals[n].set(self._combine(combiner, totals[n].get(), wide, point))
        operation = scalars.apply(combiner, wide, wide)
        total = totals[1].get()
        if lanes > 1:
            total = compute(k, operation, [total, totals[lanes].get().fold(lambda a, b: compute(k, operation, [a, b]))])
        return total.convert("fptrunc", element_of(term.dtype))

    def _combine(self, combiner: str, total: Val, term: Scalar, at: Point) -> Val:
        if combiner == "add" and term.op == "mul" and term.dtype is DType.FLOAT:
            return self.k.fma(*(self.value(factor, at) for factor in term.args), total)
        return compute(self.k, scalars.apply(combiner, term, term), [total, self.value(term, at)])


_STRUCTURAL = {
    "index": Emitter._index,
    "load": Emitter._load,
    "reload": Emitter._load,
    "checked": Emitter._checked,
    "reduce": Emitter._reduce,
}
