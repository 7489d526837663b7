"""Reading files, good and bad."""

import os
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import ferrule
from core.support import floats, model, python, session
from ferrule import errors
from ferrule.formats import fields
from ferrule.graph import DType

SCALE = "(float[n] x) => (float[n] y) { y = Mul(x, w) }"
GATHER = "(int64[n] i) => (float[n] y) { y = Gather(w, i) }"
LARGE = np.arange(600_000, dtype=np.float32)


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "listed"])
@pytest.mark.parametrize("dtype", [d for d in DType if d is not DType.STRING], ids=str)
def test_every_element_type_reads_as_onnx_reads_it(dtype, raw):
    data = np.array([1, 0, 1, 2, 1, 4, 1] if dtype.is_unsigned else [1, 0, -1, 2, 1, -2, 1]).astype(dtype.numpy)
    tensor = numpy_helper.from_array(data, "w") if raw else helper.make_tensor("w", dtype, data.shape, data)
    found = model("() => (w) {}")
    found.graph.initializer.append(tensor)
    (w,) = session(found).run(None, {})
    assert (w.dtype, w.tobytes()) == (data.dtype, numpy_helper.to_array(tensor).tobytes())


def test_long_attribute_lists(rng):
    ints, numbers = rng.integers(-(2**63), 2**63, 70_000) >> rng.integers(0, 64, 70_000), rng.random(70_000, "f4")
    found = model("() => (a, b) {}")
    found.graph.node.append(helper.make_node("Constant", [], ["a"], value_ints=ints.tolist()))
    found.graph.node.append(helper.make_node("Constant", [], ["b"], value_floats=numbers.tolist()))
    a, b = session(found).run(None, {})
    assert_array_equal(a, ints)
    assert_array_equal(b, numbers)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer(indices):
    found = model("() => (y) { y = Identity(w) }")
    parts = numpy_helper.from_array(floats(7, 8), "w"), numpy_helper.from_array(np.array(indices))
    found.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert_array_equal(session(found).run(None, {})[0], [[0, 7, 0], [0, 0, 8]])


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (b"", errors.InvalidArgument, "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", errors.InvalidProtobuf, "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", errors.InvalidProtobuf, "HTML"),
        (b"PK\x03\x04archive/data.pkl", errors.InvalidProtobuf, "PyTorch"),
        (pickle.dumps({"weight": 1}, 2), errors.InvalidProtobuf, "pickle"),
        (b'\x40\0\0\0\0\0\0\0{"a": {"dtype": "F32"}}', errors.InvalidProtobuf, "safetensors"),
        (model(SCALE, w=floats(2)).SerializeToString()[:40], errors.InvalidProtobuf, "cut short"),
    ],
)
def test_other_files_are_named(tmp_path, content, error, words):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(error, match=f"m.onnx.*{words}"):
        ferrule.InferenceSession(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["absent.onnx", "."])
def test_no_file(tmp_path, name):
    with pytest.raises(errors.NoSuchFile, match=tmp_path.name):
        ferrule.InferenceSession(tmp_path / name)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("[one] a = Add(x, y) [two] y = Relu(a)", "cycle.*'two'.*'one'"),
        ("[one] y = Add(x, ghost)", "'one'.*'ghost'"),
        ("y = Relu(x) y = Neg(x)", "'y' is given to two"),
        ("z = Relu(x)", "outputs reads 'y'"),
        ('[one] y = Softmax <axis = "last"> (x)', "'one'.*axis"),
        ("[one] y = Softmax <axis = 3> (x)", "'one'.*axis 3"),
    ],
)
def test_invalid_graphs(body, words):
    with pytest.raises(errors.InvalidGraph, match=words):
        session(f"(float[n] x) => (float[n] y) {{ {body} }}")


def test_bytes_that_do_not_match_the_shape():
    found = model(SCALE, w=floats(1, 2))
    found.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(errors.InvalidGraph, match=r"tensor 'w'.*but it has 8"):
        session(found)


def test_unknown_operators_come_all_at_once():
    with pytest.raises(errors.NotImplemented) as raised:
        session("(float[n] x) => (y) { [a] t = my.Foo(x) [b] u = Bar(t) [c] y = my.Foo(u) }")
    assert "Foo (domain my, version 1): 'a', 'c'" in str(raised.value)
    assert "Bar (domain ai.onnx, version 21): 'b'" in str(raised.value)


def test_newer_opset_warns():
    with pytest.warns(UserWarning, match="opset 77"):
        found = session(model(SCALE, 77, w=floats(2)))
    assert_array_equal(found.run(None, {"x": floats(3)})[0], [6])


def test_nodes_out_of_order():
    found = session("(float[n] x) => (y) { y = Neg(t) t = Relu(x) }")
    assert_array_equal(found.run(None, {"x": floats(-1, 2)})[0], [0, -2])


