"""Tensors that stay on a device, and recorded runs."""

import numpy as np
import pytest

from core.support import floats, run_options, session
from ferrule import OrtValue, errors

SQUARE = "(float[n] x) => (float[n] y) { y = Mul(x, x) }"


def capturing(text, provider="cpu"):
    return session(text, [provider], {f"ep.{provider}.enable_graph_capture": "1"})


def test_tensors_stay_on_the_device(toy, monkeypatch):
    found, value = session(SQUARE, ["toy"]), OrtValue.ortvalue_from_numpy(floats(2, 3), "toy")
    with monkeypatch.context() as patch:
        patch.setattr("ferrule_ep_toy.memory.ToyDevice.download", lambda *_: pytest.fail("a tensor left the device"))
        (value,) = found.run_with_ort_values(None, {"x": value})
        binding = found.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y", "toy")
        found.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert (y.device_name(), y.shape(), y.data_type()) == ("toy", [2], "tensor(float)")
    assert np.from_dlpack(y).tolist() == binding.copy_outputs_to_cpu()[0].tolist() == [16, 81]
    assert session(SQUARE).run(None, {"x": y})[0].tolist() == [256, 6561]


def test_raw_pointers_and_an_output_that_is_the_input():
    found, x = session("(float[2, 2] x) => (y) { y = Transpose(x) }"), floats([1, 2], [3, 4])
    binding = found.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    found.run_with_iobinding(binding)
    assert x.tolist() == [[1, 3], [2, 4]]
    binding.bind_output("y", "cpu", 0, np.float32, [3], x.ctypes.data)
    with pytest.raises(errors.InvalidArgument, match=r"'y' is float\[2, 2\], but is bound to float\[3\]"):
        found.run_with_iobinding(binding)


def test_dlpack_shares_memory():
    x = floats(1, 2)
    value = OrtValue.from_dlpack(x)
    value.update_inplace(floats(3, 4))
    assert x.tolist() == [3, 4] and value.data_ptr() == x.ctypes.data


def test_each_id_is_captured_once(toy, monkeypatch):
    from ferrule_ep_toy.provider import ToyExecutable

    recorded, record = [], ToyExecutable.record
    monkeypatch.setattr(ToyExecutable, "record", lambda *given: recorded.append(given[1][0].shape) or record(*given))
    found = session(SQUARE, [("toy", {"enable_cuda_graph": "1"})])
    for number in (2, 3, 4):
        assert found.run(None, {"x": floats(number)})[0] == number**2
        assert found.run(None, {"x": floats(number, 1)}, run_options(gpu_graph_id=7))[0][0] == number**2
    assert found.run(None, {"x": floats(1, 2, 3)}, run_options(gpu_graph_id=-1))[0][2] == 9
    with pytest.raises(errors.InvalidArgument, match=r"'x' has the shape \[2\], but graph 0 was captured with \[1\]"):
        found.run(None, {"x": floats(1, 2)})
    found.release_captured_graph(0)
    found.run(None, {"x": floats(1, 2, 3, 4)})
    assert recorded == [(1,), (2,), (3,), (4,)]


@pytest.mark.parametrize("number", ["-2", "one", "1.5"])
def test_bad_ids(number):
    with pytest.raises(errors.InvalidArgument, match="gpu_graph_id"):
        capturing(SQUARE).run(None, {"x": floats(1)}, run_options(gpu_graph_id=number))
    assert session(SQUARE).run(None, {"x": floats(3)}, run_options(gpu_graph_id=number))[0] == 9


@pytest.mark.filterwarnings("ignore::ferrule.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("body", "provider", "words"),
    [
        ("y = NonZero(x)", "cpu", "depends on computed data"),
        ("y = Expand(x, s)", "cpu", "content of input 's'"),
        ("y = If (c) <then_branch = a () => (x) {}, else_branch = b () => (x) {}>", "cpu", "control flow"),
        ("[sine] y = Sin(x)", "toy", "'cpu' runs node 'sine'"),
    ],
)
def test_what_cannot_be_captured(toy, body, provider, words):
    with pytest.raises(errors.NotImplemented, match=words):
        capturing(f"(float[n] x, int64[1] s, bool c) => (y) {{ {body} }}", provider)
