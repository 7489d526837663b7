"""A random graph gives one answer, with passes on and off, in native code and in NumPy.

FERRULE_TEST_SEEDS=1000:50000 sets the seeds, for a long run or to repeat a failure.
"""

import os

import numpy as np
import onnx
import pytest

from ops.harness import session
from ops.random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("FERRULE_TEST_SEEDS", "0:60").split(":")))


def largest(arrays):
    return max((np.abs(x[np.isfinite(x)]).max(initial=1) for x in arrays if x.dtype.kind == "f"), default=1)


def check(seed):
    graph = RandomGraph(seed)
    model, names = graph.model(), [x.name for x in graph.outputs]
    plain = session(model, "numpy", optimize=False)
    target = ("", "generic", "avx512-split")[seed % 3]
    others = {
        "NumPy with passes": session(model, "numpy"),
        "native code without passes": session(model, optimize=False),
        f"native code for the target '{target}'": session(model, threads=1 + seed % 2, target=target),
    }
    for kind in ({}, {"wild": True}, {"empty": True}, {}):
        feeds = graph.feeds(**kind)
        expected = plain.run(names, feeds)
        # A sum is off by a share of its terms, which may be far larger than it is.
        slack = 1e-5 * largest(plain.run([x.name for x in graph.made], feeds))
        for way, other in others.items():
            for name, got, wanted in zip(names, other.run(names, feeds), expected, strict=True):
                where = f"{name} in {way}, for {kind} of shapes { {name: x.shape for name, x in feeds.items()} }"
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=slack, err_msg=where)
                else:
                    np.testing.assert_array_equal(got, wanted, err_msg=where)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_way_agrees(seed):
    try:
        check(seed)
    except Exception as error:
        error.add_note(onnx.printer.to_text(onnx.load_from_string(RandomGraph(seed).model()).graph))
        raise
