"""What NVIDIA's real libraries can show with no GPU: that kernels compile, and that calls have the right form."""

import ctypes
import importlib
import inspect
import os
import re
from pathlib import Path

import numpy as np
import pytest

from ferrule.errors import EPFail
from gpu import fine_tuning, models
from gpu.stand_in import blas, collectives
from gpu.support import gpu_session, unavailable
from native import floats, model

ARCHITECTURES = (75, 80, 90)
ZOO = sorted(Path(os.environ["FERRULE_ZOO"]).glob("*/model.onnx")) if "FERRULE_ZOO" in os.environ else []


@pytest.fixture(scope="module")
def real(stand_in):
    from ferrule_ep_cuda.libraries import Libraries

    libraries = Libraries()
    try:
        _ = libraries.nvrtc
    except EPFail as error:
        unavailable("nvrtc", error)
    return libraries


@pytest.fixture
def compile_all(real, stand_in, monkeypatch):
    """Compiles, for each architecture, every kernel that the provider has built during the test."""
    from ferrule_ep_cuda import nvrtc
    from ferrule_ep_cuda.libraries import cuda

    monkeypatch.setenv("FERRULE_CACHE_DIR", "off")
    stand_in.nvrtc.texts.clear()

    def compile_all():
        header, *_ = stand_in.nvrtc.texts[0].split("\nKERNEL(")
        kernels = {part.strip() for text in stand_in.nvrtc.texts for part in text.split("\nKERNEL(")[1:]}
        monkeypatch.setitem(vars(cuda), "nvrtc", real.nvrtc)
        for architecture in ARCHITECTURES:
            text, target = "\nKERNEL(".join([header, *sorted(kernels)]), nvrtc.target_option(architecture)
            image, log = nvrtc.compile_text(text, target, ["--ptxas-options=-v"])
            spills = dict(re.findall(r"Function properties for (\w+)\s.*? (\d+) bytes spill stores", log))
            names = {re.match(r"\d+\) (\w+)", kernel)[1] for kernel in kernels}
            assert image.startswith(b"\x7fELF") and names <= spills.keys()
            spilling = [name for name in names if spills[name] != "0"]
            assert not [name for name in spilling if name.startswith(("product", "attention", "vector"))]
        return {name.rpartition("_")[0] for name in names}

    return compile_all


def test_inference_kernels_compile_without_spills(compile_all, rng):
    text = """(float[n, 128] x, float[1, 4, s, 128] q, float[1, 2, t, 128] k, uint8[n, 128] a, float16[n] h,
        double[n] d, int64[n] i)
        => (float[] y, float[] z, int32[] p, float[] best, int64[] at, float16[] g, double[] e, int8[] m) {
        y = com.microsoft.MatMulNBits<K=128, N=96, block_size=32>(x, codes, scales)
        z = Attention<is_causal=1>(q, k, k) p = MatMulInteger(a, w) best, at = TopK(x, three)
        g = Exp(h) f = Erf(d) e = ReduceMax(f) j = Mod(i, i) small = Cast<to=3>(j) m = ReduceMin(small) }"""
    weights = {"codes": np.ones((96, 4, 16), np.uint8), "scales": floats(rng, 384), "w": np.ones((128, 96), np.int8)}
    for data in (model(text, three=[3], **weights), models.encoder(1, vocabulary=9), models.convolutional(rng)):
        gpu_session(data, "cuda")
    assert compile_all() == {"loop", "product", "vector", "epilogue", "attention", "attention_row", "top"}


def test_training_kernels_compile_without_spills(compile_all, training, tmp_path):
    fine_tuning.train(tmp_path, "cuda", steps=1, precision="bfloat16")
    assert "epilogue" in compile_all()


@pytest.mark.parametrize("path", ZOO, ids=lambda path: path.parent.name)
def test_zoo_kernels_compile_without_spills(compile_all, stand_in, path):
    session = gpu_session(str(path), "cuda", strict=False)
    if any(variant.rest for variant in session._engine.main.program.variants) or not stand_in.nvrtc.texts:
        # Later stages are compiled only once a run reaches them.
        smallest = min(path.parent.glob("feeds_*.npz"), key=lambda feeds: feeds.stat().st_size)
        session.run(None, dict(np.load(smallest)))
    if not stand_in.nvrtc.texts:
        pytest.skip("the CPU runs all of this model")
    assert compile_all()


