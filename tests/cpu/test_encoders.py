"""Encoders of numbers, as generated code."""

import numpy as np
import pytest

from ferrule.errors import InvalidArgument
from native import Pair, each_target
from ops.harness import agrees, one_node

LABELS = "ai.onnx.ml.LabelEncoder"
ONE_HOT = "ai.onnx.ml.OneHotEncoder"
LOWEST, HIGHEST = -(2**63), 2**63 - 1
KEYS = {
    "one": [7],
    "dense": [3, -2, 5, 3, 0],
    "dense at the bottom": [LOWEST, LOWEST + 2],
    "dense at the top": [HIGHEST, HIGHEST - 2],
    "both ends": [LOWEST, HIGHEST, 0, LOWEST],
    "high bits": [n << 48 for n in range(1, 500)],
    "scattered": np.random.default_rng(0).integers(LOWEST, HIGHEST, 3000).tolist(),
}


def pair_for(op, x, target="", **attributes):
    return Pair(one_node(op, x, dynamic=True, **attributes)[0], target)


@each_target
@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_integer_labels_are_found_and_their_neighbours_are_not(target, keys):
    x = np.array([*keys, 0, LOWEST, HIGHEST])[:, None] + np.arange(-1, 2)
    pair = pair_for(LABELS, x, target, keys_int64s=keys, values_int64s=range(len(keys)), default_int64=-9)
    (y,) = pair.check(x0=x)
    table = {key: position for position, key in enumerate(keys)}
    assert y.tolist() == [[table.get(item, -9) for item in row] for row in x.tolist()]
    pair.check(x0=x[:0])
    assert pair.kernels() == [LABELS]


@each_target
@pytest.mark.parametrize("keys", [[np.nan], [-0.0], [np.nan, 0.0, -np.inf, 1.5, -1.5, 1e-42, 1.5]], ids=str)
def test_float_labels_match_either_zero_and_any_nan(target, keys):
    x = np.float32([np.nan, -np.nan, 0, -0.0, np.inf, -np.inf, 1.5, -1.5, 1e-42, 2] * 5)
    pair = pair_for(LABELS, x, target, keys_floats=keys, values_floats=np.arange(1.0, len(keys) + 1))
    pair.check(0, x0=x)
    assert pair.kernels() == [LABELS]


@each_target
@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("categories", [[4], [4, -3, 0, 4], list(range(-900, 900, 50))], ids=len)
def test_one_hot_rows(target, dtype, categories):
    x = np.array([*categories, 4.7, -3.2, 1, 10**6], dtype)[:, None]
    pair = pair_for(ONE_HOT, x, target, cats_int64s=categories)
    pair.check(0, x0=x)
    pair.check(0, x0=x[:0])
    assert set(pair.kernels()) == {ONE_HOT}


def test_what_is_no_integer_is_in_no_category():
    x = np.float32([np.nan, np.inf, -np.inf, 1e30])
    assert not pair_for(ONE_HOT, x, cats_int64s=[0, 1, HIGHEST]).native.run(None, {"x0": x})[0].any()


@each_target
def test_an_unknown_number_is_named(target):
    x = np.array([3, 400] * 20)
    pair = pair_for(ONE_HOT, x, target, cats_int64s=[400, 3], zeros=0)
    pair.check(x0=x)
    x[21] = -8
    with pytest.raises(InvalidArgument, match="not fitted on the category -8"):
        pair.native.run(None, {"x0": x})


def test_one_hot_of_strings():
    agrees(ONE_HOT, [["Rome", "Bern"], ["Oslo", "Rome"]], cats_strings=["Oslo", "Rome"])
