"""A translated graph as a function that PyTorch's autograd can call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ferrule.graph import DType, Graph
from ferrule.providers import move
from ferrule.runtime import Function, Runtime
from ferrule_ep_training.gradients import Split

_OMP_PAUSE_SOFT = 1


@functools.cache
def runtime_for(device: torch.device, threads: int) -> Runtime:
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device).cuda_stream
        return Runtime([("cuda", {"device_id": device.index or 0, "user_compute_stream": stream})], threads)
    if device.type != "cpu":
        raise NotImplementedError(f"Ferrule has no provider for PyTorch's device '{device}'")
    return Runtime([("cpu", {"spin_after_run": False})], threads)


@functools.cache
def _openmp_pause() -> Callable[[int], object]:
    """PyTorch's idle threads spin for milliseconds, on the cores that ours are about to need."""
    with contextlib.suppress(AttributeError, OSError):
        return ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    return lambda _: None


class Piece:
    """Takes the tensors and then the sizes that a `Translator` lists. `regions` has the checkpointed nodes by name."""

    def __init__(
        self, graph: Graph, device: torch.device, needs_grad: Sequence[bool], keys: int, regions: Mapping[str, str]
    ) -> None:
        self.__name__ = "ferrule"
        self.device = device
        self.runtime = runtime_for(device, torch.get_num_threads())
        self.tensor_count = len(needs_grad)
        self.output_count = len(graph.outputs)
        self._keys = keys
        self.wrt = [n for n, needs in enumerate(needs_grad) if needs]
        active = {graph.inputs[n] for n in self.wrt}
        for node in graph.nodes:
            if node.op != "ferrule.Detach" and not active.isdisjoint(node.operands):
                active.update(value for value in node.outputs if value.dtype.is_float)
        self.differentiable = [n for n, value in enumerate(graph.outputs) if value in active]
        if self.differentiable:
            # Outputs that are one value share one cotangent, at the first's position.
            self.first_alike = {n: graph.outputs.index(graph.outputs[n]) for n in self.differentiable}
            homes = {node: regions[name] for node in graph.nodes for name in node.origins if name in regions}
            self.split = Split(graph, self.wrt, sorted(set(self.first_alike.values())), homes)
            self._backwards: dict[tuple[int, ...], tuple[Function, list[int | None]]] = {}
            graph = self.split.forward
        self.forward = self.runtime.compile(graph)

    def backward(self, results: tuple[int, ...]) -> tuple[Function, list[int | None]]:
        """From only those outputs that the loss depends on. The others, such as logits, may be large."""
        if results not in self._backwards:
            graph, positions = self.split.backward(results)
            self._backwards[results] = self.runtime.compile(graph), positions
        return self._backwards[results]

    def share(self, tensor: torch.Tensor) -> Any:
        tensor = tensor.detach().contiguous()
        device = self.runtime.device
        if tensor.device.type != "cpu" and device is not None:
            return device.from_dlpack(tensor)
        if tensor.dtype == torch.bfloat16:  # NumPy has none of its own.
            return tensor.view(torch.int16).numpy().view(DType.BFLOAT16.numpy)
        return tensor.numpy()

    def wrap(self, result: Any) -> torch.Tensor:
        device = self.runtime.device
        if device is not None:
            return torch.from_dlpack(move(result, device))
        if result.dtype.name == "bfloat16":
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16).data
        return torch.from_numpy(result)

    def start(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The forward graph's inputs and results."""
        inputs = [self.share(x) if isinstance(x, torch.Tensor) else np.empty((x, 0), np.float32) for x in arguments]
        # From PyTorch's generator, so that its seed decides the dropout.
        inputs += [np.array(key, np.int32) for key in torch.randint(-(2**31), 2**31, (self._keys,)).tolist()]
        _openmp_pause()(_OMP_PAUSE_SOFT)
        return inputs, self.forward(inputs)

    def __call__(self, *arguments: Any) -> Sequence[torch.Tensor]:
        if self.differentiable and torch.is_grad_enabled():
            return _Differentiable.apply(self, *arguments)
        return [self.wrap(result) for result in self.start(arguments)[1][: self.output_count]]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, piece: Piece, *arguments: Any) -> tuple[torch.Tensor, ...]:
        inputs, results = piece.start(arguments)
        tensors = [piece.wrap(result) for result in results]
        context.set_materialize_grads(False)
        context.piece = piece
        context.others = inputs[piece.tensor_count :]
        # Autograd frees these after the backward pass, and refuses one that was changed before it.
        read = (x if is_read else x.detach().data for x, is_read in zip(arguments, piece.split.is_read, strict=False))
        context.save_for_backward(*read, *tensors[piece.output_count :])
        context.mark_non_differentiable(
            *(tensors[n] for n in range(piece.output_count) if n not in piece.differentiable)
        )
        return tuple(tensors[: piece.output_count])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        piece: Piece = context.piece
        sums: dict[int, torch.Tensor] = {}
        for n, first in piece.first_alike.items():
            if (cotangent := cotangents[n]) is not None:
                sums[first] = sums[first] + cotangent if first in sums else cotangent
        function, positions = piece.backward(tuple(sums))
        tensors = context.saved_tensors
        saved = [piece.share(x) for x in tensors]
        given = [piece.share(x) for x in sums.values()]
        _openmp_pause()(_OMP_PAUSE_SOFT)
        results = function([*saved[: piece.tensor_count], *context.others, *saved[piece.tensor_count :], *given])
        gradients: list[torch.Tensor | None] = [None] * len(context.needs_input_grad)
        for n, position, has_gradient in zip(piece.wrt, positions, piece.split.has_gradient, strict=True):
            if position is not None:
                gradients[1 + n] = piece.wrap(results[position])
            elif has_gradient:  # DistributedDataParallel counts it as used, and would refuse None.
                gradients[1 + n] = torch.zeros_like(tensors[n])
        return tuple(gradients)
