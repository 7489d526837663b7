import os

import pytest


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    from training import pretrained

    root = tmp_path_factory.getbasetemp()
    return pretrained.Folders((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "pretrained")


@pytest.fixture
def folders(saved_models, monkeypatch):
    """A small Hugging Face model of each architecture. All processes of a run share them, and their exports."""
    from training import pretrained

    pretrained.export_here(monkeypatch)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(saved_models.root / "cache"))
    return saved_models
