"""Each package's main job, which tox runs where only that package and its dependencies are installed."""

import importlib.metadata
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from packaging.requirements import Requirement
from packaging.version import Version

import ferrule

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[n, n] x) => (float[n, n] y) { p = MatMul(x, x) y = Relu(p) }""")


def command(*arguments):
    return subprocess.run([Path(sys.executable).with_name("ferrule"), *arguments], capture_output=True, text=True)


def runs_on(provider):
    options, x = ferrule.SessionOptions(), np.arange(-4, 5, dtype=np.float32).reshape(3, 3)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(provider != "cpu")))
    (y,) = ferrule.InferenceSession(MODEL, options, [provider]).run(None, {"x": x})
    np.testing.assert_array_equal(y, np.maximum(x @ x, 0))


def core():
    assert "MatMul" in command("inspect", "model.onnx").stdout
    assert "ep-cpu" in command("run", "model.onnx").stderr
    assert "plugins/ep-training" in command("finetune").stderr
    assert "plugins/standalone" in command("compile").stderr
    assert command("new-provider", "mine").returncode == 0 and Path("ferrule-ep-mine/pyproject.toml").exists()
    program = "import importlib.metadata as m, onnxruntime as o; assert m.version('onnxruntime') == o.__version__"
    result = command("exec", "-c", program)
    assert result.returncode == 0, result.stderr


def cpu():
    runs_on("cpu")
    assert command("optimize", "model.onnx", "out.onnx").returncode == 0
    onnx.checker.check_model("out.onnx")


def opencl():
    runs_on("opencl")


def cuda():
    """Without an extra there is no CuPy, and the provider must say so."""
    assert "cuda12" in command("providers").stdout
    runs_on("cpu")


def training():
    tiny = runpy.run_path(str(Path(__file__).parent / "training/tiny.py"))
    tiny["transformer"](Path("base"))
    tiny["write_csv"](Path("train.csv"), tiny["labelled"]())
    result = command("finetune", "base", "--data", "train.csv", "--out", "tuned", "--steps", "3")
    assert result.returncode == 0, result.stderr
    assert ferrule.InferenceSession("tuned/model.onnx").get_outputs()[0].name == "logits"


def openvino():
    session = ferrule.InferenceSession("model.onnx", providers=["openvino"])
    assert session.run(None, {"x": [[-3]]})[0].tolist() == [[9]]
    assert [segment.provider for segment in session.explain().segments] == ["openvino"]


def quantize():
    script = "from onnxruntime.quantization import quantize_dynamic; quantize_dynamic('product.onnx', 'small.onnx')"
    text = (
        '<ir_version: 10, opset_import: ["": 21]> g (float[1, 1] x) => (y) <float[1, 1] w = {2}> { y = MatMul(x, w) }'
    )
    onnx.save(onnx.parser.parse_model(text), "product.onnx")
    assert (result := command("exec", "-c", script)).returncode == 0, result.stderr
    assert "MatMulInteger" in command("inspect", "small.onnx").stdout


def webgpu():
    runs_on("webgpu")


def tensorrt():
    assert "no NVIDIA driver" in command("providers").stdout.partition("tensorrt")[2]


def standalone():
    result = command("compile", "model.onnx", "--out", "compiled")
    assert result.returncode == 0, result.stderr
    assert ferrule.InferenceSession("compiled").run(None, {"x": [[-3]]})[0].tolist() == [[9]]


def lowest():
    packages = [found for found in importlib.metadata.distributions() if found.name.startswith("ferrule")]
    assert len(packages) == 7
    for needed in (Requirement(text) for package in packages for text in package.requires):
        if needed.marker is None or any(needed.marker.evaluate({"extra": extra}) for extra in ("generate", "testing")):
            (floor,) = (limit.version for limit in needed.specifier if limit.operator in (">=", "=="))
            installed = importlib.metadata.version(needed.name)
            assert Version(installed) == Version(floor), f"{needed} was not tested with its oldest, but {installed}"
    for job in (cpu, opencl, cuda, training, standalone, provider_kit):
        job()


def provider_kit():
    Path("test_kit.py").write_text(
        "from ferrule.testing import ProviderSuite\nclass TestCpu(ProviderSuite): provider = 'cpu'"
    )
    Path("pytest.ini").touch()  # Keeps the checkout's settings out.
    subprocess.run([sys.executable, "-m", "pytest", "-q", "test_kit.py", "-k", "not node or matmul"], check=True)


if __name__ == "__main__":
    assert "site-packages" in ferrule.__file__
    assert (Path(ferrule.__file__).parent / "py.typed").exists()
    onnx.save(MODEL, "model.onnx")
    {
        job.__name__: job
        for job in (core, cpu, lowest, opencl, webgpu, cuda, training, standalone, openvino, tensorrt, quantize)
    }[sys.argv[1]]()
