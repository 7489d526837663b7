"""Saves a model as the optimizer leaves it."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from ferrule import passes
from ferrule.formats.exporter import NotStandard, write_bytes, write_model
from ferrule.graph import Graph, NeedsExample, dims
from ferrule.graph.specialize import specialize
from ferrule.session.engine import Engine


def save_optimized(engine: Engine, original: str | bytes, path: str | os.PathLike[str]) -> None:
    """Nothing that suits only one provider is saved, and an initializer that a feed may override stays one."""
    model, compiler = engine.model, engine.compiler
    source = engine.extract(parameters=[found.name for found in model.overridable])
    try:
        stage = specialize(source, compiler.evaluator)
        passes.optimize(stage.graph, compiler.level, compiler.rewrites)
        passes.decompose(stage.graph, lambda node: node.op.startswith("ferrule."))
        assumed = stage.graph.constraints.assumptions()
        if any(symbol.lowest is None for found in assumed for symbol in dims.symbols(found.dim)):
            raise NeedsExample("what its nodes do depends on the content of an input")
        write_model(stage.graph, path, engine.declared, stage.rest)
    except (NeedsExample, NotStandard) as reason:
        _save_unoptimized(engine, source, original, path)
        warnings.warn(f"'{path}' is saved without optimization, since {reason}", stacklevel=3)
        return
    if assumed:
        conditions = " and ".join(map(str, assumed))
        warnings.warn(f"'{path}' is optimized for inputs with {conditions}, and refuses others", stacklevel=3)


def _save_unoptimized(engine: Engine, source: Graph, original: str | bytes, path: str | os.PathLike[str]) -> None:
    try:
        write_model(source, path, engine.declared)
    except NotStandard:
        if engine.model.has_external_data:
            raise
        write_bytes(original if isinstance(original, bytes) else Path(original).read_bytes(), path)
