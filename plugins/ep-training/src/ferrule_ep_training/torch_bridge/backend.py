"""The `torch.compile` back end. Runs of nodes that Ferrule takes become pieces; PyTorch runs what lies between."""

from __future__ import annotations

import functools
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from ferrule.errors import FerruleError
from ferrule.errors import NotImplemented as Unsupported
from ferrule_ep_training.torch_bridge.piece import Piece, runtime_for
from ferrule_ep_training.torch_bridge.tracing import CHECKPOINT, region_of, trace
from ferrule_ep_training.torch_bridge.translator import Translator, Untranslatable, is_size, obstacle

aten = torch.ops.aten
_MOST_SHOWN = 5


class CaptureWarning(UserWarning):
    """Part of a module runs in PyTorch."""


def report(problems: Sequence[str], *, strict: bool) -> None:
    lines = list(dict.fromkeys(problems))
    text = "\n".join(lines[:_MOST_SHOWN])
    if len(lines) > _MOST_SHOWN:
        text += f"\n  and {len(lines) - _MOST_SHOWN} more"
    if strict:
        raise Unsupported(f"Ferrule cannot run all of this module. Without strict=True, PyTorch would run:\n{text}")
    warnings.warn(f"Ferrule leaves these to PyTorch, which costs only speed:\n{text}", CaptureWarning, stacklevel=2)


def _describe(node: fx.Node, reason: str) -> str:
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    module = re.sub(r"^L\[\W*\w+\W*\](?:\[\d+\])?\.?(?:__self__\.?)?|_modules\['(\w+)'\]", r"\1", path) or "the model"
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    where = f", {':'.join(frames[-1])}" if frames else ""
    return f"  {node.target} in {module}{f' ({kind.__name__})' if isinstance(kind, type) else ''}{where}: {reason}"


