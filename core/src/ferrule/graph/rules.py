"""The tables that define operators. Each maps an operator's name to one function, and a decorator fills it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Entry = TypeVar("Entry")
Function = TypeVar("Function", bound=Callable[..., Any])

_VARARGS, _VARKEYWORDS = 0x04, 0x08  # Flags of a code object.


class Table(dict[str, Entry], Generic[Entry]):
    """`@table("Add", "Sub")` enters a function under each name."""

    def __call__(self, *ops: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            for op in ops:
                if op in self:
                    raise ValueError(f"{op} is already in this table")
                self[op] = function  # type: ignore[assignment]
            return function

        return register


@dataclass(frozen=True, slots=True)
class Operator:
    """An operator's schema, which is read from the signature of its type rule."""

    name: str
    rule: Callable[..., Any] | None  # None for a `composite`.
    input_names: tuple[str, ...]
    required_inputs: int
    is_variadic: bool
    attribute_names: frozenset[str] | None  # None where the rule takes `**`.
    required_attributes: frozenset[str]
    defaults: dict[str, Any]
    attribute_kinds: dict[str, str]  # The annotations: "int", "Floats" and so on.
    elementwise: bool  # Inputs broadcast, and each result depends only on the inputs at its own position.
    random: bool  # Never folded or merged.
    inline: bool  # Decomposed as soon as it is built, so no typed graph holds it.


OPERATORS: dict[str, Operator] = {}


def type_rule(
    *ops: str, elementwise: bool = False, random: bool = False, inline: bool = False
) -> Callable[[Function], Function]:
    """Define operators by `rule(check, *inputs, **attributes) -> Type | tuple[Type, ...]`.

    Optional inputs default to None. Attributes are the keyword-only parameters, with their defaults. A rule may
    return more types than the node has outputs.
    """

    def register(rule: Function) -> Function:
        for op in ops:
            _define(op, rule, rule, elementwise, random, inline)
        return rule

    return register


def composite(*ops: str, inline: bool = False) -> Callable[[Function], Function]:
    """Define operators by their decomposition alone. Its signature is the schema, and tracing it gives the types.

    It states its requirements through `g.check`, and cannot read `g.results`.
    """

    def register(function: Function) -> Function:
        for op in ops:
            _define(op, function, None, False, False, inline)
        return decomposition(*ops)(function)

    return register


def _define(
    op: str, schema: Callable[..., Any], rule: Callable[..., Any] | None, elementwise: bool, random: bool, inline: bool
) -> None:
    if op in OPERATORS:
        raise ValueError(f"{op} already has a type rule")
    code = schema.__code__
    inputs = code.co_varnames[1 : code.co_argcount]
    keywords = frozenset(code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount])
    defaults = dict(schema.__kwdefaults__ or {})
    OPERATORS[op] = Operator(
        op,
        rule,
        inputs,
        len(inputs) - len(schema.__defaults__ or ()),
        bool(code.co_flags & _VARARGS),
        None if code.co_flags & _VARKEYWORDS else keywords,
        keywords - defaults.keys(),
        defaults,
        {name: str(schema.__annotations__.get(name)).removesuffix(" | None") for name in keywords},
        elementwise,
        random,
        inline,
    )


# `(g, *inputs, **attributes) -> Value | tuple[Value, ...]`, in simpler operators. A primitive has none.
decomposition: Table[Callable[..., Any]] = Table()

# `(check, *inputs, **attributes) -> array of Dims | None`: the content of a small integer or boolean result,
# where it follows from sizes. `check.contents(value)` gives that of an input.
value_rule: Table[Callable[..., Any]] = Table()

# `(g, *inputs, **attributes) -> Value | list[Value] | None`: what replaces a node as soon as it is built, where its
# inputs show that it need not run.
shortcut: Table[Callable[..., Any]] = Table()
