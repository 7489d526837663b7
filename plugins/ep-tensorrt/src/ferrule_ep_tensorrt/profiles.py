"""onnxruntime's options for the shapes that an engine is built for."""

from collections.abc import Mapping
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule.providers import ShapeRange

_OPTIONS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")


def shape_ranges(options: Mapping[str, Any]) -> dict[str, ShapeRange]:
    smallest, usual, largest = (_shapes(option, options[option]) for option in _OPTIONS)
    if not smallest.keys() == usual.keys() == largest.keys():
        raise InvalidArgument(f"{', '.join(_OPTIONS)} must all name the same inputs")
    return {name: ShapeRange(smallest[name], usual[name], largest[name]) for name in smallest}


def _shapes(option: str, text: str) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, shape = entry.rpartition(":")
        sizes = [size.strip() for size in shape.lower().split("x")]
        if not name or not all(size.isdecimal() and len(size) < 19 for size in sizes):
            raise InvalidArgument(f"{option} holds {entry!r}, but must look like 'input_ids:1x128,mask:1x128'")
        if name in shapes:
            raise InvalidArgument(
                f"{option} names '{name}' twice, but an engine has one profile. Give their whole range."
            )
        shapes[name] = tuple(map(int, sizes))
    return shapes