def backend(
    captured: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    strict = bool((options or {}).get("strict"))
    nodes = [node for part in captured.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]
    special = [x for x in nodes if isinstance(x.target, torch._ops.HigherOrderOperator) and x.target is not CHECKPOINT]
    modes = [node.args[0] for node in captured.graph.nodes if node.target is torch._C._set_grad_enabled]
    if special:
        report([_describe(node, "it has a body or a gradient of its own") for node in special], strict=strict)
    if special or modes[-1:] not in ([], [torch.is_grad_enabled()]):
        return captured
    try:
        traced = trace(captured)
    except Exception as error:  # Tracing can raise anything, and PyTorch can still run the graph.
        first = next(node for node in captured.graph.nodes if node.op.startswith("call"))
        report([_describe(first, f"the graph that starts here cannot be traced: {error!r:.200}")], strict=strict)
        return captured
    placeholders = traced.graph.find_nodes(op="placeholder")
    needs_grad = {node for node, x in zip(placeholders, examples, strict=True) if getattr(x, "requires_grad", False)}
    for node in traced.graph.nodes:
        if node.target is not aten.detach.default and not needs_grad.isdisjoint(node.all_input_nodes):
            needs_grad.add(node)
    refused = {node: reason for node in traced.graph.nodes if _computes(node) and (reason := obstacle(node))}
    while True:
        try:
            graph = _GraphTranslator(traced.graph, refused, needs_grad if torch.is_grad_enabled() else set()).build()
            break
        except Untranslatable as error:
            refused[error.node] = str(error)
    if refused:
        report([_describe(node, reason) for node, reason in refused.items()], strict=strict)
    return _without_autocast(fx.GraphModule(traced, graph), examples)


def _without_autocast(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """The trace holds autocast's casts. Left on, autocast would also narrow what the module kept in float32."""
    kinds = {x.device.type for x in examples if isinstance(x, torch.Tensor)}
    run: Callable[..., Any] = module
    for kind in filter(torch.amp.is_autocast_available, kinds):
        if torch.is_autocast_enabled(kind):
            run = functools.partial(_call_without_autocast, kind, run)
    return run


def _call_without_autocast(kind: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.autocast(kind, enabled=False):
        return function(*arguments)


def _computes(node: fx.Node) -> bool:
    is_tensor_work = (
        isinstance(node.meta.get("val"), torch.Tensor | tuple | list) or node.target is aten._local_scalar_dense.default
    )
    return node.op == "call_function" and is_tensor_work and node.target not in (operator.getitem, aten.copy_.default)


def _overwrite(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    with torch.set_grad_enabled(torch.is_grad_enabled() and not target.is_leaf):
        return target.copy_(source)


def _laid_out(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The same values, with their axes in memory in this order."""
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _memory_order(example: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory. One that is broadcast or of size 1 stays where it is."""
    sizes = [optimization_hint(size) for size in example.shape]
    strides = [optimization_hint(stride) for stride in example.stride()]
    movable = [axis for axis in range(example.dim()) if sizes[axis] != 1 and strides[axis] != 0]
    by_stride = iter(sorted(movable, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in movable else axis for axis in range(example.dim())]


def _view_base(node: fx.Node) -> fx.Node:
    while getattr(node.target, "is_view", False) and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    return node


class _GraphTranslator:
    def __init__(self, source: fx.Graph, refused: Mapping[fx.Node, str], needs_grad: set[fx.Node]) -> None:
        self._source = source
        self._needs_grad = needs_grad
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._sizes = {
            x.meta["val"].node.expr: x
            for x in source.nodes
            if isinstance(x.meta.get("val"), torch.SymInt) and x.op == "placeholder"
        }
        self._ours = {node for node in source.nodes if _computes(node) and node not in refused}
        # A result that is a view of an input must stay one, in case the caller writes to it.
        for node in source.output_node().all_input_nodes:
            while _view_base(node).op == "placeholder" and node.op != "placeholder":
                self._ours.discard(node)
                node = node.all_input_nodes[0]
        # This operator reads the memory behind a view, so the view must be a real one.
        for node in source.find_nodes(op="call_function", target=aten.as_strided.default):
            while getattr((node := node.all_input_nodes[0]).target, "is_view", False):
                self._ours.discard(node)
        self._ours |= {x for x in source.nodes if x.target is operator.getitem and x.args[0] in self._ours}
        self._theirs: set[fx.Node] = set()  # Sizes are computed only for what PyTorch runs.
        for node in reversed(source.nodes):
            if node not in self._ours and (
                node.op != "call_function"
                or not is_size(node)
                or node in refused
                or not self._theirs.isdisjoint(node.users)
            ):
                self._theirs.add(node)

    def build(self) -> fx.Graph:
        run: list[fx.Node] = []
        for node in self._source.nodes:
            if node in self._ours:
                run.append(node)
            elif node in self._theirs:
                # What PyTorch runs ends a piece only if it has to: it reads the piece, or may change an input.
                if node.is_impure() or any(x in self._ours and x not in self._copies for x in node.all_input_nodes):
                    self._add_piece(run)
                    run = []
                self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)
                if node.target is aten.copy_.default:
                    self._copies[node].target = _overwrite
        return self._graph

    def _add_piece(self, run: list[fx.Node]) -> None:
        inside = set(run)
        outputs = [x for x in run if any(u not in inside and (u in self._ours or u in self._theirs) for u in x.users)]
        if not outputs:
            return
        tensors = list(dict.fromkeys(x for n in run for x in n.all_input_nodes if x not in inside and not is_size(x)))
        devices = [x.meta["val"].device for x in run if isinstance(x.meta["val"], torch.Tensor)]
        try:
            if any(x.meta["val"].device != devices[0] for x in outputs):
                raise NotImplementedError("its results lie on several devices")
            translator = Translator(tensors, self._sizes, runtime_for(devices[0], torch.get_num_threads()).evaluator)
            for node in run:
                if node.target is operator.getitem:
                    translator.values[node] = translator.values[node.all_input_nodes[0]][node.args[1]]
                else:
                    translator.add(node)
            needs_grad = [x in self._needs_grad and x.meta["val"].is_floating_point() for x in tensors]
            regions = {node.name: region for node in run if (region := region_of(node))}
            piece = Piece(translator.finish(outputs), devices[0], needs_grad, len(translator.keys), regions)
        except (FerruleError, NotImplementedError) as error:
            named = (node for node in run if f"'{node.name}'" in str(error) and _computes(node))
            raise Untranslatable(next(named, run[0]), str(error).splitlines()[0]) from error
        call = self._graph.call_function(piece, tuple(self._copies[x] for x in (*tensors, *translator.sizes)))
        for n, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, n))
            # A piece's results are contiguous, but a later `view` counts on the layout that PyTorch would have given.
            if (order := _memory_order(node.meta["val"])) != sorted(order):
                self._copies[node] = self._graph.call_function(_laid_out, (self._copies[node], order))
