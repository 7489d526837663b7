"""What a step reads and writes, and how its expressions are rewritten."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ferrule.lowering import Attention, LogicalBuffer, Nest, Product, Scalar, Step, Store, scalars

LOADS = ("load", "reload")


def stores_of(kernel: Hashable) -> Sequence[Store]:
    return kernel.stores if isinstance(kernel, Nest) else (kernel.store,) if isinstance(kernel, Product) else ()


def expressions_of(kernel: Hashable) -> list[Scalar]:
    if isinstance(kernel, Attention):
        return [kernel.score] if kernel.causal_offset is None else [kernel.score, kernel.causal_offset]
    return [part for store in stores_of(kernel) for part in (store.address, store.value)]


def fixed_slots(step: Step) -> set[int]:
    """Those whose type the kernel takes for granted."""
    kernel = step.kernel
    if isinstance(kernel, Product):
        return {kernel.left_slot, kernel.right.slot}
    return set() if isinstance(kernel, Nest | Attention) else set(range(len(step.operands)))


def reads(step: Step) -> set[LogicalBuffer]:
    kernel = step.kernel
    slots = fixed_slots(step) | {x.detail for x in scalars.walk(expressions_of(kernel)) if x.op in LOADS}
    if isinstance(kernel, Attention):
        slots |= {matrix.slot for matrix in (kernel.query, kernel.key, kernel.value) if matrix is not None}
    return {step.operands[slot][0] for slot in slots}


def writes(step: Step) -> set[LogicalBuffer]:
    kernel = step.kernel
    if isinstance(kernel, Attention):
        return {step.operands[kernel.output.slot][0]}
    slots = {store.slot for store in stores_of(kernel)} or fixed_slots(step)
    return {step.operands[slot][0] for slot in slots}


def rewritten(roots: Sequence[Scalar], change: Callable[[Scalar], Scalar]) -> list[Scalar]:
    """`change` sees each expression once, after its arguments have changed."""
    new: dict[Scalar, Scalar] = {}
    for x in scalars.walk(roots):
        new[x] = change(scalars.make(x.op, x.dtype, tuple(new[arg] for arg in x.args), x.detail))
    return [new[root] for root in roots]


def rewritten_stores(stores: Sequence[Store], change: Callable[[Scalar], Scalar]) -> tuple[Store, ...]:
    parts = rewritten([part for store in stores for part in (store.address, store.value)], change)
    return tuple(Store(store.slot, *parts[2 * n : 2 * n + 2]) for n, store in enumerate(stores))


def with_stores(kernel: Nest | Product, stores: Sequence[Store]) -> Nest | Product:
    return replace(kernel, stores=tuple(stores)) if isinstance(kernel, Nest) else replace(kernel, store=stores[0])
