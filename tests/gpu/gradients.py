"""An encoder's loss and gradients as the trainer computes them, without its data and files."""

import tempfile
from pathlib import Path

import numpy as np

from ferrule import passes
from ferrule.formats import read_model
from ferrule.graph import Builder, DType, Value
from ferrule.providers import move
from ferrule.runtime import Runtime


def gradient_step(data, provider, *, in_bfloat16=False):
    """`step(feed)` gives the loss and then the gradients, on the provider's device."""
    from ferrule_ep_training.gradients import differentiate
    from ferrule_ep_training.step.passes import half_products

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(data)
        model = read_model(Path(folder, "model.onnx"))
        graph = model.graph
        constants = dict.fromkeys(x for node in graph.nodes for x in node.operands if x.constant is not None)
        weights = {x: x.constant.read().copy() for x in constants if x.dtype is DType.FLOAT and x.rank}
    inputs = {x: Value(x.name, x.type) for x in weights}

    def add_backward(typed):
        passes.optimize(typed, 2)
        (loss,) = typed.outputs
        one = Builder(typed).constant(1, DType.FLOAT)
        typed.set_outputs([loss, *differentiate(typed, {loss: one}, typed.inputs[-len(weights) :])])
        if in_bfloat16:
            passes.apply(typed, half_products)

    runtime = Runtime([provider])
    function = runtime.compile(graph.copy([*graph.inputs, *inputs], graph.outputs, inputs), add_backward)
    parameters = [move(x, runtime.device) for x in weights.values()]
    return lambda feed: function([*(np.ascontiguousarray(feed[x.name]) for x in model.inputs), *parameters])