def test_functions_with_attributes_and_defaults():
    functions = """
    <domain: "my", opset_import: ["" : 21]> Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    <domain: "my", opset_import: ["my" : 1]> Twice <by> (x) => (y) { t = my.Leaky <slope: float = @by> (x) y = my.Leaky(t) }
    """  # noqa: E501
    found = session(model("(float[n] x) => (y) { t = my.Twice <by = 0.25> (x) y = my.Twice(t) }", functions=functions))
    assert_array_equal(found.run(None, {"x": floats(-32, 3)})[0], [-1, 3])


@pytest.mark.parametrize(("last", "words"), [("my.F0(x)", "calls itself"), ("Relu(x)", "more than 1,000,000 nodes")])
def test_functions_that_never_end(last, words):
    head = '<domain: "my", opset_import: ["" : 21, "my" : 1]>'
    functions = [f"{head} F{i} (x) => (y) {{ t = my.F{i + 1}(x) y = my.F{i + 1}(t) }}" for i in range(28)]
    functions.append(f"{head} F28 (x) => (y) {{ y = {last} }}")
    with pytest.raises(errors.InvalidGraph, match=words):
        session(model("(float[n] x) => (y) { y = my.F0(x) }", functions=" ".join(functions)))


def test_long_chain():
    found = model("(float[n] v0) => (v20000) {}")
    found.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(20_000))
    assert len(ferrule.load_model(found).extract().nodes) == 20_000


def save_external(folder, location="w.bin"):
    folder.mkdir(exist_ok=True, parents=True)
    found = model(GATHER)
    tensor = found.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=LARGE.shape, data_location=1)
    tensor.external_data.add(key="location", value=location)
    (folder / "m.onnx").write_bytes(found.SerializeToString())
    return folder / "m.onnx"


def test_external_data(tmp_path):
    path = save_external(tmp_path)
    with pytest.raises(errors.NoSuchFile, match=r"tensor 'w'.*w\.bin"):
        session(path)
    LARGE[:9].tofile(tmp_path / "w.bin")
    with pytest.raises(errors.InvalidGraph, match="cut short"):
        session(path)
    LARGE.tofile(tmp_path / "w.bin")
    assert session(path).run(None, {"i": [77]})[0] == 77
    with pytest.raises(errors.NoSuchFile, match="no folder"):
        session(path.read_bytes())
    entries = {"session.model_external_initializers_file_folder_path": str(tmp_path)}
    assert session(path.read_bytes(), entries=entries).run(None, {"i": [78]})[0] == 78


@pytest.mark.parametrize("how", ["../w.bin", "absolute", "link"])
def test_external_data_outside_the_folder(tmp_path, how):
    LARGE.tofile(tmp_path / "w.bin")
    path = save_external(tmp_path / "model", str(tmp_path / "w.bin") if how == "absolute" else how)
    (tmp_path / "model/link").symlink_to(tmp_path / "w.bin")
    with pytest.raises(errors.InvalidGraph, match=r"tensor 'w'.*outside"):
        session(path)


@pytest.mark.parametrize("shards", [("", ""), ("ab", "cd")])
def test_links_into_one_store(tmp_path, shards):
    snapshot, blobs = tmp_path / "snapshots/main", [tmp_path / "blobs" / shard for shard in shards]
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(save_external(blobs[0]))
    blobs[1].mkdir(exist_ok=True)
    LARGE.tofile(blobs[1] / "5f2a")
    (snapshot / "w.bin").symlink_to(blobs[1] / "5f2a")
    assert session(snapshot / "model.onnx").run(None, {"i": [5]})[0] == 5


def test_weights_survive_deletion_but_not_a_change(tmp_path):
    onnx.save(model(GATHER, w=LARGE), tmp_path / "m.onnx")
    weight = ferrule.load_model(tmp_path / "m.onnx").initializers["w"]
    os.rename(tmp_path / "m.onnx", tmp_path / "moved")
    assert_array_equal(weight.read(), LARGE)
    os.truncate(tmp_path / "moved", 100)
    with pytest.raises(errors.Fail, match="has changed"):
        weight.read()


def test_loading_imports_no_slow_package(tmp_path):
    onnx.save(model(SCALE, w=floats(2)), tmp_path / "m.onnx")
    code = """import sys, ferrule
ferrule.get_available_providers(); print("llvmlite" in sys.modules)
ferrule.InferenceSession("m.onnx").run(None, {"x": [1.0]}); print({"onnx", "ml_dtypes"} & set(sys.modules))"""
    assert python("-c", code, cwd=tmp_path).split() == ["False", "set()"]


def test_field_numbers_are_those_of_onnx():
    nested = {"Dimension": onnx.TensorShapeProto.Dimension}
    nested |= {f"Type{name}": getattr(onnx.TypeProto, name) for name in ("Tensor", "Sequence", "Optional", "Map")}
    for title, numbers in vars(fields).items():
        if (name := title.removesuffix("Field")) != title:
            known = (nested.get(name) or getattr(onnx, f"{name}Proto")).DESCRIPTOR.fields_by_name
            ours = {key.lower(): number for key, number in vars(numbers).items() if key.isupper()}
            assert ours == {key: known[key].number for key in ours}
