"""Rewrites a node of an older opset into today's meaning, so that nothing after the importer sees a version."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.errors import InvalidGraph
from ferrule.graph import Constant, DType, Node, Value

# The newest version of each domain that the operators' rules follow.
OPSETS: dict[str, int] = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
    "com.microsoft": 1,
}

# Each step changes a draft, which starts as a copy of the node. Steps run from the oldest change to the newest.
_STEPS: dict[str, list[tuple[int, Callable[[Draft], None]]]] = {}


class Draft:
    def __init__(self, node: Node) -> None:
        self.op, self.inputs, self.outputs = node.op, list(node.inputs), list(node.outputs)
        self.attributes = dict(node.attributes)

    def set_input(self, position: int, value: Value | None) -> None:
        self.inputs += [None] * (position + 1 - len(self.inputs))
        self.inputs[position] = value

    def move(self, name: str, position: int, dtype: DType = DType.INT64) -> None:
        """An attribute became an input."""
        if name in self.attributes:
            self.set_input(position, _constant(self.attributes.pop(name), dtype))


def upgrade(node: Node, version: int) -> list[Node]:
    """Untyped nodes that mean today what `node` meant at `version`, and produce its output values."""
    steps = [step for changed_at, step in _STEPS.get(node.op, ()) if version < changed_at]
    if not steps:
        return [node]
    draft = Draft(node)
    try:
        for step in steps:
            step(draft)
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise InvalidGraph(f"{node}: its inputs or attributes do not fit opset {version}: {error!r}") from error
    node.detach()
    return [Node(draft.op, draft.inputs, draft.outputs, draft.attributes, node.name, node.origins, node.metadata)]


def _constant(data: Any, dtype: DType) -> Value:
    return Value.of(Constant.of(np.array(data, dtype.numpy)))


def _before(version: int, *ops: str) -> Callable[[Callable[[Draft], None]], Callable[[Draft], None]]:
    def register(step: Callable[[Draft], None]) -> Callable[[Draft], None]:
        for op in ops:
            _STEPS[op] = sorted([*_STEPS.get(op, ()), (version, step)], key=lambda entry: entry[0])
        return step

    return register


_ALWAYS = 2**63


@_before(13, "Squeeze", "Unsqueeze", "ReduceSum")
@_before(18, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@_before(18, "ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd")
def _axes(draft: Draft) -> None:
    draft.move("axes", 1)


@_before(13, "Split")
def _split(draft: Draft) -> None:
    draft.move("split", 1)


@_before(5, "Reshape")
def _reshape(draft: Draft) -> None:
    draft.move("shape", 1)


@_before(10, "Slice")
def _slice(draft: Draft) -> None:
    for position, name in enumerate(("starts", "ends", "axes"), 1):
        draft.move(name, position)


@_before(10, "TopK")
def _top_k(draft: Draft) -> None:
    draft.set_input(1, _constant([draft.attributes.pop("k")], DType.INT64))


@_before(11, "Clip", "Pad")
def _typed_attributes(draft: Draft) -> None:
    """Float attributes became inputs of the data's type, which is not known yet."""
    draft.op = f"ferrule.{draft.op}ByAttributes"


@_before(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(draft: Draft) -> None:
    draft.attributes["op"], draft.op = draft.op, "ferrule.OverTrailingAxes"


@_before(7, "Dropout", "BatchNormalization")
def _is_test(draft: Draft) -> None:
    draft.attributes.pop("is_test", None)


@_before(12, "Dropout")
def _dropout(draft: Draft) -> None:
    draft.move("ratio", 1, DType.FLOAT)


@_before(9, "BatchNormalization")
def _spatial(draft: Draft) -> None:
    if not draft.attributes.pop("spatial", 1):
        draft.op = "ferrule.BatchNormPerActivation"
        draft.attributes.pop("momentum", None)


@_before(14, "BatchNormalization")
def _training_outputs(draft: Draft) -> None:
    if len(draft.outputs) > 1:
        draft.attributes["training_mode"] = 1


@_before(9, "Upsample")
def _upsample_scales(draft: Draft) -> None:
    draft.move("scales", 1, DType.FLOAT)


@_before(_ALWAYS, "Upsample")
@_before(11, "Resize")
def _resize(draft: Draft) -> None:
    x, scales = draft.inputs
    draft.op, draft.inputs = "Resize", [x, None, scales]
    draft.attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor_up_ceil_down"}
    if draft.attributes.get("mode") == "bilinear":
        draft.attributes["mode"] = "linear"


@_before(_ALWAYS, "Scatter")
def _scatter(draft: Draft) -> None:
    draft.op = "ScatterElements"


@_before(16, "RoiAlign")
def _roi_align(draft: Draft) -> None:
    draft.attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")


@_before(20, "GridSample")
def _grid_sample(draft: Draft) -> None:
    draft.attributes["mode"] = str(draft.attributes.get("mode", "linear")).removeprefix("bi")


@_before(20, "DFT")
def _dft(draft: Draft) -> None:
    draft.attributes.setdefault("axis", 1)
    draft.move("axis", 2)


@_before(29, "HammingWindow")
def _hamming(draft: Draft) -> None:
    draft.attributes |= {"alpha": 25 / 46, "beta": 21 / 46}


@_before(2, "ai.onnx.ml.LabelEncoder")
def _label_encoder(draft: Draft) -> None:
    draft.op = "ai.onnx.ml.CategoryMapper"
    classes = draft.attributes.pop("classes_strings", ())
    draft.attributes |= {"cats_strings": classes, "cats_int64s": tuple(range(len(classes)))}
