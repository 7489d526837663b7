"""A typed graph's constraints as statements, each placed where a run has first learnt its sizes."""

from __future__ import annotations

from collections import defaultdict

from ferrule.graph import Graph, TensorType, eq
from ferrule.module.statements import Assume, Bind, Block, Let, Operand, ReadSize, Require, Statement


def prologue(graph: Graph) -> Block:
    """For a whole graph, once no pass will add to its constraints."""
    constraints = graph.constraints
    inputs = [Operand(buffer, found) for buffer, found in enumerate(constraints.signature)]
    statements: list[Statement] = []
    for operand in inputs:
        statements.append(Bind(operand, constraints.pinned.get(operand.buffer)))
        if (symbols := constraints.contents.get(operand.buffer)) is not None:
            assert isinstance(operand.type, TensorType)
            if operand.type.size != len(symbols):
                statements.append(Assume(eq(operand.type.size, len(symbols))))
            statements.append(ReadSize(tuple(symbols), operand))
    return (*statements, *by_epoch(graph)[0])


def by_epoch(graph: Graph) -> defaultdict[int, list[Statement]]:
    """The definitions, and then the conditions, that are due at the start of each epoch of a graph or a region."""
    constraints = graph.constraints
    due: defaultdict[int, list[Statement]] = defaultdict(list)
    for symbol, size in constraints.definitions.items():
        due[constraints.epochs.get(symbol, 0)].append(Let(symbol, size))
    for condition, guard in constraints.conditions.items():
        statement = Assume(condition, condition in constraints.guesses) if guard is None else Require(condition, guard)
        due[max(constraints.epoch(condition.dim), constraints.entry)].append(statement)
    return due
