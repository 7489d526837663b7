"""Which nodes become GPU kernels, and the rules that lowering lacks for some."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.graph import Builder, DType, Node, TensorType, Value, dims
from ferrule.lowering import (
    COMBINERS,
    COMPUTED,
    LOWERED,
    MOVERS,
    NARROW_PRODUCT,
    ROW_OPERATORS,
    STORED,
    Group,
    Schedule,
    View,
    by_cost,
    can_lower,
    lower_nest,
    multiply,
    reduced_count,
    scalars,
)
from ferrule.ops import HALVES, reduced_axes, reshape, transpose
from ferrule.passes import Rewrites, permutation
from ferrule.providers import KernelList
from ferrule_simt.kernels.selection import RANKED, lower_top_k, takes_top_k
from ferrule_simt.target import SimtTarget

gpu_rewrites = Rewrites("GPU")

_REALS = frozenset({DType.FLOAT, DType.DOUBLE})
_INVERSES = ("Asin", "Acos", "Atan")
_SCATTERS = ("ScatterElements", "ScatterND")
_MOST_OPERANDS = 32  # Each is a kernel's parameter.
_LONGEST_REDUCTION = 1 << 16  # For one group. A longer one leaves most of the device idle.
_SHORTEST_ROW = 16  # A first stage over shorter rows would leave too much to the second.
_ROW_WIDTHS = (4096, 1024, 256, 64)  # For a tensor that has no such rows of its own, best first.


def refusal(node: Node, target: SimtTarget) -> str | None:
    if node.op not in LOWERED and node.op not in NODE_RULES:
        return "it has no kernel for this operator"
    types = [value.type for value in (*node.operands, *node.outputs)]
    dtypes = {found.dtype if isinstance(found, TensorType) else None for found in types}
    if DType.DOUBLE in dtypes and not target.has_doubles:
        return "the device has no float64"
    if len(node.operands) > _MOST_OPERANDS and node.op != "Concat":
        return f"its kernel takes at most {_MOST_OPERANDS} operands"
    if None not in dtypes and _has_kernel(node):
        return None
    return "its kernel does not take these types or attributes"


def _has_kernel(node: Node) -> bool:
    if node.op in NODE_RULES:
        return takes_top_k(node) if node.op == "TopK" else node.output.dtype in _REALS
    if node.op == "MatMul" and node.output.dtype is not DType.FLOAT:
        a, b = node.operands
        # Batched half products are attention's, which is fused only in float32.
        return a.rank > 1 and (b.rank == 2 if a.dtype in HALVES else b.rank > 1 and a.dtype in COMPUTED)
    if node.op in _SCATTERS and node.output.dtype in HALVES:  # A decoder writes into its cache so.
        return bool(node.attributes["reduction"] == "none")
    return can_lower(node) or _is_indirect_cast(node)


def _is_indirect_cast(node: Node) -> bool:
    """To 16 bits, by way of float32. A double would be rounded twice."""
    source = node.operands[0].dtype
    return node.op == "Cast" and node.output.dtype in HALVES and source in STORED - _REALS


def kernel_list() -> KernelList:
    only_float = (*ROW_OPERATORS, "Gelu", "Sigmoid", "Conv", "ConvTranspose", "Attention", "com.microsoft.MatMulNBits")
    return {
        **{op: STORED if op in MOVERS else COMPUTED for op in LOWERED if not op.startswith("ferrule.")},
        **dict.fromkeys(only_float, frozenset({DType.FLOAT})),
        **dict.fromkeys((*_INVERSES, "Erf", "AveragePool", "Pow"), _REALS),
        **dict.fromkeys(("MatMul", *_SCATTERS), COMPUTED | HALVES),
        "DequantizeLinear": frozenset({DType.INT4, DType.UINT4, DType.INT8, DType.UINT8}),
        "TopK": RANKED,
    }


@gpu_rewrites("Cast")
def cast_through_float(g: Builder, node: Node) -> Value | None:
    if not _is_indirect_cast(node):
        return None
    return g.Cast(g.Cast(node.operands[0], to=DType.FLOAT), to=node.output.dtype)


@gpu_rewrites("Cast")
def round_before_moving(g: Builder, node: Node) -> Value | None:
    """The products that read a tensor in different layouts then share one rounded copy of it."""
    mover = node.operands[0].producer
    if node.output.dtype not in HALVES or node.output.is_output or mover is None:
        return None
    if mover.op != "Reshape" and (mover.op, node.output.rank) != ("Transpose", 2):
        return None
    source, *others = mover.inputs
    return g.add(mover.op, [g.Cast(source, to=node.output.dtype), *others], mover.attributes, 1)[0]


@gpu_rewrites("Transpose")
def swap_batched_factors(g: Builder, node: Node) -> Value | None:
    """Where a product's rows are about to become the last axis, its transpose can be written in place."""
    product = node.operands[0].made_by("MatMul")
    rank = node.output.rank
    order = permutation(node)
    if product is None or product.output.only_user is not node or product.output.is_output or rank < 4:
        return None
    if order[-1] != rank - 2 or any(x.rank != rank or x.is_known for x in product.operands):
        return None
    swap = (*range(rank - 2), rank - 1, rank - 2)
    a, b = (transpose(g, x, *swap) for x in product.operands)
    return transpose(g, b @ a, *(swap[axis] for axis in order))


