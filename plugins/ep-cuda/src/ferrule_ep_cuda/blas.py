"""Matrix products through cuBLASLt, with their bias, addend and activation."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from ctypes import POINTER, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule.errors import EPFail, Fail
from ferrule.graph import DType
from ferrule_ep_cuda.handles import MEMORY_ADVICE, Handle
from ferrule_ep_cuda.libraries import cuda
from ferrule_simt import DeviceCall

_NEW = POINTER(c_void_p)
_ATTRIBUTE = [c_void_p, c_int, c_void_p, c_size_t]
SIGNATURES: dict[str, list[Any]] = {
    "cublasLtCreate": [_NEW],
    "cublasLtDestroy": [c_void_p],
    "cublasLtMatrixLayoutCreate": [_NEW, c_int, c_uint64, c_uint64, c_int64],
    "cublasLtMatrixLayoutSetAttribute": _ATTRIBUTE,
    "cublasLtMatrixLayoutDestroy": [c_void_p],
    "cublasLtMatmulDescCreate": [_NEW, c_int, c_int],
    "cublasLtMatmulDescSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulDescDestroy": [c_void_p],
    "cublasLtMatmulPreferenceCreate": [_NEW],
    "cublasLtMatmulPreferenceSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulPreferenceDestroy": [c_void_p],
    "cublasLtMatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, c_void_p],
    "cublasLtMatmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}
CONSTANTS = {
    "CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "CUBLAS_COMPUTE_32F": 68, "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLAS_STATUS_ALLOC_FAILED": 3, "CUDA_R_32F": 0, "CUDA_R_16F": 2, "CUDA_R_16BF": 14,
    "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT": 5, "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 6,
    "CUBLASLT_MATMUL_DESC_TRANSA": 3, "CUBLASLT_MATMUL_DESC_TRANSB": 4, "CUBLASLT_MATMUL_DESC_EPILOGUE": 7,
    "CUBLASLT_MATMUL_DESC_BIAS_POINTER": 8, "CUBLASLT_EPILOGUE_DEFAULT": 1, "CUBLASLT_EPILOGUE_RELU": 2,
    "CUBLASLT_EPILOGUE_BIAS": 4, "CUBLASLT_EPILOGUE_GELU": 32, "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK": 3, "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE": 2,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5, "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7, "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES": 8,
}  # fmt: skip
TYPES = {DType.FLOAT: "CUDA_R_32F", DType.FLOAT16: "CUDA_R_16F", DType.BFLOAT16: "CUDA_R_16BF"}
LARGEST_BATCH = 65535  # Of one call.

_ONE = c_float(1)
_ZERO = c_float(0)
_ALIGNMENT = 16  # Bytes. No kernel gains from more.
_HEURISTIC_RESULT = c_uint64 * 12  # It starts with the algorithm.
_KEPT_PLANS = 4096


@dataclass(frozen=True)
class Gemm(DeviceCall):
    """`result = activation(left @ right + addend + bias)` with float32 sums, over two batch axes.

    The slots are left, right, addend, result and, with `has_bias`, the bias. The numbers are rows, columns, depth and
    the sizes of the inner and the outer batch axis. Then each slot has its offset, the distance between its rows, and
    that along each batch axis. A transposed factor lies column by column, so it gives the distance between columns.
    """

    dtype: DType
    result_dtype: DType  # The addend's and the bias's too.
    is_left_transposed: bool
    is_right_transposed: bool
    has_addend: bool  # Without, its slot is the result's.
    has_bias: bool
    activation: str | None  # "RELU" or "GELU".


class _Plan(NamedTuple):
    operation: Handle
    layouts: Sequence[Handle]
    algorithm: Any


def _call(name: str, *arguments: Any) -> None:
    status = getattr(cuda.cublas, f"cublasLt{name}")(*arguments)
    if status == CONSTANTS["CUBLAS_STATUS_ALLOC_FAILED"]:
        raise Fail(f"cuBLAS is out of memory. {MEMORY_ADVICE}")
    if status:
        raise _failure(f"cublasLt{name} failed with the status {status}")


def _failure(problem: str) -> EPFail:
    return EPFail(f"{problem}. Check that cuBLAS suits this driver and GPU, or set the provider's option use_cublas=0.")


def _create(kind: str, *arguments: Any) -> Handle:
    made = c_void_p()
    _call(f"{kind}Create", ctypes.byref(made), *arguments)
    return Handle(made.value or 0, getattr(cuda.cublas, f"cublasLt{kind}Destroy"))


def _set(kind: str, handle: Handle, attribute: str, value: Any) -> None:
    number = CONSTANTS[f"CUBLASLT_{attribute}"]
    _call(f"{kind}SetAttribute", handle.address, number, ctypes.addressof(value), ctypes.sizeof(value))


def declare_functions() -> None:
    for name, types in SIGNATURES.items():
        getattr(cuda.cublas, name).argtypes = types


def describe(
    gemm: Gemm, sizes: Sequence[int], strides: Sequence[tuple[int, int]], *, allows_tf32: bool
) -> tuple[Handle, list[Handle]]:
    """The operation, and the layouts of A to D. It needs no GPU.

    cuBLAS is column-major, so it sees every matrix transposed: it computes result' = right' @ left'.
    """
    rows, columns, depth, count = sizes
    is_tf32 = allows_tf32 and gemm.dtype is DType.FLOAT
    operation = _create("MatmulDesc", CONSTANTS["CUBLAS_COMPUTE_32F" + "_FAST_TF32" * is_tf32], CONSTANTS["CUDA_R_32F"])
    for name, is_transposed in (("A", gemm.is_right_transposed), ("B", gemm.is_left_transposed)):
        code = CONSTANTS["CUBLAS_OP_T" if is_transposed else "CUBLAS_OP_N"]
        _set("MatmulDesc", operation, f"MATMUL_DESC_TRANS{name}", c_int(code))
    parts = [name for name in ("BIAS" * gemm.has_bias, gemm.activation) if name] or ["DEFAULT"]
    epilogue = sum(CONSTANTS[f"CUBLASLT_EPILOGUE_{name}"] for name in parts)
    _set("MatmulDesc", operation, "MATMUL_DESC_EPILOGUE", c_uint32(epilogue))

    @functools.cache  # A result that takes its addend's place must have the very same descriptor.
    def layout(dtype: DType, shape: tuple[int, ...], leading: int, stride: int) -> Handle:
        made = _create("MatrixLayout", CONSTANTS[TYPES[dtype]], *shape, leading)
        _set("MatrixLayout", made, "MATRIX_LAYOUT_BATCH_COUNT", c_int(count))
        _set("MatrixLayout", made, "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET", c_int64(stride))
        return made

    left, right, addend, result = strides
    return operation, [
        layout(gemm.dtype, (depth, columns) if gemm.is_right_transposed else (columns, depth), *right),
        layout(gemm.dtype, (rows, depth) if gemm.is_left_transposed else (depth, rows), *left),
        layout(gemm.result_dtype, (columns, rows), *addend),
        layout(gemm.result_dtype, (columns, rows), *result),
    ]


def preferences(workspace_bytes: int, alignments: Sequence[int]) -> Handle:
    made = _create("MatmulPreference")
    _set("MatmulPreference", made, "MATMUL_PREF_MAX_WORKSPACE_BYTES", c_uint64(workspace_bytes))
    # Partial sums stay float32, and are added in a fixed order.
    scheme = c_uint32(CONSTANTS["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"])
    _set("MatmulPreference", made, "MATMUL_PREF_REDUCTION_SCHEME_MASK", scheme)
    for name, alignment in zip("BACD", alignments, strict=False):
        _set("MatmulPreference", made, f"MATMUL_PREF_MIN_ALIGNMENT_{name}_BYTES", c_uint32(alignment))
    return made


class Blas:
    """For one thread at a time, on the current device. It allocates nothing, so a graph can hold its calls."""

    def __init__(self, workspace: Handle, workspace_bytes: int, *, allows_tf32: bool) -> None:
        declare_functions()
        self._handle = _create("")
        self._workspace = workspace
        self._workspace_bytes = workspace_bytes
        self._allows_tf32 = allows_tf32
        self._plans: dict[Any, _Plan] = {}

    def multiply(self, gemm: Gemm, addresses: Sequence[int], numbers: Sequence[int], stream: int) -> None:
        rows, columns, depth, inner, outer, *rest = numbers
        layouts = [rest[n : n + 4] for n in range(0, len(rest), 4)]
        dtypes = [gemm.dtype] * 2 + [gemm.result_dtype] * 3
        strides = tuple((leading, stride) for _, leading, stride, _ in layouts[:4])
        for turn in range(outer):
            for first in range(0, inner, LARGEST_BATCH):
                starts = [
                    address + (offset + first * stride + turn * leap) * dtype.itemsize
                    for address, (offset, _, stride, leap), dtype in zip(addresses, layouts, dtypes, strict=False)
                ]
                self._queue(gemm, (rows, columns, depth, min(inner - first, LARGEST_BATCH)), strides, starts, stream)

    def _queue(
        self, gemm: Gemm, sizes: tuple[int, ...], strides: Sequence[tuple[int, int]], starts: list[int], stream: int
    ) -> None:
        key = (gemm, sizes, strides, *(math.gcd(start, _ALIGNMENT) for start in starts))
        if key not in self._plans:
            if len(self._plans) == _KEPT_PLANS:
                self._plans.clear()
            self._plans[key] = self._plan(gemm, sizes, strides, starts)
        operation, layouts, algorithm = self._plans[key]
        left, right, addend, result, *bias = starts
        if bias:
            _set("MatmulDesc", operation, "MATMUL_DESC_BIAS_POINTER", c_void_p(*bias))
        a, b, c, d = (layout.address for layout in layouts)
        _call(
            "Matmul", self._handle.address, operation.address, ctypes.addressof(_ONE), right, a, left, b,
            ctypes.addressof(_ONE if gemm.has_addend else _ZERO), addend, c, result, d, ctypes.addressof(algorithm),
            self._workspace.address, self._workspace_bytes, stream,
        )  # fmt: skip

    def _plan(self, gemm: Gemm, sizes: tuple[int, ...], strides: Sequence[tuple[int, int]], starts: list[int]) -> _Plan:
        operation, layouts = describe(gemm, sizes, strides, allows_tf32=self._allows_tf32)
        if gemm.has_bias:  # The choice depends on its alignment.
            _set("MatmulDesc", operation, "MATMUL_DESC_BIAS_POINTER", c_void_p(starts[-1]))
        wishes = preferences(self._workspace_bytes, [math.gcd(start, _ALIGNMENT) for start in starts])
        found = _HEURISTIC_RESULT()
        count = c_int()
        handles = [x.address for x in (self._handle, operation, *layouts, wishes)]
        _call("MatmulAlgoGetHeuristic", *handles, 1, ctypes.addressof(found), ctypes.addressof(count))
        if not count.value:
            raise _failure(f"cuBLAS has no kernel for a {gemm.dtype} product of the sizes {list(sizes)}")
        return _Plan(operation, layouts, found)
