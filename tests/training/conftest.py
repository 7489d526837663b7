import pytest


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    from training import pretrained

    return pretrained.Folders(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture
def folders(saved_models, monkeypatch):
    """A small Hugging Face model of each architecture. Its exports are kept from test to test."""
    from training import pretrained

    pretrained.export_here(monkeypatch)
    return saved_models
