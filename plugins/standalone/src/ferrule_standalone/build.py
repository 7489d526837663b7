"""From a model to its folder."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import Fail, InvalidArgument
from ferrule.formats import Declaration, Model
from ferrule.graph import Array, DType
from ferrule.runtime import AheadCompiler
from ferrule.toolkit import usable_cores
from ferrule_ep_cpu.ahead import AheadProvider, driver_object, kernels_object, layout_header
from ferrule_standalone import web
from ferrule_standalone.c_source import literal, struct
from ferrule_standalone.linking import link_shared, link_wasm
from ferrule_standalone.systems import Cpu, System, find_system
from ferrule_standalone.tables import Tables, dtype_of
from ferrule_standalone.toolchain import SOURCES, Toolchain
from ferrule_standalone.weights import WeightsFile

DESCRIPTION = "ferrule.json"
HEADER = "ferrule.h"
FORMAT = 1
API_VERSION = 1

_CHECKSUM_CHUNK = 1 << 24

_runtimes: dict[tuple[System, bool, bool], bytes] = {}  # It takes Clang longer than all else in a small model.


@dataclass(frozen=True)
class _Settings:
    name: str
    system: System
    cpus: tuple[Cpu, ...]
    static: bool
    ort_api: bool

    @property
    def weights_file(self) -> str:
        return f"{self.name}.weights"

    @property
    def library_file(self) -> str:
        return self.system.library_file(self.name, static=self.static)

    def symbol(self, role: str) -> str:
        return f"ferrule_{role}_{self.name}"


def compile_model(
    model: Any,
    out: str | os.PathLike[str],
    *,
    target: str | None = None,
    cpus: Sequence[str] = (),
    name: str = "model",
    static: bool = False,
    ort_api: bool = False,
    sizes: Mapping[str, int] | None = None,
    examples: Sequence[Mapping[str, Array]] = (),
) -> Path:
    """Compile a path, bytes or an `onnx.ModelProto` into the folder `out`, and return that.

    The arguments are those of `ferrule compile`. A failure leaves the files in `out` as they were.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InvalidArgument(f"the name {name!r} must be a letter and up to 63 more letters, digits or underscores")
    system = find_system(target)
    settings = _Settings(name, system, system.chosen_cpus([cpus] if isinstance(cpus, str) else cpus), static, ort_api)
    is_for_web = system.object_format == "wasm"
    if is_for_web and (static or ort_api):
        raise InvalidArgument(f"--static and --ort-api are for C libraries, and not for the target {system.name}")
    if system.name == "webgpu" and importlib.util.find_spec("ferrule_simt") is None:
        raise Fail(
            "the target webgpu needs the package ferrule-simt, which holds its kernels. In Ferrule's repository, run: "
            "pip install ./core ./plugins/simt"
        )
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    folder = Path(out)
    if folder.exists() and not folder.is_dir():
        raise InvalidArgument(f"'{folder}' is a file, but a compiled model is a folder")
    loaded = ferrule.load_model(source)
    with contextlib.closing(loaded):
        feeds = [{key: np.asarray(x) for key, x in feed.items()} for feed in examples]
        compiler = AheadCompiler(loaded, sizes or {}, feeds)
        is_new = not folder.exists()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # On the same file system, so that each file arrives whole, and a running program keeps the one it mapped.
            with tempfile.TemporaryDirectory(prefix=".ferrule-", dir=folder) as work:
                tools = Toolchain(system, Path(work).absolute())
                if is_for_web:
                    files = _build_for_web(settings, tools, loaded, compiler)
                else:
                    files = _build(settings, tools, loaded, compiler, source)
                for file in files:
                    os.replace(tools.folder / file, folder / file)
        except OSError as error:
            raise Fail(f"cannot write the compiled model to '{folder}': {error}") from None
        finally:
            if is_new and folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
    return folder


