import os

import pytest

collect_ignore = ["test_nodes.py"]  # It runs only when named, as by `nox -s cluster`.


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


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The result of the job that `machine` runs, from one worker that nothing disturbs."""
    from ferrule_ep_training import Trainer
    from training import jobs, tiny

    folder = tmp_path_factory.mktemp("alone")
    model = tiny.transformer(folder / "model")
    return Trainer(model, tiny.labelled(), folder / "out", **jobs.SETTINGS, progress=False).fit()


@pytest.fixture
def machine(tmp_path):
    from training import jobs, tiny

    tiny.transformer(tmp_path / "model")
    tiny.write_csv(tmp_path / "data.csv", tiny.labelled())
    yield (machine := jobs.Machine(tmp_path))
    for process in machine.started:
        if process.poll() is None:
            jobs.kill([*process.children(recursive=True), process])
    assert not (tmp_path / "outside.log").exists(), (tmp_path / "outside.log").read_text()
