"""Opens a model, and says what a file is when it is not one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile
from ferrule.formats.fields import ModelField
from ferrule.formats.model import Model, listing
from ferrule.formats.tensors import TensorReader
from ferrule.formats.weights import ExternalFiles, WeightBytes, WeightFile
from ferrule.formats.wire import Malformed, Message, Source
from ferrule.locks import cached_property, no_fork

# A file up to this size is read once, and may change afterwards.
SMALL_FILE = 2**21
DESCRIPTION = "ferrule.json"  # Of a folder that `ferrule compile` wrote.

_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer. Fetch the model itself with `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras file. Unpack it, or export the model to ONNX"),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model. Export the model to ONNX"),
    (0, b"GGUF", "a GGUF file. Use an ONNX export of the model"),
    *(
        (0, magic, "machine code. If `ferrule compile` wrote it, name its folder")
        for magic in (b"\x7fELF", b"MZ", b"\xcf\xfa\xed\xfe", b"\0asm")
    ),
    (4, b"ORTM", "in onnxruntime's .ort format. Use the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model. Convert it to ONNX"),
    (8, b'{"', "a safetensors file, which holds weights but no graph. Export the model to ONNX"),
    *((0, bytes([0x80, v]), "a pickle, such as a PyTorch checkpoint. Export the model to ONNX") for v in range(2, 6)),
)


class ModelSource:
    """A path, bytes or an `onnx.ModelProto`. External data lies beside a path, or else in `data_folder`.

    A file is opened at once, and parsed only when `model` is first asked for.
    """

    def __init__(
        self,
        source: Any,
        data_folder: str | os.PathLike[str] | None = None,
        load_domain: Callable[[str], None] = lambda _: None,
        supplied: Mapping[str, Any] | None = None,
    ) -> None:
        self._load_domain = load_domain
        self.path: Path | None = None
        self._content: WeightFile | WeightBytes
        if isinstance(source, str | os.PathLike):
            path = Path(os.fsdecode(source))
            self.name = f"'{path}'"
            self.path = path.absolute()
            if os.path.isdir(path):
                raise NoSuchFile(f"'{path}' is a folder, where an ONNX file is needed. {_advice_for_folder(path)}")
            file = WeightFile(path)
            self._content = WeightBytes(file.read(0, file.size).tobytes()) if file.size <= SMALL_FILE else file
            external = ExternalFiles(self.path.parent, path)
        else:
            source = source.SerializeToString() if hasattr(source, "SerializeToString") else source
            if not isinstance(source, bytes | bytearray | memoryview):
                raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
            self.name = "the model"
            self._content = WeightBytes(bytes(source))
            external = ExternalFiles(Path(data_folder).absolute() if data_folder else None)
        self._reader = TensorReader(self._content, external, supplied)
        self.close = self._reader.close

    @cached_property
    def model(self) -> Model:
        with self._content.whole() as data:
            return _parse(data, self.name, self._reader, self._load_domain)

    @property
    def data_files(self) -> list[str]:
        """Where the model says that its external data is."""
        return list(self._reader.external.files)

    def identity(self, data_file: str | None = None) -> str:
        """A checksum of the model's own file, or of a data file, which is opened."""
        file = self._content if data_file is None else self._reader.external.open(data_file, self.name)
        return file.identity()


def read_model(
    source: Any, data_folder: str | os.PathLike[str] | None = None, load_domain: Callable[[str], None] = lambda _: None
) -> Model:
    return ModelSource(source, data_folder, load_domain).model


def _parse(data: Source, name: str, reader: TensorReader, load_domain: Callable[[str], None]) -> Model:
    with no_fork:
        from ferrule.formats.importer import Importer  # With all operators, which a stored plan does not need.

    if len(data) == 0:
        raise InvalidArgument(f"{name} is empty. If it was downloaded, download it again.")
    try:
        message = Message(data, 0, len(data))
        if ModelField.GRAPH not in message:
            raise Malformed("it has no graph")
        if ModelField.OPSET_IMPORT not in message:
            raise Malformed("it names no opset")
        return Importer(message, reader, load_domain).run(name)
    except Malformed as error:
        raise InvalidProtobuf(f"{name} is {_what_it_is(data[:256], error)}.") from None
    except InvalidGraph as error:
        raise InvalidGraph(f"{name} is not valid: {error}") from None


def _advice_for_folder(folder: Path) -> str:
    if os.path.isfile(folder / DESCRIPTION):
        return "It holds a compiled model, which can only run. Name the file that it was compiled from."
    if models := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]):
        return f"Name one of those in it: {listing(map(str, models))}."
    return "It holds none. `ferrule export` writes one from a Hugging Face model."


def _what_it_is(start: bytes, error: Malformed) -> str:
    for offset, magic, description in _OTHER_FORMATS:
        if start.startswith(magic, offset):
            return f"not an ONNX model: it is {description}"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"<"):
        return "not an ONNX model: it is an HTML or XML page. Download the raw file, not the page that shows it"
    if text.startswith(b"{"):
        return "not an ONNX model: it is JSON. Give the binary .onnx file"
    if start.startswith(b"\x08"):
        return f"cut short or damaged: {error}. Download or export it again"
    return f"not an ONNX model: {error}"
