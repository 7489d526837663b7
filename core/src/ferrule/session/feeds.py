"""Checks a feed, and brings its values into the form that providers rely on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument, MissingInput
from ferrule.formats.model import Declaration, describe, listing, suggestion
from ferrule.graph import Array, DType, MapType, OptionalType, SequenceType, Type
from ferrule.graph.builder import MAX_RANK
from ferrule.providers.devices import Buffer, move
from ferrule.session.values import OrtValue

_USABLE = 0x101  # NumPy's flags for C-contiguous and aligned.


class Feeds:
    """The inputs of one program. With `has_devices`, a buffer may stay where it is."""

    def __init__(self, inputs: Sequence[Declaration], *, has_devices: bool) -> None:
        self._inputs = inputs
        self._has_devices = has_devices
        self._expected = [(found.name, _plain_dtype(found.type)) for found in inputs]

    def take_as_is(self, feed: Mapping[str, Any]) -> list[Any] | None:
        """The inputs in order, if the feed is exactly the right arrays. Almost every feed is."""
        inputs = []
        try:
            for name, dtype in self._expected:
                x = feed[name]
                if type(x) is not np.ndarray or x.dtype is not dtype or x.flags.num & _USABLE != _USABLE:
                    return None
                inputs.append(x)
        except (LookupError, TypeError):
            return None
        return inputs if len(inputs) == len(feed) else None

    def convert(self, feed: Mapping[str, Any]) -> list[Any]:
        names = dict(self._expected)
        for name in feed:
            if name not in names and feed[name] is not None:
                raise InvalidArgument(
                    f"the model has no input named {name!r}.{suggestion(name, names)} Its inputs are {listing(names)}."
                )
        required = (found.name for found in self._inputs if not isinstance(found.type, OptionalType))
        if missing := [name for name in required if feed.get(name) is None]:
            raise MissingInput(f"the feed lacks {listing(missing)}. It has {listing(feed)}.")
        return [self._value(feed.get(found.name), found.type, f"input '{found.name}'") for found in self._inputs]

    def check_shapes(self, inputs: Sequence[Any]) -> None:
        for found, x in zip(self._inputs, inputs, strict=True):
            # Exporters also write a scalar's shape where they do not know the rank.
            if not found.shape or not hasattr(x, "shape"):
                continue
            declared = f"[{', '.join('?' if size is None else str(size) for size in found.shape)}]"
            problem = f"input '{found.name}' has the shape {list(x.shape)}, but the model expects {declared}"
            if len(x.shape) != len(found.shape):
                hint = " Is the batch axis missing?" if len(x.shape) + 1 == len(found.shape) else ""
                raise InvalidArgument(f"{problem}: rank {len(found.shape)}, not {len(x.shape)}.{hint}")
            for axis, (size, expected) in enumerate(zip(x.shape, found.shape, strict=True)):
                if isinstance(expected, int) and size != expected:
                    raise InvalidArgument(f"{problem}: axis {axis} must have the size {expected}, not {size}.")

    def _value(self, data: Any, expected: Type, subject: str) -> Any:
        if isinstance(data, OrtValue):
            data = data.data
        if isinstance(expected, OptionalType):
            return None if data is None else self._value(move(data, None), expected.element, subject)
        if isinstance(expected, SequenceType):
            if not isinstance(data, list | tuple):
                raise _wrong_kind(subject, data, expected, "a list")
            items = (self._value(item, expected.element, f"item {i} of {subject}") for i, item in enumerate(data))
            return [move(item, None) for item in items]
        if isinstance(expected, MapType):
            return _map(data, expected, subject)
        tensor = _tensor(data, expected.dtype, subject)
        return tensor if self._has_devices else move(tensor, None)


def _plain_dtype(found: Type) -> np.dtype[Any] | None:
    dtype = getattr(found, "dtype", None)
    return None if dtype in (None, DType.STRING) else dtype.numpy


def _wrong_kind(subject: str, data: Any, expected: Type, needed: str) -> InvalidArgument:
    return InvalidArgument(f"{subject} is a {type(data).__name__}, but must be {needed}: {describe(expected)}")


def _map(data: Any, expected: MapType, subject: str) -> dict[Any, Any]:
    if isinstance(data, list) and len(data) == 1:
        data = data[0]
    if not isinstance(data, Mapping):
        raise _wrong_kind(subject, data, expected, "a dict")
    keys = _tensor(list(data), expected.key, f"a key of {subject}")
    values = _tensor(list(data.values()), getattr(expected.element, "dtype", None), f"a value of {subject}")
    if keys.shape != values.shape or len(keys.shape) != 1:
        raise InvalidArgument(f"{subject} must map single keys to single values")
    return dict(zip(np.asarray(keys).tolist(), np.asarray(values).tolist(), strict=True))


def _tensor(data: Any, dtype: DType | None, subject: str) -> Array | Buffer:
    if isinstance(data, list | tuple | int | float | str) and not isinstance(data, np.generic):
        data = _from_python(data, dtype, subject)
    elif not isinstance(data, Buffer):
        try:
            if not hasattr(data, "__array__"):
                raise TypeError("it is no array or list")
            data = np.asarray(data)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidArgument(f"{subject} is a {type(data).__name__}, but must be a tensor: {error}") from None
    try:
        actual = DType.from_numpy(data.dtype)
    except TypeError as error:
        raise InvalidArgument(f"{subject}: {error}") from None
    if dtype not in (None, actual):
        assert dtype is not None
        raise InvalidArgument(
            f"{subject} is {data.dtype.name}, but the model expects tensor({dtype}). "
            f"Convert it with .astype('{dtype.numpy.name}')."
        )
    if len(data.shape) > MAX_RANK:
        raise InvalidArgument(f"{subject} has rank {len(data.shape)}; the limit is {MAX_RANK}")
    if isinstance(data, Buffer):
        return data
    return _strings(data, subject) if actual is DType.STRING else np.require(data, actual.numpy, ["C", "A"])


def _from_python(data: Any, dtype: DType | None, subject: str) -> Array:
    """Lists are cast to the input's type, as in onnxruntime. Arrays never are."""
    try:
        array = np.array(data, None if dtype is None else dtype.numpy)
        if dtype is not DType.STRING and np.array(data).dtype.kind in "OUS" and array.dtype.kind not in "US":
            raise TypeError("not all of its items are numbers")
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{subject} cannot be read as tensor({dtype}): {error}") from None
    return array


def _strings(data: Array, subject: str) -> Array:
    items = data.reshape(-1).tolist()
    if set(map(type, items)) <= {str}:  # Several times faster than the loop.
        return data.astype(object, order="C", subok=False)
    for position, item in enumerate(items):
        if isinstance(item, bytes):
            items[position] = item.decode("utf-8", "surrogateescape")
        elif isinstance(item, int | float) or item is None:  # A data frame's missing text is None or NaN.
            items[position] = str(item)
        elif not isinstance(item, str):
            raise InvalidArgument(f"{subject} must hold strings, but item {position} is a {type(item).__name__}")
    return np.array(items, object).reshape(data.shape)
