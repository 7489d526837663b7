"""Writes an ONNX file whose weights are read one at a time. An old file stays whole until the new one is."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ferrule.errors import Fail
from ferrule.formats.model import MAX_EMBEDDED_BYTES
from ferrule.graph import Constant

if TYPE_CHECKING:
    import onnx

_SMALLEST_EXTERNAL_BYTES = 1024  # Shape inference reads small tensors, and only from the model itself.
_PAGE_BYTES = 4096  # A tensor that starts a page can be mapped.


def write_onnx(
    model: onnx.ModelProto,
    weights: Sequence[tuple[onnx.TensorProto, Constant]],
    path: Path,
    most_embedded: int = MAX_EMBEDDED_BYTES,
) -> int:
    """Fill each of these tensors of `model` from its constant, and save it. Returns the bytes written.

    If the weights take over `most_embedded` bytes, they go into `PATH.data`.
    """
    if sum(constant.size * constant.dtype.itemsize for _, constant in weights) <= most_embedded:
        fill(weights)
        return write_bytes(model.SerializeToString(), path)
    data_path = path.with_name(f"{path.name}.data")
    with _replacing(path) as file, _replacing(data_path) as data:
        fill(weights, data, data_path.name)
        return file.write(model.SerializeToString()) + data.tell()


def fill(
    weights: Sequence[tuple[onnx.TensorProto, Constant]], data: IO[bytes] | None = None, location: str = ""
) -> None:
    """With `data`, large weights go to that file, which the model knows as `location`."""
    from onnx import external_data_helper, numpy_helper  # Reading a model does without this slow import.

    for tensor, constant in weights:
        whole = numpy_helper.from_array(constant.read(), tensor.name)
        if data is not None and len(raw := whole.raw_data) >= _SMALLEST_EXTERNAL_BYTES:
            offset = data.seek(-data.tell() % _PAGE_BYTES, os.SEEK_CUR)
            external_data_helper.set_external_data(whole, location, offset, data.write(raw))
            whole.ClearField("raw_data")
        tensor.CopyFrom(whole)


def write_bytes(data: bytes, path: str | os.PathLike[str]) -> int:
    with _replacing(Path(path)) as file:
        return file.write(data)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """The old file may be the one that the weights come from."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("xb") as file:
            yield file
        temporary.replace(path)
    except OSError as error:
        raise Fail(f"cannot write '{path}': {error.strerror}") from None
    finally:
        temporary.unlink(missing_ok=True)
