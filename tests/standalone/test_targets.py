"""Each system and instruction set: run where there is an emulator, and otherwise linked."""

import json
import os
import struct
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import small_models
from harness import Refused, Runner, call

from ferrule_standalone import compile_model
from ferrule_standalone.objects import layout
from ferrule_standalone.systems import SYSTEMS, Cpu, System, find_system
from ferrule_standalone.toolchain import SOURCES


def assert_right(outcome, feed):
    expected = onnxruntime.InferenceSession(small_models.mixed().SerializeToString(), exact()).run(None, feed)
    for got, wanted in zip(outcome.outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3, strict=True)  # A code may round the other way.


def exact():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or its sums saturate without VNNI.
    return options


def test_the_best_instruction_set_is_picked_and_each_is_right(mixed):
    runner = Runner(mixed)
    feed = small_models.images()
    cpus = json.loads((mixed / "ferrule.json").read_text())["cpus"]
    assert cpus == ["amx", "avx512-vnni", "avx512", "avx2-vnni", "avx2"]
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    needs = dict(zip(cpus, ["amx_tile", "avx512_vnni", "avx512vl", "avx_vnni", "avx2"], strict=True))
    assert runner.run(feed).cpu == next(cpu for cpu in cpus if needs[cpu] in flags)
    for cpu in cpus:
        if needs[cpu] in flags:
            assert_right(runner.run(feed, cpu=cpu, threads=2), feed)
        else:
            with pytest.raises(Refused, match=f"this processor lacks the instruction set '{cpu}'"):
                runner.run(feed, cpu=cpu)


def test_a_model_without_integer_products_gets_no_code_for_vnni(encoder):
    assert json.loads((encoder / "ferrule.json").read_text())["cpus"] == ["avx512", "avx2"]


def test_a_processor_without_avx2_is_refused(mixed):
    runner = Runner(mixed)
    with pytest.raises(Refused, match=r"this processor has none of the instruction sets .* 'avx2'") as refused:
        runner.run(small_models.images(), ["qemu-x86_64", "-cpu", "Nehalem", *runner.command])
    assert refused.value.status == 5


def test_aarch64_under_qemu(tmp_path):
    runner = Runner(compile_model(small_models.mixed(), tmp_path, target="linux-aarch64"))
    feed = small_models.images()
    for processor, cpu in (("cortex-a76", "neon-dotprod"), ("cortex-a53", "neon")):
        outcome = runner.run(feed, [runner.command[0], "-cpu", processor, *runner.command[1:]], threads=2)
        assert outcome.cpu == cpu
        assert_right(outcome, feed)


def test_windows_under_wine(tmp_path):
    folder = compile_model(small_models.mixed(), tmp_path / "modèle", target="windows-x86_64", ort_api=True)
    runner = Runner(folder, tmp_path / "wine")
    feed = small_models.images()
    try:
        assert_right(runner.run(feed, threads=2), feed)
        assert_right(runner.run(feed, cpu="avx2"), feed)
        with pytest.raises(Refused, match="the feed lacks 'turns'"):
            runner.run({"image": feed["image"]})
    finally:
        call("wineserver", "--wait", env=runner.environment)


