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


# One message for each problem, whichever provider or compiled library finds it.
CHECK_MESSAGES: dict[Problem, tuple[type[FerruleError], str]] = {
    "index": (
        InvalidArgument,
        "'{source}' holds the index {found}{where}, but node '{node}' indexes an axis of size {limit}. "
        "Check the model's inputs; for token ids, that the tokenizer belongs to this model.",
    ),
    "division": (
        InvalidArgument,
        "node '{node}' divides an integer by zero. Check the inputs that its divisor comes from.",
    ),
    "ranking": (Fail, "{subject} ranks {found} elements at once, but the limit is {limit}. Split that axis."),
    "category": (InvalidArgument, "{subject} was not fitted on the category {found}, which '{source}' holds"),
    "length": (Fail, "{subject}: its result of shape [{length:.0f}] needs more memory than any machine has"),
    "range": (Fail, "{subject}: no range goes from its start to a limit {distance} away in steps of {step}"),
    "region": (
        InvalidArgument,
        "{subject} has a region that starts at {start:g} and spans {span:g}, in an axis of size {limit}",
    ),
}


def _problem_error(problem: Problem, **details: object) -> FerruleError:
    kind, template = CHECK_MESSAGES[problem]
    return kind(template.format(**details))


def index_error(node: str, source: str, index: int, size: int, position: tuple[int, ...] | None) -> FerruleError:
    where = f" at {list(position)}" if position else ""
    return _problem_error("index", node=node, source=source, found=index, where=where, limit=size)


def check_error(
    problem: Problem, op: str, node: str, source: str, found: int, limit: int, position: tuple[int, ...] | None
) -> FerruleError:
    """For a check of the value `source` that has failed in a generated kernel."""
    if problem == "index":
        return index_error(node, source, found, limit, position)
    names = {"subject": f"node '{node}' ({op})", "node": node, "source": source}
    distance, step = struct.unpack("<dd", struct.pack("<qq", found, limit))
    start, span = struct.unpack("<ff", struct.pack("<q", found))
    floats = {"length": distance, "distance": distance, "step": step, "start": start, "span": span}
    return _problem_error(problem, found=found, limit=limit, **names, **floats)


def region_error(subject: str, start: float, span: float, size: int) -> FerruleError:
    return _problem_error("region", subject=subject, start=start, span=span, limit=size)


def division_error(node: str) -> FerruleError:
    return _problem_error("division", node=node)
