"""From a model to its folder."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import Fail, InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array
from ferrule.runtime import AheadCompiler
from ferrule_ep_cpu.ahead import AheadProvider
from ferrule_standalone import web
from ferrule_standalone.description import DESCRIPTION, describe
from ferrule_standalone.linking import link_shared, link_wasm
from ferrule_standalone.objects import HEADER, code_fields, compile_objects
from ferrule_standalone.ort_api import onnxruntime_fields
from ferrule_standalone.settings import BuildSettings
from ferrule_standalone.systems import find_system
from ferrule_standalone.tables import Tables
from ferrule_standalone.toolchain import SOURCES, Toolchain
from ferrule_standalone.weights import WeightsFile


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
    settings = BuildSettings(
        name, system, system.chosen_cpus([cpus] if isinstance(cpus, str) else cpus), static, ort_api
    )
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


def _build(settings: BuildSettings, tools: Toolchain, model: Model, compiler: AheadCompiler, source: Any) -> list[str]:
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
    fields = code_fields(settings, tables, compiler, identity, weights.size)
    if settings.ort_api:
        fields |= onnxruntime_fields(tables, model, source)
    objects = compile_objects(settings, tools, tables, fields)
    if settings.static:
        tools.archive(settings.library_file, objects)
        libraries = [settings.library_file]
    else:
        libraries = link_shared(tools, settings.library_file, objects, ort_api=settings.ort_api)
    shutil.copyfile(SOURCES / HEADER, tools.folder / HEADER)
    description = describe(settings, cpus, model, compiler, tools.folder / settings.library_file)
    tools.write(DESCRIPTION, json.dumps(description, indent=2) + "\n")
    return [settings.weights_file, *libraries, HEADER, DESCRIPTION]


def _build_for_web(settings: BuildSettings, tools: Toolchain, model: Model, compiler: AheadCompiler) -> list[str]:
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
        objects = compile_objects(settings, tools, own, code_fields(settings, own, compiler, identity, weights.size))
        for is_shared in (False, True):
            name = f"{settings.name}.{cpu.name}{'.threads' if is_shared else ''}.wasm"
            link_wasm(tools, name, objects, is_shared=is_shared)
            modules.append(web.describe_module(tools.folder / name, cpu, is_shared))
    description = describe(settings, settings.cpus, model, compiler, tools.folder / modules[0]["file"])
    description["wasm"] = {
        "modules": modules,
        "weights": web.describe_weights(tools.folder / settings.weights_file, identity),
    }
    if on_gpu:
        description["webgpu"] = on_gpu
    tools.write(DESCRIPTION, json.dumps(description, indent=2) + "\n")
    listed = [entry["file"] for entry in (*modules, *on_gpu.values())]
    return [settings.weights_file, *listed, *web.write_loader(tools), DESCRIPTION]


def _write_gpu_files(settings: BuildSettings, tools: Toolchain, compiler: AheadCompiler) -> dict[str, Any]:
    from ferrule_standalone.web.gpu_program import write_gpu_files

    evaluator = AheadProvider(settings.system.baseline).evaluator
    return write_gpu_files(tools, settings.name, compiler, evaluator)
