"""Random tensors without a seed of their own. An element is a hash of a key and its position, so it fuses."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

from ferrule.graph import Builder, Checker, DType, Node, Shape, TensorType, Value, dims, type_rule
from ferrule.lowering import Body, Scalar, Schedule, Store, View, element_rule, scalars
from ferrule.ops import cast
from ferrule.passes import Rewrites
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel

RANDOM_KEY = "ferrule.RandomKey"
RANDOM_DRAW = "ferrule.RandomDraw"

# The constants of the SplitMix64 generator: the step between states, and the (shift, factor) of each round.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
_DIGITS = {DType.FLOAT: 24, DType.DOUBLE: 53}

hashed_draws = Rewrites("hashed draws")


@type_rule(RANDOM_KEY, random=True)
def key_type(check: Checker, salt: Value) -> TensorType:
    """Another key each time that it runs. `salt` keeps apart the nodes of modules whose seeds are equal."""
    return TensorType(DType.UINT64, ())


@type_rule(RANDOM_DRAW, random=True)
def draw_type(check: Checker, key: Value, shape: Value, *, dtype: int, is_normal: int) -> TensorType:
    """Standard normal, or uniform from 0 up to 1."""
    return TensorType(DType(dtype), check.dims(shape))


@hashed_draws("RandomUniformLike", "RandomNormalLike")
def draw_from_a_key(g: Builder, node: Node) -> Value | None:
    attributes = node.attributes
    if attributes["seed"] is not None:
        return None
    salt = zlib.crc32(f"{node.name} {node.output.name}".encode(errors="replace"))
    (key,) = g.emit(RANDOM_KEY, g.constant([salt], DType.UINT64))
    dtype = DType.DOUBLE if node.output.dtype is DType.DOUBLE else DType.FLOAT
    is_normal = node.op == "RandomNormalLike"
    (draw,) = g.emit(RANDOM_DRAW, key, list(node.output.shape), dtype=dtype, is_normal=int(is_normal))
    if is_normal:
        return cast(g, draw * attributes["scale"] + attributes["mean"], node.output.dtype)
    return cast(g, draw * (attributes["high"] - attributes["low"]) + attributes["low"], node.output.dtype)


def _hash(x: Scalar) -> Scalar:
    for shift, factor in _ROUNDS:
        x = (x ^ (x >> shift)) * factor
    return x ^ (x >> _LAST_SHIFT)


def _fraction(bits: Scalar, dtype: DType) -> Scalar:
    """From the highest bits: at least 0, and less than 1."""
    digits = _DIGITS[dtype]
    whole = (bits >> (64 - digits)).cast(DType.INT32 if dtype is DType.FLOAT else DType.INT64)
    return whole.cast(dtype) * 2.0**-digits


@element_rule(RANDOM_DRAW)
def draw(body: Body, node: Node, index: Shape) -> Scalar:
    dtype = node.output.dtype
    position = sum(i * stride for i, stride in zip(index, dims.strides(node.output.shape), strict=True))
    bits = _hash(body.at(node.operands[0], ()) + body.index(position).cast(DType.UINT64) * _STEP)
    if not node.attributes["is_normal"]:
        return _fraction(bits, dtype)
    # The Box-Muller transform.
    more_bits = bits << 32 if dtype is DType.FLOAT else _hash(bits + _STEP)
    radius = scalars.apply("sqrt", scalars.apply("log", 1 - _fraction(bits, dtype)) * -2)
    return radius * scalars.apply("cos", _fraction(more_bits, dtype) * (2 * math.pi))


@dataclass(frozen=True)
class RandomKey:
    store: Store  # Its `acc` is the run's next seed.


def lower_random_key(schedule: Schedule, node: Node) -> list[View]:
    body = schedule.body()
    target = schedule.destination(node.output)
    salt = body.load(schedule.view(node.operands[0]), [0])
    key = _hash(_hash(scalars.accumulator(DType.UINT64)) + salt)
    schedule.add(body.step(RandomKey(body.store(target, (), key)), [node]))
    return [target]


def generate_key(k: Kernel, kernel: RandomKey) -> None:
    k.tasks(1)
    Emitter(k).store(kernel.store, Point(acc=k.next_seed()))
