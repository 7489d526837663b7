"""Builds and runs segments with OpenVINO."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from ferrule.errors import EPFail, InvalidArgument
from ferrule.graph import DType, Node
from ferrule.providers import EngineModel, EngineProvider, NodesRefused, ProviderSettings
from ferrule_ep_openvino.library import core, openvino
from ferrule_ep_openvino.limits import fits_32_bits, refusal

_PRECISIONS = {"FP32": "f32", "FP16": "f16", "BF16": "bf16"}


@dataclass
class OpenVinoEngine:
    model: Any
    idle: list[Any] = field(default_factory=list)  # Requests. Each run under way has its own.


class OpenVinoProvider(EngineProvider):
    is_thread_safe = True

    def __init__(self, settings: ProviderSettings) -> None:
        super().__init__(settings)
        options = settings.options
        self._target = options["device_type"].upper()
        present = core().available_devices
        named = re.findall(r"[CGN]PU(?:\.\d+)?", self._target)
        if not named and self._target != "AUTO":
            named = [self._target]
        for name in named:
            if not any(name in (found, found.partition(".")[0]) for found in present):
                raise EPFail(f"device_type names {name}, but OpenVINO finds only {', '.join(present)}")
        self._config = _config(self._target, options, settings.threads)
        self.sizes = "fixed" if options["disable_dynamic_shapes"] or "NPU" in self._target else "free"
        self.cache_dir = options["cache_dir"]
        devices = [core().get_property(name, "FULL_DEVICE_NAME") for name in present]
        self.version = f"{openvino.__version__} {devices} {self._config}"

    def supports(self, node: Node) -> str | None:
        return refusal(node)

    def build(self, model: EngineModel) -> OpenVinoEngine:
        try:
            converted = core().read_model(model.path)
        except RuntimeError as error:
            if reasons := _unconverted(str(error), model.path):
                raise NodesRefused(reasons) from error
            raise
        return OpenVinoEngine(core().compile_model(converted, self._target, self._config))

    def run(self, engine: OpenVinoEngine, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Sequence[Any]:
        for name, x in inputs.items():
            if x.dtype == DType.INT64.numpy and not fits_32_bits(x):
                raise OverflowError(f"'{name}' holds an integer past 32 bits, in which OpenVINO computes")
        try:
            request = engine.idle.pop()
        except IndexError:
            request = engine.model.create_infer_request()
        for position, y in enumerate(outputs.values()):
            request.set_output_tensor(position, openvino.Tensor(y, shared_memory=True))
        request.infer(list(inputs.values()), share_inputs=True, share_outputs=True)
        for position, y in enumerate(outputs.values()):
            if tuple(request.get_output_tensor(position).shape) != y.shape:
                raise ValueError(f"its output {position} lacks the shape {list(y.shape)}")
        engine.idle.append(request)
        return list(outputs.values())

    def save(self, engine: OpenVinoEngine) -> bytes:
        return engine.model.export_model().getvalue()

    def load(self, data: bytes) -> OpenVinoEngine:
        return OpenVinoEngine(core().import_model(io.BytesIO(data), self._target, self._config))


def _config(target: str, options: Mapping[str, Any], threads: int) -> dict[str, Any]:
    precision = options["precision"] or ("FP16" if target.startswith(("GPU", "NPU")) else "FP32")
    config: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if precision == "ACCURACY" or ":" in target or target == "AUTO":
        config["EXECUTION_MODE_HINT"] = "ACCURACY" if precision in ("ACCURACY", "FP32") else "PERFORMANCE"
    else:
        config["INFERENCE_PRECISION_HINT"] = _PRECISIONS[precision]
    if target == "CPU":
        config["INFERENCE_NUM_THREADS"] = options["num_of_threads"] or threads
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0  # It would round activations that the model keeps in floats.
    if options["num_streams"] != 1:
        config["NUM_STREAMS"] = str(options["num_streams"])
    if text := options["load_config"]:
        try:
            by_device = json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
            config |= by_device.get(re.split("[.:]", target)[0], {})
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise InvalidArgument(
                f"load_config must be JSON, or its file, with an object for each device: {error}"
            ) from None
    return config


def _unconverted(message: str, path: Path) -> dict[str, str]:
    """OpenVINO names the first output of each node that it fails on, and the operators that it lacks."""
    failed = set(re.findall(r"<Node\(\w+\): (.*?)>'", message))
    lacking = set(re.findall(r"(\w+)-\d+", "".join(re.findall("No conversion rule found.*", message))))
    nodes = onnx.load(path, load_external_data=False).graph.node
    culprits = (node for node in nodes if node.output[0] in failed or node.op_type in lacking)
    return {node.name: "OpenVINO cannot convert it" for node in culprits}
