"""Each public name and argument of onnxruntime works, is a documented no-op, or says what to use instead."""

import ast
import contextlib
import dataclasses
import inspect
import json
import pkgutil
import re
import textwrap

import numpy as np
import onnx
import onnxruntime
import pytest

import ferrule
from core.support import ROOT, floats, model, python, session
from ferrule import errors
from ferrule.session.absent import ADVICE

PAGE = (ROOT / "docs/from-onnxruntime.md").read_text("utf-8")
WITHOUT_EFFECT = set(re.findall(r"`(\w+)`", PAGE.partition("## Accepted, with no effect")[2].partition("\n## ")[0]))
LEAKED_IMPORTS = {"contextlib", "import_capi_exception", "onnxruntime_validation"}
NEGATION = "(float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }"


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


MODULE_NAMES = sorted({*public(onnxruntime), *(m.name for m in pkgutil.iter_modules(onnxruntime.__path__))})
NAMES = [name for name in MODULE_NAMES if name not in LEAKED_IMPORTS]
CLASSES = [name for name in NAMES if name in ferrule.__all__ and inspect.isclass(getattr(onnxruntime, name))]
MEMBERS = [f"{name}.{member}" for name in CLASSES for member in public(getattr(onnxruntime, name))]


def ours(path):
    """On an instance where the class alone does not have the member."""
    name, _, member = path.partition(".")
    found = getattr(ferrule, name)
    if name in ("NodeArg", "ModelMetadata") and member:
        found = found(*[None] * len(dataclasses.fields(found)))
    elif member in ("name", "value"):
        found = next(iter(found))
    return getattr(found, member) if member else found


def keywords(function):
    """The names that a caller may use. pybind11 gives a signature only in the docstring, and numbers the unnamed."""
    with contextlib.suppress(ValueError):
        found = inspect.signature(function).parameters.values()
        return [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "self"]
    return [name for name in re.findall(r"(\w+): ", function.__doc__.splitlines()[0]) if not re.match("self|arg", name)]


def is_empty(function):
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    return all(isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant) for line in definition.body)


def test_every_name_exists_or_says_what_to_use():
    for path in (*NAMES, *MEMBERS):
        if path not in ADVICE:
            ours(path)
            continue
        with pytest.raises(AttributeError, match=re.escape(f"'{path}'. {ADVICE[path]}")):
            ours(path)


def test_every_argument_exists_and_every_no_op_is_documented():
    functions = {path: ours(path) for path in (*NAMES, *MEMBERS, "InferenceSession.__init__") if path not in ADVICE}
    functions = {path: found for path, found in functions.items() if inspect.isroutine(found)}
    assert len(functions) > 60
    for path, function in functions.items():
        theirs, own = keywords(pkgutil.resolve_name(f"onnxruntime:{path}")), keywords(function)
        assert theirs == [name for name in own if name in theirs], path
        assert is_empty(function) == (path.rpartition(".")[2] in WITHOUT_EFFECT), path


def test_every_option_is_documented():
    for options in (ferrule.SessionOptions, ferrule.RunOptions):
        names = [field.name for field in dataclasses.fields(options) if not field.name.startswith("_")]
        assert [name for name in names if f"`{name}`" not in PAGE] == []


def test_the_stand_in_has_the_same_names():
    binding = onnxruntime.capi.onnxruntime_pybind11_state
    raised = [name for name, item in vars(binding).items() if inspect.isclass(item) and issubclass(item, Exception)]
    code = f"""import ferrule, json; ferrule.replace_onnxruntime(); import onnxruntime, onnxruntime.backend
from onnxruntime.capi.onnxruntime_pybind11_state import {", ".join(raised)}
def problem(name):
    try: getattr(onnxruntime, name)
    except AttributeError as error: return str(error)
print(json.dumps({{name: problem(name) for name in {NAMES}}}))"""
    for name, problem in json.loads(python("-c", code)).items():
        assert problem is None or problem.endswith(ADVICE[name])


@pytest.mark.parametrize("collection", [set, tuple, iter, np.array, lambda names: dict.fromkeys(names).keys()])
def test_output_names_in_any_collection(collection):
    running, feed = session(NEGATION), {"x": floats(-2)}
    assert running.run(collection(["z"]), feed) == [2]
    assert running.run_with_ort_values(collection(["z"]), feed)[0].numpy() == 2
    assert len(running.run(collection([]), feed)) == 2


def test_one_string_is_not_a_collection_of_names():
    with pytest.raises(TypeError, match="list of names"):
        session(NEGATION).run("yz", {"x": floats(1)})


def test_set_seed_repeats_the_streams_of_later_sessions(monkeypatch):
    monkeypatch.setattr("ferrule.seeds._process_seed", None)

    def draws(seed):
        ferrule.set_seed(seed)
        running = session("(float[n] x) => (a, b) { a = RandomNormalLike(x) b = RandomNormalLike(x) }")
        return np.concatenate([running.run(None, {"x": floats(0, 0)}) for _ in range(2)], None).tolist()

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(-2)}) == 16


def test_values_copy_and_refuse_what_they_cannot_honour():
    source, target = (ferrule.OrtValue.ortvalue_from_numpy(floats(n), vendor_id=-1) for n in (1, 2))
    ferrule.copy_tensors([source], [target])
    source.update_inplace(data=floats(3))
    assert (source.numpy(), target.numpy()) == (3, 1)
    with pytest.raises(errors.NotImplemented, match="device_type"):
        ferrule.OrtValue.ortvalue_from_shape_and_type([1], np.float32, "gpu", 0, 0x1002)
    with pytest.raises(errors.NotImplemented, match="memory_info"):
        ferrule.OrtValue.ortvalue_from_shape_and_type([1], np.float32, memory_info=object())


@pytest.mark.parametrize("as_bytes", [False, True])
def test_external_initializers_need_no_file(tmp_path, rng, as_bytes):
    path, w = tmp_path / "m.onnx", rng.random(500, "f4")
    onnx.save(model("(float[500] x) => (y) { y = Add(x, w) }", w=w), path, save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").unlink()

    def load(**arrays):
        options = ferrule.SessionOptions()
        options.add_external_initializers(list(arrays), [*map(ferrule.OrtValue.ortvalue_from_numpy, arrays.values())])
        return ferrule.InferenceSession(path.read_bytes() if as_bytes else path, options)

    np.testing.assert_array_equal(load(w=2 * w).run(None, {"x": w})[0], w + 2 * w)
    with pytest.raises(errors.InvalidArgument, match=r"'w' by float\[3\]"):
        load(w=w[:3])
    with pytest.raises(errors.InvalidArgument, match="no value named 'ww'"):
        load(w=w, ww=w)
    with pytest.raises(errors.NoSuchFile, match=r"w\.bin"):
        load()
