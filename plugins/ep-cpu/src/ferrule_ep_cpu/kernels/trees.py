"""Tree ensembles, walked without a branch, eight walks at a time.

Features become integer keys in the floats' order, with NaN as the highest or lowest key as each node wants it. A
node is (its key's offset, threshold, low link, high link), and a link is a node's offset in bytes. Leaves lie at
negative offsets and link to themselves, so a walk that has ended just stays.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.graph import Array, Constant, Dim, DType, Node
from ferrule.lowering import Matrix, Schedule, View
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.llvm.ir import Val

FOREST = "ferrule.Forest"

_WALKS = 8
_BLOCK_ROWS = 64
_STEPS_PER_TEST = 2
_TREE_COST = 256  # A walk takes about as long as this many multiplications.
_MAX_NODES = 1 << 26  # Links are 32-bit offsets, and so are those of keys.
_MAX_FEATURE = 1 << 20
_MAX_TARGETS = 1 << 14


@dataclass(frozen=True)
class Forest:
    rows: Dim
    x: Matrix
    dtype: DType
    keys: int
    trees: int
    width: int  # Values in a leaf.
    targets: int
    aggregate: str


def takes_forest(node: Node) -> bool:
    tables = node.attributes
    size = tables["features"].size + tables["leaf_columns"].size
    is_narrow = tables["features"].read().max(initial=0) < _MAX_FEATURE
    return bool(size < _MAX_NODES and tables["targets"] <= _MAX_TARGETS and tables["roots"].size and is_narrow)


def _ordered(x: Array) -> Array:
    bits = (x + 0).view(f"i{x.itemsize}")  # Adding zero makes -0.0 equal to 0.0.
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def lower_forest(schedule: Schedule, node: Node) -> list[View]:
    x = schedule.arranged(schedule.view(node.operands[0]), node)
    a = node.attributes
    thresholds = _ordered(a["thresholds"].read())
    leaves = a["leaf_columns"].size
    keys, key_of = np.unique(2 * a["features"].read().astype(np.int64) + a["nan_goes_high"].read(), return_inverse=True)
    size = 4 * thresholds.itemsize
    nodes = np.zeros((leaves + len(thresholds), 4), thresholds.dtype)
    nodes[:leaves, 2:] = size * np.arange(-leaves, 0)[:, None]
    nodes[leaves:, 0] = key_of * _BLOCK_ROWS * thresholds.itemsize
    nodes[leaves:, 1] = thresholds
    nodes[leaves:, 2:] = size * a["children"].read()
    # The last walks of a row may start at a leaf that is never added.
    roots = np.pad(size * a["roots"].read().astype(np.int64), (0, _WALKS), constant_values=-size)
    tables = [View.of(Constant.of(t)).buffer for t in (nodes, roots, keys, a["leaf_values"].read().astype(np.float64))]
    y = View.new(x.dtype, node.output.shape)
    body = schedule.body()
    kernel = Forest(
        x.shape[0],
        body.matrix(x, ()),
        x.dtype,
        len(keys),
        a["roots"].size,
        a["leaf_values"].shape[1],
        a["targets"],
        a["aggregate"],
    )
    step = body.step(kernel, [node], x.shape[0] * kernel.trees * _TREE_COST)
    step.operands += [(y.buffer, 0), (tables[0], 4 * leaves)]
    step.operands += [(buffer, 0) for buffer in (*tables[1:], View.of(a["leaf_columns"]).buffer)]
    schedule.add(step)
    return [y]


def generate_forest(k: Kernel, forest: Forest) -> None:
    rows = k.dim(forest.rows)
    size = forest.dtype.itemsize
    real, whole = ("float", "i32") if size == 4 else ("double", "i64")
    first = k.tasks(k.ceildiv(rows, _BLOCK_ROWS)) * _BLOCK_ROWS
    count = k.min(rows - first, _BLOCK_ROWS)
    x, y, nodes, roots, wanted, values, columns = map(k.slot, range(7))
    keys = k.scratch(max(forest.keys, 1) * _BLOCK_ROWS * size)
    totals = k.scratch(_BLOCK_ROWS * forest.targets * 8)

    with k.loop(0, count) as row, k.loop(0, forest.keys) as n:
        code = k.load(wanted.at(n, "i64"), "i64")
        top = 2 ** (8 * size - 1) - 1
        feature = (
            k.load(x.at(k.dim(forest.x.offset) + (first + row) * k.dim(forest.x.strides[0]) + (code >> 1), real), real)
            + 0.0
        )
        bits = feature.convert("bitcast", whole)
        missing = k.select((code & 1).equals(1), k.const(top, whole), -top - 1)
        key = k.select(feature.equals(feature), k.select(bits < 0, bits ^ top, bits), missing)
        k.store(keys.at(n * _BLOCK_ROWS + row, whole), key)
    with k.loop(0, count * forest.targets) as n:
        start = {"sum": 0.0, "min": np.inf, "max": -np.inf}[forest.aggregate]
        k.store(totals.at(n, "double"), k.const(start, "double"))

    def field(link: Val, n: Val | int) -> Val:
        return k.load(nodes.at(link).at(n, whole), whole)

    def walk(starts: Sequence[Val], key_rows: Sequence[Val]) -> list[Val]:
        """The leaves."""
        links = [k.variable(start) for start in starts]
        with k.forever() as stop_if:
            for _ in range(_STEPS_PER_TEST):
                for link, key_row in zip(links, key_rows, strict=True):
                    at = link.get()
                    is_high = k.load(key_row.at(field(at, 0).convert("zext", "i64")), whole) > field(at, 1)
                    link.set(field(at, is_high.convert("zext", "i64") + 2).convert("sext", "i64"))
            ended = links[0].get()
            for link in links[1:]:
                ended = ended & link.get()
            stop_if(ended < 0)
        return [~link.get() // (4 * size) for link in links]

    def add(leaf: Val, row: Val) -> None:
        place = totals.at(row * forest.targets, "double")
        if forest.width != forest.targets:
            place = place.at(k.load(columns.at(leaf, "i32"), "i32").convert("zext", "i64"), "double")
        with k.loop(0, forest.width) as n:
            a, b = (k.load(p.at(n, "double"), "double") for p in (place, values.at(leaf * forest.width, "double")))
            picked = k.select(b.equals(b), k.min(b, a) if forest.aggregate == "min" else k.max(b, a), b)
            k.store(place.at(n, "double"), a + b if forest.aggregate == "sum" else picked)

    # Many rows walk one tree, which stays in the cache. The few that are left each walk many trees.
    grouped = count // _WALKS * _WALKS
    with k.loop(0, k.select(grouped > 0, forest.trees, 0)) as tree, k.loop(0, grouped, _WALKS) as row:
        key_rows = [keys.at(row, whole).at(n, whole) for n in range(_WALKS)]
        for lane, leaf in enumerate(walk([k.read(roots.at(tree, "i64"), "i64")] * _WALKS, key_rows)):
            add(leaf, row + lane)
    with k.loop(grouped, count) as row, k.loop(0, forest.trees, _WALKS) as tree:
        starts = [k.load(roots.at(tree + n, "i64"), "i64") for n in range(_WALKS)]
        for lane, leaf in enumerate(walk(starts, [keys.at(row, whole)] * _WALKS)):
            with k.when(tree + lane < forest.trees):
                add(leaf, row)
    with k.loop(0, count * forest.targets) as n:
        k.store(
            y.at(first * forest.targets + n, real), k.load(totals.at(n, "double"), "double").convert("fptrunc", real)
        )
