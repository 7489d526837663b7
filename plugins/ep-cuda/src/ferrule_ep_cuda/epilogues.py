"""Reads what follows a product as cuBLASLt's epilogue: `activation(sum + addend + bias)`, in the result's type."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ferrule.graph import DType
from ferrule.lowering import Product, Scalar, maths, scalars
from ferrule_simt import before_rounding, before_widening

ACTIVATIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "RELU": lambda x: scalars.apply("at_least", x, 0),
    "GELU": maths.tanh_gelu,  # Not the one with erf, which is another function.
}


class Epilogue(NamedTuple):
    activation: str | None
    terms: list[Scalar]  # Loads.


def rounded_sum(p: Product) -> Scalar:
    """In the factors' type."""
    return scalars.convert(scalars.accumulator(DType.FLOAT), p.dtype)


def read_epilogue(p: Product) -> Epilogue | None:
    value = p.store.value
    total = before_rounding(value) if value.dtype is not DType.FLOAT else value
    if total is None or value.dtype not in (DType.FLOAT, p.dtype):
        return None
    activation = next((name for name, f in ACTIVATIONS.items() if total.args and f(total.args[0]) is total), None)
    terms = _terms(total.args[0] if activation else total)
    exact = scalars.accumulator(DType.FLOAT)
    # cuBLASLt adds to the sum before it rounds. A sum that is rounded and then only widened is not what it gives.
    sums = [x for x in terms if x is exact or (len(terms) > 1 and before_widening(x) is rounded_sum(p))]
    others = [narrow if (narrow := before_widening(x)) is not None else x for x in terms if x not in sums]
    are_loads = all(x.op == "load" and len(x.args) == 1 and not x.args[0].args for x in others)
    return Epilogue(activation, others) if len(sums) == 1 and are_loads else None


def _terms(total: Scalar, most: int = 3) -> list[Scalar]:
    return [x for arg in total.args for x in _terms(arg, most - 1)] if total.op == "add" and most > 1 else [total]