@gpu_rewrites("MatMul")
def multiply_halves(g: Builder, node: Node) -> Value | None:
    """The factors stay in 16 bits, and the sums are float32."""
    if node.output.dtype not in HALVES:
        return None
    return g.Cast(g.emit(NARROW_PRODUCT, *node.operands)[0], to=node.output.dtype)


@gpu_rewrites(*COMBINERS)
def reduce_in_two_stages(g: Builder, node: Node) -> Value | None:
    """A large tensor's norm, say, is first taken row by row."""
    x = node.operands[0]
    if not isinstance(x.size, int) or x.size <= _LONGEST_REDUCTION or node.output.size != 1:
        return None
    if len(reduced_axes(g.check, x, node.input(1), node.attributes["noop_with_empty_axes"])) < x.rank:
        return None
    if not dims.is_nonnegative(x.shape[-1] - _SHORTEST_ROW) or x.shape[-1] == x.size:
        width = next((n for n in _ROW_WIDTHS if x.size % n == 0), None)
        if width is None:
            return None
        x = reshape(g, x, (x.size // width, width))
    rows = g.emit(node.op, x, g.constant([-1], DType.INT64), keepdims=0)[0]
    return reshape(g, g.emit(node.op, rows, keepdims=0)[0], node.output.shape)


def _lower_inverse(schedule: Schedule, node: Node) -> list[View]:
    body = schedule.body()
    target = schedule.destination(node.output)
    loops, index = body.loops(target.shape, target.order)
    result = scalars.apply(node.op.lower(), body.at(node.operands[0], index))
    schedule.add_nest(body, loops, [body.store(target, index, result)], [node])
    return [target]


NODE_RULES = {"TopK": lower_top_k, **dict.fromkeys(_INVERSES, _lower_inverse)}


def lower_other_products(schedule: Schedule, group: Group) -> View | None:
    """16-bit factors are read in whatever layout they have. Doubles and wide integers are plain reductions."""
    node = group.heavy
    result = group.root.output
    if node is not None and node.op == "MatMul" and (order := _order_of_reader(result)) is not None:
        schedule.destination(result, order)
    if node is not None and node.op == "MatMul" and node.output.dtype is not DType.FLOAT:
        return lower_nest(schedule, group)
    if node is None or node.op != NARROW_PRODUCT:
        return None
    left, right = map(schedule.view, node.operands)
    product = node.output
    target = schedule.destination(result)
    body = schedule.body(group.nodes)
    kernel, right = multiply(body, left, right, target, lambda at, total: body.given(product, total, result, at))
    schedule.add(body.step(kernel, by_cost(group), 2 * product.size * reduced_count(node), right))
    return target


def _order_of_reader(result: Value) -> Sequence[int] | None:
    """Heads that are about to be joined are written side by side, which saves their copy."""
    reader = result.only_user
    if reader is not None and reader.op == "Cast":
        reader = reader.output.only_user
    order = permutation(reader) if reader is not None and reader.op == "Transpose" else None
    return order if order and order[-1] == result.rank - 1 else None
