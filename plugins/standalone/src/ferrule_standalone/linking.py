"""Links objects into a shared library, for each object format."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping, Sequence

from ferrule_standalone.imports import IMPORTS
from ferrule_standalone.toolchain import Toolchain

_ANDROID_PAGE = 16384
_WASM_STACK = 1 << 18  # As in c/wasm.c.
_WASM_EXPORTS = (
    "ferrule_open_memory", "ferrule_run", "ferrule_free", "ferrule_last_error", "ferrule_enter_thread", "malloc",
    "free", "__stack_pointer",
)  # fmt: skip

# A program that was linked to onnxruntime asks for the symbol version of that release, and fails to start without it.
_ORT_VERSIONS = [f"VERS_1.{minor}.{patch}" for minor in range(14, 50) for patch in range(5)]
# On Windows it imports by number. The CPU's function is the second, or the third in a build with DirectML.
_APPEND = "OrtSessionOptionsAppendExecutionProvider"
_ORT_ORDINALS = ["OrtGetApiBase,@1", f"{_APPEND}_CPU,@2", f"third={_APPEND}_CPU,@3,NONAME", f"{_APPEND}_DML,@4"]


def link_shared(tools: Toolchain, result: str, objects: Sequence[str], *, ort_api: bool) -> list[str]:
    """Returns the names of the files that a user needs."""
    match tools.system.object_format:
        case "elf":
            _link_elf(tools, result, objects, _ORT_VERSIONS if ort_api else [])
        case "macho":
            _link_macho(tools, result, objects)
        case "coff":
            return [result, _link_coff(tools, result, objects, _ORT_ORDINALS if ort_api else [])]
    return [result]


def link_wasm(tools: Toolchain, result: str, objects: Sequence[str], *, is_shared: bool) -> None:
    """The host gives the memory, and the functions of `IMPORTS`."""
    imported = tools.write("imports.txt", "\n".join(IMPORTS["wasm32"]["env"][""]))
    options = ["--no-entry", "--strip-all", "--compress-relocations", "--gc-sections", "--fatal-warnings"]
    options += ["--import-memory", f"--max-memory={2**32}", "--stack-first", "-z", f"stack-size={_WASM_STACK}"]
    options += [f"--allow-undefined-file={imported}", *(f"--export={name}" for name in _WASM_EXPORTS)]
    if is_shared:
        options.append("--shared-memory")
    tools.run("wasm-ld", *options, *objects, "-o", result)
    path = tools.folder / result
    path.chmod(path.stat().st_mode & ~0o111)  # It is no program.


def _link_elf(tools: Toolchain, result: str, objects: Sequence[str], versions: Sequence[str]) -> None:
    stubs = [_elf_stub(tools, name, symbols) for name, symbols in IMPORTS[tools.system.name].items()]
    # -Bsymbolic keeps calls inside this library, although another model's exports the same names.
    options = ["-shared", "-Bsymbolic", "--no-undefined", "--gc-sections", "--icf=all", "--strip-all", "--eh-frame-hdr"]
    options += ["-z", "now", "-z", "noexecstack", "--hash-style=both", "--build-id=sha1", "-soname", result]
    if "android" in tools.system.triple:
        options += ["-z", f"max-page-size={_ANDROID_PAGE}"]
    if versions:
        options += ["--version-script", tools.write("versions.map", "".join(f"{name} {{}};\n" for name in versions))]
    tools.run("ld.lld", *options, *objects, *stubs, "-o", result)


def _elf_stub(tools: Toolchain, library: str, symbols: Mapping[str, Sequence[str]]) -> str:
    stem = "stub_" + library.replace(".", "_")
    lines = [f".globl {name}\n.type {name}, %function\n{name}:\n" for names in symbols.values() for name in names]
    options = ["-shared", "-soname", library]
    if "" not in symbols:
        script = "".join(f"{version} {{ {'; '.join(names)}; }};\n" for version, names in symbols.items())
        options += ["--version-script", tools.write(f"{stem}.map", script)]
    tools.run("ld.lld", *options, tools.compile(tools.write(f"{stem}.s", "".join(lines))), "-o", f"{stem}.so")
    return f"{stem}.so"


def _link_coff(tools: Toolchain, result: str, objects: Sequence[str], ordinals: Sequence[str]) -> str:
    """Returns the name of the import library, which a program links to."""
    stubs = []
    for library, symbols in IMPORTS[tools.system.name].items():
        definitions = tools.write(f"{library}.def", "\n".join([f"LIBRARY {library}", "EXPORTS", *symbols[""], ""]))
        stubs.append(f"{library}.lib")
        tools.run("dlltool", "-m", "i386:x86-64", "-d", definitions, "-l", stubs[-1])
    imports = result.removesuffix(".dll") + ".lib"
    options = ["-dll", "-noentry", "-nodefaultlib", "-Brepro", "-opt:ref", "-opt:icf", f"-implib:{imports}"]
    options += [f"-export:{ordinal}" for ordinal in ordinals]
    tools.run("lld-link", *options, *objects, *stubs, f"-out:{result}")
    return imports


def _link_macho(tools: Toolchain, result: str, objects: Sequence[str]) -> None:
    """Zig's own linker, since its LLD has no Mach-O. It always links the libSystem in its library folder."""
    platform = tools.system.name.partition("-")[0]
    version = re.sub(r"^.*-[a-z]+", "", tools.system.triple)
    if platform != "macos":  # Zig knows only macOS's.
        _write_system_stub(tools, platform)
    options = ["-dynamic", "-target", f"aarch64-{platform}.{version}", "-fno-compiler-rt", "-fstrip", "-OReleaseFast"]
    options += ["-dead_strip", "-headerpad_max_install_names", "-install_name", f"@rpath/{result}"]
    options += ["--zig-lib-dir", str(tools.library) if platform == "macos" else "."]
    tools.run("build-lib", *options, *objects, f"-femit-bin={result}")


def _write_system_stub(tools: Toolchain, platform: str) -> None:
    ((library, symbols),) = IMPORTS[tools.system.name].items()
    names = ", ".join([*(f"_{name}" for name in symbols[""]), "dyld_stub_binder"])
    stub = f"""--- !tapi-tbd
tbd-version: 4
targets: [ arm64-{platform} ]
install-name: '{library}'
exports:
  - targets: [ arm64-{platform} ]
    symbols: [ {names} ]
...
"""
    shutil.copytree(tools.library / "libc/darwin", tools.folder / "libc/darwin")
    tools.write("libc/darwin/libSystem.tbd", stub)
