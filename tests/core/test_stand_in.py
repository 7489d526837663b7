"""Ferrule under onnxruntime's name."""

import onnx

from core.support import model, python

CLIENT = """
import importlib.metadata, importlib.util, multiprocessing, pathlib, subprocess, sys
assert importlib.util.find_spec("onnxruntime")
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper

def work():
    return onnxruntime.InferenceSession("m.onnx").compilations

if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    session = onnxruntime.InferenceSession(pathlib.Path("m.onnx"))
    assert (session._model_path, session._providers) == ("m.onnx", ["CPUExecutionProvider"])
    assert TypeHelper.ort_type_to_numpy_type(session.get_inputs()[0].type).__name__ == "float32"
    try:
        session.run(None, {"z": [1.0]})
    except InvalidArgument:
        print("refused")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(work), sys.argv[1:], flush=True)
    subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.get_build_info()[:7])"])
    sys.exit(4)
"""


def test_exec_reaches_children_and_keeps_arguments_and_status(tmp_path):
    onnx.save(model("(float[n] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")
    (tmp_path / "client.py").write_text(CLIENT)
    for program in (["client.py"], ["-m", "client"]):
        printed = python("-m", "ferrule", "exec", *program, "--help", cwd=tmp_path, status=4)
        assert printed.splitlines() == ["refused", "1 ['--help']", "Ferrule"]


def test_it_is_opt_in():
    code = "import ferrule.compat, onnxruntime; assert 'Ferrule' not in onnxruntime.get_build_info()"
    assert "imported already" in python("-c", code + "; ferrule.replace_onnxruntime()", status=1)
