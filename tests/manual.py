"""Follows a page of the manual as a reader would: its Python blocks and shell lines, in order, in one folder.

A step runs as it is written unless a table here says otherwise, so a new one cannot go untested by accident.
"""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from ferrule.cli import main

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}

# The tables' keys are the beginnings of steps.
EXCUSED = {
    "python3 -m venv .venv": "It needs an index and the hub. tox installs the packages, and `exporters` runs the demo.",
    "python3 -m venv .nox/tools": "It runs these tests, and CI calls it.",
    "pip install ./core": "It needs an index. tox installs each package.",
    "pytest ferrule-ep-mine": "core/test_plugins.py runs a new provider's tests, which take long to collect.",
    "python benchmarks/": "It takes minutes, and most need the zoo. ops/test_conformance.py runs conformance.py.",
    "FERRULE_TEST_SEEDS=": "It takes minutes, and the same test runs on fewer seeds anyway.",
    "serve run": "Ray's own start contacts outside addresses. training/test_ray.py runs the example on a private one.",
    "ferrule export google/": "It needs the hub. torch_bridge/test_generation.py exports small models of each kind.",
    "ferrule generate flan": "The same.",
    "ferrule export openai/": "The same.",
    "ferrule generate whisper": "The same.",
    "python examples/search/make.py": "It serves until it is stopped. web/test_search_page.py makes and drives it.",
    "ray job submit": "It needs a cluster. `nox -s cluster` submits such a job.",
    "ferrule finetune MODEL --data train.csv --out tuned --provider cuda": "It needs two GPUs.",
    "x = ferrule.OrtValue.from_dlpack(tensor)": "It needs PyTorch on a GPU. gpu/test_cuda.py covers DLPack.",
    "python tests/gpu/on_hardware.py": "It needs a GPU.",
}
# These install into `site`, with no index, and leave the environment of the tests as it is.
INSTALLS = {
    "pip install -e ./ferrule-ep-mine": "./ferrule-ep-mine",
    "pip install ./examples/ferrule-ep-toy": str(ROOT / "examples/ferrule-ep-toy"),
}
# The test file that runs a page's steps, or those with a certain beginning, where it is not test_docs.py.
HOMES = {
    ("README.md", "ferrule finetune"): "training/test_ray.py",
    ("README.md", "ferrule classify"): "training/test_ray.py",
    ("README.md", "ferrule quantize"): "standalone/test_manual.py",
    ("README.md", "ferrule compile"): "standalone/test_manual.py",
    ("training.md", ""): "training/test_manual.py",
    ("pytorch.md", ""): "torch_bridge/test_manual.py",
    ("opencl.md", ""): "gpu/test_manual.py",
    ("webgpu.md", ""): "gpu/test_manual.py",
    ("quantization.md", ""): "quantize/test_quantize.py",
    ("engines.md", ""): "openvino/test_openvino.py",
    ("cuda.md", ""): "gpu/test_manual.py",
    ("standalone.md", ""): "standalone/test_manual.py",
    ("browser.md", ""): "web/test_manual.py",
}


@dataclass(frozen=True)
class Step:
    page: str
    language: str
    text: str

    @property
    def home(self):
        """None if it is excused."""
        if self.text.startswith(tuple(EXCUSED)):
            return None
        homes = (home for (page, start), home in HOMES.items() if page == self.page and self.text.startswith(start))
        return next(homes, "test_docs.py")


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^ *```(.*?)\n(.*?)^ *```", PAGES[page].read_text("utf-8"), re.MULTILINE | re.DOTALL)


def steps(page):
    for language, text in blocks(page):
        if language == "python":
            yield Step(page, language, text)
        elif language == "sh":
            yield from (Step(page, language, line) for line in text.replace("\\\n", " ").splitlines() if line)


def pages(home):
    """Those with a step for this test file."""
    return [page for page in PAGES if any(step.home == home for step in steps(page))]


@mock.patch.dict(os.environ, HF_HUB_OFFLINE="1")
def follow(page, home, names):
    """Run the steps here, in the current folder. The Python blocks share `names`, where `printed` lists the output."""
    chosen = [step for step in steps(page) if step.home == home]
    assert chosen, f"{page} has no step for {home}"
    site, printed = Path("site").absolute(), names.setdefault("printed", [])
    installs = any(step.text.startswith(tuple(INSTALLS)) for step in chosen)
    for step in chosen:
        project = next((project for start, project in INSTALLS.items() if step.text.startswith(start)), None)
        if step.language == "python":
            exec(compile(step.text, page, "exec"), names)
        elif project is not None:
            offline = ["--no-deps", "--no-index", "--no-build-isolation", "--target", str(site)]
            _in_shell(shlex.join([sys.executable, "-m", "pip", "install", *offline, project]), site)
            sys.path.append(str(site))
        elif re.match(r"ferrule (?!exec)[^|&;<>$]*$", step.text) and not installs:
            # A new process would spend seconds on imports. But only a new one finds a plugin that was just installed.
            result = CliRunner().invoke(main, shlex.split(step.text, comments=True)[1:], catch_exceptions=False)
            assert result.exit_code == 0, f"{step.text}\n{result.output}"
            printed.append(result.stdout)
        else:
            assert "pip install" not in step.text, f"list this in INSTALLS or EXCUSED: {step.text}"
            printed.append(_in_shell(step.text, site))


def _in_shell(line, site):
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
    }
    done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def program(page, home, before="", after=""):
    """Code for a new interpreter, since blocks register providers and replace modules. `after` checks the results."""
    return (
        f"import runpy, numpy as np, ferrule\n{before}\n"
        f"runpy.run_path({__file__!r})['follow']({page!r}, {home!r}, globals())\n{after}"
    )
