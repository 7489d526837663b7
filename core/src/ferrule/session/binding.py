"""`IOBinding`: inputs and outputs that are named once, and stay where they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats.model import listing
from ferrule.graph import Array
from ferrule.graph.types import type_of
from ferrule.providers.devices import Buffer, Device, assign, move
from ferrule.session.absent import with_advice
from ferrule.session.values import OrtValue, at_address, find_device, numpy_type


@with_advice
class IOBinding:
    def __init__(self, session: Any) -> None:
        self._input_names = [found.name for found in (*session.get_inputs(), *session.get_overridable_initializers())]
        self.inputs: dict[str, Any] = {}
        # The value to write into, or the device on which to leave a new one.
        self.outputs: dict[str, OrtValue | Device | None] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._bind(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind(name, ortvalue.data)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._bind(name, at_address(buffer_ptr, shape, numpy_type(element_type), find_device(device_type, device_id)))

    def _bind(self, name: str, data: Any) -> None:
        if name not in self._input_names:
            raise InvalidArgument(
                f"the model has no input named {name!r}. Its inputs are {listing(self._input_names)}."
            )
        self.inputs[name] = data

    def bind_output(
        self, name: str, device_type: str = "cpu", device_id: int = 0, element_type: Any = None,
        shape: Sequence[int] | None = None, buffer_ptr: int | None = None,
    ) -> None:  # fmt: skip
        device = find_device(device_type, device_id)
        if buffer_ptr is None:
            self.outputs[name] = device
        elif element_type is None or shape is None:
            raise InvalidArgument(f"output '{name}' is bound to an address, so it needs an element type and a shape")
        else:
            self.outputs[name] = OrtValue(at_address(buffer_ptr, shape, numpy_type(element_type), device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        if self._results is None:
            raise InvalidArgument("this binding has no outputs yet. Call run_with_iobinding first.")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(value.numpy()) if value.is_tensor() else value.data for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        self.outputs = {}
        self._results = None

    def synchronize_inputs(self) -> None:
        _synchronize(list(self.inputs.values()))

    def synchronize_outputs(self) -> None:
        _synchronize([value.data for value in self._results or ()])

    def _targets(self, positions: Sequence[int]) -> list[Any]:
        """The bound tensors, by their results' positions. `_deliver` copies into those that a run leaves."""
        targets: list[Any] = [None] * (max(positions) + 1)
        for position, bound in zip(positions, self.outputs.values(), strict=True):
            if isinstance(bound, OrtValue) and bound.is_tensor():
                targets[position] = bound.data
        return targets

    def _deliver(self, results: list[Any]) -> None:
        delivered = []
        for (name, bound), result in zip(self.outputs.items(), results, strict=True):
            if not isinstance(bound, OrtValue):
                delivered.append(OrtValue(move(result, bound)))
                continue
            if result is not bound.data:
                if not bound.is_tensor() or type_of(result) != type_of(bound.data):
                    raise InvalidArgument(
                        f"output '{name}' is {type_of(result)}, but is bound to {type_of(bound.data)}"
                    )
                if isinstance(bound.data, np.ndarray) and not bound.data.flags.writeable:
                    raise InvalidArgument(f"output '{name}' is bound to a read-only array")
                assign(bound.data, result)
            delivered.append(bound)
        self._results = delivered


def _synchronize(tensors: list[Any]) -> None:
    for device in {tensor.device for tensor in tensors if isinstance(tensor, Buffer)}:
        device.synchronize()
