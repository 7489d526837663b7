"""Second, a rule for each operator gives one element of its result. Importing this fills `element_rule`."""

from ferrule.lowering.elements import elementwise, indexing, reductions  # noqa: F401
