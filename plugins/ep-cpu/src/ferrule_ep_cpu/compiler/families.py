"""Kernels that differ only in their sizes share one, which takes those sizes as arguments.

A size on which a whole family agrees stays a constant, and so does the common factor of one that varies. So the shared
kernel still knows, say, that a row is whole vectors.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from ferrule.graph import Dim, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Loops, Nest, Store, scalars
from ferrule_ep_cpu.kernels.loops import nest_traits
from ferrule_ep_cpu.kernels.matmul import product_traits
from ferrule_ep_cpu.kernels.product_task import PanelProduct
from ferrule_ep_cpu.kernels.winograd import BlockedWinograd
from ferrule_ep_cpu.target import Target

# Smaller numbers are windows, steps and short loops, which shape a kernel's code.
_LEAST_IN_NEST = 16
_LEAST_IN_PRODUCT = 4

_Sized: TypeAlias = Nest | PanelProduct | BlockedWinograd
_Change = Callable[[Dim], Dim]


@dataclass(frozen=True)
class Member:
    """The kernel to compile, and the arguments that make it the one that was asked for."""

    kernel: Hashable
    arguments: dict[Symbol, int]


def share(kernels: Iterable[Hashable], target: Target) -> dict[Hashable, Member]:
    """`kernels` are distinct, and have standard names for their free sizes."""
    members = {}
    families: dict[Hashable, dict[_Sized, list[Dim]]] = defaultdict(dict)
    for kernel in kernels:
        members[kernel] = Member(kernel, {})
        if isinstance(kernel, _Sized):
            outline, sizes = _outline(kernel, target)
            families[outline][kernel] = sizes
    for family in families.values():
        if len(family) > 1:
            members |= _generalized(family)
    return members


def _outline(kernel: _Sized, target: Target) -> tuple[Hashable, list[Dim]]:
    """What a family has in common, and this kernel's sizes."""
    sizes: list[Dim] = []

    def take(size: Dim) -> Dim:
        sizes.append(size)
        return len(sizes)

    if isinstance(kernel, Nest):
        least = _LEAST_IN_NEST
        traits = nest_traits(kernel, target)
    elif isinstance(kernel, PanelProduct):
        least = _LEAST_IN_PRODUCT
        traits = product_traits(kernel)
    else:
        least = _LEAST_IN_NEST
        traits = None
    structure = _resized(kernel, take)
    terms = tuple(tuple((atoms, max(-least, min(n, least))) for atoms, n in dims.terms_of(size)) for size in sizes)
    return (structure, terms, traits), sizes


def _generalized(family: dict[_Sized, list[Dim]]) -> dict[Hashable, Member]:
    symbols: dict[tuple[int, ...], Dim] = {}  # By their value for each member.

    def general(factors: tuple[int, ...], *, is_extent: bool) -> Dim:
        if len(set(factors)) == 1:
            return factors[0]
        common = math.gcd(*factors) * (1 if factors[0] > 0 else -1)
        values = tuple(factor // common for factor in factors)
        symbol = symbols.setdefault(values, dims.symbol(f"n{len(symbols)}"))
        # The bound changes no value, but tells a generator what fits in a fixed buffer.
        return common * (dims.minimum(symbol, 1 << (max(values) - 1).bit_length()) if is_extent else symbol)

    sizes: list[Dim] = []
    for alike in zip(*family.values(), strict=True):
        size: Dim = 0
        for terms in zip(*map(dims.terms_of, alike), strict=True):
            factor = general(tuple(n for _, n in terms), is_extent=isinstance(alike[0], int))
            size = size + dims.from_terms([(terms[0][0], 1)]) * factor
        sizes.append(size)
    in_order = iter(sizes)
    shared = _resized(next(iter(family)), lambda _: next(in_order))
    names = {values: name for values, symbol in symbols.items() for name in dims.symbols(symbol)}
    return {
        kernel: Member(shared, {name: values[n] for values, name in names.items()}) for n, kernel in enumerate(family)
    }


def _resized(kernel: _Sized, change: _Change) -> _Sized:
    """Calls `change` for each size, in an order that only the kernel's structure decides."""

    def loops(old: Loops) -> Loops:
        return tuple((counter, change(extent)) for counter, extent in old)

    def stores(old: tuple[Store, ...]) -> tuple[Store, ...]:
        parts = scalars.resize([part for store in old for part in (store.address, store.value)], change)
        return tuple(Store(store.slot, *parts[2 * n : 2 * n + 2]) for n, store in enumerate(old))

    if isinstance(kernel, Nest):
        return replace(kernel, stores=stores(kernel.stores), loops=loops(kernel.loops), ordered=loops(kernel.ordered))
    if isinstance(kernel, BlockedWinograd):
        planes = tuple(scalars.resize(kernel.planes, change))
        tiles, inputs, outputs = map(loops, (kernel.tiles, kernel.inputs, kernel.outputs))
        return replace(kernel, tiles=tiles, inputs=inputs, outputs=outputs, planes=planes, stores=stores(kernel.stores))
    p = kernel.product
    roots = [p.store.address, p.store.value, p.left_address, *([] if p.left_mask is None else [p.left_mask])]
    address, value, left_address, *masks = scalars.resize(roots, change)
    # Panels have a layout of their own.
    right = replace(p.right, offset=0, strides=(0, 0)) if kernel.is_packed else p.right
    product = replace(
        p,
        batch=loops(p.batch),
        rows=loops(p.rows),
        columns=loops(p.columns),
        taps=loops(p.taps),
        depth=change(p.depth),
        left_rows=loops(p.left_rows),
        left_address=left_address,
        left_mask=masks[0] if masks else None,
        left_step=change(p.left_step),
        right=replace(right, offset=change(right.offset), strides=tuple(map(change, right.strides))),
        store=Store(p.store.slot, address, value),
    )
    return replace(kernel, product=product)
