"""ONNX's tensors, as handles that read their data when asked."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from ferrule.errors import InvalidArgument, InvalidGraph
from ferrule.formats.fields import SparseTensorField, TensorField
from ferrule.formats.weights import ExternalFiles, WeightBytes, WeightFile
from ferrule.formats.wire import Message
from ferrule.graph import Array, Constant, DType, TensorType
from ferrule.graph.builder import MAX_RANK
from ferrule.graph.constants import SMALL
from ferrule.graph.dims import LARGEST_SIZE

_EXTERNAL = 1  # In TensorProto.DataLocation.

_PACKED_BITS = {
    **dict.fromkeys((DType.UINT2, DType.INT2), 2),
    **dict.fromkeys((DType.UINT4, DType.INT4, DType.FLOAT4E2M1), 4),
    **dict.fromkeys((DType.FLOAT6E2M3, DType.FLOAT6E3M2), 6),
}


def element_type(code: int, subject: str) -> DType:
    try:
        return DType(code)
    except ValueError:
        raise InvalidGraph(f"{subject} has the element type {code}, which ONNX does not define") from None


class TensorReader:
    """`file` holds the bytes of the messages. `supplied` holds initializers whose external files are not opened."""

    def __init__(
        self, file: WeightFile | WeightBytes, external: ExternalFiles, supplied: Mapping[str, Array] | None = None
    ) -> None:
        self._file = file
        self.external = external
        self._supplied = supplied or {}

    def close(self) -> None:
        self._file.close()
        self.external.close()

    def initializer(self, tensor: Message, name: str) -> Constant:
        subject = f"tensor '{name}'"
        if name not in self._supplied or tensor.integer(TensorField.DATA_LOCATION) != _EXTERNAL:
            return self.dense(tensor, subject)
        declared = TensorType(
            element_type(tensor.integer(TensorField.DATA_TYPE), subject),
            _shape(tensor.integers(TensorField.DIMS), subject),
        )
        constant = Constant.of(self._supplied[name])
        if constant.type != declared:
            raise InvalidArgument(f"the options replace '{name}' by {constant.type}, but in the model it is {declared}")
        return constant

    def dense(self, tensor: Message, subject: str) -> Constant:
        dtype = element_type(tensor.integer(TensorField.DATA_TYPE), subject)
        shape = _shape(tensor.integers(TensorField.DIMS), subject)
        count = math.prod(shape)
        if dtype is DType.STRING:
            texts = tensor.texts(TensorField.STRING_DATA, "surrogateescape")
            if len(texts) != count:
                raise InvalidGraph(f"{subject} has the shape {list(shape)}, but holds {len(texts)} strings")
            return Constant.of(np.array(texts, object).reshape(shape))
        is_raw = TensorField.RAW_DATA in tensor or tensor.integer(TensorField.DATA_LOCATION) == _EXTERNAL
        bits = _PACKED_BITS.get(dtype, 8 * dtype.itemsize)
        bits = 8 if bits == 6 and not is_raw else bits
        needed = (count * bits + 7) // 8
        found, read = self._locate(tensor, dtype, needed, subject)
        if found != needed:
            raise InvalidGraph(f"{subject} is {dtype}{list(shape)}, which takes {needed} bytes, but it has {found}")

        def load() -> Array:
            return _decode(read(), dtype, bits, count).reshape(shape)

        return Constant.of(load().copy()) if count <= SMALL else Constant(dtype, shape, load)

    def _locate(self, tensor: Message, dtype: DType, needed: int, subject: str) -> tuple[int, Callable[[], Array]]:
        """How many bytes the tensor has, and how to get them."""
        if tensor.integer(TensorField.DATA_LOCATION) == _EXTERNAL:
            entries = tensor.pairs(TensorField.EXTERNAL_DATA)
            file = self.external.open(entries.get("location", ""), subject)
            numbers = entries.get("offset") or "0", entries.get("length") or str(needed)
            if not all(number.isdecimal() and len(number) < 20 for number in numbers):
                raise InvalidGraph(f"{subject} has the offset {numbers[0]!r} and the length {numbers[1]!r}")
            offset = int(numbers[0])
            length = int(numbers[1]) or needed
            if offset + length > file.size:
                raise InvalidGraph(
                    f"{subject} lies at bytes {offset} to {offset + length} of '{file.path}', which has only "
                    f"{file.size}. The file is cut short or belongs to another model; download it again."
                )
            return length, functools.partial(file.read, offset, length)
        field = (
            TensorField.RAW_DATA
            if TensorField.RAW_DATA in tensor
            else TensorField.FLOAT_DATA
            if dtype in (DType.FLOAT, DType.COMPLEX64)
            else None
        )
        if field == TensorField.RAW_DATA or (
            field == TensorField.FLOAT_DATA and len(tensor.fields.get(field, ())) == 1
        ):
            start, end = tensor.spans(field)[-1]
            return end - start, functools.partial(self._file.read, start, end - start)
        data = _listed(tensor, dtype).view(np.uint8)
        return data.size, lambda: data

    def sparse(self, tensor: Message, subject: str) -> Constant:
        values, indices = (
            self.dense(tensor.message(field), subject).read()
            for field in (SparseTensorField.VALUES, SparseTensorField.INDICES)
        )
        shape = _shape(tensor.integers(SparseTensorField.DIMS), subject)
        bounds = np.array(shape if indices.ndim == 2 else math.prod(shape))
        fits = values.ndim == 1 and indices.dtype.kind == "i" and indices.shape == (values.size, *bounds.shape)
        if not fits or (indices < 0).any() or (indices >= bounds).any():
            raise InvalidGraph(f"{subject} is sparse, and its indices do not fit its values or shape {list(shape)}")

        def load() -> Array:
            dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            if indices.ndim == 2:
                dense[tuple(indices.T)] = values
            else:
                dense.reshape(-1)[indices] = values
            return dense

        return Constant(DType.from_numpy(values.dtype), shape, load)


def _shape(sizes: list[int], subject: str) -> tuple[int, ...]:
    if len(sizes) > MAX_RANK:
        raise InvalidGraph(f"{subject} has rank {len(sizes)}; the limit is {MAX_RANK}")
    if min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) >= LARGEST_SIZE:
        raise InvalidGraph(f"{subject} has the impossible shape {sizes}")
    return tuple(sizes)


def _listed(tensor: Message, dtype: DType) -> Array:
    """The elements of a tensor that lists them, laid out as raw data would be."""
    if dtype in (DType.FLOAT, DType.COMPLEX64):
        return tensor.floats(TensorField.FLOAT_DATA)
    if dtype in (DType.DOUBLE, DType.COMPLEX128):
        return tensor.floats(TensorField.DOUBLE_DATA, "<f8")
    field = (
        TensorField.INT64_DATA
        if dtype is DType.INT64
        else TensorField.UINT64_DATA
        if dtype in (DType.UINT32, DType.UINT64)
        else TensorField.INT32_DATA
    )
    return np.array(tensor.integers(field), np.int64).astype(f"<u{dtype.itemsize}")


def _decode(data: Array, dtype: DType, bits: int, count: int) -> Array:
    if dtype is DType.BOOL:
        return data != 0
    if bits == 6:
        digits = np.unpackbits(data, bitorder="little")[: 6 * count].reshape(count, 6)
        data = np.packbits(digits, axis=1, bitorder="little").reshape(count)
    elif bits < 8:
        packed = data
        per_byte = 8 // bits
        data = np.empty(packed.size * per_byte, np.uint8)
        for position in range(per_byte):
            data[position::per_byte] = packed >> (position * bits) & (2**bits - 1)
        data = data[:count]
    return data.view(dtype.numpy)
