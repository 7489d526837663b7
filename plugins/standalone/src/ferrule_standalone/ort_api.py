"""What a library needs to know of its ONNX file to stand in for onnxruntime."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from ferrule.formats import Model
from ferrule.graph import Array
from ferrule_standalone.tables import Tables

_CHECKSUM_CHUNK = 1 << 24


def onnxruntime_fields(tables: Tables, model: Model, source: Any) -> dict[str, Any]:
    is_path = isinstance(source, str | os.PathLike)
    content = np.memmap(source, np.uint8, "r") if is_path else np.frombuffer(source, np.uint8)
    about = model.producer_name, model.graph.name, model.domain, model.description, model.graph_description
    return {
        "source_bytes": content.size,
        "source_checksum": f"{_checksum(content)}u",
        "about": tables.source.texts(about),
        "version": model.version,
        "metadata": tables.source.texts(text for pair in model.metadata.items() for text in pair),
        "metadata_count": len(model.metadata),
    }


def _checksum(content: Array) -> int:
    """As `checksum` in c/ort/session.c, which must read a whole model in a few milliseconds."""
    total = 0
    for start in range(0, content.size, _CHECKSUM_CHUNK):
        chunk = content[start : start + _CHECKSUM_CHUNK]
        words = np.concatenate([chunk, np.zeros(-chunk.size % 8, np.uint8)]).view("<u8")
        places = np.arange(start // 8, start // 8 + words.size, dtype=np.uint64)
        total += int(((words ^ (words >> 32)) * (2 * places + 1)).sum())
    return total % 2**64
