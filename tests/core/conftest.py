import pytest

import ferrule
from core.support import ROOT
from ferrule.providers import Option


@pytest.fixture
def register():
    """`register_provider`, undone after the test."""
    names = []

    def register(provider, name, **manifest):
        ferrule.register_provider(provider, name, **manifest)
        names.append(name)

    yield register
    for name in names:
        ferrule.unregister_provider(name)


@pytest.fixture
def toy(register, monkeypatch):
    """The example provider, which has memory of its own."""
    monkeypatch.syspath_prepend(ROOT / "examples/ferrule-ep-toy/src")
    from ferrule_ep_toy.provider import ToyProvider

    register(ToyProvider, "toy", features=("graph_capture",), options={"device_id": Option("int", 0)})
    return ToyProvider