def test_a_newer_gpu_gets_ptx_and_a_failure_shows_the_log(real, monkeypatch):
    from ferrule_ep_cuda import nvrtc
    from ferrule_ep_cuda.libraries import cuda

    monkeypatch.setitem(vars(cuda), "nvrtc", real.nvrtc)
    image, _ = nvrtc.compile_text('extern "C" __global__ void idle() {}', nvrtc.target_option(990))
    assert b".entry idle" in image
    with pytest.raises(EPFail, match=r"NVRTC failed.*nonsense"):
        nvrtc.compile_text("__global__ void broken() { nonsense; }", nvrtc.target_option(80))
    with pytest.raises(EPFail, match="sm_30"):
        nvrtc.target_option(30)


def parameters(function):
    """Cython leaves a signature only in the docstring."""
    if inspect.ismethod(function) or inspect.isfunction(function):
        return [name for name in inspect.signature(function).parameters if name != "self"]
    listed = re.search(r"\((.*?)\)", function.__doc__)[1]
    names = [part.split("=")[0].split()[-1] for part in listed.split(",") if part.strip()]
    return [name for name in names if name not in ("self", "cls", "*")]


def assert_same_form(fake, original):
    """The original may have more parameters, at the end."""
    assert parameters(fake) == parameters(original)[: len(parameters(fake))], fake


def test_the_stand_in_has_cupys_signatures(real, stand_in):
    import ferrule_ep_cuda

    source = "".join(path.read_text() for path in Path(ferrule_ep_cuda.__file__).parent.glob("*.py"))
    used = set(re.findall(r"\b(runtime|driver|nvrtc)\.([a-z]+[A-Z]\w*|malloc|free|[A-Z]\w+)", source))
    used |= {("runtime", name) for name in re.findall(r'"(memcpy\w+)"', source)}
    assert len(used) > 40
    for module, name in used:
        fake, original = (getattr(getattr(side, module), name) for side in (stand_in, real))
        if isinstance(fake, int):
            assert fake == original, name
        elif inspect.isclass(fake):
            assert issubclass(original, RuntimeError)
        else:
            assert parameters(fake) == parameters(original), name
    fake, cupy = stand_in.cupy, real.cupy
    assert_same_form(fake.cuda.Stream.from_external, cupy.cuda.Stream.from_external)
    assert_same_form(fake.from_dlpack, cupy.from_dlpack)
    assert_same_form(fake.ndarray.__dlpack__, cupy.ndarray.__dlpack__)
    assert_same_form(fake.ndarray.__init__, cupy.ndarray)
    assert_same_form(fake.cuda.UnownedMemory.__init__, cupy.cuda.UnownedMemory)
    assert_same_form(fake.cuda.MemoryPointer.__init__, cupy.cuda.MemoryPointer)


def test_the_stand_in_has_nccls_signatures(real, stand_in):
    try:
        nccl = real.nccl
    except EPFail as error:
        unavailable("nvrtc", error)
    assert (nccl.NCCL_SUM, nccl.NCCL_FLOAT32) == (stand_in.nccl.NCCL_SUM, stand_in.nccl.NCCL_FLOAT32)
    assert_same_form(stand_in.nccl.get_unique_id, nccl.get_unique_id)
    assert_same_form(stand_in.nccl.NcclCommunicator, nccl.NcclCommunicator)
    for name in ("reduceScatter", "allGather", "destroy"):
        assert_same_form(getattr(collectives.Communicator, name), getattr(nccl.NcclCommunicator, name))


def test_cublas_calls_match_its_header(real, stand_in):
    from ferrule_ep_cuda.blas import CONSTANTS, SIGNATURES

    roots = [Path(root) for root in importlib.import_module("nvidia").__path__]
    paths = [path for root in roots for name in ("cublas_api", "library_types") for path in root.rglob(f"{name}.h")]
    if len(paths) < 2:
        unavailable("nvrtc", "the headers of cuBLAS are not installed")
    header = "".join(path.read_text() for path in paths)
    assert {name: int(re.search(rf"\b{name}\s*=\s*(-?\d+)", header)[1]) for name in CONSTANTS} == CONSTANTS

    def ctype(declared):
        if declared == "cublasHandle_t*":
            return ctypes.POINTER(ctypes.c_void_p)
        if declared.endswith("*") or declared in ("cublasHandle_t", "cudaStream_t"):
            return ctypes.c_void_p
        return {"long long int": ctypes.c_longlong, "size_t": ctypes.c_size_t}.get(declared, ctypes.c_int)

    for name, types in SIGNATURES.items():
        listed = re.search(rf"CUBLASWINAPI {name}\((.*?)\);", header, re.DOTALL)[1]
        declared = [part.strip().rpartition(" ") for part in listed.split(",")]
        assert types == blas.SIGNATURES[name] == [ctype(kind) for kind, _, _ in declared]
        assert parameters(getattr(stand_in.cublas, f"_{name}")) == [parameter for _, _, parameter in declared]
        assert hasattr(real.cublas, name)
