"""Caches object code, and loads it into this process."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm

from ferrule.toolkit import cache, debug
from ferrule_ep_cpu.llvm.codegen import code_model, emit_object, lock
from ferrule_ep_cpu.llvm.ir import IrFunction, module_text
from ferrule_ep_cpu.target import Target

Kept = TypeVar("Kept")

_library_numbers = itertools.count()


def immortal(x: Kept) -> Kept:
    """Worker threads may still be running native code while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(x))
    return x


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts if the gap is over 2 GB. JITLink maps them together.
    return immortal(llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32"))


def object_code(functions: Sequence[IrFunction], target: Target, folder: Path | None) -> bytes:
    text = module_text(functions)
    debug.show("ir", str(target), text)
    return cached_code(text.encode(), lambda: text, target, folder)


def cached_code(subject: bytes, make_text: Callable[[], str], target: Target, folder: Path | None) -> bytes:
    """`subject` must change whenever the text would."""
    key = hashlib.sha256(f"{fingerprint(target)}\n".encode() + subject).hexdigest()[:40]
    code = None if folder is None or debug.enabled("asm") else cache.read(folder, key)
    if code is None:
        code = emit_object(make_text(), target)
        if folder is not None:
            cache.write(folder, key, code)
    return code


def fingerprint(target: Target) -> str:
    triple = target.triple or llvm.get_process_triple()
    return f"{llvmlite.__version__} {triple} {code_model(target)} {target.cpu} {sorted(target.features)}"


class Library:
    """Loaded functions. Their code is unmapped when this is dropped."""

    def __init__(self, code: bytes, names: Iterable[str], routines: Iterable[tuple[str, bytes]] = ()) -> None:
        """`routines` has the name and code of each function that `code` calls. They stay loaded, and are shared."""
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        with lock:
            for name, routine in routines:
                builder.import_symbol(name, _routine(name, routine).address(name))
            self._tracker = builder.link(_engine(), f"library{next(_library_numbers)}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])


@functools.cache
def _routine(name: str, code: bytes) -> Library:
    return Library(code, [name])


_shared: WeakValueDictionary[Hashable, Library] = WeakValueDictionary()


def shared_library(code: bytes, name: str, routines: tuple[tuple[str, bytes], ...]) -> Library:
    """Loaded once, for as long as any module has this code."""
    library = _shared.get((code, routines))
    if library is None:
        library = _shared[code, routines] = Library(code, [name], routines)
    return library
