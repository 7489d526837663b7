"""`onnxruntime.quantization` under `ferrule exec`, where onnxruntime is not installed.

It follows the caller's choice of nodes. The scheme is Ferrule's: signed weights with a scale for each channel, unsigned
activations, and the QDQ format.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx

from ferrule.errors import NotImplemented as Unsupported
from ferrule_quantize.job import run
from ferrule_quantize.layers import layers
from ferrule_quantize.source import SourceModel

__all__ = [
    "CalibrationDataReader",
    "CalibrationMethod",
    "QuantFormat",
    "QuantType",
    "quantize_dynamic",
    "quantize_static",
]

QuantType = enum.Enum("QuantType", "QInt8 QUInt8 QFLOAT8E4M3FN QInt16 QUInt16 QInt4 QUInt4", start=0)
QuantFormat = enum.Enum("QuantFormat", "QOperator QDQ", start=0)
CalibrationMethod = enum.Enum("CalibrationMethod", "MinMax Entropy Percentile Distribution", start=0)


class CalibrationDataReader(abc.ABC):
    @abc.abstractmethod
    def get_next(self) -> Mapping[str, Any] | None: ...


def quantize_dynamic(
    model_input: Any,
    model_output: Any,
    op_types_to_quantize: Collection[str] | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    weight_type: QuantType = QuantType.QInt8,
    nodes_to_quantize: Collection[str] | None = None,
    nodes_to_exclude: Collection[str] | None = None,
    use_external_data_format: bool = False,
    extra_options: Mapping[str, Any] | None = None,
) -> None:
    choice = op_types_to_quantize, nodes_to_quantize, nodes_to_exclude
    _quantize(model_input, model_output, [weight_type], *choice, reduce_range=reduce_range)


def quantize_static(
    model_input: Any,
    model_output: Any,
    calibration_data_reader: CalibrationDataReader,
    quant_format: QuantFormat = QuantFormat.QDQ,
    op_types_to_quantize: Collection[str] | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    activation_type: QuantType = QuantType.QInt8,
    weight_type: QuantType = QuantType.QInt8,
    nodes_to_quantize: Collection[str] | None = None,
    nodes_to_exclude: Collection[str] | None = None,
    use_external_data_format: bool = False,
    calibrate_method: CalibrationMethod = CalibrationMethod.MinMax,
    calibration_providers: Any = None,
    extra_options: Mapping[str, Any] | None = None,
) -> None:
    feeds = iter(lambda: calibration_data_reader.get_next() or None, None)
    choice = op_types_to_quantize, nodes_to_quantize, nodes_to_exclude
    _quantize(
        model_input, model_output, [activation_type, weight_type], *choice, reduce_range=reduce_range, calibration=feeds
    )


def _quantize(
    model: Any,
    output: Any,
    types: list[QuantType],
    operators: Collection[str] | None,
    included: Collection[str] | None,
    excluded: Collection[str] | None,
    **settings: Any,
) -> None:
    if others := {found.name for found in types} - {"QInt8", "QUInt8"}:
        raise Unsupported(
            f"{min(others)} needs onnxruntime's own quantizer. Install onnxruntime, or use `ferrule quantize`."
        )
    with _as_file(model) as path:
        source = SourceModel(path)
        every = layers(source, 1)
        chosen = [
            layer
            for layer in every
            if (not operators or layer.op in operators)
            and (not included or layer.name in included)
            and layer.name not in (excluded or ())
        ]
        run(source, Path(output), every, chosen, **settings)


@contextlib.contextmanager
def _as_file(model: Any) -> Iterator[Path]:
    if not isinstance(model, onnx.ModelProto):
        yield Path(model)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        yield path
