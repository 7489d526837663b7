"""A provider's results are checked before the next segment reads them."""

import numpy as np
import pytest

from core.support import floats, session
from ferrule.errors import EPFail
from ferrule.providers import KernelProvider

pytestmark = pytest.mark.filterwarnings("ignore::ferrule.errors.FallbackWarning")

MODEL = "(float[n] x) => (float[n] y) { t = Tanh(x) y = Sin(t) }"
X = floats(0, 1, 2)


@pytest.fixture
def reads(register):
    """What the provider `reader`, which runs the second segment, has been given."""
    seen = []

    class Reader(KernelProvider):
        pass

    @Reader.kernel("Sin", types=["float"])
    def sine(x):
        seen.append(x)
        return np.sin(x)

    register(Reader, "reader")
    return seen


def test_a_newcomers_slips_are_named(register):
    class Mine(KernelProvider):
        pass

    Mine.kernel("sin")(np.sin)
    Mine.kernel("Elu")(lambda x: x)
    register(Mine, "mine")
    found = session("(float[n] x) => (float[n] y) { t = Elu(x) y = Sin(t) }", providers=["mine"])
    assert found.explain().nodes[-1].reason == "not on mine: its kernel is for 'sin', not 'Sin'"
    with pytest.raises(EPFail, match="gets each attribute as a keyword: alpha"):
        found.run(None, {"x": X})


def spoil(monkeypatch, fault):
    """The toy's results become `fault(device, right result)`."""
    from ferrule_ep_toy.provider import ToyExecutable

    run = ToyExecutable.run
    monkeypatch.setattr(ToyExecutable, "run", lambda self, *given: fault(self.device, *run(self, *given)))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda device, t: [], "0 results, where a list of 1"),
        (lambda device, t: [t, t], "2 results, where a list of 1"),
        (lambda device, t: t, "a ToyBuffer, where a list of 1"),
        (lambda device, t: [None], "a NoneType as result 0"),
        (lambda device, t: [device.upload(X.astype(np.int32))], r"int32\[3\] as result 0, where float32\[3\]"),
        (lambda device, t: [device.upload(X[:2])], r"float32\[2\] as result 0, where float32\[3\]"),
        (lambda device, t: [device.upload(X[:, None])], r"float32\[3, 1\] as result 0, where float32\[3\]"),
        (lambda device, t: [np.asarray(t)], "a ndarray as result 0, where a buffer on toy:0"),
        (lambda device, t: [type(device)("toy", 1).upload(t)], "a buffer on toy:1 as result 0, where .* on toy:0"),
    ],
)
def test_a_wrong_result_names_the_provider_and_reaches_no_other(toy, reads, monkeypatch, fault, words):
    opened = session(MODEL, ["toy", "reader"])
    with monkeypatch.context() as patch, pytest.raises(EPFail, match=f"provider 'toy'.*Tanh.* returned {words}"):
        spoil(patch, fault)
        opened.run(None, {"x": X})
    assert not reads
    np.testing.assert_allclose(opened.run(None, {"x": X})[0], np.sin(np.tanh(X)), rtol=1e-6)
    assert len(reads) == 1


def test_a_host_provider_may_not_return_a_buffer(toy, register, monkeypatch):
    from ferrule_ep_toy.memory import ToyDevice

    class Host(KernelProvider):
        def compile(self, graph):
            executable = super().compile(graph)
            monkeypatch.setattr(executable, "run", lambda inputs, *_: [ToyDevice("toy").upload(inputs[0])])
            return executable

    Host.kernel("Tanh", types=["float"])(np.tanh)
    register(Host, "host")
    with pytest.raises(EPFail, match=r"provider 'host'.* returned a buffer on toy:0 as result 0, where a NumPy array"):
        session(MODEL, ["host"]).run(None, {"x": X})


def test_a_strided_result_is_made_dense_for_native_kernels(register):
    class Host(KernelProvider):
        pass

    Host.kernel("Tanh", types=["float"])(lambda x: np.repeat(np.tanh(x), 2)[::2])
    register(Host, "host")
    np.testing.assert_allclose(session(MODEL, ["host"]).run(None, {"x": X})[0], np.sin(np.tanh(X)), rtol=1e-6)
