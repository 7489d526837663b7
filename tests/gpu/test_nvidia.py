"""What NVIDIA's real libraries can show with no GPU: that kernels compile, and that calls have the right form."""

import ctypes
import importlib
import inspect
import itertools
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

ARCHITECTURES = (75, 80, 86, 89, 90, 100)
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
            own = [kernel for kernel in sorted(kernels) if architecture >= 80 or " MMA(" not in kernel]
            text, target = "\nKERNEL(".join([header, *own]), nvrtc.target_option(architecture)
            image, log = nvrtc.compile_text(text, target, ["--ptxas-options=-v"])
            spills = dict(re.findall(r"Function properties for (\w+)\s.*? (\d+) bytes spill stores", log))
            names = {re.match(r"\d+\) (\w+)", kernel)[1] for kernel in own}
            assert image.startswith(b"\x7fELF") and names <= spills.keys()
            spilling = [name for name in names if spills[name] != "0"]
            assert not [name for name in spilling if name.startswith(("product", "attention", "vector"))]
        return {name.rpartition("_")[0] for name in names}

    return compile_all


def test_inference_kernels_compile_without_spills(compile_all, rng):
    text = """(float[n, 128] x, float[1, 4, s, 128] q, float[1, 2, t, 128] k, uint8[n, 128] a, float16[n] h,
        double[n] d, int64[n] i)
        => (float[] y, float[] z, int32[] p, float[] best, int64[] at, float16[] g, double[] e, int8[] m, int64[] c) {
        y = com.microsoft.MatMulNBits<K=128, N=96, block_size=32>(x, codes, scales)
        z = Attention<is_causal=1>(q, k, k) p = MatMulInteger(a, w) best, at = TopK(x, three)
        c = CumSum(i, zero) g = Exp(h) f = Erf(d) e = ReduceMax(f) j = Mod(i, i) small = Cast<to=3>(j)
        m = ReduceMin(small) }"""
    weights = {"codes": np.ones((96, 4, 16), np.uint8), "scales": floats(rng, 384), "w": np.ones((128, 96), np.int8)}
    others = (
        models.encoder(1, vocabulary=9, dtype=np.float16),
        models.convolutional(rng),
        models.llama(1, weights="float16"),
    )
    for data, use_tf32 in itertools.product((model(text, three=[3], zero=0, **weights), *others), (False, True)):
        gpu_session(data, "cuda", use_tf32=use_tf32)
    families = {"loop", "product", "vector", "epilogue", "attention", "attention_row", "top", "scan", "scatter"}
    assert compile_all() == families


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
    used = {(module, name) for module, name in used if not name.startswith("cu")}  # Those go through ctypes.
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
    assert_same_form(fake.cuda.get_current_stream, cupy.cuda.get_current_stream)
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
    for name in ("reduceScatter", "allGather", "abort", "check_async_error"):
        assert_same_form(getattr(collectives.Communicator, name), getattr(nccl.NcclCommunicator, name))


def test_cublas_calls_match_its_header(real, stand_in):
    from ferrule_ep_cuda.blas import CONSTANTS, SIGNATURES

    roots = [Path(root) for root in importlib.import_module("nvidia").__path__]
    paths = [
        path
        for root in roots
        for name in ("cublas_api", "cublasLt", "library_types")
        for path in root.rglob(f"{name}.h")
    ]
    if len(paths) < 3:
        unavailable("nvrtc", "the headers of cuBLAS are not installed")
    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", "".join(path.read_text() for path in paths), flags=re.DOTALL)
    assert {name: int(re.search(rf"\b{name}\s*=\s*(-?\d+)", header)[1]) for name in CONSTANTS} == CONSTANTS

    def ctype(name, declared, parameter):
        if name.endswith("Create") and declared.endswith("*"):
            return ctypes.POINTER(ctypes.c_void_p)
        if (
            "*" in declared
            or parameter.endswith("[]")
            or re.search("(Handle|Desc|Layout|Preference|Stream)_t$", declared)
        ):
            return ctypes.c_void_p
        return {"int64_t": ctypes.c_int64, "uint64_t": ctypes.c_uint64, "size_t": ctypes.c_size_t}.get(
            declared, ctypes.c_int
        )

    for name, types in SIGNATURES.items():
        listed = re.search(rf"CUBLASWINAPI\s+{name}\((.*?)\);", header, re.DOTALL)[1]
        declared = [part.strip().rpartition(" ") for part in listed.split(",")]
        assert types == blas.SIGNATURES[name] == [ctype(name, kind, parameter) for kind, _, parameter in declared]
        assert parameters(getattr(stand_in.cublas, f"_{name}")) == [x.removesuffix("[]") for _, _, x in declared]


def test_the_real_cublas_takes_the_descriptors(real, monkeypatch):
    """It checks the size of each attribute, and needs no GPU for that."""
    from ferrule.graph import DType
    from ferrule_ep_cuda import blas
    from ferrule_ep_cuda.libraries import cuda

    monkeypatch.setitem(vars(cuda), "cublas", real.cublas)
    blas.declare_functions()
    gemm = blas.Gemm((), (), 1, DType.FLOAT16, DType.FLOAT16, True, False, True, True, "GELU")
    operation, layouts = blas.describe(
        gemm, (8, 16, 24, 2), [(8, 192), (16, 384), (16, 128), (16, 128)], allows_tf32=True
    )
    assert len({x.address for x in (operation, *layouts, blas.preferences(1 << 20, [16] * 4))}) == 5
    blas._set("MatmulDesc", operation, "MATMUL_DESC_BIAS_POINTER", ctypes.c_void_p(256))
    with pytest.raises(EPFail, match="status 7"):
        blas._set("MatmulDesc", operation, "MATMUL_DESC_BIAS_POINTER", ctypes.c_int(256))
