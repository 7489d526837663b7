"""A loaded model: its untyped graph, and what the file says about it."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.advice import advice
from ferrule.graph import Constant, Graph, MapType, Node, OptionalType, SequenceType, Type, Value

NO_VERSION = 2**63 - 1  # What onnxruntime reports for a model that gives none.

# Protobuf stops at 2 GB, so the weights of a model that comes near go into a file beside it.
MAX_EMBEDDED_BYTES = 1536 * 2**20


@dataclass(frozen=True)
class Declaration:
    """An input or output, in the file's words. `shape` is None where the rank is not given."""

    name: str
    type: Type
    shape: tuple[int | str | None, ...] | None
    denotations: tuple[str, ...] = ()  # What each axis stands for, such as "DATA_BATCH".


@dataclass(frozen=True)
class UnknownOperator:
    domain: str
    op_type: str
    version: int | None
    nodes: list[Node]

    def __str__(self) -> str:
        version = "not imported" if self.version is None else f"version {self.version}"
        return f"{self.op_type} (domain {self.domain or 'ai.onnx'}, {version})"

    @property
    def remedy(self) -> str:
        text = advice(self.domain, self.op_type)
        return f". To do without it, {text}." if text else ""


@dataclass(eq=False)
class Model:
    """In `graph`, every initializer is a constant. `extract` makes inputs of some."""

    graph: Graph
    inputs: list[Declaration]
    outputs: list[Declaration]
    overridable: list[Declaration]  # Initializers that a feed may replace.
    values: dict[str, Value]  # Every named value of the main graph.
    opsets: dict[str, int]
    unknown_operators: list[UnknownOperator]
    source: str = "the model"
    ir_version: int = 0
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    version: int = 0
    description: str = ""
    graph_description: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    has_external_data: bool = False
    close: Callable[[], None] = lambda: None  # Lets go of the files or bytes that the weights are read from.

    @property
    def initializers(self) -> dict[str, Constant]:
        return {name: value.constant for name, value in self.values.items() if value.constant is not None}

    def extract(
        self,
        outputs: Sequence[str] | None = None,
        parameters: Sequence[str] = (),
        types: Mapping[str, Type] | None = None,
        constants: Mapping[str, Constant] | None = None,
    ) -> Graph:
        """A new untyped graph that computes the named values.

        The initializers in `parameters` follow the model's inputs as further inputs. `types` replaces the types
        of inputs, and `constants` the data of initializers.
        """
        inputs = [*self.graph.inputs, *map(self.value, parameters)]
        changes = {self.value(name): Value.of(constant, name) for name, constant in (constants or {}).items()}
        changes |= {value: Value(value.name, (types or {}).get(value.name, value.type)) for value in inputs}
        return self.graph.copy(inputs, self.graph.outputs if outputs is None else map(self.value, outputs), changes)

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise InvalidArgument(
                f"the model has no value named {name!r}.{suggestion(name, self.values)} "
                f"Its outputs are {listing(output.name for output in self.outputs)}."
            )
        return self.values[name]

    def require_known_operators(self) -> None:
        if self.unknown_operators:
            lines = [
                f"  {found}: {listing(node.name for node in found.nodes)}{found.remedy}"
                for found in self.unknown_operators
            ]
            raise Unsupported(
                f"{self.source} uses operators that Ferrule does not know:\n" + "\n".join(lines) + "\n"
                "Install the plugin that defines them, add them with ferrule.register_operator, or export without them."
            )


def describe(found: Type) -> str:
    """A type as onnxruntime spells it: `seq(tensor(float))`."""
    if isinstance(found, SequenceType):
        return f"seq({describe(found.element)})"
    if isinstance(found, OptionalType):
        return f"optional({describe(found.element)})"
    if isinstance(found, MapType):
        return f"map({found.key},{describe(found.element)})"
    return f"tensor({found.dtype or 'undefined'})"


def listing(names: Iterable[object], most: int = 8) -> str:
    shown = [repr(name) for name in names]
    if len(shown) > most:
        return f"{', '.join(shown[:most])} and {len(shown) - most} more"
    return ", ".join(shown) or "none"


def suggestion(name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name)[:200], list(known)[:5000], 1)
    return f" Did you mean {close[0]!r}?" if close else ""
