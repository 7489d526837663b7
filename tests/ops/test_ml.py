"""The ai.onnx.ml operators: odd trees, bad trees, and the encoders."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ferrule import errors
from ops.harness import agrees, assert_same, make_model, normal, oracle, run, session

ML = "ai.onnx.ml."
EDGES = np.float32([-np.inf, -1, -0.0, 0, 0.1, np.nextafter(np.float32(0.1), 0), 1, 3e38, np.inf, np.nan])[:, None]
COMPARISONS = {
    "LEQ": np.less_equal, "LT": np.less, "GTE": np.greater_equal, "GT": np.greater, "EQ": np.equal, "NEQ": np.not_equal
}  # fmt: skip


def stump(**changes):
    """Gives 1 on the true branch and 2 on the false one."""
    return {
        "nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0], "nodes_values": [0.0, 0.0, 0.0], "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0], "target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0],
        "target_weights": [1.0, 2.0], "n_targets": 1,
    } | changes  # fmt: skip


@pytest.mark.parametrize("mode", COMPARISONS)
@pytest.mark.parametrize("nan_is_true", [0, 1])
def test_every_kind_of_split_is_exact(mode, nan_is_true):
    # 0.1 in float64 lies between two float32 numbers, and 1e300 above them all.
    for threshold in (0.0, 0.1, float(np.float32(0.1)), 1e300, np.inf, -np.inf, np.nan):
        tree = stump(
            nodes_modes=[f"BRANCH_{mode}", "LEAF", "LEAF"],
            nodes_values=None,
            nodes_values_as_tensor=numpy_helper.from_array(np.array([threshold, 0, 0])),
            nodes_missing_value_tracks_true=[nan_is_true, 0, 0],
        )
        holds = COMPARISONS[mode](EDGES.astype(np.float64), threshold) | (np.isnan(EDGES) & bool(nan_is_true))
        agrees(ML + "TreeEnsembleRegressor", EDGES, expected=[np.float32(2 - holds)], **tree)


def test_nodes_may_share_children_and_come_in_any_order():
    tree = stump(
        nodes_treeids=[7] * 4, nodes_nodeids=[1, 30, 2, 9], nodes_modes=["LEAF", "BRANCH_EQ", "LEAF", "BRANCH_EQ"],
        nodes_featureids=[0] * 4, nodes_values=[0.0, 5.0, 0.0, 3.0], nodes_truenodeids=[0, 1, 0, 1],
        nodes_falsenodeids=[0, 2, 0, 30], target_treeids=[7, 7],
    )  # fmt: skip
    agrees(ML + "TreeEnsembleRegressor", [[3.0], [4.0], [5.0]], expected=[[[1.0], [2.0], [1.0]]], **tree)


def test_a_tree_may_be_one_leaf():
    leaf = {name: value[1:2] if isinstance(value, list) else value for name, value in stump().items()}
    tree = leaf | {"target_nodeids": [1], "base_values": [0.5]}
    agrees(ML + "TreeEnsembleRegressor", EDGES, expected=[np.full(EDGES.shape, 2.5, np.float32)], **tree)


def test_no_rows():
    agrees(ML + "TreeEnsembleRegressor", EDGES[:0], expected=[EDGES[:0]], **stump())


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_aggregates_and_transforms(aggregate, transform):
    two = {name: value * 2 if isinstance(value, list) else 3 for name, value in stump().items()} | {
        "nodes_treeids": [0, 0, 0, 1, 1, 1], "nodes_featureids": [0, 0, 0, 1, 0, 0], "target_treeids": [0, 0, 1, 1],
        "target_ids": [0, 1, 1, 2], "target_weights": [1.0, -2.0, 3.0, 0.5],
    }  # fmt: skip
    agrees(ML + "TreeEnsembleRegressor", normal(20, 2), aggregate_function=aggregate, post_transform=transform, **two)


def test_probit():
    agrees(
        ML + "TreeEnsembleRegressor", EDGES, post_transform="PROBIT", tolerance=1e-4, **stump(target_weights=[0.1, 0.8])
    )


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"nodes_truenodeids": [9, 0, 0]}, "tree 0 points to its node 9"),
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_nodeids": [0, 1, 1]}, "same id"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative feature"),
        ({"nodes_featureids": [4, 0, 0]}, "has 1 features, but the trees read 5"),
        ({"nodes_values": [0.0]}, "'nodes_values' has 1 entries"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "nodes_modes"),
        ({"target_ids": [0, 3]}, "outside its 1 targets"),
    ],
)
def test_a_bad_tree_is_refused_by_name(changes, message):
    with pytest.raises(errors.FerruleError, match=f"node 'it'.*{message}"):
        run(ML + "TreeEnsembleRegressor", EDGES, **stump(**changes))


CASES = [
    ("Scaler", [normal(4, 3)], {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, 4.0]}),
    ("Scaler", [[[1, 2]]], {"offset": [1.0], "scale": [0.5]}),
    ("Imputer", [EDGES.reshape(5, 2)], {"imputed_value_floats": [7.0, 8.0], "replaced_value_float": np.nan}),
    ("Imputer", [[[1, -1]]], {"imputed_value_int64s": [7], "replaced_value_int64": -1}),
    *(("Normalizer", [[[1.0, -4.0, 2.0], [0.0, 0.0, 0.0]]], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("ArrayFeatureExtractor", [["a", "b", "c"], [[2], [0]]], {}),
    ("FeatureVectorizer", [normal(2, 3), normal(2, 1)], {"inputdimensions": [2, 3]}),
    ("CategoryMapper", [["b", "?"]], {"cats_strings": ["a", "b"], "cats_int64s": [5, 6], "default_int64": 9}),
    ("CategoryMapper", [[6, 0]], {"cats_strings": ["a", "b"], "cats_int64s": [5, 6]}),
    ("LabelEncoder", [EDGES], {"keys_floats": [np.nan, 0.0, 1.0], "values_strings": ["nan", "zero", "one"]}),
    ("OneHotEncoder", [[[3.0, 9.0]]], {"cats_int64s": [4, 3]}),
    ("ZipMap", [normal(3, 2)], {"classlabels_int64s": [7, 3]}),
    ("ZipMap", [normal(2, 3)], {"classlabels_strings": ["b", "a", "c"]}),
    ("LinearRegressor", [normal(4, 2)], {"coefficients": [1.0, 2.0, 3.0, 4.0], "intercepts": [1.0, 0.0], "targets": 2}),
]


@pytest.mark.parametrize("op, inputs, attributes", CASES, ids=[case[0] for case in CASES])
def test_agrees_with_onnxruntime(op, inputs, attributes):
    agrees(ML + op, *inputs, **attributes)


def test_an_unknown_category_is_named():
    with pytest.raises(errors.InvalidArgument, match="category 'Bern'; it knows 'Oslo', 'Rome'"):
        run(ML + "OneHotEncoder", ["Oslo", "Bern"], cats_strings=["Oslo", "Rome"], zeros=0)


@pytest.mark.parametrize(
    "op, attributes",
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 2, 0]}),
        ("CastMap", {"cast_to": "TO_INT64"}),
        ("CastMap", {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_maps_as_inputs(op, attributes):
    kind = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    node = helper.make_node(op, ["x"], ["y"], domain="ai.onnx.ml", **attributes)
    model, feeds = make_model([node], [helper.make_value_info("x", kind)], ["y"], [], 21), {"x": {3: 1.5, 0: -2.0}}
    assert_same(session(model).run(None, feeds), oracle(model).run(None, feeds))
