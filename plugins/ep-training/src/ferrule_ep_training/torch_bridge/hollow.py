"""Lets PyTorch trace a model whose weights are never all in memory.

transformers maps a safetensors file, and copies nothing while the type stays. The model's matrices are swapped for
float32 zeros, whose pages are never written. A real one is read when it is needed, and its pages are then given back.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import mmap
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from ferrule_ep_training.torch_bridge.pretrained import find_file

_MADV_PAGEOUT = 21  # Linux's. It loses no data, whatever lies in the pages.
_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(source: str) -> torch.dtype:
    """That of the files' floats, if they have only one. A configuration often names another."""
    index = find_file(source, "model.safetensors.index.json")
    names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    kinds = set()
    for path in filter(None, (find_file(source, name) for name in sorted(names))):
        with safetensors.safe_open(path, "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = {kind for kind in kinds if "F" in kind}
    return _HALVES.get(floats.pop(), torch.float32) if len(floats) == 1 else torch.float32


def _give_back(tensor: torch.Tensor) -> None:
    if sys.platform == "linux":
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        length = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


class Weights:
    """Takes the matrices out of `model`, and makes all else in it float32."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._real: dict[str, torch.Tensor] = {}
        is_narrow = model.dtype != torch.float32
        for name, weight in model.named_parameters():
            if weight.is_floating_point() and weight.ndim > 1:
                self._real[name] = weight.data
                weight.data = torch.from_numpy(np.zeros(weight.shape, np.float32))
        model.float()
        for config in (x.config for x in model.modules() if hasattr(getattr(x, "config", None), "dtype")):
            config.dtype = torch.float32
        if is_narrow:
            self._compute_tables_again()

    def _compute_tables_again(self) -> None:
        """Buffers that no file holds were rounded to the files' type."""
        from transformers.initialization import no_init_weights

        stored = self._model.state_dict().keys()
        with no_init_weights():
            twin = type(self._model)(self._model.config)
        for name, table in twin.named_buffers():
            if name not in stored and table.is_floating_point():
                self._model.get_buffer(name).data = table

    def __contains__(self, name: str) -> bool:
        return name in self._real

    def read(self, name: str) -> torch.Tensor:
        copy = self._real[name].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        _give_back(self._real[name])
        return copy

    @contextlib.contextmanager
    def layer_by_layer(self) -> Iterator[None]:
        """In here, each layer has its real weights while it runs."""
        names = {id(weight): name for name, weight in self._model.named_parameters()}
        zeros = {name: self._model.get_parameter(name).data for name in self._real}

        def swap(layer: torch.nn.Module, *_: object, is_starting: bool) -> None:
            for weight in layer.parameters(recurse=False):
                if (name := names[id(weight)]) in self:
                    weight.data = self.read(name) if is_starting else zeros[name]

        with contextlib.ExitStack() as stack:
            for layer in self._model.modules():
                stack.enter_context(layer.register_forward_pre_hook(functools.partial(swap, is_starting=True)))
                stack.enter_context(layer.register_forward_hook(functools.partial(swap, is_starting=False)))
            yield

    def put_into(self, graph: Any, names: Collection[str]) -> None:
        """These initializers of an exported graph get their real values, each as it is written."""
        import onnx_ir

        def tensor(name: str) -> Any:
            return onnx_ir.Tensor(self.read(name).numpy(), name=name)

        for name in filter(self.__contains__, names):
            shape = onnx_ir.Shape(self._real[name].shape)
            lazy = onnx_ir.LazyTensor(functools.partial(tensor, name), onnx_ir.DataType.FLOAT, shape, name=name)
            graph.initializers[name].const_value = lazy
