"""What a session tells about its model."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.formats.model import Declaration, Model, describe
from ferrule.graph import UNKNOWN, Type
from ferrule.module import record
from ferrule.plan.declared import refined

record(Declaration)


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A size is a number, the file's name for it, or None."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def _of(declared: Declaration, inferred: Type = UNKNOWN) -> NodeArg:
        found = refined(declared, inferred)
        return NodeArg(found.name, describe(found.type), list(found.shape or ()))


@record
@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def _of(model: Model) -> ModelMetadata:
        texts = model.producer_name, model.graph.name, model.domain, model.description, model.graph_description
        return ModelMetadata(*texts, model.version, dict(model.metadata))


@record
@dataclass(frozen=True)
class Interface:
    """What a session needs of its model, once it has a plan."""

    inputs: list[Declaration]
    outputs: list[Declaration]
    overridable: list[Declaration]
    metadata: ModelMetadata

    @staticmethod
    def of(model: Model) -> Interface:
        return Interface(model.inputs, model.outputs, model.overridable, ModelMetadata._of(model))
