"""Type rules and decompositions, by operator family, with which this fills the tables in `ferrule.graph.rules`.

It exports shorthands for building graphs, and the geometry that a kernel or a gradient must share with a type rule.
"""

from ferrule.graph.rules import OPERATORS, decomposition
from ferrule.ops import (  # noqa: F401
    activation,
    attention,
    control,
    conv,
    elementwise,
    experimental,
    index,
    linear,
    microsoft,
    ml,
    norm,
    old_opsets,
    optimizers,
    packing,
    quant,
    random,
    recurrent,
    reduce,
    resize,
    sequence,
    shape,
    signal,
    text,
    vision,
)
from ferrule.ops.common import (
    BYTES,
    HALVES,
    INFINITY,
    Ints,
    along,
    bit_width,
    cast,
    expand,
    full,
    integer_range,
    move_axis,
    positions,
    reshape,
    section,
    transpose,
    widen,
    with_size,
)
from ferrule.ops.conv import Window, transposed_window, window
from ferrule.ops.ml.features import label_table
from ferrule.ops.ml.scores import class_labels
from ferrule.ops.reduce import reduced_axes, total
from ferrule.ops.shape import (
    OPTIMIZATION_BARRIER,
    as_slices,
    infer_size,
    pad_amounts,
    range_length,
    repeat,
    slice_ranges,
)
from ferrule.ops.text import compile_pattern
from ferrule.ops.vision import MOST_SAMPLES

# The operators that have no decomposition and no body. A provider that runs them all runs every model.
PRIMITIVES = frozenset(OPERATORS.keys() - decomposition.keys() - control.CONTROL_FLOW)

__all__ = [
    "BYTES",
    "HALVES",
    "INFINITY",
    "MOST_SAMPLES",
    "OPTIMIZATION_BARRIER",
    "PRIMITIVES",
    "Ints",
    "Window",
    "along",
    "as_slices",
    "bit_width",
    "cast",
    "class_labels",
    "compile_pattern",
    "expand",
    "full",
    "infer_size",
    "integer_range",
    "label_table",
    "move_axis",
    "pad_amounts",
    "positions",
    "range_length",
    "reduced_axes",
    "repeat",
    "reshape",
    "section",
    "slice_ranges",
    "total",
    "transpose",
    "transposed_window",
    "widen",
    "window",
    "with_size",
]
