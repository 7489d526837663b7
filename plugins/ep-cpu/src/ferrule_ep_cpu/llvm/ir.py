"""A small language for writing LLVM IR as text.

LLVM's optimiser is too slow to run at load time, so this does the two things that kernels need from it. A pure
operation is placed in the outermost scope that has its operands, which hoists it out of loops, and it is never
emitted twice. So a pure operation must not trap. A Python `for` unrolls; `with f.loop(...)` emits a loop.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn, TypeAlias

FLOATS = ("float", "double")
BYTES = {"i1": 1, "i8": 1, "i16": 2, "half": 2, "i32": 4, "float": 4, "i64": 8, "double": 8, "ptr": 8, "i128": 16}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}


def type_name(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@dataclass(eq=False)
class IrScope:
    depth: int
    lines: list[str] = field(default_factory=list)
    known: dict[str, Val] = field(default_factory=dict)


def _arithmetic(whole: str, real: str = "", *, swap: bool = False) -> Callable[[Val, ValLike], Val]:
    def apply(a: Val, b: ValLike) -> Val:
        return a.f.binary(real if a.is_float else whole, *((b, a) if swap else (a, b)))

    return apply


def _comparison(whole: str, real: str) -> Callable[[Val, ValLike], Val]:
    return lambda a, b: a.f.binary(f"fcmp {real}" if a.is_float else f"icmp {whole}", a, b, "i1")


@dataclass(eq=False, slots=True)
class Val:
    """A scalar or a vector. Integers compare as signed. `//` and `%` are for counts, and a divisor of 0 counts as 1."""

    f: IrFunction
    name: str
    element: str
    lanes: int
    scope: IrScope
    number: float | None = None  # If it is a constant.

    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swap=True)
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", swap=True)
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __lt__ = _comparison("slt", "olt")
    __le__ = _comparison("sle", "ole")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")
    differs = _comparison("ne", "une")

    def __floordiv__(self, divisor: ValLike) -> Val:
        return self.f.binary("udiv", self, self.f.max(divisor, 1))

    def __mod__(self, divisor: ValLike) -> Val:
        return self - self // divisor * divisor

    def __invert__(self) -> Val:
        return self ^ -1

    def __bool__(self) -> NoReturn:
        raise TypeError("a Val has no value until the kernel runs; use select() or when()")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _SUFFIXES.get(self.element, self.element)

    def convert(self, op: str, element: str, lanes: int | None = None) -> Val:
        lanes = self.lanes if lanes is None else lanes
        if (element, lanes) == (self.element, self.lanes):
            return self
        return self.f.pure(f"{op} {self} to {type_name(element, lanes)}", element, lanes, self)

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        if self.number is not None:
            return self.f.const(self.number, self.element, lanes)
        kind = type_name(self.element, lanes)
        first = self.f.pure(f"insertelement {kind} poison, {self}, i32 0", self.element, lanes, self)
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Val | None = None) -> Val:
        if len(picks) == 1:
            return self.lane(picks[0])
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        second = self if other is None else other
        return self.f.pure(f"shufflevector {self}, {second}, {mask}", self.element, len(picks), self, second)

    def lane(self, position: int) -> Val:
        return self if self.lanes == 1 else self.f.pure(f"extractelement {self}, i32 {position}", self.element, 1, self)

    def in_all_lanes(self) -> Val:
        """Of a condition."""
        bits = self.convert("bitcast", f"i{self.lanes}", 1)
        return bits.equals(Val(self.f, "-1", bits.element, 1, self.f.top))

    def as_bits(self) -> Val:
        """A condition of at most 64 lanes as an i64, whose lowest bit is the first lane."""
        return self.convert("bitcast", f"i{self.lanes}", 1).convert("zext", "i64")

    def fold(self, combine: Callable[[Val, Val], Val], lanes: int = 1) -> Val:
        """Combine halves until `lanes` are left."""
        x = self
        while x.lanes > lanes:
            half = x.lanes // 2
            x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
        return x

    def at(self, offset: ValLike, element: str = "i8") -> Val:
        """This pointer, `offset` elements on. A table gives each pointer 64 bits, whatever the target's width."""
        element = "i64" if element == "ptr" else element
        position = self.f.lift(offset)
        if position.number == 0:
            return self
        return self.f.pure(f"getelementptr {element}, {self}, {position}", "ptr", position.lanes, self, position)

    def further(self, offset: ValLike) -> Val:
        """`at`, for a pointer into memory and bytes that are not negative. WebAssembly folds only these into a load."""
        position = self.f.lift(offset)
        if not position.number:
            return self.at(position)
        return self.f.pure(f"getelementptr nuw i8, {self}, {position}", "ptr", 1, self)


