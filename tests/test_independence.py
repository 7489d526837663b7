"""Our plugins get no more of another package than an outsider's, and an outsider's keeps working."""

import re
import tomllib

import onnx
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from core.support import ROOT, install, model, python
from independence import taken_names, undeclared_names

PLUGINS = sorted(ROOT.glob("plugins/*/src/ferrule_*"))
USERS = [*PLUGINS, *ROOT.glob("examples/*/src/ferrule_*"), *sorted(ROOT.glob("examples/*.py"))]


@pytest.mark.parametrize("path", USERS, ids=lambda path: path.name)
def test_only_declared_names_are_taken_from_another_package(path, monkeypatch):
    for plugin in PLUGINS:
        monkeypatch.syspath_prepend(plugin.parent)
    sources = [file.read_text() for file in (path.rglob("*.py") if path.is_dir() else [path])]
    assert any(list(taken_names(source, path.name)) for source in sources)
    assert {name for source in sources for name in undeclared_names(source, path.name)} == set()


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from ferrule.errors import Fail, struct", "ferrule.errors.struct"),
        ("from ferrule.graph import nodes", "ferrule.graph.nodes"),
        ("from ferrule.graph import dims\ndef f(): return dims._rank, dims.symbol", "ferrule.graph.dims._rank"),
        ("from ferrule.toolkit import cache as c\nc.MAGIC", "ferrule.providers.cache.MAGIC"),
        ("import ferrule.lowering\nferrule.lowering.scalars._interned", "ferrule.lowering.ir.scalars._interned"),
    ],
)
def test_an_undeclared_name_is_found(source, name):
    assert undeclared_names(source, "ferrule_ep_mine") == {name}


def test_our_packages_allow_only_each_others_minor_version():
    files = [ROOT / "core/pyproject.toml", *ROOT.glob("plugins/*/pyproject.toml")]
    projects = [tomllib.loads(file.read_text())["project"] for file in files]
    versions = {project["name"]: Version(project["version"]) for project in projects}
    needs = [Requirement(text) for project in projects for text in project["dependencies"]]
    siblings = [needed for needed in needs if needed.name in versions]
    assert len(siblings) >= len(projects) - 1
    for needed in siblings:
        now = versions[needed.name]
        assert now in needed.specifier
        assert f"{now.major}.{now.minor - 1}.99" not in needed.specifier
        assert f"{now.major}.{now.minor + 1}" not in needed.specifier


def test_a_plugin_of_an_earlier_release_says_what_to_install(tmp_path):
    """As ferrule-ep-cpu 0.1.1 does: its manifest fits, but it imports what only the earlier core had."""
    code = "from ferrule.providers import hookimpl\n@hookimpl\ndef ferrule_provider():\n    import ferrule.gone"
    install(tmp_path, "earlier", 'schema = 1\nname = "earlier"\napi = ">=1,<2"', code)
    with (tmp_path / "earlier-2.5.dist-info/METADATA").open("a") as metadata:
        metadata.write("Requires-Dist: numpy>=2.0\nRequires-Dist: ferrule<0.2,>=0.1.1\n")
    onnx.save(model("(float[n] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")
    printed = python("-m", "ferrule", "run", "m.onnx", path=[tmp_path], cwd=tmp_path, FERRULE_PROVIDERS="earlier")
    assert re.search(r"earlier 2.5 needs ferrule<0.2,>=0.1.1, but ferrule \S+ is installed. Install the two", printed)
    assert "Traceback" not in printed


KIT = """
from ferrule.testing import ProviderSuite

class TestToy(ProviderSuite):
    provider = "toy"

class TestScaffold(ProviderSuite):
    provider = "scaffold"
"""


def test_providers_for_plugin_api_1_0_pass_the_kit(tmp_path):
    """The example, and what `ferrule new-provider scaffold` wrote, as Ferrule 0.1 had them."""
    projects = sorted((ROOT / "tests/fixtures/plugin-api-1.0").iterdir())
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, *projects)
    (tmp_path / "test_kit.py").write_text(KIT)
    printed = python("-m", "pytest", "-v", "test_kit.py", path=[site], cwd=tmp_path)
    for suite in ("TestToy", "TestScaffold"):
        assert len(re.findall(rf"::{suite}::.* PASSED", printed)) >= 10
