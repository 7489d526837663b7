"""Turns a module into the instructions that `driver.py` carries out.

Straight-line code would cost LLVM about a millisecond for each launch. Instructions cost it nothing, and a run a few
nanoseconds each. Every symbol, size expression and buffer has a register in the frame.
"""

from __future__ import annotations

import itertools
import struct
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ferrule import module as m
from ferrule.graph import Array, Dim, DType, Expr, TensorType, dims
from ferrule_ep_cpu.runtime.layout import HEADER_WORDS, RELATIONS, WORD, Frame, Op, register
from ferrule_ep_cpu.runtime.memory import ALIGNMENT

_LARGEST = 2**63 - 1
_CALLS = {"floordiv": Op.FLOORDIV, "min": Op.MIN, "max": Op.MAX}
_BITS = {DType.INT4: 4, DType.UINT4: 4, DType.INT2: 2, DType.UINT2: 2}


@dataclass(frozen=True)
class Place:
    """The registers that hold a tensor's address and its sizes."""

    address: int | None
    shape: slice


@dataclass(frozen=True)
class Errand:
    """A statement that the host carries out."""

    statement: m.Call | m.Copy
    places: list[Place | None]  # Of its operands. None for those that the host holds.
    symbols: list[dims.Symbol]  # That the shapes of its results depend on.
    dead: list[int]  # Buffers that the host may let go of first.


@dataclass
class InstructionTable:
    """A module's instructions, and what a host needs to know of its frame."""

    instructions: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    registers: list[int] = field(default_factory=lambda: [0] * HEADER_WORDS)  # As a new frame has them.
    symbols: dict[dims.Symbol, int] = field(default_factory=dict)
    buffers: dict[int, int] = field(default_factory=dict)
    slots: range = range(0)
    tensors: list[m.Operand] = field(default_factory=list)  # The inputs, the given outputs, and then the others.
    tensor_of: dict[int, int] = field(default_factory=dict)  # Where each output is among those.
    outputs: list[Place | None] = field(default_factory=list)
    work: int | None = None  # A register with the bytes and operations of a run, if the prologue can tell.
    # By position: what an instruction that returns to the host stands for.
    causes: dict[int, m.Statement | Errand | list[m.Alloc]] = field(default_factory=dict)


def emit(module: m.Module) -> InstructionTable:
    return _Emitter(module).table


