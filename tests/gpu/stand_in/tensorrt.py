"""A stand-in for TensorRT. onnxruntime computes its results, and the real package's signatures judge each call."""

import ctypes
import importlib
import importlib.util
import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

_LIBRARIES = ("libnvinfer.so.11", "libnvinfer_plugin.so.11", "libnvonnxparser.so.11")


def real_bindings(folder):
    """The bindings wheel is 5 MB. Its libraries are gigabytes, so empty ones stand in for them."""
    (binary,) = Path(importlib.util.find_spec("tensorrt_bindings").origin).parent.glob("*.so")
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", binary], text=True).split()
    source = "".join(f"void *{name}() {{ return 0; }}\n" for name in undefined if re.match("create|get|initLib", name))
    for name in _LIBRARIES:
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-o", folder / name]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(str(folder / name))
    return importlib.import_module("tensorrt_bindings")


def _is_a(value, annotation, real):
    name = annotation.rpartition(".")[2]
    plain = {"str": str, "SupportsInt": int, "tuple": tuple, "list": list, "Buffer": bytes, "CapsuleType": real.ILogger}
    return isinstance(value, plain.get(name) or getattr(real, name, ())) or type(value).__name__ == name


def accepts(function, arguments, real):
    """Whether one of the signatures that pybind11 has put in the docstring takes these arguments."""
    for listed in re.findall(rf"{function.__name__}\((.*)\) -> ", function.__doc__):
        parameters = re.findall(r"(\w+): ([\w.]+)( = )?", listed)
        parameters = parameters[1:] if parameters and parameters[0][0] == "self" else parameters
        required = sum(not default for _, _, default in parameters)
        pairs = zip(arguments, parameters, strict=False)
        if required <= len(arguments) <= len(parameters) and all(_is_a(x, kind, real) for x, (_, kind, _) in pairs):
            return True
    return False


def module(real, runtime):
    """What `import tensorrt` gives."""
    state = SimpleNamespace(refused=set(), plans=[], streams=set())

    def like_the_real_one(cls):
        twin = getattr(real, cls.__name__)

        def judged(name, method):
            def call(self, *arguments):
                assert accepts(getattr(twin, name), arguments, real), f"{cls.__name__}.{name} takes no {arguments}"
                assert runtime.thread.context, "no device is current"
                return method(self, *arguments)

            return call

        def set_attribute(self, name, value):
            assert name.startswith("_") or getattr(twin, name).fset, f"{cls.__name__}.{name} cannot be set"
            object.__setattr__(self, name, value)

        for name, member in list(vars(cls).items()):
            if not name.startswith("_"):
                assert isinstance(getattr(twin, name), property) == isinstance(member, property), name
            if callable(member) and (
                not name.startswith("_") or (name == "__init__" and "->" in twin.__init__.__doc__)
            ):
                setattr(cls, name, judged(name, member))
        cls.__setattr__ = set_attribute
        return cls

    @like_the_real_one
    class INetworkDefinition:
        _model = None

    @like_the_real_one
    class ParserError:
        def __init__(self, node):
            self._node = node

        def node_name(self):
            return self._node.name

        def desc(self):
            return f"No importer registered for op: {self._node.op_type}"

    @like_the_real_one
    class OnnxParser:
        def __init__(self, network, logger):
            self._network = network

        def parse_from_file(self, path):
            self._network._model = onnx.load(path)
            onnx.checker.check_model(self._network._model, full_check=True)
            nodes = self._network._model.graph.node
            self._errors = [ParserError(node) for node in nodes if node.op_type in state.refused]
            return not self._errors

        @property
        def num_errors(self):
            return len(self._errors)

        def get_error(self, index):
            return self._errors[index]

    @like_the_real_one
    class IOptimizationProfile:
        def __init__(self):
            self._shapes = {}

        def set_shape(self, name, *shapes):
            self._shapes[name] = [list(shape) for shape in shapes]

    @like_the_real_one
    class IBuilderConfig:
        _shapes = {}  # noqa: RUF012

        def set_memory_pool_limit(self, pool, size):
            assert size > 0

        def clear_flag(self, flag):
            pass

        def add_optimization_profile(self, profile):
            self._shapes = profile._shapes
            return 0

    @like_the_real_one
    class Builder:
        def __init__(self, logger):
            self._logger = logger

        def create_network(self):
            return INetworkDefinition()

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            ranges = {}
            for found in network._model.graph.input:
                shape = [size.dim_param or size.dim_value for size in found.type.tensor_type.shape.dim]
                if any(isinstance(size, str) for size in shape) and found.name not in config._shapes:
                    self._logger.log(real.ILogger.Severity.ERROR, f"no profile for {found.name}")
                    return None
                ranges[found.name] = config._shapes.get(found.name, [shape] * 3)
            state.plans.append(SimpleNamespace(model=network._model, ranges=ranges))
            return memoryview(json.dumps(ranges).encode() + b"\n" + network._model.SerializeToString())

    @like_the_real_one
    class IExecutionContext:
        def __init__(self, plan):
            ranges, _, model = plan.partition(b"\n")
            self._ranges = json.loads(ranges)
            self._session = onnxruntime.InferenceSession(model)
            graph = onnx.load_from_string(model).graph
            as_dtype = onnx.helper.tensor_dtype_to_np_dtype
            self._dtypes = {x.name: as_dtype(x.type.tensor_type.elem_type) for x in (*graph.input, *graph.output)}
            self._shapes = {}
            self._addresses = {}

        def set_input_shape(self, name, shape):
            self._shapes[name] = shape
            smallest, _, largest = self._ranges[name]
            return all(a <= size <= b for a, size, b in zip(smallest, shape, largest, strict=True))

        def get_tensor_shape(self, name):
            feed = {key: np.ones(shape, self._dtypes[key]) for key, shape in self._shapes.items()}
            return real.Dims(list(self._session.run([name], feed)[0].shape))

        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return True

        def execute_async_v3(self, stream):
            shapes = dict(self._shapes)
            addresses = dict(self._addresses)

            def tensor(name, shape):
                dtype = self._dtypes[name]
                return runtime.view(addresses[name], int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)

            def work():
                results = self._session.run(None, {name: tensor(name, shape) for name, shape in shapes.items()})
                for found, result in zip(self._session.get_outputs(), results, strict=True):
                    tensor(found.name, result.shape)[...] = result

            state.streams.add(stream)
            runtime.enqueue(stream, work)
            return True

    @like_the_real_one
    class ICudaEngine:
        def __init__(self, plan):
            self._plan = plan

        def create_execution_context(self):
            return IExecutionContext(self._plan)

        def is_shape_inference_io(self, name):
            return False

        def serialize(self):
            return memoryview(self._plan)

    @like_the_real_one
    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, plan):
            return ICudaEngine(plan)

    genuine = ("__version__", "BuilderFlag", "Dims", "ILogger", "MemoryPoolType", "init_libnvinfer_plugins")
    parts = {name: getattr(real, name) for name in genuine}
    return SimpleNamespace(**parts, Builder=Builder, OnnxParser=OnnxParser, Runtime=Runtime, state=state)
