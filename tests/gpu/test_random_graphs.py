"""Random graphs give NumPy's answers. FERRULE_TEST_SEEDS=100:900 sets the seeds, for a long run."""

import os

import numpy as np
import pytest

from gpu.support import gpu_session
from ops.harness import session
from ops.random_graphs import RandomGraph
from ops.test_random_graphs import largest


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("FERRULE_TEST_SEEDS", "0:4").split(":"))))
def test_the_device_agrees(provider, seed):
    graph = RandomGraph(seed)
    data, names = graph.model(), [x.name for x in graph.outputs]
    plain, gpu = session(data, "numpy", optimize=False), gpu_session(data, provider, strict=False)
    for kind in ({}, {"wild": True}, {"empty": True}, {}):
        feeds = graph.feeds(**kind)
        slack = 1e-5 * largest(plain.run([x.name for x in graph.made], feeds))
        for name, got, wanted in zip(names, gpu.run(names, feeds), plain.run(names, feeds), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (name, kind)
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=slack, err_msg=f"{name}, {kind}")
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=f"{name}, {kind}")
