"""Gives a kernel's sizes standard names, so that kernels which differ only in those are compiled once."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

from ferrule.graph import Dim, Expr, dims
from ferrule.graph.dims import Operation, Symbol
from ferrule.lowering.ir import scalars
from ferrule.lowering.ir.scalars import Scalar


def canonical(kernel: Hashable) -> tuple[Hashable, dict[Symbol, Dim]]:
    """The renamed kernel, and what each new name stands for. A kernel is made of dataclasses and tuples."""
    names: dict[Symbol, Dim] = {}

    def note(dim: Dim) -> None:
        for atom in dims.atoms(dim):
            if isinstance(atom, Operation):
                note(atom.left)
                note(atom.right)
            elif isinstance(atom, Symbol) and not atom.is_variable and atom not in names:
                names[atom] = dims.symbol(f"s{len(names)}", signed=atom.lowest is None)

    def rename_size(dim: Dim) -> Dim:
        note(dim)
        return dims.substitute(dim, names)

    def rename(item: Any) -> Any:
        if isinstance(item, Expr):
            return rename_size(item)
        if isinstance(item, Scalar):
            return scalars.resize([item], rename_size)[0]
        if type(item) is tuple:
            return tuple(map(rename, item))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            parts = {field.name: rename(getattr(item, field.name)) for field in dataclasses.fields(item)}
            return dataclasses.replace(item, **parts)
        return item

    renamed = rename(kernel)
    return renamed, {symbol: dims.of_atom(old) for old, new in names.items() for symbol in dims.symbols(new)}
