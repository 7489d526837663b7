"""Settings for every test."""

import os
import signal
import zlib

import numpy as np
import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: downloads a model from the Hugging Face hub")
    config.addinivalue_line("markers", "heavy: needs torch or another large package")
    os.environ.setdefault("FERRULE_DEBUG", "verify,poison")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("FERRULE_PROVIDERS", None)
    # A shell starts background jobs with Ctrl-C ignored, and the tests that send it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """FERRULE_TEST_EVERY=N keeps every Nth test, for an emulator."""
    items[:] = items[:: int(os.environ.get("FERRULE_TEST_EVERY", "1"))]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def rng(request):
    """Random numbers that differ between tests, and not between runs."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