ValLike: TypeAlias = Val | int | float


@dataclass
class Variable:
    """A stack slot, which LLVM turns into a register."""

    address: Val
    element: str
    lanes: int

    def get(self) -> Val:
        return self.address.f.load(self.address, self.element, self.lanes)

    def set(self, x: ValLike) -> None:
        f = self.address.f
        f.store(self.address, f.lift(x, self.element).splat(self.lanes))


class IrFunction:
    """Returns an i64, which is 0 unless `leave` says otherwise."""

    def __init__(self, name: str, parameters: Sequence[str], *, has_fma: bool = True) -> None:
        self.name = name
        self.has_fma = has_fma
        self.top = self.scope = IrScope(0)
        self.parameters = [Val(self, f"%p{n}", element, 1, self.top) for n, element in enumerate(parameters)]
        self.declarations: dict[str, None] = {}
        self._stack: list[str] = []
        self._count = 0

    def text(self) -> str:
        body = "\n".join([*self._stack, *self.top.lines, "ret i64 0"])
        return f"define i64 @{self.name}({', '.join(map(str, self.parameters))}) #0 {{\nentry:\n{body}\n}}"

    def _label(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def const(self, number: float, element: str = "i64", lanes: int = 1) -> Val:
        if element in FLOATS:
            rounded = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
            text = "0x" + struct.pack(">d", rounded).hex()
        elif element == "i1":
            number = int(number) & 1
            text = "true" if number else "false"
        else:
            half = 1 << (8 * BYTES[element] - 1)
            number = (int(number) + half) % (2 * half) - half
            text = str(number)
        return Val(self, text if lanes == 1 else f"splat ({element} {text})", element, lanes, self.top, number)

    def numbers(self, numbers: Sequence[float], element: str = "i64") -> Val:
        text = ", ".join(str(self.const(number, element)) for number in numbers)
        return Val(self, f"<{text}>", element, len(numbers), self.top)

    def first_lanes(self, count: Val, lanes: int) -> Val:
        """A mask. `count` must fit 32 bits."""
        return self.numbers(range(lanes), "i32") < count.convert("trunc", "i32")

    def lift(self, x: ValLike, element: str = "i64") -> Val:
        return x if isinstance(x, Val) else self.const(x, element)

    def alike(self, *operands: ValLike) -> list[Val]:
        """The operands, as values with one number of lanes."""
        element = "i64"
        lanes = 1
        for x in reversed(operands):
            if isinstance(x, Val):
                element = x.element
                lanes = max(lanes, x.lanes)
        return [x.splat(lanes) if isinstance(x, Val) else self.const(x, element, lanes) for x in operands]

    def pure(self, text: str, element: str, lanes: int, *operands: Val) -> Val:
        scope = self.top
        for x in operands:
            scope = x.scope if x.scope.depth > scope.depth else scope
        if text not in scope.known:
            scope.known[text] = Val(self, f"%{self._label()}", element, lanes, scope)
            scope.lines.append(f"{scope.known[text].name} = {text}")
        return scope.known[text]

    def effect(self, text: str, element: str = "i64", lanes: int = 1) -> Val:
        """An instruction that stays where it is written."""
        result = Val(self, f"%{self._label()}", element, lanes, self.scope)
        self.scope.lines.append(text if element == "void" else f"{result.name} = {text}")
        return result

    def binary(self, op: str, left: ValLike, right: ValLike, element: str | None = None) -> Val:
        a, b = self.alike(left, right)
        if a.element == "i64" and op in _FOLDS:
            if a.number is not None and b.number is not None:
                return self.const(_FOLDS[op](int(a.number), int(b.number)), a.element, a.lanes)
            neutral = int(op in ("mul", "udiv"))
            if b.number == neutral or (op == "mul" and a.number == 0):
                return a
            if (a.number == neutral and op in ("add", "mul")) or (op == "mul" and b.number == 0):
                return b
        return self.pure(f"{op} {a}, {b.name}", element or a.element, a.lanes, a, b)

    def select(self, condition: Val, chosen: ValLike, other: ValLike) -> Val:
        a, b = self.alike(chosen, other)
        lanes = max(condition.lanes, a.lanes)
        a = a.splat(lanes)
        b = b.splat(lanes)
        return self.pure(f"select {condition}, {a}, {b}", a.element, lanes, condition, a, b)

    def min(self, left: ValLike, right: ValLike) -> Val:
        """If either is NaN, the result is `right`."""
        a, b = self.alike(left, right)
        return self.select(a < b, a, b) if a.number is None or b.number is None else a if a.number < b.number else b

    def max(self, left: ValLike, right: ValLike) -> Val:
        a, b = self.alike(left, right)
        return self.select(a > b, a, b) if a.number is None or b.number is None else a if a.number > b.number else b

    def ceildiv(self, a: ValLike, b: ValLike) -> Val:
        return (self.lift(a) + b - 1) // b

    def _call_text(self, name: str, result: str, operands: Sequence[Val]) -> str:
        self.declarations[f"declare {result} @{name}({', '.join(x.type for x in operands)})"] = None
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def intrinsic(self, name: str, *operands: Val, element: str | None = None, lanes: int | None = None) -> Val:
        """A pure call. The result is like the first operand, unless that is said otherwise."""
        element = element or operands[0].element
        lanes = lanes or operands[0].lanes
        return self.pure(
            self._call_text(f"llvm.{name}", type_name(element, lanes), operands), element, lanes, *operands
        )

    def call(self, name: str, *operands: ValLike, result: str = "i64") -> Val:
        return self.effect(self._call_text(name, result, [self.lift(x) for x in operands]), result)

    def call_pointer(self, function: Val, *operands: ValLike) -> Val:
        return self.effect(f"call i64 {function.name}({', '.join(str(self.lift(x)) for x in operands)})")

    def fma(self, *operands: ValLike) -> Val:
        a, b, c = self.alike(*operands)
        return self.intrinsic(f"{'fma' if self.has_fma else 'fmuladd'}.{a.suffix}", a, b, c)

    def load(self, address: Val, element: str, lanes: int = 1) -> Val:
        return self.effect(f"load {type_name(element, lanes)}, {address}, align 1", element, lanes)

    def read(self, address: Val, element: str, lanes: int = 1) -> Val:
        """A pure load, from memory that this function does not change."""
        return self.pure(f"load {type_name(element, lanes)}, {address}, align 1", element, lanes, address)

    def load_where(self, address: Val, mask: Val, others: Val) -> Val:
        """A lane outside the mask reads no memory."""
        call = self._call_text(f"llvm.masked.load.{others.suffix}.p0", others.type, (address, mask, others))
        return self.effect(call, others.element, others.lanes)

    def store(self, address: Val, x: ValLike) -> None:
        self.effect(f"store {self.lift(x)}, {address}, align 1", "void")

    def store_where(self, address: Val, mask: Val, x: Val) -> None:
        self.call(f"llvm.masked.store.{x.suffix}.p0", x, address, mask, result="void")

    def prefetch(self, address: Val) -> None:
        """Into the second-level cache. Any address is allowed."""
        self.call("llvm.prefetch.p0", address, *(self.const(n, "i32") for n in (0, 2, 1)), result="void")

    def stack(self, size: int) -> Val:
        """Bytes for the length of the call."""
        address = Val(self, f"%{self._label()}", "ptr", 1, self.top)
        self._stack.append(f"{address.name} = alloca [{size} x i8]")
        return address

    def variable(self, initial: ValLike) -> Variable:
        x = self.lift(initial)
        address = Val(self, f"%{self._label()}", "ptr", 1, self.top)
        self._stack.append(f"{address.name} = alloca {x.type}")
        self.store(address, x)
        return Variable(address, x.element, x.lanes)

    def leave(self, result: ValLike = 0) -> None:
        self.scope.lines += [f"ret {self.lift(result)}", f"{self._label()}:"]

    @contextmanager
    def within(self, scope: IrScope) -> Iterator[None]:
        """Write into an enclosing scope, ahead of the loops that are open in it."""
        previous = self.scope
        self.scope = scope
        yield
        self.scope = previous

    @contextmanager
    def _nested(self, scope: IrScope, head: Sequence[str], tail: Sequence[str]) -> Iterator[None]:
        with self.within(scope):
            yield
        self.scope.lines += [*head, "\n".join(scope.lines), *tail]

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        n = self._label()
        head = [f"br {condition}, label %{n}.then, label %{n}.end", f"{n}.then:"]
        with self._nested(IrScope(self.scope.depth + 1), head, [f"br label %{n}.end", f"{n}.end:"]):
            yield

    def switch(self, selector: Val, cases: Mapping[int, Callable[[], None]]) -> None:
        """Each function writes the code for its number. Any other number does nothing."""
        n = self._label()
        targets = " ".join(f"i64 {number:d}, label %{n}.{number:d}" for number in cases)
        blocks = [f"switch {selector}, label %{n}.end [{targets}]"]
        for number, write in cases.items():
            with self.within(scope := IrScope(self.scope.depth + 1)):
                write()
            blocks += [f"{n}.{number:d}:", *scope.lines, f"br label %{n}.end"]
        self.scope.lines += [*blocks, f"{n}.end:"]

    @contextmanager
    def loop(self, first: ValLike, stop: ValLike, step: ValLike = 1) -> Iterator[Val]:
        """`range(first, stop, step)`, for a positive step."""
        n = self._label()
        scope = IrScope(self.scope.depth + 1)
        a, b, c = (self.lift(x).name for x in (first, stop, step))
        if a == "0" and b.isdecimal() and c.isdecimal() and 0 < int(b) <= int(c):
            yield self.const(0)
            return
        head = [
            f"%{n}.any = icmp slt i64 {a}, {b}\nbr i1 %{n}.any, label %{n}.enter, label %{n}.end",
            f"{n}.enter:\nbr label %{n}.body\n{n}.body:",
            f"%{n}.count = phi i64 [{a}, %{n}.enter], [%{n}.next, %{n}.latch]",
            # This costs nothing, but hides the counter from strength reduction, which would double the compile time.
            f"%{n} = xor i64 %{n}.count, 0",
        ]
        tail = [
            f"br label %{n}.latch\n{n}.latch:\n%{n}.next = add nsw i64 %{n}.count, {c}",
            f"%{n}.more = icmp slt i64 %{n}.next, {b}\nbr i1 %{n}.more, label %{n}.body, label %{n}.end\n{n}.end:",
        ]
        with self._nested(scope, head, tail):
            yield Val(self, f"%{n}", "i64", 1, scope)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Val], None]]:
        """Yields `stop_if(condition)`."""
        n = self._label()

        def stop_if(condition: Val) -> None:
            label = self._label()
            self.scope.lines += [f"br {condition}, label %{n}.end, label %{label}", f"{label}:"]

        head = [f"br label %{n}.body", f"{n}.body:"]
        tail = [f"br label %{n}.body", f"{n}.end:"]
        with self._nested(IrScope(self.scope.depth + 1), head, tail):
            yield stop_if

    @contextmanager
    def true_lanes(self, condition: Val) -> Iterator[Val]:
        """Loop over the numbers of the lanes in which `condition` holds."""
        left = self.variable(condition.as_bits())
        with self.forever() as stop_if:
            bits = left.get()
            stop_if(bits.equals(0))
            left.set(bits & (bits - 1))
            yield self.intrinsic("cttz.i64", bits, self.const(0, "i1"))


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "udiv": int.__floordiv__,
}

ZEROS_BYTES = 1 << 14


def module_text(functions: Sequence[IrFunction]) -> str:
    declarations = dict.fromkeys(line for function in functions for line in function.declarations)
    defined = tuple(f" @{function.name}(" for function in functions)
    lines = [line for line in declarations if "@llvm." in line or not any(name in line for name in defined)]
    bodies = [function.text() for function in functions]
    if any("@zeros" in body for body in bodies):
        lines.append(f"@zeros = private global [{ZEROS_BYTES} x i8] zeroinitializer, align 64")
    lines.append('attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }')
    return "\n".join([*lines, *bodies])
