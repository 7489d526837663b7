"""Finds a model's files in the folders of onnxruntime-genai, Optimum, transformers.js and `ferrule export`."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule.formats.model import listing

# Best first. A suffix such as "_q4" names another precision.
_DECODERS = ("decoder_model_merged", "decoder_with_past_model", "decoder", "model", "decoder_model")
_NAME = re.compile(f"({'|'.join(sorted(_DECODERS, key=len, reverse=True))})([_.-].*)?")


@dataclass(frozen=True)
class Layout:
    decoder: Path
    starter: Path | None  # Takes the first step, if the decoder needs a cache that holds something.
    encoder: Path | None


def find_layout(path: Path) -> Layout:
    """`path` is a folder, or the decoder's file."""
    if not path.exists():
        advice = f". If it is a Hugging Face model, first run `ferrule export {path.as_posix()} FOLDER`."
        is_like_hub_name = len(path.parts) == 2 and path.suffix != ".onnx" and not path.parent.exists()
        raise NoSuchFile(f"there is no file or folder '{path}'{advice if is_like_hub_name else ''}")
    decoder = _decoder_in(path) if path.is_dir() else path
    match = _NAME.fullmatch(decoder.stem)
    stem, suffix = match.groups("") if match else ("", "")

    def sibling(name: str) -> Path | None:
        paths = (decoder.with_name(f"{name}{ending}.onnx") for ending in (suffix, ""))
        return next((found for found in paths if found.is_file()), None)

    starter = sibling("decoder_model") if stem == "decoder_with_past_model" else None
    if stem == "decoder_with_past_model" and starter is None:
        raise NoSuchFile(f"'{decoder}' needs decoder_model{suffix}.onnx beside it, for the first token")
    encoder = (sibling("encoder_model") or sibling("encoder")) if stem.startswith("decoder") else None
    return Layout(decoder, starter, encoder)


def _decoder_in(folder: Path) -> Path:
    try:
        named = folder / json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]["filename"]
        if named.is_file():
            return named
    except (OSError, ValueError, LookupError, TypeError):
        pass  # The file is optional, and reading the settings reports a broken one.
    files = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")], key=lambda path: (len(path.parts), path))
    for name in _DECODERS:
        kind = [path for path in files if (match := _NAME.fullmatch(path.stem)) and match[1] == name]
        if plain := [path for path in kind if path.stem == name]:
            return plain[0]
        if kind:
            files = kind
            break
    if not files:
        raise NoSuchFile(f"'{folder}' holds no ONNX file. `ferrule export` writes one from a Hugging Face model.")
    if len(files) > 1:
        names = listing(path.relative_to(folder).as_posix() for path in files)
        raise InvalidArgument(
            f"'{folder}' holds several models: {names}. Name the decoder's file in place of the folder."
        )
    return files[0]
