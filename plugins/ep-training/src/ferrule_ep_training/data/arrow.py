"""Reads Parquet and Arrow files, with the class names and JSON cells that Hugging Face's `datasets` notes in them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.cells import ClassName
from ferrule_ep_training.data.decoded_file import Record

PARQUET_MAGIC = b"PAR1"
ARROW_MAGICS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")  # A file, and a stream.
BATCH_ROWS = 1024  # That are in memory at once.


def read_arrow(file: Any, path: Path, *, names_classes: bool) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    start = file.peek(8)
    try:
        if start.startswith(PARQUET_MAGIC):
            table = pyarrow.parquet.ParquetFile(file)
            schema = table.schema_arrow
            batches = table.iter_batches(BATCH_ROWS)
        elif start.startswith(ARROW_MAGICS[0]):
            reader = pyarrow.ipc.open_file(file)
            schema = reader.schema
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
            schema = batches.schema
        rows = decoded_rows(batches, _features(schema) if names_classes else {})
        yield from ((f"'{path}' row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, ValueError) as error:
        raise InvalidArgument(f"'{path}' is not a whole Parquet or Arrow file: {error}") from None


def _features(schema: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def decoded_rows(batches: Iterable[Any], features: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`features` are as `datasets` writes them in JSON."""
    features = _with_classes(features)
    for batch in batches:
        for start in range(0, batch.num_rows, BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                yield {name: _decoded(value, features.get(name)) for name, value in row.items()}


def _with_classes(feature: Any) -> Any:
    """Each list of names becomes a table from numbers to labels."""
    if isinstance(feature, list):
        return list(map(_with_classes, feature))
    if not isinstance(feature, dict):
        return feature
    if feature.get("_type") != "ClassLabel":
        return {key: _with_classes(inner) for key, inner in feature.items()}
    order = tuple(map(str, feature.get("names") or ()))
    classes = dict(enumerate(map(ClassName, order)))
    for label in classes.values():
        label.order = order
    return {"_type": "ClassLabel", "classes": classes}


def _decoded(value: Any, feature: Any) -> Any:
    if isinstance(feature, list) and feature:
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if feature.get("_type") == "ClassLabel" and isinstance(value, int):
        return feature["classes"].get(value, value)
    if feature.get("_type") == "Json" and isinstance(value, str):
        return json.loads(value)
    if isinstance(value, list):
        return [_decoded(item, feature.get("feature")) for item in value]
    if isinstance(value, dict):  # Arrow gives each object the keys of all others, such as another tool's arguments.
        return {key: _decoded(item, feature.get(key)) for key, item in value.items() if item is not None}
    return value
