"""Devices, builds and their failures."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ferrule
from ferrule.errors import EPFail, Fail, FallbackWarning
from gpu.support import Pair, executables, gpu_session
from native import floats, model

pytestmark = pytest.mark.usefixtures("opencl")

DOUBLE = model("(float[n] x) => (float[n] y) { y = Add(x, x) }")


@pytest.fixture
def context():
    from ferrule_ep_opencl.discovery import choose

    return choose(0, "")


def test_a_device_is_chosen_by_name_or_index(context):
    session = gpu_session(DOUBLE, "opencl", device=context.name[2:].upper())
    assert session._engine.providers[0].provider.device.context is context
    with pytest.raises(EPFail, match=r"no OpenCL device has the index 99\. The devices are 0: "):
        gpu_session(DOUBLE, "opencl", device_id=99)
    with pytest.warns(FallbackWarning, match="a name with 'abacus'"):
        session = ferrule.InferenceSession(DOUBLE, providers=[("opencl", {"device": "abacus"})])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_without_a_driver_the_listing_says_what_to_install(tmp_path):
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    command = [sys.executable, "-m", "ferrule", "providers"]
    listing = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    assert "no OpenCL driver is installed. Install your GPU's OpenCL driver" in listing


def test_a_device_that_builds_nothing_is_passed_over(monkeypatch):
    monkeypatch.setattr("ferrule_ep_opencl.discovery._tried", {})
    monkeypatch.setattr("ferrule_ep_opencl.context._PROBE", "not a kernel")
    with pytest.raises(EPFail, match=r"no OpenCL device can run a kernel.*failed to build"):
        gpu_session(DOUBLE, "opencl")


def test_binaries_are_cached_and_a_damaged_one_is_rebuilt(context, monkeypatch, tmp_path, rng):
    import pyopencl

    built, program = [], pyopencl.Program
    monkeypatch.setattr(context, "caches_binaries", True)
    monkeypatch.setattr(pyopencl, "Program", lambda _, *rest: built.append(len(rest)) or program(_, *rest))
    for damage in (False, True, False):
        Pair(DOUBLE, "opencl", cache_dir=str(tmp_path)).check(x=floats(rng, 5))
        (path,) = (tmp_path / "opencl").glob("*.o")
        if damage:
            path.write_bytes(path.read_bytes()[:-9])
    assert built == [1, 2, 1]  # From source, from a binary, from source.


def test_exhausted_memory_is_an_error_and_passes(context, monkeypatch):
    session, x = gpu_session(DOUBLE, "opencl"), np.ones(1 << 18, "f")
    context.pool.release()
    with monkeypatch.context() as patch, pytest.raises(Fail, match=r"out of memory.*smaller batch"):
        patch.setattr(context.pool, "_limit", context.pool.reserved + x.nbytes)
        session.run(None, {"x": x})
    assert (session.run(None, {"x": x})[0] == 2).all()


def test_fusion_gives_way_to_the_limit_on_parameters(rng):
    names = [f"x{n}" for n in range(90)]
    nodes = " ".join(f"m{n} = Max({', '.join(names[30 * n : 30 * n + 30])})" for n in range(3))
    text = f"({', '.join(f'float[3] {x}' for x in names)}) => (float[3] y) {{ {nodes} y = Sum(m0, m1, m2) }}"
    Pair(model(text), "opencl").check(**{name: floats(rng, 3) for name in names})


def test_kernels_that_allow_only_small_groups_are_built_again(monkeypatch, rng):
    from ferrule_ep_opencl.device import OpenClDevice

    data = model("(float[70, 70] x) => (float[70, 70] y) { y = MatMul(x, x) }")
    monkeypatch.setattr(OpenClDevice, "_largest_group", lambda *_: 96)
    pair = Pair(data, "opencl")
    pair.check(x=floats(rng, 70, 70))
    assert {x.call.group_size for executable in executables(pair.gpu) for x in executable._frame.queued} == {64}
    monkeypatch.setattr(OpenClDevice, "_largest_group", lambda *_: 8)
    with pytest.raises(EPFail, match="only in groups of 8"):
        gpu_session(data, "opencl")
