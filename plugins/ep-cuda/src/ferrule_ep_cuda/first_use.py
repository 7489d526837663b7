"""Tries a path that no test has run on this GPU against the portable kernels, once in a process."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ferrule.errors import EPFail, FallbackWarning
from ferrule.graph import Array, Builder, DType, Graph, TensorType, Value
from ferrule_ep_cuda.dialect import TARGET
from ferrule_ep_cuda.libraries import cuda
from ferrule_ep_cuda.products import LibraryProduct, adopt_product, library_algorithms
from ferrule_simt import SimtCompiler, SimtDevice, SimtExecutable, SimtTarget

GRAPH_NAME = "a first check"

_TOLERANCE = 0.02  # Of the largest result. Rounding stays below it, and a misplaced element does not.
_ODD_AND_ALIGNED = ((9, 7, 5), (48, 32, 40))  # Rows, depth and columns. The library has other kernels for each.


def tensor_cores_work(device: SimtDevice, target: SimtTarget) -> bool:
    def build(g: Builder, x: Value, w: Value, q: Value, k: Value) -> list[Value]:
        return [g.Conv(x, w, pads=[1] * 4), g.Attention(q, k, k)]

    inputs = [_numbers(shape, DType.FLOAT) for shape in ((1, 16, 9, 9), (70, 16, 3, 3), (1, 1, 37, 24), (1, 1, 45, 24))]
    return _verdict(device, "tensor cores", "the tensor cores' kernels", SimtCompiler(target), build, inputs)


def library_works(device: SimtDevice, dtype: DType, result: DType, activation: str | None) -> bool:
    """An activation that differs, as a ReLU that drops NaN does, is just another function, and gives no warning."""

    def build(g: Builder, *operands: Value) -> list[Value]:
        results = []
        for a, b, bias, addend in zip(*[iter(operands)] * 4, strict=True):
            bias, addend = (g.Cast(x, to=DType.FLOAT) for x in (bias, addend))
            total = g.Cast(a @ b, to=DType.FLOAT) + bias + addend
            if activation is not None:
                total = g.Max(total, 0) if activation == "RELU" else g.Gelu(total, approximate="tanh")
            results.append(g.Cast(total, to=result))
        return results

    inputs = []
    for rows, depth, columns in _ODD_AND_ALIGNED:
        inputs += [_numbers((rows, depth), dtype), _numbers((depth, columns), dtype)]
        inputs += [_numbers((columns,), result), _numbers((rows, columns), result)]
        inputs[-1][1, 2] = np.nan
    adopt = functools.partial(adopt_product, trusts=lambda *_: True)
    compiler = SimtCompiler(TARGET, True, adopt, {LibraryProduct: library_algorithms})
    name = None if activation else f"cuBLAS's {dtype} products"
    return _verdict(device, (dtype, result, activation), name, compiler, build, inputs)


def _numbers(shape: tuple[int, ...], dtype: DType) -> Array:
    return (np.random.default_rng(shape).integers(-4, 5, shape) / 4).astype(dtype.numpy)


def _verdict(
    device: SimtDevice,
    path: Hashable,
    name: str | None,
    compiler: SimtCompiler,
    build: Callable[..., list[Value]],
    inputs: Sequence[Array],
) -> bool:
    key = device.index, path
    if key not in cuda.verdicts:
        expected = _run(device, SimtCompiler(TARGET), build, inputs)
        try:
            found = _run(device, compiler, build, inputs)
            limits = [_TOLERANCE * np.nanmax(np.abs(x)) for x in expected]
            agree = all(
                np.allclose(a, b, 0, limit, equal_nan=True) for a, b, limit in zip(found, expected, limits, strict=True)
            )
            problem = None if agree else "they give other results"
        except EPFail as error:
            problem = str(error)
        cuda.verdicts[key] = problem is None
        if problem is not None and name is not None:
            message = (
                f"On the GPU {device}, {name} failed their check, so slower kernels run. Please report this: {problem}"
            )
            warnings.warn(message, FallbackWarning, stacklevel=2)
    return cuda.verdicts[key]


def _run(
    device: SimtDevice, compiler: SimtCompiler, build: Callable[..., list[Value]], inputs: Sequence[Array]
) -> list[Array]:
    graph = Graph(
        GRAPH_NAME, [Value(f"x{n}", TensorType(DType.from_numpy(x.dtype), x.shape)) for n, x in enumerate(inputs)]
    )
    with Builder(graph) as g:
        outputs = build(g, *graph.inputs)
    graph.nodes += g.nodes
    graph.set_outputs(outputs)
    module = compiler.compile(graph, lambda constant: device.upload(constant.read()))
    results = SimtExecutable(module, device).run([device.upload(x) for x in inputs], {})
    return [device.download(x).astype(np.float32) for x in results]
