"""The algebra of symbolic sizes agrees with Python's integers."""

import operator

from hypothesis import given, reject, settings
from hypothesis import strategies as st

from ferrule.graph import dims

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.floordiv, lambda a, b: a // b if b else reject()),  # Guards keep zero divisors from mattering.
    (dims.minimum, min),
    (dims.maximum, max),
]
leaves = st.sampled_from(["a", "b"]) | st.integers(-6, 6)
trees = st.recursive(leaves, lambda parts: st.tuples(st.sampled_from(OPERATIONS), parts, parts), max_leaves=8)


def build(tree, names, side):
    if isinstance(tree, tuple):
        return tree[0][side](build(tree[1], names, side), build(tree[2], names, side))
    return names.get(tree, tree)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(trees, st.integers(1, 40), st.integers(1, 40))
def test_simplifying_keeps_the_value_and_proofs_hold(tree, a, b):
    symbols = {name: dims.symbol(name) for name in "ab"}
    dim, expected = build(tree, symbols, 0), build(tree, {"a": a, "b": b}, 1)
    assert dims.evaluate(dim, {dims.as_symbol(symbols["a"]): a, dims.as_symbol(symbols["b"]): b}) == expected
    assert expected >= 0 or not dims.is_nonnegative(dim)
