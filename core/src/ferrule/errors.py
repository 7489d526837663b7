"""Every error that Ferrule raises for a model, a feed or a setting. The names are onnxruntime's."""

from __future__ import annotations

import struct
from typing import Literal, TypeAlias

from ferrule.terminal import printable

__all__ = [
    "EPFail",
    "Fail",
    "FallbackWarning",
    "FerruleError",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "MissingInput",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
    "division_error",
    "index_error",
    "region_error",
]

# What a generated kernel's check looks for. It reports two int64s, which hold the bits of floats where need be.
Problem: TypeAlias = Literal["index", "division", "ranking", "length", "range", "region", "category"]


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
    problem: Problem, op: str, node: str, source: str, found: int, limit: int, position: tuple[int, ...] | None
) -> FerruleError:
    """For a check of the value `source` that has failed in a generated kernel."""
    subject = f"node '{node}' ({op})"
    if problem == "division":
        return division_error(node)
    if problem == "ranking":
        return Fail(f"{subject} ranks {found} elements at once, but the limit is {limit}. Split that axis.")
    if problem == "category":
        return InvalidArgument(f"{subject} was not fitted on the category {found}, which '{source}' holds")
    if problem == "length":
        (length,) = struct.unpack("<d", struct.pack("<q", found))
        return Fail(f"{subject}: its result of shape [{length:.0f}] needs more memory than any machine has")
    if problem == "range":
        distance, step = struct.unpack("<dd", struct.pack("<qq", found, limit))
        return Fail(f"{subject}: no range goes from its start to a limit {distance} away in steps of {step}")
    if problem == "region":
        start, span = struct.unpack("<ff", struct.pack("<q", found))
        return region_error(subject, start, span, limit)
    return index_error(node, source, found, limit, position)


def region_error(subject: str, start: float, span: float, size: int) -> InvalidArgument:
    return InvalidArgument(
        f"{subject} has a region that starts at {start:g} and spans {span:g}, in an axis of size {size}"
    )


def division_error(node: str) -> InvalidArgument:
    return InvalidArgument(f"node '{node}' divides an integer by zero. Check the inputs that its divisor comes from.")
