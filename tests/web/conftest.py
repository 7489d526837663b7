"""One folder that Node reads and Chromium is served, and the models that are compiled into it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

pytest.importorskip("ferrule_standalone")
sys.path.insert(0, str(Path(__file__).parents[1] / "standalone"))
sys.path.insert(0, str(Path(__file__).parent))

import small_models

import engines
from ferrule_standalone import compile_model


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("site é")


@pytest.fixture(scope="session")
def url(root):
    with engines.serving(root) as address:
        yield address


@pytest.fixture(scope="session")
def browser():
    pytest.importorskip("playwright")
    if not shutil.which("chromium"):
        pytest.skip("no chromium")
    with engines.chromium() as started:
        yield started


@pytest.fixture
def page(browser, root, url):
    return engines.Page(browser, root, url)


@pytest.fixture
def node(root):
    if not shutil.which("node"):
        pytest.skip("no node")
    return engines.Node(root)


@pytest.fixture(params=["node", "page"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def encoder(root):
    return compile_model(small_models.encoder(), root / "encoder", target="wasm32")


@pytest.fixture
def npm_tools():
    """The folder with esbuild and tsc."""
    if "FERRULE_TEST_NPM" not in os.environ:
        pytest.skip("FERRULE_TEST_NPM names no folder with esbuild and typescript")
    return Path(os.environ["FERRULE_TEST_NPM"], "node_modules/.bin")
