"""Ferrule behind the standard `onnx.backend` interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ferrule.errors import InvalidArgument
from ferrule.formats.upgrades import OPSETS
from ferrule.providers.discovery import find_provider
from ferrule.session.session import InferenceSession

__all__ = ["FerruleBackend", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class FerruleRep(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or the one array."""
        if not isinstance(inputs, Mapping):
            names = [found.name for found in self.session.get_inputs()]
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) > len(names):
                raise InvalidArgument(f"the model takes {len(names)} inputs, but got {len(given)}")
            inputs = dict(zip(names, given, strict=False))
        outputs = [found.name for found in self.session.get_outputs()]
        return namedtupledict("Outputs", outputs)(*self.session.run(None, inputs))


class FerruleBackend(Backend):
    """A device is a provider's name: "CPU", "CUDA:1". Other keywords go to `InferenceSession`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        plugin = find_provider(device.partition(":")[0])
        return plugin is not None and plugin.is_usable

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> FerruleRep:
        name, _, index = device.partition(":")
        kwargs.setdefault("providers", [(name, {"device_id": index} if index else {})])
        return FerruleRep(InferenceSession(model, **kwargs))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [[onnx.ValueInfoProto(name=name) for name in names if name] for names in (feed, node.output)]
        version = kwargs.pop("opset_version", OPSETS.get(node.domain, 1))
        graph = onnx.helper.make_graph([node], node.op_type, declared[0], declared[1])
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, feed, device, **kwargs)


is_compatible = FerruleBackend.is_compatible
prepare = FerruleBackend.prepare
run = run_model = FerruleBackend.run_model
run_node = FerruleBackend.run_node
supports_device = FerruleBackend.supports_device
