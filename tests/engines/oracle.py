"""An engine that onnxruntime backs, so that each exported segment is judged by another runtime."""

import random

import onnx
import onnxruntime

from ferrule.providers import EngineProvider


class OracleEngine(EngineProvider):
    """With a `seed`, it refuses about `cuts` nodes of each graph, at random."""

    copy_cost = 0
    seed = None
    cuts = 3
    models = []  # noqa: RUF012

    def refusals(self, graph):
        if self.seed is None:
            return {}
        chance = random.Random(self.seed)
        share = min(self.cuts / max(len(graph.nodes), 1), 0.25)
        return {node: "it is a cut" for node in graph.nodes if chance.random() < share}

    def build(self, model):
        onnx.checker.check_model(model.path, full_check=True)
        self.models.append((onnx.load(model.path, load_external_data=False), dict(model.ranges)))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(model.read(), options)

    def run(self, engine, inputs, outputs):
        return [result.copy() for result in engine.run(list(outputs), dict(inputs))]
