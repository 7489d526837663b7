"""Installed plugins, in interpreters of their own."""

import json
import re
import shutil

import onnx
import pytest

from core.support import ROOT, floats, install, model, python

HEAD = 'schema = 1\nname = "{}"\napi = "{}"\n'
PROVIDER = """
from ferrule.providers import DeviceInfo, KernelProvider, hookimpl
class Mine(KernelProvider): pass
@hookimpl
def ferrule_provider(): return Mine
@hookimpl
def ferrule_devices(): return {}
"""
BROKEN = {
    "old": (HEAD.format("old", "<1"), "", "Upgrade the plugin"),
    "new": (HEAD.format("new", ">=2"), "", "Upgrade Ferrule"),
    "future": ("schema = 9", "", "schema 9"),
    "garbled": ("name = ", "", "not valid TOML"),
    "typo": (HEAD.format("typo", ">=1") + '[kernels]\nAdd = ["flaot"]', "", "flaot"),
    "bare": (None, "", "ferrule.toml"),
    "raises": (HEAD.format("raises", ">=1"), "import libdriver", "libdriver"),
    "exits": (HEAD.format("exits", ">=1"), "raise SystemExit(3)", "SystemExit"),
    "lonely": (HEAD.format("lonely", ">=1"), PROVIDER.format("[]"), "no device"),
    "hookless": (HEAD.format("hookless", ">=1"), "", "no hook ferrule_provider"),
    "copycat": (HEAD.format("cpu", ">=1"), PROVIDER.format("None"), "repeats a name"),
}
EXTENSION = """
import click
from ferrule.providers import hookimpl

@hookimpl
def ferrule_operators():
    from ferrule.graph.rules import composite
    composite("my.Twice")(lambda g, x: x + x)

@hookimpl
def ferrule_rewrites():
    from ferrule.passes import Rewrites
    rewrites = Rewrites("mine")
    rewrites("Sin")(lambda g, node: g.Neg(node.operands[0]))
    return [rewrites]

@hookimpl
def ferrule_commands():
    return [click.Command("greet", callback=lambda: print("hello"))]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, (manifest, code, _) in BROKEN.items():
        install(site, f"plugin_{name}", manifest, code)
    for name, kind in (("zgpu", "gpu"), ("acpu", "cpu")):
        install(site, f"plugin_{name}", HEAD.format(name, ">=1,<2"), PROVIDER.format(f"[DeviceInfo('{kind}')]"))
    onnx.save(model("(float[n] x) => (y) { y = Neg(x) }"), site / "m.onnx")
    return site


def test_each_broken_plugin_is_set_aside_with_its_reason(site):
    listed = json.loads(python("-m", "ferrule", "providers", "--json", path=[site]))
    states = {entry["distribution"]: entry for entry in listed}
    for name, (_, _, words) in BROKEN.items():
        assert not states[f"plugin_{name}"]["usable"] and words in states[f"plugin_{name}"]["problem"]
    assert states["ferrule-ep-cpu"]["usable"] and states["plugin_zgpu"]["version"] == "2.5"


def test_a_cpu_run_imports_no_other_plugin_and_gpus_are_listed_first(site):
    code = """import json, sys, ferrule
assert ferrule.InferenceSession("m.onnx").run(None, {"x": [1]})[0] == -1
assert not [name for name in sys.modules if name.startswith("plugin_")]
print(json.dumps(ferrule.get_available_providers()))"""
    listed, _, warned = python("-c", code, path=[site], cwd=site).partition("\n")
    assert set(re.findall(r"the plugin '(\w+)' from .* raised", warned)) == {"raises", "exits"}
    names = [name.removesuffix("ExecutionProvider") for name in json.loads(listed)]
    assert [name for name in names if name in ("Zgpu", "CPU", "Acpu", "Lonely")] == ["Zgpu", "CPU", "Acpu"]


def test_a_plan_is_stored_with_an_extensions_rewrites_until_they_change(tmp_path):
    install(tmp_path, "extra", HEAD.format("extra", ">=1") + 'kind = "extension"\nfeatures = ["rewrites"]', EXTENSION)
    onnx.save(model("(float[n] x) => (y) { y = Sin(x) }"), tmp_path / "m.onnx")
    code = """import ferrule
