"""A base class for a provider that hands whole subgraphs to a vendor's compiler."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from ferrule.errors import EPFail
from ferrule.graph import DType, Graph, Node
from ferrule.providers.contract import Executable, Provider
from ferrule.providers.devices import Device


class ShapeRange(NamedTuple):
    """The shapes that an input may have, and the one to tune for."""

    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]


class EngineModel(Protocol):
    """A segment as a valid ONNX model. It is there until `build` returns."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    ranges: Mapping[str, ShapeRange]  # Of each input with a free size, if `sizes` is "range".

    @property
    def path(self) -> Path:
        """A temporary file. Past 16 MB, the weights are external data beside it."""

    def read(self) -> bytes:
        """The model with its weights in it, which ONNX allows up to 2 GB."""


class NodesRefused(EPFail):
    """`build` raises it with a reason for each node's name. The core then builds the segment's other nodes."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("; ".join(f"node '{name}': {reason}" for name, reason in reasons.items()))
        self.reasons = dict(reasons)


class EngineProvider(Provider):
    """Write `build` and `run`. The engine is offered the operators that its manifest lists, or all if it lists none."""

    opset = 21
    """Of the models that `build` gets: 13 or later."""
    sizes: Literal["free", "range", "fixed"] = "free"
    """Whether one build takes any sizes, those in `EngineModel.ranges`, or those of one run."""
    shape_ranges: Mapping[str, ShapeRange] = {}
    """What the user has said of the whole model's inputs. Without it, a range grows with the sizes that runs bring."""
    float_type = DType.FLOAT
    """With a 16-bit type, float32 products and the harmless nodes between them are converted to it."""
    copy_cost = 16.0
    """Passing one element in or out costs as much as this many operations. A claim that does less work is dropped."""
    is_thread_safe = False
    """Whether several threads may run one engine at once."""
    version = ""
    """All that a saved engine depends on besides the model and the options, such as the library and the device."""
    cache_dir = ""
    """Where saved engines go: a folder, "off", or nothing for Ferrule's cache."""
    companion: str | None = None
    """A provider that takes what this one refuses, and whose device holds the inputs and outputs."""

    _device: Device | None = None

    @abc.abstractmethod
    def build(self, model: EngineModel) -> Any:
        """An engine for `run`. If this raises, the next provider takes the nodes."""

    @abc.abstractmethod
    def run(self, engine: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Sequence[Any]:
        """The results, in the order of `outputs`: those very tensors, filled, or new ones that nothing else keeps.

        If this raises, the next provider does this run.
        """

    def save(self, engine: Any) -> bytes | None:
        """What `load` takes, or None if the engine cannot be saved."""
        return None

    def load(self, data: bytes) -> Any:
        """`data` is undamaged, and was saved under the same `version`. If this raises, the engine is built again."""
        raise NotImplementedError

    def supports(self, node: Node) -> str | None:
        """A reason to refuse a node that the manifest lists, or None."""
        return None

    def refusals(self, graph: Graph) -> Mapping[Node, str]:
        """Further nodes to leave out. `graph` is whole and typed, but not yet optimized, and must not be changed."""
        return {}

    @property
    def device(self) -> Device | None:
        """The companion's. Without one, tensors are NumPy arrays."""
        return self._device

    def compile(self, graph: Graph) -> Executable:
        """Never called: the core compiles an engine's segments through `build`."""
        raise NotImplementedError
