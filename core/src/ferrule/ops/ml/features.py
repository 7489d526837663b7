"""Scalers, encoders and the operators that read or make maps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ferrule.graph import Array, Builder, Checker, Constant, DType, MapType, SequenceType, TensorType, Type, Value, dims
from ferrule.graph.rules import composite, type_rule
from ferrule.ops.common import NUMBERS, Floats, Ints, Strings, cast, reshape
from ferrule.ops.ml.scores import class_labels


def _per_feature(g: Builder, x: Value, name: str, numbers: Floats) -> Value:
    if len(numbers) != 1:
        width = x.shape[-1] if x.rank else 1
        g.check.equal(width, len(numbers), "the input has {} features, but '{}' has {}", width, name, len(numbers))
    return g.constant(np.array(numbers if len(numbers) != 1 else numbers[0]), x.dtype)


@composite("ai.onnx.ml.Scaler")
def scaler(g: Builder, x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    x = x if x.dtype is DType.DOUBLE else cast(g, x, DType.FLOAT)
    return cast(g, (x - _per_feature(g, x, "offset", offset)) * _per_feature(g, x, "scale", scale), DType.FLOAT)


@composite("ai.onnx.ml.Imputer")
def imputer(
    g: Builder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if g.check.dtype(x, among=NUMBERS).is_integer:
        missing = g.Equal(x, replaced_value_int64)
        fill = _per_feature(g, x, "imputed_value", imputed_value_int64s)
    else:
        missing = g.IsNaN(x) if math.isnan(replaced_value_float) else g.Equal(x, replaced_value_float)
        fill = _per_feature(g, x, "imputed_value", imputed_value_floats)
    return g.Where(missing, fill, x)


@composite("ai.onnx.ml.Binarizer")
def binarizer(g: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    return cast(g, g.Less(threshold, cast(g, x, DType.DOUBLE) if x.dtype.is_integer else x), x.dtype)


@composite("ai.onnx.ml.Normalizer")
def normalizer(g: Builder, x: Value, *, norm: str = "MAX") -> Value:
    g.check.choice("norm", norm, "MAX", "L1", "L2")
    x = cast(g, x, DType.FLOAT)
    size = g.emit("ReduceMax" if norm == "MAX" else f"Reduce{norm}", x, [-1])[0]
    return x / g.Where(g.Equal(size, 0), 1, size)


@composite("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(g: Builder, x: Value, indices: Value) -> Value:
    rows = reshape(g, x, [1, x.size]) if x.rank == 1 else x
    return g.Gather(rows, reshape(g, indices, [indices.size]), axis=-1)


@composite("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(g: Builder, first: Value, *others: Value, inputdimensions: Ints) -> Value:
    parts = []
    for x, width in zip((first, *others), inputdimensions, strict=True):
        rows = reshape(g, x, [x.shape[0], dims.product(x.shape[1:])] if x.rank > 1 else [1, x.size])
        parts.append(g.Pad(cast(g, rows, DType.FLOAT), [0, 0, 0, width - rows.shape[1]]))
    return g.Concat(*parts, axis=1)


_LISTS = {"strings": DType.STRING, "int64s": DType.INT64, "floats": DType.FLOAT}


def label_table(check: Checker, attributes: dict[str, Any]) -> tuple[Array, Array]:
    """A LabelEncoder's keys, and its values followed by the default."""

    def column(name: str) -> Array:
        given = [Constant.of(attributes[key], t) for kind, t in _LISTS.items() if attributes[key := f"{name}_{kind}"]]
        given += filter(None, [attributes[f"{name}_tensor"]])
        if len(given) != 1:
            check.fail(f"it must have exactly one of the attributes {name}_*")
        return given[0].read().reshape(-1)

    keys = column("keys")
    values = column("values")
    if len(keys) != len(values):
        check.fail(f"it has {len(keys)} keys and {len(values)} values")
    default = attributes["default_" + {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")]
    if attributes["default_tensor"] is not None:
        default = attributes["default_tensor"].read().item()
    return keys, np.append(values, np.array(default, values.dtype))


@type_rule("ai.onnx.ml.LabelEncoder")
def label_encoder_type(
    check: Checker,
    x: Value,
    *,
    keys_strings: Strings = (),
    keys_int64s: Ints = (),
    keys_floats: Floats = (),
    keys_tensor: Constant | None = None,
    values_strings: Strings = (),
    values_int64s: Ints = (),
    values_floats: Floats = (),
    values_tensor: Constant | None = None,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Constant | None = None,
) -> TensorType:
    """A NaN key matches NaN. Of equal keys, the last counts."""
    keys, values = label_table(check, locals())
    check.dtype(x, among=[DType.STRING] if keys.dtype == object else NUMBERS)
    return TensorType(DType.from_numpy(values.dtype), x.shape)


@composite("ai.onnx.ml.CategoryMapper")
def category_mapper(
    g: Builder,
    x: Value,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    table: dict[str, Any] = {"keys_int64s": cats_int64s, "values_strings": cats_strings}
    if x.dtype is DType.STRING:
        table = {"keys_strings": cats_strings, "values_int64s": cats_int64s}
    return g.emit("ai.onnx.ml.LabelEncoder", x, default_int64=default_int64, default_string=default_string, **table)[0]


@type_rule("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder_type(
    check: Checker, x: Value, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> TensorType:
    check.dtype(x, among=[DType.STRING] if cats_strings else NUMBERS)
    return TensorType(DType.FLOAT, [*x.shape, len(class_labels(check, cats_int64s, cats_strings))])


@type_rule("ai.onnx.ml.ZipMap")
def zip_map_type(check: Checker, x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Type:
    labels = class_labels(check, classlabels_int64s, classlabels_strings)
    check.equal(check.rank(x, 1, 2)[-1], len(labels), "it has {} labels for the shape {}", len(labels), x.shape)
    element = TensorType(check.dtype(x, among=[DType.FLOAT, DType.DOUBLE]), ())
    return SequenceType(MapType(DType.from_numpy(labels.dtype), element))


def _map_element(check: Checker, x: Value) -> DType:
    if not isinstance(x.type, MapType):
        check.fail(f"'{x.name}' is {x.type}, where a map is needed")
    return getattr(x.type.element, "dtype", None) or DType.FLOAT


@type_rule("ai.onnx.ml.DictVectorizer")
def dict_vectorizer_type(
    check: Checker, x: Value, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()
) -> TensorType:
    return TensorType(_map_element(check, x), [1, len(class_labels(check, int64_vocabulary, string_vocabulary))])


@type_rule("ai.onnx.ml.CastMap")
def cast_map_type(
    check: Checker, x: Value, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> TensorType:
    _map_element(check, x)
    check.choice("cast_to", cast_to, "TO_FLOAT", "TO_STRING", "TO_INT64")
    check.choice("map_form", map_form, "DENSE", "SPARSE")
    check.positive(max_map=max_map)
    return TensorType(DType[cast_to.removeprefix("TO_")], [1, max_map if map_form == "SPARSE" else check.unknown()])