class _Emitter:
    def __init__(self, module: m.Module) -> None:
        self.table = table = InstructionTable()
        self._module = module
        self._words: list[int] = []
        self._numbers: dict[int, int] = {}
        self._known: ChainMap[Dim | dims.Atom, int] = ChainMap()  # What has been evaluated on the way here.
        self._slots = m.assign_slots(module)
        self._dying = m.last_uses(module)
        self._dead: list[int] = []
        first = self._new(2 * self._slots.count)
        table.slots = range(first, first + 2 * self._slots.count, 2)
        table.buffers = {buffer: table.slots[slot] for buffer, slot in self._slots.number.items()}
        order = [*module.given, *(position for position in range(len(module.outputs)) if position not in module.given)]
        table.tensors = [*module.inputs, *(module.outputs[position] for position in order)]
        table.tensor_of = {position: len(module.inputs) + n for n, position in enumerate(order)}
        table.outputs = [None] * len(module.outputs)
        self._prologue()
        self._add(Op.RESET, first, self._slots.count)
        for position in module.given:
            self._add(Op.READ_DATA, self.table.tensor_of[position], self._buffer(module.outputs[position].buffer))
        self._block(module.body)
        self._epilogue()
        table.instructions = np.array(self._words, np.int64)

    def _prologue(self) -> None:
        module = self._module
        for operand in module.inputs:
            self._add(Op.READ_DATA, operand.buffer, self._buffer(operand.buffer))
        for symbol in module.parameters:
            self._symbol(symbol)
        self._block(module.prologue)
        for position in module.given:
            self.table.outputs[position] = Place(None, self._write_shape(position))
        self.table.work = self._work()
        self._add(Op.END_PROLOGUE)

    def _epilogue(self) -> None:
        for position, operand in enumerate(self._module.outputs):
            if operand.offset is not None:
                address = self._pointer(operand.buffer, operand.offset)
                self._add(Op.WRITE_DATA, self.table.tensor_of[position], address)
                self.table.outputs[position] = Place(address, self._write_shape(position))
        self._add(Op.FINISH)

    def _work(self) -> int | None:
        """In bytes touched, with a few operations counting as one."""
        statements = list(self._module.statements())
        launches = [x.work for x in statements if isinstance(x, m.Launch)]
        flops = dims.from_terms(term for work in launches for term in dims.terms_of(work.flops))
        touched = dims.from_terms(term for work in launches for term in dims.terms_of(work.bytes))
        if any(isinstance(x, m.While) for x in statements) or dims.symbols(flops + touched) - self.table.symbols.keys():
            return None
        return self._size(touched + flops // 8)

    def _add(self, *words: int, cause: m.Statement | Errand | list[m.Alloc] | None = None) -> int:
        position = len(self._words)
        if cause is not None:
            self.table.causes[position] = cause
        self._words += words
        return position

    def _new(self, count: int = 1) -> int:
        self.table.registers += [0] * count
        return len(self.table.registers) - count

    def _number(self, number: int) -> int:
        if number not in self._numbers:
            self._numbers[number] = self._new()
            self.table.registers[-1] = max(-_LARGEST - 1, min(number, _LARGEST))
        return self._numbers[number]

    def _symbol(self, symbol: dims.Symbol) -> int:
        if symbol not in self.table.symbols:
            self.table.symbols[symbol] = self._new()
        return self.table.symbols[symbol]

    def _buffer(self, buffer: int) -> int:
        if buffer not in self.table.buffers:
            self.table.buffers[buffer] = self._new()
        return self.table.buffers[buffer]

    def _size(self, dim: Dim) -> int:
        """The register that holds `dim`."""
        if not isinstance(dim, Expr):
            return self._number(dim)
        if (atom := dims.as_atom(dim)) is not None:
            return self._atom(atom)
        if dim not in self._known:
            self._known[dim] = self._sum(self._terms(dim))
        return self._known[dim]

    def _atom(self, atom: dims.Atom) -> int:
        if isinstance(atom, dims.Symbol):
            return self.table.symbols[atom]
        assert isinstance(atom, dims.Operation)
        if atom not in self._known:
            self._known[atom] = self._binary(_CALLS[atom.function], self._size(atom.left), self._size(atom.right))
        return self._known[atom]

    def _terms(self, dim: Dim) -> list[tuple[int, list[int]]]:
        return [(factor, [self._atom(atom) for atom in monomial]) for monomial, factor in dims.terms_of(dim)]

    def _sum(self, terms: Sequence[tuple[int, Sequence[int]]], *, wraps: bool = False) -> int:
        target = self._new()
        self._add(Op.SUM, target, wraps, len(terms))
        for factor, registers in terms:
            (rough,) = struct.unpack("q", struct.pack("d", max(-(2**200), min(factor, 2**200))))
            self._add(_wrapped(factor), rough, len(registers), *registers)
        return target

    def _binary(self, op: Op, a: int, b: int) -> int:
        target = self._new()
        self._add(op, target, a, b)
        return target

    def _largest(self, sizes: Iterable[Dim]) -> int:
        fixed = [size for size in sizes if isinstance(size, int)]
        first, *others = [self._size(size) for size in sizes if isinstance(size, Expr)] + [
            self._number(max(fixed, default=0))
        ]
        for other in others if fixed else others[:-1]:
            first = self._binary(Op.MAX, first, other)
        return first

    def _pointer(self, buffer: int, offset: Dim) -> int:
        if offset == 0:
            return self._buffer(buffer)
        return self._sum([(1, [self._buffer(buffer)]), *self._terms(offset)], wraps=True)

    def _shape(self, operand: m.Operand) -> slice:
        assert isinstance(operand.type, TensorType)
        first = self._new(len(operand.type.shape))
        for target, size in enumerate(operand.type.shape, first):
            self._add(Op.MOVE, target, self._size(size))
        return slice(first, first + len(operand.type.shape))

    def _write_shape(self, position: int) -> slice:
        shape = self._shape(self._module.outputs[position])
        self._add(Op.WRITE_SHAPE, self.table.tensor_of[position], shape.stop - shape.start, shape.start)
        return shape

    def _block(self, block: m.Block) -> None:
        for ends_run, group in itertools.groupby(block, m.ends_run):
            statements = list(group)
            if not ends_run:
                self._allocate(statements)
            for statement in statements:
                getattr(self, _METHODS[type(statement)])(statement)
                self._dead += self._dying.get(id(statement), ())

    def _region(self, block: m.Block) -> None:
        self._known = self._known.new_child()
        self._block(block)
        self._known = self._known.parents

    def _allocate(self, run: Sequence[m.Statement]) -> None:
        """All of a run's slots at once, so that the host is asked for memory once at most."""
        allocs = [x for x in run if isinstance(x, m.Alloc) and not x.grows]
        slots = self._slots.sizes[id(allocs[0])] if allocs else {}
        pairs = [(self.table.slots[slot], self._largest(list(sizes))) for slot, sizes in slots.items()]
        if scratch := list(dict.fromkeys(x.scratch for x in run if isinstance(x, m.Launch) and x.scratch != 0)):
            stride = self._largest([dims.ceildiv(size, ALIGNMENT) * ALIGNMENT for size in scratch])
            self._add(Op.MOVE, register(Frame.scratch_stride), stride)
            pairs.append((register(Frame.scratch), self._sum([(1, [stride, register(Frame.threads)])])))
        if pairs:
            self._add(Op.ALLOC, len(pairs), *itertools.chain(*pairs), cause=allocs)

    def _alloc(self, alloc: m.Alloc) -> None:
        if alloc.grows:
            self._add(Op.GROW, self._buffer(alloc.buffer), self._size(alloc.size), cause=[alloc])

    def _bind(self, bind: m.Bind) -> None:
        found = bind.input.type
        if not isinstance(found, TensorType):
            return
        first = self._new(len(found.shape))
        self._add(Op.READ_SHAPE, bind.input.buffer, found.dtype, len(found.shape), first, cause=bind)
        for actual, size in enumerate(found.shape, first):
            symbol = dims.as_symbol(size)
            if symbol is not None and symbol not in self.table.symbols:
                self.table.symbols[symbol] = actual
            elif symbol is not None or isinstance(size, int):
                difference = self._sum([(1, [actual]), (-1, [self._size(size)])])
                self._add(Op.CHECK, difference, RELATIONS.index("=="), cause=bind)

    def _let(self, let: m.Let) -> None:
        self._add(Op.MOVE, self._symbol(let.symbol), self._size(let.size))

    def _guard(self, guard: m.Require | m.Assume) -> None:
        self._add(Op.CHECK, self._size(guard.condition.dim), RELATIONS.index(guard.condition.relation), cause=guard)

    def _launch(self, launch: m.Launch) -> None:
        pairs = [(self._size(size), 0) for size in reversed(launch.sizes)]
        for buffer, offset in launch.buffers:
            is_fixed = isinstance(offset, int)
            pairs.append((self._buffer(buffer), _wrapped(offset)) if is_fixed else (self._pointer(buffer, offset), 0))
        counts = len(launch.sizes), len(launch.buffers)
        self._add(Op.LAUNCH, launch.kernel, *counts, *itertools.chain(*pairs), cause=launch)

    def _read_size(self, read: m.ReadSize) -> None:
        source = read.source
        assert isinstance(source.type, TensorType)
        dtype = source.type.dtype
        is_signed = dtype.is_integer and not dtype.is_unsigned
        for n, symbol in enumerate(read.symbols):
            address = self._pointer(source.buffer, n * dtype.itemsize + (0 if source.offset is None else source.offset))
            self._add(Op.LOAD, self._symbol(symbol), address, _BITS.get(dtype, 8 * dtype.itemsize), is_signed)

    def _copy(self, copy: m.Copy) -> None:
        if isinstance(copy.source, m.Operand):
            return self._errand(copy, [copy.source], [])
        assert isinstance(copy.target.type, TensorType)
        length = copy.target.type.dtype.itemsize
        first = self._new(-(-length * len(copy.source) // WORD))  # These few integers lie in the frame itself.
        for n, size in enumerate(copy.source):
            self._add(Op.STORE, first * WORD + n * length, length, self._sum(self._terms(size), wraps=True))
        self._add(Op.ADDRESS, self._buffer(copy.target.buffer), first)

    def _call(self, call: m.Call) -> None:
        shapes = (result.type.shape for result in call.results if isinstance(result.type, TensorType))
        symbols = {symbol for shape in shapes for size in shape for symbol in dims.symbols(size)}
        self._errand(call, call.operands, list(symbols.difference(call.defines)))
        for symbol in call.defines:
            self._symbol(symbol)

    def _errand(self, statement: m.Call | m.Copy, operands: Sequence[m.Operand], symbols: list[dims.Symbol]) -> None:
        places = [
            None if x.offset is None else Place(self._pointer(x.buffer, x.offset), self._shape(x)) for x in operands
        ]
        self._add(Op.HOST, cause=Errand(statement, places, symbols, self._dead))
        self._dead = []

    def _if(self, choice: m.If) -> None:
        skip_first = self._add(Op.JUMP_UNLESS, self._size(choice.condition), 0)
        self._region(choice.branches[0])
        skip_second = self._add(Op.JUMP, 0)
        self._words[skip_first + 2] = len(self._words)
        self._region(choice.branches[1])
        self._words[skip_second + 1] = len(self._words)

    def _while(self, loop: m.While) -> None:
        for symbol, first, _ in loop.sizes:
            self._add(Op.MOVE, self._symbol(symbol), self._size(first))
        self._known = self._known.new_child()
        head = len(self._words)
        leave = self._add(Op.JUMP_UNLESS, self._size(loop.condition), 0)
        self._block(loop.body)
        moves = [(self._symbol(symbol), self._size(following)) for symbol, _, following in loop.sizes]
        for argument, result in loop.buffers:
            for word in (0, 1):  # The address, and the capacity.
                a, b = self._buffer(argument) + word, self._buffer(result) + word
                moves += [(a, b), (b, a)]
        held = self._new(len(moves))
        for n, (_, source) in enumerate(moves):
            self._add(Op.MOVE, held + n, source)
        for n, (target, _) in enumerate(moves):
            self._add(Op.MOVE, target, held + n)
        self._add(Op.JUMP, head)
        self._words[leave + 2] = len(self._words)
        self._known = self._known.parents


_METHODS = {
    m.Bind: "_bind",
    m.Let: "_let",
    m.Require: "_guard",
    m.Assume: "_guard",
    m.Alloc: "_alloc",
    m.Launch: "_launch",
    m.ReadSize: "_read_size",
    m.Copy: "_copy",
    m.Call: "_call",
    m.If: "_if",
    m.While: "_while",
}


def _wrapped(number: Dim) -> int:
    assert isinstance(number, int)
    return (number + 2**63) % 2**64 - 2**63
