"""One quantization, from the source's file to the result's."""

from __future__ import annotations

import dataclasses
import fnmatch
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_quantize import calibration as watching
from ferrule_quantize.editor import Editor, Scheme
from ferrule_quantize.halves import Halves
from ferrule_quantize.integers import IntegerWeights
from ferrule_quantize.layers import Layer, layers
from ferrule_quantize.measures import Judge, open_session
from ferrule_quantize.samples import Samples
from ferrule_quantize.search import within
from ferrule_quantize.source import LARGE, SourceModel
from ferrule_quantize.static import StaticIntegers, is_static, rounded_values

FORMATS = ("int8", "int4", "float16")


@dataclass(frozen=True)
class Report:
    """What `quantize` has done."""

    source_bytes: int
    bytes: int
    quantized: tuple[str, ...]
    """The nodes, by name."""
    kept: tuple[str, ...]
    """Those that have weights, and stay in float."""
    error: float | None = None
    """Of the worst output on the samples: the root mean square of its difference, over that of its values."""
    speedup: float | None = None
    """On this machine's CPU, for the first batch of samples."""


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    weights: str = "int8",
    calibration: Any = None,
    samples: Any = None,
    max_error: float | None = None,
    keep: Sequence[str] = (),
    reduce_range: bool = False,
) -> Report:
    """Write `model` to `output` with `weights` of "int8", "int4" or "float16".

    `calibration` and `samples` are each a feed, a .npz file, a folder of those, or several. With the first, int8 is
    static, and int4 rounds most carefully where activations are large. The result is measured on the second, or else
    on the first. With `max_error`, the most sensitive layers stay in float until the error is within it. So do the
    nodes whose names match a pattern in `keep`. `reduce_range` leaves int8 weights 7 bits.
    """
    source = SourceModel(Path(model))
    patterns = [keep] if isinstance(keep, str) else keep
    every = layers(source, 1 if calibration is not None and weights == "int8" else LARGE)

    def matches(layer: Layer, pattern: str) -> bool:
        return layer.name == pattern or fnmatch.fnmatchcase(layer.name, pattern)

    for pattern in patterns:
        if not any(matches(layer, pattern) for layer in every):
            examples = ", ".join(repr(layer.name) for layer in every[:3])
            raise InvalidArgument(f"no node with a weight matches {pattern!r}. Their names are like {examples}.")
    chosen = [layer for layer in every if not any(matches(layer, pattern) for pattern in patterns)]
    options = {"weights": weights, "calibration": calibration, "max_error": max_error, "reduce_range": reduce_range}
    return run(source, Path(output), every, chosen, samples=calibration if samples is None else samples, **options)


def run(
    source: SourceModel,
    output: Path,
    every: Sequence[Layer],
    chosen: Sequence[Layer],
    *,
    weights: str = "int8",
    calibration: Any = None,
    samples: Any = None,
    max_error: float | None = None,
    reduce_range: bool = False,
) -> Report:
    _check(source, output, weights, calibration, samples, max_error)
    if not every:
        raise InvalidArgument(
            f"'{source.path}' has no float weights of products, convolutions or tables to quantize. "
            "If it is quantized already, start from the float model."
        )
    watched = None if calibration is None else Samples(calibration, source.model)
    judged = watched
    if samples is not calibration:  # An iterator that serves as both can be read only once.
        judged = None if samples is None else Samples(samples, source.model)
    session = open_session(source.path) if watched or judged else None
    judge = Judge(session, judged) if session and judged else None
    scheme = _schemes(source, chosen, weights, session, watched, 63 if reduce_range else 127)
    if judge and max_error is not None and chosen:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".ferrule-") as folder:

            def error(some: Sequence[Layer]) -> float:
                Editor(source, scheme(some)).save(Path(folder, "trial.onnx"))
                return judge.error(open_session(Path(folder, "trial.onnx")))

            chosen = within(max_error, chosen, error)
    size = Editor(source, scheme(chosen)).save(output)
    results = {layer.result for layer in chosen}
    quantized = tuple(layer.name for layer in every if layer.result in results)
    kept = tuple(layer.name for layer in every if layer.result not in results)
    report = Report(source.size, size, quantized, kept)
    if not judge:
        return report
    result = open_session(output)
    return dataclasses.replace(report, error=judge.error(result), speedup=judge.speedup(result))


def _check(
    source: SourceModel, output: Path, weights: str, calibration: Any, samples: Any, max_error: float | None
) -> None:
    if weights not in FORMATS:
        raise InvalidArgument(f"weights is {weights!r}, but must be one of {', '.join(FORMATS)}")
    if weights == "float16" and calibration is not None:
        raise InvalidArgument("float16 needs no calibration. To measure the result, give the inputs as samples.")
    if max_error is not None and not max_error >= 0:
        raise InvalidArgument(f"max_error is {max_error}, but must be a number from 0 on")
    if max_error is not None and samples is None:
        raise InvalidArgument("a bound on the error needs sample inputs. Give them with -i, or as `samples`.")
    if not output.parent.is_dir() or output.is_dir():
        raise InvalidArgument(f"cannot write '{output}': name a file in a folder that exists")
    for target in (output, output.with_name(f"{output.name}.data")):
        if target.exists() and any(target.samefile(path) for path in (source.path, *source.data_files)):
            raise InvalidArgument(
                f"'{target}' is part of the source, whose precision would be lost. Name another output."
            )


def _schemes(
    source: SourceModel,
    candidates: Sequence[Layer],
    weights: str,
    session: Any,
    watched: Samples | None,
    largest_code: int,
) -> Callable[[Sequence[Layer]], Scheme]:
    """Calibrates once, for any choice among `candidates`."""
    graph = source.proto.graph
    visible = {*source.model.values}
    candidates = [layer for layer in candidates if layer.operand in visible and not layer.is_in_body]
    importance = {}
    scales = {}
    if watched is not None and weights == "int4":
        importance = watching.importance(session, watched, {layer.operand for layer in candidates if layer.is_product})
    elif watched is not None:
        scales = watching.scales(session, watched, rounded_values(graph, candidates) & visible)

    def scheme(chosen: Sequence[Layer]) -> Scheme:
        results = {layer.result for layer in chosen}
        if weights == "float16":
            return Halves(results)
        if not scales:
            return IntegerWeights(results, 4 if weights == "int4" else 8, largest_code, importance)
        static = [layer for layer in chosen if is_static(layer) and layer.operand in scales]
        held = rounded_values(graph, static, operands=False)
        names = (held | {layer.operand for layer in static}) & scales.keys()
        found = {name: dataclasses.replace(scales[name], is_result=name in held) for name in names}
        return StaticIntegers(results, 8, largest_code, scales=found, static={layer.result for layer in static})

    return scheme
