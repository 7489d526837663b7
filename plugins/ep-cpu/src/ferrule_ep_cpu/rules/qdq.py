"""Products of dequantized factors, as static quantizers write them, become products of the integers themselves."""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value, dims, is_static
from ferrule.ops import BYTES, along, cast, reshape
from ferrule.passes import Rewrites, permutation

dequantized_products = Rewrites("dequantized products")

# Up to here, no sum of products of bytes overflows an int32.
_MAX_DEPTH = 2**31 // 255**2


def _codes_of(x: Value, axis: int | None) -> Node | None:
    """The DequantizeLinear that makes `x` of bytes, with one scale, or one for each index of `axis`."""
    node = x.made_by("DequantizeLinear")
    if node is None or node.operands[0].dtype not in BYTES or node.attributes["block_size"]:
        return None
    codes, scale, *zero = node.operands
    if x.dtype is not DType.FLOAT or scale.dtype is not DType.FLOAT or any(z.size != scale.size for z in zero):
        return None
    return node if scale.size == 1 or node.attributes["axis"] % codes.rank == axis else None


def _factors(product: Node) -> tuple[Node, Node] | None:
    if product.op not in ("Conv", "MatMul", "Gemm"):
        return None
    x, weight = product.operands[:2]
    if product.op == "Conv":
        right = _codes_of(weight, 0)
        depth = dims.product(weight.shape[1:])
        suits = product.attributes["group"] == 1 and is_static(x.shape[1:2])
    elif product.op == "Gemm":  # It is about to become a MatMul.
        right = _codes_of(weight, 0 if product.attributes["transB"] else 1)
        depth = x.shape[-1]
        suits = not product.attributes["transA"]
    else:
        turn = weight.made_by("Transpose")
        right = _codes_of(turn.operands[0], 0) if turn else _codes_of(weight, 1)
        depth = x.shape[-1]
        suits = x.rank >= 2 and weight.rank == 2 and (turn is None or permutation(turn) == (1, 0))
    left = _codes_of(x, None)
    if not suits or left is None or right is None or not isinstance(depth, int) or not 0 < depth <= _MAX_DEPTH:
        return None
    return (left, right) if all(value.constant for value in right.operands) and weight.size != 0 else None


def feeds_integer_product(node: Node) -> bool:
    """Whether `dequantized_products` wants this DequantizeLinear whole."""
    readers = [*node.output.users]
    readers += [reader for turn in readers if turn.op == "Transpose" for reader in turn.output.users]
    return any(node in (_factors(reader) or ()) for reader in readers)


@dequantized_products("Conv", "MatMul")
def multiply_codes(g: Builder, node: Node) -> Value | None:
    if (factors := _factors(node)) is None:
        return None
    (x, w), scales = ([factor.operands[n] for factor in factors] for n in (0, 1))
    p, q = (factor.input(2) for factor in factors)
    p = p and reshape(g, p, [])
    q = q and reshape(g, q, [] if q.size == 1 else [-1])
    scale = reshape(g, scales[0], []) * reshape(g, scales[1], [-1])
    if node.op == "MatMul":
        w = g.Transpose(w) if node.operands[1].made_by("Transpose") else w
        return cast(g, g.MatMulInteger(x, w, p, q), DType.FLOAT) * scale
    y = cast(g, g.ConvInteger(x, w, p, q, **node.attributes), DType.FLOAT)
    bias = node.input(2)
    y = y * along(g, scale, 1, y.rank)
    return y if bias is None else y + along(g, bias, 1, y.rank)
