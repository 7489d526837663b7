"""A folder that `ferrule compile` wrote, in the place of an `Engine`. It needs no provider."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule.errors import Fail, FallbackWarning, FerruleError, InvalidArgument, NoSuchFile
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.declarations import with_shape
from ferrule.formats.model import Declaration, Model, listing, suggestion
from ferrule.graph import UNKNOWN, DType, Type, UnknownType
from ferrule.host import host_target
from ferrule.locks import no_fork
from ferrule.providers.selection import Request
from ferrule.session.feeds import Feeds
from ferrule.session.metadata import Interface, ModelMetadata
from ferrule.session.options import SessionOptions

DESCRIPTION = "ferrule.json"
FORMAT = 1
_MOST_DESCRIPTION_BYTES = 1 << 26
_PROVIDER = "CPUExecutionProvider"
_NAMES = ("cpu", _PROVIDER.lower())


@dataclass(frozen=True, slots=True)
class CompiledRoute:
    feeds: Feeds
    program: Any  # A `LibraryProgram`.
    positions: dict[str, int]


@dataclass(frozen=True)
class _Description:
    target: str
    library: str
    digest: str
    is_static: bool
    interface: Interface


class CompiledEngine:
    has_devices = False
    capturer = None
    compilations = 0

    def __init__(self, folder: str, options: SessionOptions, asked: Sequence[Request]) -> None:
        with no_fork:
            from ferrule.session.library import LibraryProgram

        self._folder = Path(folder)
        if options._initializers or options.optimized_model_filepath:
            raise self.lacks("graph to save, or to replace initializers in")
        if options.enable_profiling:
            raise self.lacks("clock around its kernels to profile them with")
        if others := [name for name, _ in asked if name.lower() not in _NAMES]:
            warnings.warn(f"'{folder}' is compiled for the CPU, and ignores {listing(others)}", FallbackWarning, 4)
        if not hasattr(threads := options.intra_op_num_threads, "__index__"):
            raise InvalidArgument(f"intra_op_num_threads is {threads!r}, but must be an integer")
        described = _read_description(self._folder / DESCRIPTION)
        self.interface = interface = described.interface
        self.inputs = interface.inputs
        self.output_types: list[Type] = [UNKNOWN] * len(interface.outputs)
        self.recordings: dict[int, Any] = {}
        path = self._library(described)
        cpu = next((given.get("target", "") for name, given in asked if name.lower() in _NAMES), "")
        try:
            program = LibraryProgram(path, described.digest, len(interface.outputs), max(int(threads), 0), str(cpu))
        except OSError as error:
            raise Fail(f"cannot load '{path}': {error}") from None
        self.provider_options = {_PROVIDER: {"target": program.cpu}}
        positions = {found.name: n for n, found in enumerate(interface.outputs)}
        self.main = CompiledRoute(Feeds(self.inputs, has_devices=False), program, positions)

    def _library(self, described: _Description) -> Path:
        if described.target != host_target() or described.is_static:
            kind = "a static archive" if described.is_static else f"code for {described.target}"
            raise InvalidArgument(
                f"'{self._folder}' holds {kind}, but Python needs a shared library for {host_target()}. "
                "Compile the model again, without --static or --target."
            )
        path = self._folder / described.library
        try:
            content = path.read_bytes()
        except OSError as error:
            raise NoSuchFile(f"cannot read the library '{path}': {error.strerror}") from None
        # The system's loader crashes on a library that is cut short.
        if hashlib.sha256(content).hexdigest() != described.digest:
            raise InvalidArgument(f"'{path}' is not the library that {DESCRIPTION} describes. Copy the folder again.")
        return path

    @property
    def model(self) -> Model:
        raise self.lacks("graph")

    def route(self, outputs: Sequence[str], feed: Mapping[str, Any]) -> CompiledRoute:
        known = self.main.positions
        for name in outputs:
            if name not in known:
                raise InvalidArgument(
                    f"the model has no output named {name!r}.{suggestion(name, known)} "
                    f"Its outputs are {listing(known)}."
                )
        return self.main

    def lacks(self, what: str) -> FerruleError:
        return Unsupported(f"'{self._folder}' is a compiled model, which has no {what}. Open the ONNX file instead.")

    def keep_plan(self) -> None:
        """It compiles nothing."""

    def release_memory(self) -> None:
        """The library keeps its arena until it is closed."""


def _read_description(path: Path) -> _Description:
    try:
        with path.open("rb") as file:
            found = json.loads(file.read(_MOST_DESCRIPTION_BYTES))
        if found["format"] > FORMAT:
            raise Unsupported(f"'{path}' has the format {found['format']}, which needs a later release of Ferrule")
        inputs = [_declaration(entry) for entry in found["inputs"]]
        outputs = [_declaration(entry) for entry in found["outputs"]]
        about = {name: found["metadata"][name] for name in ModelMetadata.__dataclass_fields__}
        interface = Interface(inputs, outputs, [], ModelMetadata(**about))
        library = Path(found["library"]).name
        return _Description(found["target"], library, found["library_sha256"], found["static"], interface)
    except OSError as error:
        raise NoSuchFile(f"cannot read '{path}': {error.strerror}") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InvalidArgument(f"'{path}' is damaged: {problem}. Copy it again, or compile the model again.") from None


def _declaration(entry: Mapping[str, Any]) -> Declaration:
    found = Declaration(entry["name"], UnknownType(DType[entry["type"].upper()]), None)
    sizes = entry["shape"] or ()
    if not isinstance(found.name, str) or not all(size is None or type(size) in (int, str) for size in sizes):
        raise ValueError(f"{entry!r:.80} is no tensor's name and shape")
    return found if entry["shape"] is None else with_shape(found, tuple(entry["shape"]))
