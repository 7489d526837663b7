"""Each import contract can fail."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytest.importorskip("importlinter")

ROOT = Path(__file__).parents[2]
# By contract: a file, and an import in it that breaks the contract.
BREACHES = {
    "The core imports no plugin, and plugins only what they depend on": (
        "ferrule_ep_opencl/provider.py",
        "ferrule_ep_cuda",
    ),
    "The core holds no code generator or device code": ("ferrule/seeds.py", "llvmlite"),
    "A model moves one way through the core": ("ferrule/ops/text.py", "ferrule.passes"),
    "No part of the core imports itself in a circle": ("ferrule_ep_cuda/buffers.py", "ferrule_ep_cuda.device"),
    "The core's other modules are its own": ("ferrule_ep_cpu/provider.py", "ferrule.graph.nodes"),
    "The GPU kernels' other modules are their own": ("ferrule_ep_cuda/provider.py", "ferrule_simt.source"),
    "The CPU provider's other modules are its own": ("ferrule_standalone/build.py", "ferrule_ep_cpu.target"),
    "The CUDA provider's other modules are its own": ("ferrule_ep_tensorrt/provider.py", "ferrule_ep_cuda.stream"),
}


def test_every_contract_has_a_breach_here():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    assert {contract["name"] for contract in contracts} == BREACHES.keys()


@pytest.mark.parametrize("contract", BREACHES)
def test_a_breach_is_found_even_if_only_type_checkers_see_it(tmp_path, contract):
    for sources in (ROOT / "core/src", *ROOT.glob("plugins/*/src")):
        shutil.copytree(sources, tmp_path, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    file, imported = BREACHES[contract]
    with (tmp_path / file).open("a") as source:
        source.write(f"\nif TYPE_CHECKING:\n    import {imported}\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{contract} BROKEN" in done.stdout
    assert "1 broken" in done.stdout