def test_nothing_assumes_pointers_of_64_bits(tmp_path, monkeypatch, encoder_file):
    """No target has narrower ones yet, so this adds one that runs here."""
    cpu = Cpu("sse2", "0", "generic", frozenset({"sse2"}))
    monkeypatch.setitem(SYSTEMS, "linux-i686", System("linux-i686", "i686-unknown-linux-gnu", "elf", "linux.c", (cpu,)))

    def run(model, name, feed):
        folder = compile_model(model, tmp_path / name, target="linux-i686", static=True)
        options = ["-m32", "-Wl,--no-as-needed", "-latomic"]  # This ABI aligns an int64 too loosely for instructions.
        return Runner(folder, c_options=options).run(feed, threads=2)

    feed = small_models.images()
    assert_right(run(small_models.mixed(), "mixed", feed), feed)
    feed = small_models.tokens(3, 70)
    expected = onnxruntime.InferenceSession(encoder_file).run(None, feed)
    for got, wanted in zip(run(encoder_file, "encoder", feed).outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


def macho_commands(content):
    count, start = struct.unpack_from("<I", content, 16)[0], 32
    for _ in range(count):
        kind, length = struct.unpack_from("<II", content, start)
        yield kind, content[start + 8 : start + length]
        start += length


@pytest.mark.parametrize(("target", "platform"), [("macos-arm64", 1), ("ios-arm64", 2)])
def test_apples_libraries_link(tmp_path, target, platform):
    content = (compile_model(small_models.mixed(), tmp_path, target=target) / "libmodel.dylib").read_bytes()
    arm64, dylib, load_dylib, build_version = 0x0100000C, 6, 0xC, 0x32
    assert struct.unpack_from("<I4xI", content, 4) == (arm64, dylib)
    commands = list(macho_commands(content))
    assert [body[0] for kind, body in commands if kind == build_version] == [platform]
    assert [body[16:].rstrip(b"\0") for kind, body in commands if kind == load_dylib] == [b"/usr/lib/libSystem.B.dylib"]


def test_androids_library_links_with_large_pages(tmp_path):
    library = compile_model(small_models.mixed(), tmp_path, target="android-arm64") / "libmodel.so"
    described = call("readelf", "--wide", "--file-header", "--segments", "--dynamic", library)
    assert "AArch64" in described and "[libc.so]" in described and "libc.so.6" not in described
    assert {line.split()[-1] for line in described.splitlines() if " LOAD " in line} == {"0x4000"}


@pytest.mark.parametrize("target", [name for name in SYSTEMS if name != "webgpu"])  # Its fallback is wasm32.
def test_all_arithmetic_links(tmp_path, target):
    """The linker fails on a function that the target's list of imports lacks."""
    folder = compile_model(small_models.arithmetic(), tmp_path, target=target, cpus=[SYSTEMS[target].cpus[-1].name])
    described = json.loads((folder / "ferrule.json").read_text())
    assert b"fmod" in (folder / described["library"]).read_bytes()


def test_the_same_model_gives_the_same_bytes_for_every_target(tmp_path):
    onnx.save(small_models.encoder(), tmp_path / "model.onnx")
    program = f"""if True:
        import sys, ferrule_standalone
        for target, cpu in { {name: x.cpus[0].name for name, x in SYSTEMS.items() if name != "webgpu"} }.items():
            for static in (False, True) if target.startswith(("windows", "macos")) else (False,):
                out = f"{{sys.argv[1]}}/{{target}}{{static}}"
                ferrule_standalone.compile_model("model.onnx", out, target=target, static=static, cpus=[cpu])"""
    folders = [tmp_path / "a", tmp_path / "another place"]
    for seed, folder in enumerate(folders):
        call(sys.executable, "-c", program, folder, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": str(seed)})
    first, second = ({x.relative_to(folder): x.read_bytes() for x in folder.glob("*/*")} for folder in folders)
    assert len(first) == 39
    assert [name for name in first if first[name] != second[name]] == []


def test_the_bytes_do_not_depend_on_what_the_process_compiled_before(tmp_path):
    attention = "g (float[b, n, 32] q, float[b, 32, n] k) => (y) { s = MatMul(q, k) p = Softmax(s) y = MatMul(p, q) }"
    onnx.save(small_models.parse(attention), tmp_path / "earlier.onnx")
    onnx.save(small_models.mixed(), tmp_path / "model.onnx")
    program = """if True:
        import sys, ferrule_standalone
        for model in sys.argv[2:]:
            ferrule_standalone.compile_model(model, sys.argv[1], cpus=["avx2"])"""
    call(sys.executable, "-c", program, "alone", "model.onnx", cwd=tmp_path)
    call(sys.executable, "-c", program, "after", "earlier.onnx", "model.onnx", cwd=tmp_path)
    is_same = (tmp_path / "alone/libmodel.so").read_bytes() == (tmp_path / "after/libmodel.so").read_bytes()
    assert is_same


@pytest.mark.parametrize("name", ["linux-arm64", "Linux-AArch64"])
def test_an_architecture_has_several_names(name):
    assert find_system(name).name == "linux-aarch64"


def test_the_runtime_compiles_without_a_warning(tmp_path):
    (tmp_path / "layout.h").write_text(layout())
    options = ["-fsyntax-only", "-ffreestanding", "-Wall", "-Werror", '-DFERRULE_SYSTEM="linux.c"', "-DFERRULE_ORT_API"]
    call("gcc", *options, f"-I{tmp_path}", SOURCES / "runtime.c")
