"""cuBLASLt as C functions, computed from raw addresses as its documentation defines them: column-major."""

import collections
import ctypes
from ctypes import POINTER, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import ml_dtypes
import numpy as np

TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
COMPUTE_32F, FAST_TF32 = 68, 77
RELU, BIAS, GELU = 2, 4, 32
INVALID_VALUE, NOT_SUPPORTED = 7, 15

_NEW, _ATTRIBUTE = POINTER(c_void_p), [c_void_p, c_int, c_void_p, c_size_t]
SIGNATURES = {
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
_LAYOUT = {5: ("count", c_int32), 6: ("stride", c_int64)}
_OPERATION = {3: ("transa", c_int32), 4: ("transb", c_int32), 7: ("epilogue", c_uint32), 8: ("bias", c_void_p)}
_PREFERENCE = {1: ("workspace", c_uint64), 3: ("schemes", c_uint32)} | {
    5 + n: (x, c_uint32) for n, x in enumerate("ABCD")
}

Product = collections.namedtuple("Product", "dtype result transa transb count compute epilogue has_addend")


class Cublas:
    def __init__(self, runtime):
        self._runtime, self._objects, self.products = runtime, runtime.objects, []
        self.relu = np.fmax  # NVIDIA does not say what becomes of NaN. This drops it.
        self.error = 0.0  # Added to every result, as by a faulty library.
        for name, types in SIGNATURES.items():
            setattr(self, name, ctypes.CFUNCTYPE(c_int, *types)(getattr(self, f"_{name}")))

    def _new(self, place, **fields):
        place[0] = self._runtime.new(fields)
        return 0

    def _drop(self, handle):
        del self._objects[handle]
        return 0

    def _set(self, attributes, handle, attr, buf, size):
        name, ctype = attributes[attr]
        self._objects[handle][name] = ctype.from_address(buf).value
        return 0 if size == ctypes.sizeof(ctype) else INVALID_VALUE

    def _cublasLtCreate(self, lightHandle):
        return self._new(lightHandle)

    def _cublasLtDestroy(self, lightHandle):
        return self._drop(lightHandle)

    def _cublasLtMatrixLayoutCreate(self, matLayout, type, rows, cols, ld):
        return self._new(matLayout, type=type, shape=(rows, cols), ld=ld, count=1, stride=0)

    def _cublasLtMatrixLayoutSetAttribute(self, matLayout, attr, buf, sizeInBytes):
        return self._set(_LAYOUT, matLayout, attr, buf, sizeInBytes)

    def _cublasLtMatrixLayoutDestroy(self, matLayout):
        return self._drop(matLayout)

    def _cublasLtMatmulDescCreate(self, matmulDesc, computeType, scaleType):
        return self._new(matmulDesc, compute=computeType, scale=scaleType, transa=0, transb=0, epilogue=1, bias=None)

    def _cublasLtMatmulDescSetAttribute(self, matmulDesc, attr, buf, sizeInBytes):
        return self._set(_OPERATION, matmulDesc, attr, buf, sizeInBytes)

    def _cublasLtMatmulDescDestroy(self, matmulDesc):
        return self._drop(matmulDesc)

    def _cublasLtMatmulPreferenceCreate(self, pref):
        return self._new(pref, workspace=0, **dict.fromkeys("ABCD", 256))

    def _cublasLtMatmulPreferenceSetAttribute(self, pref, attr, buf, sizeInBytes):
        return self._set(_PREFERENCE, pref, attr, buf, sizeInBytes)

    def _cublasLtMatmulPreferenceDestroy(self, pref):
        return self._drop(pref)

    def _refusal(self, operation, a, b, c, d):
        (m, k), (depth, n) = (x["shape"][:: -1 if operation[t] else 1] for x, t in ((a, "transa"), (b, "transb")))
        fits = k == depth and c["shape"] == d["shape"] == (m, n) and all(x["ld"] >= x["shape"][0] for x in (a, b, c, d))
        if min(m, n, k) < 1 or not fits or len({x["count"] for x in (a, b, c, d)}) > 1:
            return INVALID_VALUE
        computes = (COMPUTE_32F, FAST_TF32) if a["type"] == 0 else (COMPUTE_32F,)
        is_known = a["type"] == b["type"] and c["type"] == d["type"] and d["type"] in (0, a["type"])
        is_known &= operation["compute"] in computes and operation["scale"] == 0 and 0 < a["count"] <= 65535
        return 0 if is_known and (a["type"] != 14 or self._runtime.architecture >= 80) else NOT_SUPPORTED

    def _cublasLtMatmulAlgoGetHeuristic(
        self, lightHandle, operationDesc, Adesc, Bdesc, Cdesc, Ddesc, preference, requestedAlgoCount,
        heuristicResultsArray, returnAlgoCount,
    ):  # fmt: skip
        """The algorithm needs all the alignment that it was promised."""
        operation, *layouts, wishes = (
            self._objects[x] for x in (operationDesc, Adesc, Bdesc, Cdesc, Ddesc, preference)
        )
        bias = operation["bias"] or 16
        (c_uint64 * 12).from_address(heuristicResultsArray)[:5] = [*(wishes[x] for x in "ABCD"), min(bias & -bias, 16)]
        c_int.from_address(returnAlgoCount).value = 1
        return self._refusal(operation, *layouts)

    def _cublasLtMatmul(
        self, lightHandle, computeDesc, alpha, A, Adesc, B, Bdesc, beta, C, Cdesc, D, Ddesc, algo, workspace,
        workspaceSizeInBytes, stream,
    ):  # fmt: skip
        operation, *layouts = (dict(self._objects[x]) for x in (computeDesc, Adesc, Bdesc, Cdesc, Ddesc))
        addresses = A, B, C, D, operation["bias"] or 0
        is_aligned = not any(x % n for x, n in zip(addresses, (c_uint64 * 5).from_address(algo), strict=True))
        if not is_aligned or (C == D and Cdesc != Ddesc):
            return INVALID_VALUE
        self._runtime.view(workspace, workspaceSizeInBytes)
        factor, kept = (ctypes.c_float.from_address(x).value for x in (alpha, beta))
        names = [np.dtype(TYPES[x["type"]]).name for x in layouts[::3]]
        form = [operation[name] for name in ("transa", "transb")]
        self.products.append(
            Product(*names, *form, layouts[0]["count"], operation["compute"], operation["epilogue"], bool(kept))
        )
        self._runtime.calls["cublasLtMatmul"] += 1
        self._runtime.enqueue(stream, lambda: self._multiply(operation, layouts, addresses, factor, kept))
        return self._refusal(operation, *layouts)

    def _matrices(self, address, layout):
        dtype, (rows, columns), count = np.dtype(TYPES[layout["type"]]), layout["shape"], layout["count"]
        memory = self._runtime.view(
            address, ((count - 1) * layout["stride"] + (columns - 1) * layout["ld"] + rows) * dtype.itemsize
        )
        strides = [dtype.itemsize * step for step in (layout["stride"], 1, layout["ld"])]
        return np.ndarray((count, rows, columns), dtype, memory, 0, strides)

    def _multiply(self, operation, layouts, addresses, factor, kept):
        def rounded(x, is_transposed):
            x = (x.swapaxes(1, 2) if is_transposed else x).astype(np.float32)
            return (
                ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) if operation["compute"] == FAST_TF32 else x
            )

        a, b, c, d = map(self._matrices, addresses, layouts)
        assert not np.shares_memory(d, a) and not np.shares_memory(d, b)
        with np.errstate(all="ignore"):
            x = factor * (rounded(a, operation["transa"]) @ rounded(b, operation["transb"])) + self.error
            x = x + kept * c.astype(np.float32) if kept else x
            if operation["epilogue"] & BIAS:
                x = (
                    x
                    + self._runtime.view(addresses[4], d.shape[1] * d.itemsize)
                    .view(d.dtype)
                    .astype(np.float32)[:, None]
                )
            if operation["epilogue"] & GELU:
                x = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
            d[...] = self.relu(x, 0) if operation["epilogue"] & RELU else x
