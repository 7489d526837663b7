"""`ferrule.json`, from which Python, the bindings and a page learn what a compiled folder holds."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ferrule.formats import Declaration, Model
from ferrule.runtime import AheadCompiler
from ferrule_standalone.settings import BuildSettings
from ferrule_standalone.systems import Cpu
from ferrule_standalone.tables import dtype_of

DESCRIPTION = "ferrule.json"
FORMAT = 1
API_VERSION = 1


def describe(
    settings: BuildSettings, cpus: Sequence[Cpu], model: Model, compiler: AheadCompiler, library: Path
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
