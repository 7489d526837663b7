"""Converted models against the library that trained them."""

import numpy as np
import pytest

from ops.harness import BACKENDS, session

pytestmark = pytest.mark.heavy


def table(classes=2, missing=False):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((500, 6)).astype(np.float32)
    rows[:, 5] = rng.integers(0, 9, 500)
    signal = rows[:, 0] * rows[:, 1] + rows[:, 2] + np.isin(rows[:, 5], (1, 4, 7)) + rng.standard_normal(500) / 3
    if missing:
        rows[rng.random(rows.shape) < 0.1] = np.nan
    return rows, np.digitize(signal, np.quantile(signal, np.arange(1, classes) / classes))


def check_classifier(model, proto, rows, tolerance=2e-6):
    for backend in BACKENDS:
        ours = session(proto.SerializeToString(), backend)
        labels, scores = ours.run(None, {ours.get_inputs()[0].name: rows})
        if isinstance(scores, list):
            scores = [[row[label] for label in model.classes_] for row in scores]
        expected = model.predict_proba(rows.ravel() if rows.dtype == object else rows)
        np.testing.assert_allclose(scores, expected, atol=tolerance)
        is_clear = np.diff(np.sort(expected)[:, -2:])[:, 0] > 1e-4
        assert (labels == model.predict(rows.ravel() if rows.dtype == object else rows))[is_clear].all()


def estimator(path, **options):
    module, name = path.split(".")
    return getattr(pytest.importorskip(f"sklearn.{module}"), name)(**options)


# For plain trees and forests, skl2onnx 1.20 leaves the way that NaN goes out of the file.
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "path, options, missing",
    [
        ("tree.DecisionTreeClassifier", {"random_state": 0}, False),
        ("ensemble.RandomForestClassifier", {"n_estimators": 9, "random_state": 0}, False),
        ("ensemble.GradientBoostingClassifier", {"n_estimators": 9, "random_state": 0}, False),
        ("ensemble.HistGradientBoostingClassifier", {"max_iter": 9}, True),
        ("ensemble.AdaBoostClassifier", {"n_estimators": 4, "random_state": 0}, False),
        ("linear_model.LogisticRegression", {}, False),
        ("naive_bayes.GaussianNB", {}, False),
        ("neighbors.KNeighborsClassifier", {}, False),
        ("svm.SVC", {"probability": True, "random_state": 0}, False),
        ("svm.SVC", {"probability": True, "random_state": 0, "kernel": "poly"}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_scikit_learn_classifier(path, options, missing, classes):
    rows, labels = table(classes, missing)
    model = estimator(path, **options).fit(rows[:300], labels[:300])
    check_classifier(model, pytest.importorskip("skl2onnx").to_onnx(model, rows[:1]), rows, 1e-5)


@pytest.mark.parametrize(
    "path, method",
    [
        ("svm.SVR", "predict"),
        ("svm.SVC", "predict"),
        ("svm.LinearSVC", "predict"),
        ("svm.OneClassSVM", "predict"),
        ("linear_model.Ridge", "predict"),
        ("ensemble.ExtraTreesRegressor", "predict"),
        ("cluster.KMeans", "predict"),
        ("decomposition.PCA", "transform"),
        ("preprocessing.RobustScaler", "transform"),
    ],
)
def test_other_scikit_learn_estimator(path, method):
    rows, labels = table()
    model = estimator(path).fit(rows[:300], labels[:300])
    proto = pytest.importorskip("skl2onnx").to_onnx(model, rows[:1])
    got = session(proto.SerializeToString()).run(None, {"X": rows[300:]})[0]
    np.testing.assert_allclose(got.ravel(), getattr(model, method)(rows[300:]).ravel(), atol=1e-5)


def test_text_pipeline():
    skl2onnx, rng = pytest.importorskip("skl2onnx"), np.random.default_rng(0)
    words = ["Card", "lost", "my", "refund", "is", "LATE", "top", "up", "fee"]
    texts = np.array([" ".join(rng.choice(words, rng.integers(1, 9))) + "?" for _ in range(200)], object)
    steps = [
        ("words", pytest.importorskip("sklearn.feature_extraction.text").TfidfVectorizer(ngram_range=(1, 2))),
        ("model", estimator("linear_model.LogisticRegression")),
    ]
    model = estimator("pipeline.Pipeline", steps=steps).fit(texts, rng.choice(["a", "b", "c"], 200))
    check_classifier(model, skl2onnx.to_onnx(model, texts[:1, None]), texts[:, None])


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("library", ["lightgbm", "lightgbm with categories", "xgboost"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_boosted_trees_with_missing_values(library, classes):
    tools, (rows, labels) = pytest.importorskip("onnxmltools"), table(classes, missing=True)
    if library == "xgboost":
        model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=12, n_jobs=1).fit(rows[:300], labels[:300])
    else:
        model = pytest.importorskip("lightgbm").LGBMClassifier(
            n_estimators=12, min_data_per_group=5, n_jobs=1, verbose=-1
        )
        model.fit(rows[:300], labels[:300], categorical_feature=[5] if "categories" in library else "auto")
    types = [("X", tools.convert.common.data_types.FloatTensorType([None, 6]))]
    check_classifier(model, getattr(tools, f"convert_{library.split()[0]}")(model, initial_types=types), rows)
