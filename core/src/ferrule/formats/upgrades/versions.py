"""What each version of an operator changed, from ONNX's changelog."""

from __future__ import annotations

from ferrule.formats.upgrades.draft import ALWAYS, Draft, before, constant
from ferrule.graph import DType, Node

_LARGEST_FLOAT = 3.4028234663852886e38
_WITHOUT_INFINITY_OR_NEGATIVE_ZERO = (DType.FLOAT8E4M3FNUZ, DType.FLOAT8E5M2FNUZ)


@before(6, "Abs", "Add", "BatchNormalization", "Ceil", "Clip", "Div", "Dropout", "Elu", "Exp", "Floor", "HardSigmoid")
@before(6, "InstanceNormalization", "LeakyRelu", "Log", "Max", "Mean", "Min", "Mul", "Neg", "PRelu", "Reciprocal")
@before(6, "Relu", "Reshape", "Selu", "Sigmoid", "Sqrt", "Sub", "Sum", "Tanh")
def _consumed_inputs(draft: Draft) -> None:
    """A hint about memory, which never changed a result."""
    draft.attributes.pop("consumed_inputs", None)


@before(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
def _broadcast(draft: Draft) -> None:
    """Without an axis, the last axes line up, as they do today."""
    draft.attributes.pop("broadcast", None)
    if "axis" in draft.attributes:
        draft.wrap("ferrule.BroadcastFromAxis")


@before(7, "Gemm")
def _gemm(draft: Draft) -> None:
    draft.attributes.pop("broadcast", None)


@before(7, "PRelu")
def _prelu(draft: Draft) -> None:
    draft.op = "ferrule.PReluPerChannel"


@before(6, "Selu")
def _selu(draft: Draft) -> None:
    draft.attributes = {"alpha": 1.6732, "gamma": 1.0507} | draft.attributes


@before(6, "Cast")
def _cast(draft: Draft) -> None:
    name = draft.attributes.get("to")
    if isinstance(name, str):
        if name.upper() not in DType.__members__:
            draft.refuse(f"the attribute 'to' is {name!r}, but must name an element type, such as 'FLOAT'")
        draft.attributes["to"] = int(DType[name.upper()])


def _saturates_without_infinity(node: Node) -> bool:
    return node.attributes.get("to") in _WITHOUT_INFINITY_OR_NEGATIVE_ZERO and node.attributes.get("saturate") != 0


@before(24, "Cast", when=_saturates_without_infinity)
def _cast_of_infinity(draft: Draft) -> None:
    draft.op = "ferrule.CastInfinityToNaN"


@before(4, "Concat")
def _concat(draft: Draft) -> None:
    draft.attributes.setdefault("axis", 1)


@before(6, "Tile")
def _tile(draft: Draft) -> None:
    if len(draft.inputs) > 2:
        draft.op = "ferrule.TileOneAxis"


@before(2, "Split")
def _split_by_input(draft: Draft) -> None:
    if len(draft.inputs) > 1:
        draft.op = "ferrule.SplitByNumbers"


@before(2, "Pad")
def _paddings(draft: Draft) -> None:
    if "paddings" in draft.attributes:
        draft.attributes["pads"] = draft.attributes.pop("paddings")


@before(7, "RNN", "GRU", "LSTM")
def _recurrent(draft: Draft) -> None:
    draft.attributes.pop("output_sequence", None)  # It said whether the first output may be left out.
    if draft.attributes.get("direction") == "foward":  # The default of GRU's first version, as spelt there.
        draft.attributes["direction"] = "forward"


@before(11, "OneHot")
def _one_hot(draft: Draft) -> None:
    draft.op = "ferrule.OneHotFromZero"


@before(21, "GroupNormalization")
def _group_norm(draft: Draft) -> None:
    draft.op = "ferrule.GroupNormPerGroup"


@before(9, "MeanVarianceNormalization")
def _mean_variance_norm(draft: Draft) -> None:
    if "axes" not in draft.attributes:
        draft.op = "ferrule.MeanVarianceNormByFlags"


@before(13, "Squeeze", "Unsqueeze", "ReduceSum")
@before(18, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@before(18, "ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd")
def _axes(draft: Draft) -> None:
    draft.move("axes", 1)


@before(13, "Split")
def _split(draft: Draft) -> None:
    draft.move("split", 1)


@before(5, "Reshape")
def _reshape(draft: Draft) -> None:
    draft.move("shape", 1)


@before(10, "Slice")
def _slice(draft: Draft) -> None:
    for position, name in enumerate(("starts", "ends", "axes"), 1):
        draft.move(name, position)


@before(10, "TopK")
def _top_k(draft: Draft) -> None:
    draft.set_input(1, constant([draft.take("k")], DType.INT64))


@before(11, "Clip")
def _clip_defaults(draft: Draft) -> None:
    if draft.version >= 6:
        draft.attributes = {"min": -_LARGEST_FLOAT, "max": _LARGEST_FLOAT} | draft.attributes


@before(11, "Clip", "Pad")
def _typed_attributes(draft: Draft) -> None:
    """Float attributes became inputs of the data's type, which is not known yet."""
    draft.op = f"ferrule.{draft.op}ByAttributes"


@before(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(draft: Draft) -> None:
    draft.wrap("ferrule.OverTrailingAxes")


@before(7, "Dropout")
def _dropout_is_test(draft: Draft) -> None:
    """A node that does not say is for inference, as ONNX's version converter takes it."""
    if not draft.attributes.pop("is_test", 1):
        draft.set_input(2, constant(True, DType.BOOL))


@before(10, "Dropout")
def _dropout_mask(draft: Draft) -> None:
    if len(draft.outputs) > 1:
        draft.op = "ferrule.DropoutWithNumericMask"


@before(12, "Dropout")
def _dropout_ratio(draft: Draft) -> None:
    draft.move("ratio", 1, DType.FLOAT)


@before(14, "BatchNormalization")
def _batch_norm(draft: Draft) -> None:
    """Where `is_test` does not say, the number of outputs does."""
    has_statistics = len(draft.outputs) > 1
    if not draft.attributes.pop("is_test", not has_statistics):
        draft.attributes["training_mode"] = 1
    if draft.attributes.get("spatial") != 0:
        draft.attributes.pop("spatial", None)
    if has_statistics or draft.attributes.keys() & {"spatial", "training_mode"}:
        draft.op = "ferrule.BatchNormWithSavedStatistics"


@before(7, "Upsample")
def _height_and_width(draft: Draft) -> None:
    if "scales" not in draft.attributes:
        draft.attributes["scales"] = (1.0, 1.0, draft.take("height_scale"), draft.take("width_scale"))


@before(9, "Upsample")
def _upsample_scales(draft: Draft) -> None:
    draft.move("scales", 1, DType.FLOAT)


@before(ALWAYS, "Upsample")
@before(11, "Resize")
def _resize(draft: Draft) -> None:
    if len(draft.inputs) != 2:
        draft.refuse("it needs its data and its scales, and takes no other input")
    draft.op = "Resize"
    draft.inputs.insert(1, None)
    draft.attributes.setdefault("coordinate_transformation_mode", "asymmetric")
    draft.attributes.setdefault("nearest_mode", "floor_up_ceil_down")
    if draft.attributes.get("mode") == "bilinear":
        draft.attributes["mode"] = "linear"


@before(ALWAYS, "Scatter")
def _scatter(draft: Draft) -> None:
    draft.op = "ScatterElements"


@before(16, "RoiAlign")
def _roi_align(draft: Draft) -> None:
    draft.attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")


@before(20, "GridSample")
def _grid_sample(draft: Draft) -> None:
    draft.attributes["mode"] = str(draft.attributes.get("mode", "linear")).removeprefix("bi")


@before(20, "DFT")
def _dft(draft: Draft) -> None:
    draft.attributes.setdefault("axis", 1)
    draft.move("axis", 2)


@before(29, "HammingWindow")
def _hamming(draft: Draft) -> None:
    draft.attributes = {"alpha": 25 / 46, "beta": 21 / 46} | draft.attributes


@before(ALWAYS, "Scan", when=lambda node: "directions" in node.attributes and "batched" not in node.attributes)
def _scan_directions(draft: Draft) -> None:
    draft.refuse("its attribute 'directions' is called 'scan_input_directions' from opset 9 on")


@before(2, "ai.onnx.ml.LabelEncoder")
def _label_encoder(draft: Draft) -> None:
    draft.op = "ai.onnx.ml.CategoryMapper"
    classes = draft.attributes.pop("classes_strings", ())
    draft.attributes |= {"cats_strings": classes, "cats_int64s": tuple(range(len(classes)))}