def _build(settings: _Settings, tools: Toolchain, model: Model, compiler: AheadCompiler, source: Any) -> list[str]:
    """Returns the names of the files to keep, with the description last."""
    with (tools.folder / settings.weights_file).open("wb") as file:
        weights = WeightsFile(file)
        tables = Tables(f"{settings.symbol('own')}_", weights)
        for cpu in reversed(settings.cpus):
            modules = compiler.modules(AheadProvider(cpu.target(settings.system)))
            tables.add(cpu, [*modules, *compiler.refusals])
            del modules  # With their packed weights.
        identity = weights.finish()
    cpus = [cpu for cpu in settings.cpus if cpu in tables.kernels]
    fields = _fields(settings, tables, compiler, identity, weights.size)
    if settings.ort_api:
        fields |= _for_onnxruntime(tables, model, source)
    objects = _objects(settings, tools, tables, fields)
    if settings.static:
        tools.archive(settings.library_file, objects)
        libraries = [settings.library_file]
    else:
        libraries = link_shared(tools, settings.library_file, objects, ort_api=settings.ort_api)
    shutil.copyfile(SOURCES / HEADER, tools.folder / HEADER)
    description = _description(settings, cpus, model, compiler, tools.folder / settings.library_file)
    tools.write(DESCRIPTION, json.dumps(description, indent=2) + "\n")
    return [settings.weights_file, *libraries, HEADER, DESCRIPTION]


def _build_for_web(settings: _Settings, tools: Toolchain, model: Model, compiler: AheadCompiler) -> list[str]:
    """An engine refuses a module that holds any instruction that it lacks, so each instruction set gets its own."""
    with (tools.folder / settings.weights_file).open("wb") as file:
        weights = WeightsFile(file)
        tables = {cpu: Tables(f"{settings.symbol('own')}_", weights) for cpu in settings.cpus}
        for cpu, own in tables.items():
            own.add(cpu, [*compiler.modules(AheadProvider(cpu.target(settings.system))), *compiler.refusals])
            web.require_addressable(weights.size)
        identity = weights.finish()
    on_gpu = _write_gpu_files(settings, tools, compiler) if settings.system.name == "webgpu" else {}
    modules = []
    for cpu, own in tables.items():
        objects = _objects(settings, tools, own, _fields(settings, own, compiler, identity, weights.size))
        for is_shared in (False, True):
            name = f"{settings.name}.{cpu.name}{'.threads' if is_shared else ''}.wasm"
            link_wasm(tools, name, objects, is_shared=is_shared)
            modules.append(web.describe_module(tools.folder / name, cpu, is_shared))
    description = _description(settings, settings.cpus, model, compiler, tools.folder / modules[0]["file"])
    description["wasm"] = {
        "modules": modules,
        "weights": web.describe_weights(tools.folder / settings.weights_file, identity),
    }
    if on_gpu:
        description["webgpu"] = on_gpu
    tools.write(DESCRIPTION, json.dumps(description, indent=2) + "\n")
    listed = [entry["file"] for entry in (*modules, *on_gpu.values())]
    return [settings.weights_file, *listed, *web.write_loader(tools), DESCRIPTION]


def _write_gpu_files(settings: _Settings, tools: Toolchain, compiler: AheadCompiler) -> dict[str, Any]:
    from ferrule_standalone.web.gpu_program import write_gpu_files

    evaluator = AheadProvider(settings.system.baseline).evaluator
    return write_gpu_files(tools, settings.name, compiler, evaluator)


def _fields(
    settings: _Settings, tables: Tables, compiler: AheadCompiler, identity: bytes, weights_bytes: int
) -> dict[str, Any]:
    """Of `FerruleCode`."""
    cpus = [cpu for cpu in settings.cpus if cpu in tables.kernels]
    return {
        "inputs": tables.declarations(compiler.inputs),
        "input_count": len(compiler.inputs),
        "outputs": tables.declarations(compiler.outputs),
        "output_count": len(compiler.outputs),
        "tiers": tables.source.array("Tier", map(tables.tier, cpus)),
        "tier_count": len(cpus),
        "weights_file": literal(settings.weights_file),
        "weights_id": literal(identity),
        "weights_bytes": weights_bytes,
    }


