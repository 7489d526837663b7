"""Opens the GPU providers for tests, and holds them against the CPU's NumPy kernels."""

import os
import warnings

import numpy as np
import pytest

import ferrule
from native import open_session

# Set by on_hardware.py. Otherwise the CUDA provider runs on the stand-in.
IS_ON_HARDWARE = os.environ.get("FERRULE_TEST_HARDWARE") == "1"


def unavailable(what, reason):
    """FERRULE_TEST_REQUIRE lists, with commas, what may not be skipped: opencl, cuda, nvrtc, training."""
    if what in os.environ.get("FERRULE_TEST_REQUIRE", "").split(","):
        pytest.fail(f"{what} is required, but {reason}")
    pytest.skip(f"{what}: {reason}")


def gpu_session(data, provider, *, strict=True, level=99, profile=None, **given):
    options = ferrule.SessionOptions()
    options.graph_optimization_level = ferrule.GraphOptimizationLevel(level)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(strict)))
    if given.pop("capture", False):
        options.add_session_config_entry(f"ep.{provider}.enable_graph_capture", "1")
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "[0-9]+ of [0-9]+ nodes fall back")
        return ferrule.InferenceSession(data, options, [(provider, {"use_tf32": False, **given})])


def executables(session):
    callees = session._engine.main.program.variants[0].callees
    return [callee.executable for callee in callees if hasattr(callee, "executable")]


def assert_close(results, oracle, tolerance=1e-5):
    """Floats must agree within `tolerance` of the largest finite magnitude."""
    for got, expected in zip(results, oracle, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if "float" in got.dtype.name:
            got, expected = got.astype(np.float64), expected.astype(np.float64)
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, expected)


class Pair:
    """One model wholly on a GPU provider, and unoptimized in NumPy."""

    def __init__(self, data, provider, **options):
        self.gpu, self.oracle = gpu_session(data, provider, **options), open_session(data, 0, native=False)
        self.kinds = set()  # The algorithms that have run.

    def check(self, tolerance=1e-5, **feeds):
        results = self.gpu.run(None, feeds)
        assert_close(results, self.oracle.run(None, feeds), tolerance)
        self.kinds.update(kind for executable in executables(self.gpu) for kind in executable._frame.kinds)
        return results
