"""Generated code must load wherever the system finds room for it."""

import subprocess
import sys

import pytest

# As in a Ray worker, whose object store leaves small gaps that are gigabytes apart.
SCRIPT = """
import mmap
import numpy as np, onnx, ferrule

text = '<ir_version: 10, opset_import: ["" : 21]> g (float[n] x) => (float[n] y) { y = Erf(x) }'
model, kept = onnx.parser.parse_model(text).SerializeToString(), []
for n in range(1, 13):
    pages = [mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE) for _ in range(20_000)]
    kept += [*pages[:-n], mmap.mmap(-1, (3 << 30) + 4096, prot=0, flags=mmap.MAP_PRIVATE)]
    del pages
    kept.append(ferrule.InferenceSession(model))
    print(round(float(kept[-1].run(None, {"x": np.ones(1, np.float32)})[0][0]), 3))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_code_loads_into_a_fragmented_address_space():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=100)
    assert run.stdout.split() == ["0.843"] * 12, run.stderr
