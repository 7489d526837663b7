"""Which nodes lowering takes."""

from __future__ import annotations

from collections.abc import Callable

from ferrule.graph import DType, Node, Table, TensorType, dims, is_static
from ferrule.lowering.elements.body import element_rule
from ferrule.lowering.elements.reductions import ROW_OPERATORS
from ferrule.lowering.ir.memory import COMPUTED, STORED
from ferrule.lowering.operators import NARROW_CONV, NARROW_PRODUCT, SOFTMAX_PRODUCT
from ferrule.lowering.scheduling.nests import node_rule
from ferrule.lowering.scheduling.views import view_rule
from ferrule.ops.common import HALVES

N_BITS = "com.microsoft.MatMulNBits"

MOVERS = frozenset({*view_rule, "Gather", "GatherElements", "GatherND", "Pad", "Where", "Cast"})
_FLOAT32_ONLY = frozenset({*ROW_OPERATORS, "Gelu", "Sigmoid", "Conv", "ConvTranspose", "MatMul"})

# Operators that `prepare` rewrites into ones with a rule.
_REWRITTEN = frozenset({"ConvTranspose", "MatMulInteger", "Attention", N_BITS})

LOWERED = frozenset({*element_rule, *view_rule, *node_rule, *_REWRITTEN, SOFTMAX_PRODUCT, NARROW_PRODUCT})

_condition: Table[Callable[[Node], bool]] = Table()


def can_lower(node: Node) -> bool:
    """Whether the node, as it is, becomes kernels. If not, its decomposition may."""
    if node.op == "Attention":
        return _is_plain_attention(node)
    if node.op in (N_BITS, "DequantizeLinear"):
        return has_coded_weight(node)
    if node.op in (SOFTMAX_PRODUCT, NARROW_PRODUCT, NARROW_CONV):
        return node.output.dtype in (DType.FLOAT, DType.INT32)
    if node.op not in LOWERED or len(node.outputs) != 1:
        return False
    types = [value.type for value in (*node.operands, node.output)]
    allowed = {DType.FLOAT} if node.op in _FLOAT32_ONLY else STORED if node.op in MOVERS else COMPUTED
    if not all(isinstance(found, TensorType) and found.dtype in allowed for found in types):
        return False
    return node.op not in _condition or _condition[node.op](node)


def has_coded_weight(node: Node) -> bool:
    """Whether `coded_weights` rewrites this MatMulNBits or DequantizeLinear."""
    if node.output.dtype is not DType.FLOAT:
        return False
    if node.op == N_BITS:
        weights = filter(None, node.inputs[1:4])
        return all(x.constant for x in weights) and node.input(4) is None and node.attributes["block_size"] % 8 == 0
    codes, scale, block = *node.operands[:2], node.attributes["block_size"]
    if not all(x.constant and x.size != 0 for x in node.operands) or codes.rank != 2 or scale.dtype is not DType.FLOAT:
        return False
    axis = node.attributes["axis"] % 2
    is_by_column = scale.size == 1 or (axis == 0 and block % 8 == 0 if block else axis == 1)
    is_weight = all(user.op == "MatMul" and user.inputs[0] is not node.output for user in node.output.users)
    is_small = codes.dtype in (DType.INT4, DType.UINT4, DType.INT8, DType.UINT8)
    return is_by_column and is_weight and is_small and not node.output.is_output


def _is_plain_attention(node: Node) -> bool:
    q, k, v = node.operands[:3]
    mask = node.input(3)
    past = node.input(4)
    total = k.shape[-2] + (0 if past is None else past.shape[2])
    return (
        q.rank == 4
        and len(node.outputs) < 4
        and q.dtype is v.dtype is DType.FLOAT
        and node.attributes["softmax_precision"] != DType.DOUBLE
        and (mask is None or (mask.dtype in COMPUTED and mask.shape[-1:] in ((), (1,), (total,))))
    )


@_condition("Range")
def _has_known_length(node: Node) -> bool:
    """Otherwise only running the node reveals its size."""
    sources = [x.producer.operands[0] if x.producer is not None and x.made_by("Cast") else x for x in node.operands]
    sizes = {s for x in sources if x.symbolic is not None for d in x.symbolic.flat for s in dims.symbols(d)}
    return dims.symbols(node.output.size) <= sizes


@_condition(*ROW_OPERATORS)
def _is_over_last_axis(node: Node) -> bool:
    rank = node.output.rank
    return node.attributes["axis"] % rank == rank - 1 and node.attributes.get("stash_type") != DType.DOUBLE


@_condition("Cast")
def _is_plain_cast(node: Node) -> bool:
    source = node.operands[0].dtype
    target = node.output.dtype
    return target in COMPUTED or (target in HALVES and source is DType.FLOAT)


@_condition("BitCast")
def _has_no_booleans(node: Node) -> bool:
    return DType.BOOL not in (node.operands[0].dtype, node.output.dtype)


@_condition("Erf", "AveragePool")
def _is_float(node: Node) -> bool:
    return node.output.dtype.is_float


@_condition("Pow")
def _is_float_power(node: Node) -> bool:
    x, exponent = node.operands
    return x.dtype.is_float and (exponent.dtype is x.dtype or exponent.scalar() in (1, 2, 3, 4))


@_condition("ScatterElements", "ScatterND")
def _has_a_combiner(node: Node) -> bool:
    return bool(node.attributes["reduction"] != "mean")


@_condition("Conv")
def _has_fixed_channels(node: Node) -> bool:
    shape = node.operands[1].shape
    return is_static(shape) and 0 not in shape


@_condition("ConvTranspose")
def _has_phases(node: Node) -> bool:
    axes = zip(node.attributes["strides"] or (), node.attributes["dilations"] or (), strict=False)
    return _has_fixed_channels(node) and all(1 in steps for steps in axes)


@_condition("MatMulInteger")
def _has_matrices(node: Node) -> bool:
    a, b = node.operands[:2]
    return a.rank >= 2 and b.rank >= 2 and a.shape[-1] != 0
