"""What a session tells about its model."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.formats.model import Declaration, Model, describe
from ferrule.graph import UNKNOWN, TensorType, Type
from ferrule.module import record

record(Declaration)


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A size is a number, the file's name for it, or None."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def _of(declared: Declaration, inferred: Type = UNKNOWN) -> NodeArg:
        """Inference adds numbers, and the shape where the file has none."""
        shape = list(declared.shape or ())
        if isinstance(inferred, TensorType) and (declared.shape is None or len(shape) == len(inferred.shape)):
            # The symbols that Ferrule invents start with "." or "?", and clients evaluate the names that they get.
            named = shape or [str(dim) if str(dim).isidentifier() else None for dim in inferred.shape]
            shape = [dim if isinstance(dim, int) else size for size, dim in zip(named, inferred.shape, strict=True)]
        return NodeArg(declared.name, describe(inferred if declared.type == UNKNOWN else declared.type), shape)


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
