"""The matrix kernel that only libraries have."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import parse

import ferrule
from ferrule_standalone import compile_model

TEXT = """g (double[i, 1, m, k] a, double[j, k, n] b, double[n, k] c) => (double[] p, double[] q, double[] r) {
    p = MatMul(a, b)
    turned = Transpose(c)
    q = MatMul(a, turned)
    first = Slice(b, zero, one, last)
    r = MatMul(a, first)
}"""


def test_every_edge_of_a_tile_and_a_task(tmp_path, rng):
    folder = compile_model(parse(TEXT, zero=[0], one=[1], last=[-1]), tmp_path)
    session = ferrule.InferenceSession(folder, ferrule.SessionOptions(intra_op_num_threads=2))
    sizes = st.one_of(st.integers(0, 35), st.sampled_from([191, 192, 193, 400]))

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.integers(1, 2), st.integers(1, 3), sizes, sizes, sizes)
    def check(i, j, m, k, n):
        a, b, c = (rng.normal(size=shape) for shape in ((i, 1, m, k), (j, k, n), (n, k)))
        results = session.run(None, {"a": a, "b": b, "c": c})
        for got, wanted in zip(results, (a @ b, a @ c.T, a @ b[..., :1]), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-12, strict=True)

    check()
