"""A model's object files: its tables, its kernels, the driver and the runtime."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ferrule.graph import DType
from ferrule.runtime import AheadCompiler
from ferrule.toolkit import usable_cores
from ferrule_ep_cpu.ahead import driver_object, kernels_object, layout_header
from ferrule_standalone.c_source import literal, struct
from ferrule_standalone.settings import BuildSettings
from ferrule_standalone.systems import Cpu, System
from ferrule_standalone.tables import Tables
from ferrule_standalone.toolchain import SOURCES, Toolchain

HEADER = "ferrule.h"

_runtimes: dict[tuple[System, bool, bool], bytes] = {}  # It takes Clang longer than all else in a small model.


def code_fields(
    settings: BuildSettings, tables: Tables, compiler: AheadCompiler, identity: bytes, weights_bytes: int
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


def compile_objects(
    settings: BuildSettings, tools: Toolchain, tables: Tables, fields: Mapping[str, object]
) -> list[str]:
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
