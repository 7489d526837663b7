"""Programs that were built for onnxruntime, after its library is swapped for a compiled model's."""

import os
import re
import shutil
from pathlib import Path

import pytest
from examples import assert_embeds, npm_install
from harness import PROGRAMS, VALGRIND, call

from ferrule_standalone import compile_model
from ferrule_standalone.toolchain import SOURCES

ROOT = Path(os.environ.get("ONNXRUNTIME_ROOT", "absent"))
HEADERS = ROOT / "include/onnxruntime/core/session"
needs_headers = pytest.mark.skipif(not HEADERS.exists(), reason="it needs onnxruntime-cpp in ONNXRUNTIME_ROOT")


def swap(compiled, folder):
    shutil.copyfile(compiled / "libmodel.so", folder / "libonnxruntime.so.1")
    shutil.copy(compiled / "model.weights", folder)


@pytest.mark.skipif(not shutil.which("npm"), reason="it needs Node")
def test_unmodified_onnxruntime_node(encoder, encoder_file, tmp_path):
    npm_install(tmp_path, "onnxruntime-node@1.31")
    (library,) = tmp_path.glob("node_modules/onnxruntime-node/bin/*/linux/x64/libonnxruntime.so.1")
    swap(encoder, library.parent)
    shutil.copy(PROGRAMS / "on_onnxruntime.mjs", tmp_path)
    assert_embeds(call("node", "on_onnxruntime.mjs", encoder_file, cwd=tmp_path), encoder_file)


@needs_headers
def test_a_cpp_program_that_was_linked_to_onnxruntime(encoder, encoder_file, tmp_path):
    program = tmp_path / "program"
    linked = [ROOT / "lib/libonnxruntime.so", "-Wl,--allow-shlib-undefined", "-Wl,-rpath,$ORIGIN"]
    call("g++", "-std=c++17", f"-I{HEADERS}", PROGRAMS / "on_onnxruntime.cpp", *linked, "-o", program)
    swap(encoder, tmp_path)
    assert_embeds(call(*VALGRIND, program, encoder_file), encoder_file)
    assert_embeds(call(program, encoder), encoder_file)


def test_a_dll_has_the_ordinals_that_programs_import(encoder_file, tmp_path):
    folder = compile_model(encoder_file, tmp_path, target="windows-x86_64", cpus=["avx2"], ort_api=True)
    listed = call("objdump", "-p", folder / "model.dll")
    names = dict(
        re.findall(r"^\t\[ *(\d)\] Ort(?:SessionOptionsAppendExecutionProvider_)?(\w+)$", listed, re.MULTILINE)
    )
    addresses = dict(re.findall(r"\+base\[ *(\d)\] (\w+) Export RVA", listed))
    assert [names[index] for index in "013"] == ["GetApiBase", "CPU", "DML"]
    assert addresses["2"] == addresses["3"] != addresses["4"]


@needs_headers
def test_the_table_has_the_order_of_onnxruntimes_header(tmp_path):
    names = re.findall(r"^(?:WORKS|AS|MISSING)\((\w+)", (SOURCES / "ort/functions.h").read_text(), re.MULTILINE)
    lines = [f'_Static_assert(offsetof(OrtApi, {name}) == {8 * n}, "{name}");' for n, name in enumerate(names)]
    lines.append(f'_Static_assert(sizeof(OrtApi) == {8 * len(names)}, "the count");')
    (tmp_path / "order.c").write_text("\n".join(["#include <stddef.h>", "#include <onnxruntime_c_api.h>", *lines]))
    call("gcc", "-fsyntax-only", f"-I{HEADERS}", tmp_path / "order.c")
