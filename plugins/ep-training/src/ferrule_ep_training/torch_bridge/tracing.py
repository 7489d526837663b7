"""From the graph that Dynamo captured to one of simple ATen operators that change nothing in place."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch._higher_order_ops.wrap
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from ferrule_ep_training.torch_bridge.operators import RULES

aten = torch.ops.aten
CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
_REGION = "ferrule_region"


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = {**core_aten_decompositions(), **get_decompositions([aten._adaptive_avg_pool2d])}
    return {op: function for op, function in table.items() if op.overloadpacket not in RULES}


def _needs_grad(node: fx.Node) -> bool:
    return bool(getattr(node.meta.get("example_value"), "requires_grad", False))


class _Marking(fx.Interpreter):
    """Tracing runs without autograd, so wherever the module stops a gradient, this says so with a `detach`."""

    def run_node(self, node: fx.Node) -> Any:
        if node.target is torch._C._set_grad_enabled:
            return None
        if node.target is CHECKPOINT:
            body, *arguments = self.fetch_args_kwargs_from_env(node)[0]
            assert isinstance(body, fx.GraphModule)
            for inner in body.graph.nodes:  # Tracing hands this note on to the nodes that it makes.
                inner.meta["custom"] = {**inner.meta.get("custom", {}), _REGION: region_of(node) or node.name}
            return _Marking(body).run(*arguments)
        result = super().run_node(node)
        is_new = isinstance(result, torch.Tensor) and all(result is not self.env[x] for x in node.all_input_nodes)
        if is_new and result.is_floating_point() and not _needs_grad(node):
            return result.detach() if any(map(_needs_grad, node.all_input_nodes)) else result
        return result


def region_of(node: fx.Node) -> str | None:
    """The call of `torch.utils.checkpoint` that a traced node is in."""
    return node.meta.get("custom", {}).get(_REGION)


def _blank(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def trace(captured: fx.GraphModule) -> fx.GraphModule:
    """An input that the module changes gets its new value from a `copy_` at the end."""
    examples = [node.meta["example_value"] for node in captured.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(examples)
    assert mode is not None

    def run(*inputs: Any) -> Any:
        with FunctionalTensorMode():
            wrapped = tree_map_only(torch.Tensor, FunctionalTensor.to_functional, inputs)
            results = _Marking(captured).run(*wrapped)
        for before, after in zip(
            inputs, tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, wrapped), strict=True
        ):
            if after is not before:
                before.copy_(after)
        return tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, results)

    with mode, torch.no_grad(), enable_python_dispatcher(), fx.traceback.preserve_node_meta():
        examples = [_blank(x) if isinstance(x, torch.Tensor) else x for x in examples]
        traced: fx.GraphModule = make_fx(run, _decompositions())(*examples)
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if getattr(node.target, "namespace", None) == "prims":  # PyTorch could not differentiate it either.
            raise NotImplementedError(f"an operator decomposes into {node.target}")
    return traced
