"""Every error that Ferrule raises for a model, a feed or a setting. The names are onnxruntime's."""

from __future__ import annotations

from ferrule.terminal import printable


class FerruleError(Exception):
    """The base of Ferrule's own errors."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Fail(FerruleError):
    """A run could not go on: sizes that do not fit together, exhausted memory, a request to stop."""


class InvalidArgument(FerruleError):
    """An input, an output name or an option is wrong."""


class NoSuchFile(FerruleError):
    """The model, or a file that it refers to, is missing."""


class InvalidProtobuf(FerruleError):
    """The file is not an ONNX model."""


class InvalidGraph(FerruleError):
    """The file is ONNX, but breaks the specification."""


class NotImplemented(FerruleError):
    """The model is valid, but no provider in use can run part of it."""


class EPFail(FerruleError):
    """A provider could not be used, or broke while it compiled or ran."""


class RuntimeException(FerruleError):
    """A fault in Ferrule itself. Its cause is the original exception."""


class MissingInput(InvalidArgument, ValueError):
    """The feed lacks an input. onnxruntime raises a ValueError for that."""


class FallbackWarning(UserWarning):
    """A provider that was asked for does not run all of the model."""

    def __str__(self) -> str:
        return printable(super().__str__())


def index_error(node: str, source: str, index: int, size: int, position: tuple[int, ...] | None) -> InvalidArgument:
    """The one message for an index out of range, whichever provider finds it."""
    where = f" at {list(position)}" if position else ""
    return InvalidArgument(
        f"'{source}' holds the index {index}{where}, but node '{node}' indexes an axis of size {size}. "
        "Check the model's inputs; for token ids, that the tokenizer belongs to this model."
    )


def check_error(
    op: str, node: str, source: str, found: int, limit: int, position: tuple[int, ...] | None
) -> FerruleError:
    """For the check in a generated kernel that `source`, the node's second operand, has failed."""
    if op in ("Div", "Mod"):
        return division_error(node)
    if op == "TopK":
        return Fail(f"node '{node}' ({op}) ranks {found} elements at once, but the limit is {limit}. Split that axis.")
    return index_error(node, source, found, limit, position)


def division_error(node: str) -> InvalidArgument:
    return InvalidArgument(f"node '{node}' divides an integer by zero. Check the inputs that its divisor comes from.")
