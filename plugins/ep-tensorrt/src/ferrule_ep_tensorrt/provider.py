"""Builds and runs segments with TensorRT, in the CUDA provider's memory and on its stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.errors import EPFail, InvalidArgument
from ferrule.graph import DType, Node
from ferrule.providers import EngineModel, EngineProvider, NodesRefused, ProviderSettings
from ferrule_ep_cuda.sharing import device_identity, stream_of
from ferrule_ep_tensorrt.library import checked, logger, tensorrt
from ferrule_ep_tensorrt.profiles import shape_ranges

_TYPES = {DType.FLOAT, DType.FLOAT16, DType.BFLOAT16, DType.BOOL, DType.INT8, DType.INT32, DType.INT64}
_LARGEST_RANK = 8


@dataclass
class TensorRtEngine:
    """The fields are in the order in which they must be freed."""

    context: Any
    engine: Any
    runtime: Any


class TensorRtProvider(EngineProvider):
    sizes = "range"
    companion = "cuda"
    copy_cost = 1.0  # Nothing is copied, but a claim ends the CUDA provider's fusions and waits for the stream.

    def __init__(self, settings: ProviderSettings) -> None:
        super().__init__(settings)
        options = settings.options
        if options["trt_fp16_enable"] and options["trt_bf16_enable"]:
            raise InvalidArgument("trt_fp16_enable and trt_bf16_enable are both set. Choose one.")
        if options["trt_fp16_enable"] or options["trt_bf16_enable"]:
            self.float_type = DType.FLOAT16 if options["trt_fp16_enable"] else DType.BFLOAT16
        self.shape_ranges = shape_ranges(options)
        self.cache_dir = options["trt_engine_cache_path"] if options["trt_engine_cache_enable"] else "off"
        self.version = f"{tensorrt().__version__} {device_identity(options['device_id'])}"
        self._excluded = {name.strip() for name in options["trt_op_types_to_exclude"].split(",")}

    def supports(self, node: Node) -> str | None:
        values = (*node.operands, *node.outputs)
        if node.op in self._excluded:
            return "trt_op_types_to_exclude names it"
        if unknown := {value.dtype for value in values} - _TYPES:
            return f"TensorRT does not compute in {min(unknown)}"
        return f"its rank is over {_LARGEST_RANK}" if any(value.rank > _LARGEST_RANK for value in values) else None

    def build(self, model: EngineModel) -> TensorRtEngine:
        trt = tensorrt()
        with stream_of(self.device):
            builder = trt.Builder(logger())
            network = checked(builder.create_network(), "create a network")
            parser = trt.OnnxParser(network, logger())
            if not parser.parse_from_file(str(model.path)):
                errors = [parser.get_error(index) for index in range(parser.num_errors)]
                if reasons := {error.node_name(): error.desc() for error in errors if error.node_name()}:
                    raise NodesRefused(reasons)
                raise EPFail(f"TensorRT could not read the segment: {'; '.join(error.desc() for error in errors)}")
            plan = checked(builder.build_serialized_network(network, self._config(builder, model)), "build the engine")
        return self.load(bytes(plan))

    def _config(self, builder: Any, model: EngineModel) -> Any:
        trt = tensorrt()
        options = self.settings.options
        config = builder.create_builder_config()
        config.builder_optimization_level = options["trt_builder_optimization_level"]
        if options["trt_max_workspace_size"]:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options["trt_max_workspace_size"])
        if not options["use_tf32"]:
            config.clear_flag(trt.BuilderFlag.TF32)
        if model.ranges:
            profile = builder.create_optimization_profile()
            for name, shapes in model.ranges.items():
                profile.set_shape(name, *(trt.Dims(list(shape)) for shape in shapes))
            config.add_optimization_profile(profile)
        return config

    def run(self, engine: TensorRtEngine, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Sequence[Any]:
        context = engine.context
        tensors = {**inputs, **outputs}
        with stream_of(self.device, tensors.values()) as stream:
            for name, x in inputs.items():
                if engine.engine.is_shape_inference_io(name):  # It would read a device's address on the host.
                    raise EPFail(f"TensorRT takes the content of '{name}' for a shape")
                checked(context.set_input_shape(name, tuple(x.shape)), f"take the shape {list(x.shape)} for '{name}'")
            for name, y in outputs.items():
                if tuple(context.get_tensor_shape(name)) != y.shape:
                    raise EPFail(f"TensorRT does not give '{name}' the shape {list(y.shape)}")
            for name, tensor in tensors.items():
                checked(context.set_tensor_address(name, tensor.data_ptr()), f"take the address of '{name}'")
            checked(context.execute_async_v3(stream), "run the engine")
        return list(outputs.values())

    def save(self, engine: TensorRtEngine) -> bytes:
        with stream_of(self.device):
            return bytes(checked(engine.engine.serialize(), "save the engine"))

    def load(self, data: bytes) -> TensorRtEngine:
        with stream_of(self.device):
            runtime = tensorrt().Runtime(logger())
            engine = checked(runtime.deserialize_cuda_engine(data), "load the engine")
            context = checked(engine.create_execution_context(), "find memory for the engine")
            return TensorRtEngine(context, engine, runtime)