found = ferrule.InferenceSession("m.onnx")
print(found.run(None, {"x": [3]})[0], found.explain().cache.split()[0])"""

    def run():
        return python("-B", "-c", code, path=[tmp_path], cwd=tmp_path).strip()

    assert [run(), run()] == ["[-3.] compiled,", "[-3.] restored"]
    (tmp_path / "extra/__init__.py").write_text(EXTENSION.replace("g.Neg(", "g.Relu("))
    assert run() == "[3.] compiled,"


def test_no_provider_says_what_to_install(monkeypatch):
    import ferrule

    monkeypatch.setattr("ferrule.providers.discovery._installed", list)
    with pytest.raises(ferrule.errors.EPFail, match="Install ferrule-ep-cpu"):
        ferrule.InferenceSession(model("(float[n] x) => (y) { y = Neg(x) }"))


def test_an_extension_adds_an_operator_a_rewrite_and_a_command(tmp_path):
    offers = 'kind = "extension"\ndomains = ["my"]\nfeatures = ["rewrites"]\n[commands]\ngreet = "Say hello."'
    install(tmp_path, "extra", HEAD.format("extra", ">=1") + offers, EXTENSION)
    onnx.save(model("(float[n] x) => (y) { t = my.Twice(x) y = Sin(t) }"), tmp_path / "m.onnx")
    code = 'import ferrule; print(ferrule.InferenceSession("m.onnx").run(None, {"x": [3]})[0])'
    assert python("-c", code, path=[tmp_path], cwd=tmp_path).strip() == "[-6.]"
    assert "Say hello." in python("-m", "ferrule", "--help", path=[tmp_path])
    assert python("-m", "ferrule", "greet", path=[tmp_path]) == "hello\n"


@pytest.mark.parametrize(
    ("line", "fault", "op", "status", "words"),
    [
        ('composite("my.Twice")(lambda g, x: x + x)', "1 / 0", "my.Twice", 1, "ferrule_operators raised ZeroDivision"),
        ("return [rewrites]", "1 / 0", "Sin", 0, "ferrule_rewrites raised ZeroDivision"),
        ("return [rewrites]", "return rewrites", "Sin", 0, "not a list of Rewrites"),
        ("g.Neg(node.operands[0])", "1 / 0", "Sin", 1, "at node 'Sin_0' (Sin): ZeroDivision"),
    ],
)
def test_an_error_in_a_hook_is_reported_with_the_plugins_name(tmp_path, line, fault, op, status, words):
    offers = 'kind = "extension"\ndomains = ["my"]\nfeatures = ["rewrites"]'
    install(tmp_path, "extra", HEAD.format("extra", ">=1") + offers, EXTENSION.replace(line, fault))
    onnx.save(model(f"(float[n] x) => (y) {{ y = {op}(x) }}"), tmp_path / "m.onnx")
    printed = python("-m", "ferrule", "run", "m.onnx", path=[tmp_path], cwd=tmp_path, status=status)
    assert "the plugin 'extra'" in printed and words in printed and "Traceback" not in printed


def pip_install(site, *projects):
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, *projects)


def test_scaffold_and_example_install_run_pass_their_tests_and_uninstall(tmp_path):
    pytest.importorskip("hatchling")
    pytest.importorskip("pip")
    site, example = tmp_path / "site", ROOT / "examples/ferrule-ep-toy"
    python("-m", "ferrule", "new-provider", "my-chip", cwd=tmp_path)
    python("-m", "ferrule", "new-provider", "my-engine", "--engine", cwd=tmp_path)
    pip_install(site, tmp_path / "ferrule-ep-my-chip", tmp_path / "ferrule-ep-my-engine", example)
    listing = python("-m", "ferrule", "providers", path=[site])
    assert "my_chip (ferrule-ep-my-chip 0.1.0): usable" in listing and "toy accelerator" in listing
    onnx.save(model("(float[1, 2] x) => (y) { t = MatMul(x, w) y = Sin(t) }", w=floats([1], [2])), tmp_path / "m.onnx")

    def run(**variables):
        return python("-m", "ferrule", "run", "m.onnx", path=[site], cwd=tmp_path, **variables)

    split = run(FERRULE_PROVIDERS="my_chip")
    assert "1 of 2 nodes fall back" in split
    tests = ["ferrule-ep-my-chip", "ferrule-ep-my-engine", example, "--import-mode=importlib", "-p", "no:cacheprovider"]
    report = python("-m", "pytest", *tests, path=[site], cwd=tmp_path)
    assert re.search(r"\d\d passed", report) and "failed to run" not in report
    shutil.rmtree(site)
    alone = run(FERRULE_PROVIDERS="my_chip")
    assert "no provider named 'my_chip'" in alone
    answers = [float(re.search(r"\n  \[(.*)\]", text)[1]) for text in (split, alone)]
    assert answers[0] == pytest.approx(answers[1], rel=1e-5)


def test_the_tutorial(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/writing-a-provider.md").read_text(), re.DOTALL)[1]
    assert len(code.splitlines()) < 50
    assert re.search(r"segment 0 on mine.*segment 1 on cpu", python("-c", code, cwd=tmp_path), re.DOTALL)
