"""What only a real GPU can show. on_hardware.py runs these."""

import numpy as np
import pytest

import ferrule
from gpu import models
from gpu.support import IS_ON_HARDWARE, assert_close, gpu_session
from native import floats, model, open_session

pytestmark = pytest.mark.skipif(not IS_ON_HARDWARE, reason="it needs a GPU: run tests/gpu/on_hardware.py")

SQUARE = model("(float[n, n] x) => (float[n, n] y) { p = MatMul(x, x) y = Relu(p) }")


def expected(x):
    return [np.maximum((2 * x) @ (2 * x), 0)]


@pytest.mark.parametrize("is_their_stream", [False, True])
def test_cupy_arrays_pass_with_no_copy(cuda, rng, is_their_stream):
    import cupy

    x = floats(rng, 512, 512)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        session = gpu_session(SQUARE, cuda, **{"user_compute_stream": str(stream.ptr)} if is_their_stream else {})
        array = cupy.asarray(2 * x)
        value = ferrule.OrtValue.from_dlpack(array)
        (y,) = session.run_with_ort_values(None, {"x": value})
        result = cupy.from_dlpack(y)
        assert (value.data_ptr(), result.data.ptr) == (array.data.ptr, y.data_ptr())
        assert_close([result.get()], expected(x))


def test_torch_tensors_pass_with_no_copy(cuda, rng):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    x, session = floats(rng, 512, 512), gpu_session(SQUARE, cuda, enable_cuda_graph=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = 2 * torch.from_numpy(x).cuda()
        value = ferrule.OrtValue.from_dlpack(tensor)
        (y,) = session.run_with_ort_values(None, {"x": value})
        result = torch.from_dlpack(y)
        assert (value.data_ptr(), result.data_ptr()) == (tensor.data_ptr(), y.data_ptr())
        assert_close([result.cpu().numpy()], expected(x))


def test_a_full_sized_encoder(cuda):
    data, feed = models.encoder(), models.tokens(3, 128)
    assert_close(gpu_session(data, cuda).run(None, feed), open_session(data).run(None, feed), 1e-4)