def _objects(settings: _Settings, tools: Toolchain, tables: Tables, fields: Mapping[str, object]) -> list[str]:
    system = settings.system
    tools.write("layout.h", layout())
    run, work, code = (settings.symbol(role) for role in ("driver", "worker", "code"))
    definition = struct(format="FERRULE_FORMAT", run=run, work=work, **fields)
    ending = [
        f"int64_t {run}(Frame *), {work}(Pool *, int64_t);",
        f"static const FerruleCode code = {definition};",
        f"FERRULE_API const FerruleCode *{code}(void) {{ return &code; }}",
    ]
    tools.write("tables.c", "\n".join([*tables.source.lines, *ending, ""]))
    linkage = {"FERRULE_STATIC": int(settings.static)}
    services = {"FERRULE_SYSTEM": f'"{system.services}"', "FERRULE_ORT_API": int(settings.ort_api)}

    def runtime() -> str:
        key = system, settings.static, settings.ort_api
        if key not in _runtimes:
            _runtimes[key] = (tools.folder / tools.compile(SOURCES / "runtime.c", linkage | services)).read_bytes()
        return tools.write("runtime.o", _runtimes[key])

    def kernels(cpu: Cpu) -> str:
        named = {name: kernel for kernel, name in tables.kernels[cpu].items()}
        return tools.write(f"kernels-{cpu.name}.o", kernels_object(named, cpu.target(system)))

    with ThreadPoolExecutor(usable_cores()) as pool:
        jobs = [
            pool.submit(runtime),
            pool.submit(tools.compile, SOURCES / "own_code.c", {**linkage, "FERRULE_CODE": code}),
            pool.submit(tools.compile, "tables.c", linkage),
            pool.submit(lambda: tools.write("driver.o", driver_object(system.baseline, run=run, work=work))),
            *(pool.submit(kernels, cpu) for cpu, own in tables.kernels.items() if own),
        ]
        return [job.result() for job in jobs]


def layout() -> str:
    """With a digest of all that the runtime and a model's tables must agree on."""
    types = ",".join(
        f"[{dtype.value}]={{{literal(str(dtype))},{literal(dtype.numpy.name)},{dtype.itemsize}}}"
        for dtype in DType
        if dtype is not DType.STRING
    )
    text = f"{layout_header()}#define ELEMENT_TYPES {types}\n"
    agreed = text + (SOURCES / "code.h").read_text() + (SOURCES / HEADER).read_text()
    return f"{text}#define FERRULE_FORMAT 0x{hashlib.sha256(agreed.encode()).hexdigest()[:16]}u\n"


def _for_onnxruntime(tables: Tables, model: Model, source: Any) -> dict[str, Any]:
    is_path = isinstance(source, str | os.PathLike)
    content = np.memmap(source, np.uint8, "r") if is_path else np.frombuffer(source, np.uint8)
    about = model.producer_name, model.graph.name, model.domain, model.description, model.graph_description
    return {
        "source_bytes": content.size,
        "source_checksum": f"{source_checksum(content)}u",
        "about": tables.source.texts(about),
        "version": model.version,
        "metadata": tables.source.texts(text for pair in model.metadata.items() for text in pair),
        "metadata_count": len(model.metadata),
    }


def source_checksum(content: Array) -> int:
    """As `checksum` in c/ort/session.c, which must read a whole model in a few milliseconds."""
    total = 0
    for start in range(0, content.size, _CHECKSUM_CHUNK):
        chunk = content[start : start + _CHECKSUM_CHUNK]
        words = np.concatenate([chunk, np.zeros(-chunk.size % 8, np.uint8)]).view("<u8")
        places = np.arange(start // 8, start // 8 + words.size, dtype=np.uint64)
        total += int(((words ^ (words >> 32)) * (2 * places + 1)).sum())
    return total % 2**64


def _description(
    settings: _Settings, cpus: Sequence[Cpu], model: Model, compiler: AheadCompiler, library: Path
) -> dict[str, Any]:
    def declared(found: Declaration) -> dict[str, Any]:
        return {"name": found.name, "type": str(dtype_of(found)), "shape": found.shape}

    return {
        "format": FORMAT,
        "library": library.name,
        "library_sha256": hashlib.sha256(library.read_bytes()).hexdigest(),
        "weights": settings.weights_file,
        "static": settings.static,
        "target": settings.system.name,
        "cpus": [cpu.name for cpu in cpus],
        "api_version": API_VERSION,
        "ort_api": settings.ort_api,
        "inputs": [declared(found) for found in compiler.inputs],
        "outputs": [declared(found) for found in compiler.outputs],
        "metadata": {
            "producer_name": model.producer_name,
            "graph_name": model.graph.name,
            "domain": model.domain,
            "description": model.description,
            "graph_description": model.graph_description,
            "version": model.version,
            "custom_metadata_map": model.metadata,
        },
    }
