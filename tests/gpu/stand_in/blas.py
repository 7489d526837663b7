"""cuBLAS as C functions, computed from raw addresses as its documentation defines them: column-major."""

import ctypes
from ctypes import POINTER, c_int, c_longlong, c_size_t, c_void_p

import ml_dtypes
import numpy as np

TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
COMPUTE_32F, FAST_TF32 = 68, 77
INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 7, 13, 15

_MATRIX = [c_void_p, c_int, c_int, c_longlong]
SIGNATURES = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasDestroy_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmStridedBatchedEx": [
        c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int,
        c_int,
    ],
}  # fmt: skip


class Cublas:
    def __init__(self, runtime):
        self._runtime, self.products = runtime, []
        for name, types in SIGNATURES.items():
            setattr(self, name, ctypes.CFUNCTYPE(c_int, *types)(getattr(self, f"_{name}")))

    def _cublasCreate_v2(self, handle):
        handle[0] = self._runtime.new({"stream": None, "workspace": None, "is_warm": False})
        return 0

    def _cublasDestroy_v2(self, handle):
        del self._runtime.objects[handle]
        return 0

    def _cublasSetStream_v2(self, handle, streamId):
        self._runtime.objects[handle].update(stream=streamId, workspace=None)
        return 0

    def _cublasSetWorkspace_v2(self, handle, workspace, workspaceSizeInBytes):
        self._runtime.objects[handle]["workspace"] = self._runtime.view(workspace, workspaceSizeInBytes)
        return 0

    def _cublasGemmStridedBatchedEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype,
        ldc, strideC, batchCount, computeType, algo,
    ):  # fmt: skip
        runtime, state = self._runtime, self._runtime.objects[handle]
        a_shape, b_shape = (k, m) if transa else (m, k), (n, k) if transb else (k, n)
        if min(m, n, k, batchCount) < 1 or lda < a_shape[0] or ldb < b_shape[0] or ldc < m:
            return INVALID_VALUE
        is_known = Atype == Btype and (Ctype, algo) == (0, -1) and (Atype != 14 or runtime.architecture >= 80)
        if not is_known or computeType not in ((COMPUTE_32F, FAST_TF32) if Atype == 0 else (COMPUTE_32F,)):
            return NOT_SUPPORTED
        if runtime.thread.is_capturing and (state["workspace"] is None or not state["is_warm"]):
            return EXECUTION_FAILED  # It would have to allocate.
        state["is_warm"] = True
        factor, kept = (ctypes.c_float.from_address(x).value for x in (alpha, beta))

        def matrices(address, code, shape, leading, stride):
            size, (rows, columns) = np.dtype(TYPES[code]).itemsize, shape
            count = (batchCount - 1) * stride + (columns - 1) * leading + rows
            memory = runtime.view(address, count * size)
            return np.ndarray((batchCount, *shape), TYPES[code], memory, 0, (stride * size, size, leading * size))

        def rounded(x, is_transposed):
            x = (x.swapaxes(1, 2) if is_transposed else x).astype(np.float32)
            return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) if computeType == FAST_TF32 else x

        def multiply():
            a, b = matrices(A, Atype, a_shape, lda, strideA), matrices(B, Btype, b_shape, ldb, strideB)
            c = matrices(C, Ctype, (m, n), ldc, strideC)
            assert not np.shares_memory(c, a) and not np.shares_memory(c, b)
            with np.errstate(all="ignore"):
                c[...] = factor * (rounded(a, transa) @ rounded(b, transb)) + (kept * c if kept else 0)

        self.products.append((np.dtype(TYPES[Atype]).name, transa, transb, batchCount, computeType))
        runtime.enqueue(state["stream"], multiply)
        return 0
