"""Matrix products through cuBLAS."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_float, c_int, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from ferrule.errors import EPFail, Fail
from ferrule.graph import DType
from ferrule_ep_cuda.handles import MEMORY_ADVICE, Handle
from ferrule_ep_cuda.libraries import cuda
from ferrule_simt import DeviceCall

_MATRIX = [c_void_p, c_int, c_int, c_longlong]  # Address, type, leading dimension, stride.
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasDestroy_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmStridedBatchedEx": [
        c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int, c_int,
    ],
}  # fmt: skip
CONSTANTS = {
    "CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "CUBLAS_COMPUTE_32F": 68, "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLAS_GEMM_DEFAULT": -1, "CUBLAS_STATUS_ALLOC_FAILED": 3, "CUDA_R_32F": 0, "CUDA_R_16F": 2, "CUDA_R_16BF": 14,
}  # fmt: skip
TYPES = {DType.FLOAT: "CUDA_R_32F", DType.FLOAT16: "CUDA_R_16F", DType.BFLOAT16: "CUDA_R_16BF"}

_ONE = c_float(1)
_ZERO = c_float(0)


@dataclass(frozen=True)
class Gemm(DeviceCall):
    """`result = left @ right` in float32, for each of a batch.

    The slots are those three. The numbers are rows, columns, depth and the batch's size, and then for each of the
    three its offset, the distance between its rows, and that between its matrices. A transposed factor lies column
    by column, so the second is the distance between its columns.
    """

    dtype: DType
    is_left_transposed: bool
    is_right_transposed: bool


def _call(name: str, *arguments: Any) -> None:
    status = getattr(cuda.cublas, name)(*arguments)
    if status == CONSTANTS["CUBLAS_STATUS_ALLOC_FAILED"]:
        raise Fail(f"cuBLAS is out of memory. {MEMORY_ADVICE}")
    if status:
        raise EPFail(f"{name} failed with the status {status}. Check that cuBLAS suits this driver and GPU.")


class Blas:
    """For one thread at a time, on the current device. With a workspace given, cuBLAS allocates nothing in a graph."""

    def __init__(self, workspace: Handle, workspace_bytes: int, *, allows_tf32: bool) -> None:
        for name, types in SIGNATURES.items():
            getattr(cuda.cublas, name).argtypes = types
        handle = c_void_p()
        _call("cublasCreate_v2", ctypes.byref(handle))
        self._handle = Handle(handle.value or 0, cuda.cublas.cublasDestroy_v2)
        self._workspace = workspace
        self._workspace_bytes = workspace_bytes
        self._allows_tf32 = allows_tf32

    def use_stream(self, stream: int) -> None:
        _call("cublasSetStream_v2", self._handle.address, stream)  # This resets the workspace.
        _call("cublasSetWorkspace_v2", self._handle.address, self._workspace.address, self._workspace_bytes)

    def multiply(self, gemm: Gemm, addresses: Sequence[int], numbers: Sequence[int]) -> None:
        rows, columns, depth, batch, *layouts = numbers
        dtypes = (gemm.dtype, gemm.dtype, DType.FLOAT)
        left, right, result = (
            (address + offset * dtype.itemsize, CONSTANTS[TYPES[dtype]], leading, stride)
            for address, dtype, offset, leading, stride in zip(
                addresses, dtypes, layouts[0::3], layouts[1::3], layouts[2::3], strict=True
            )
        )
        is_tf32 = self._allows_tf32 and gemm.dtype is DType.FLOAT
        # cuBLAS is column-major, so it sees every matrix transposed: it computes result' = right' @ left'.
        _call(
            "cublasGemmStridedBatchedEx",
            self._handle.address,
            CONSTANTS["CUBLAS_OP_T" if gemm.is_right_transposed else "CUBLAS_OP_N"],
            CONSTANTS["CUBLAS_OP_T" if gemm.is_left_transposed else "CUBLAS_OP_N"],
            columns,
            rows,
            depth,
            ctypes.addressof(_ONE),
            *right,
            *left,
            ctypes.addressof(_ZERO),
            *result,
            batch,
            CONSTANTS["CUBLAS_COMPUTE_32F_FAST_TF32" if is_tf32 else "CUBLAS_COMPUTE_32F"],
            CONSTANTS["CUBLAS_GEMM_DEFAULT"],
        )
