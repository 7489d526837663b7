"""Turns a text, or a pair of texts, into tokens that fit the model."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.errors import InvalidArgument
from ferrule.generation.text import TextFiles


@dataclass(frozen=True)
class EncodedText:
    tokens: list[int]
    types: list[int]  # Which text of a pair each token belongs to.
    is_cut: bool


def encode_within(files: TextFiles, text: str, pair: str | None, max_length: int) -> EncodedText:
    """The tokens are cut before the special ones are added. Of a pair, the longer text is cut first."""
    parts = [files.tokenizer.encode(part, add_special_tokens=False) for part in (text, pair) if part is not None]
    room = max(max_length - files.tokenizer.num_special_tokens_to_add(pair is not None), len(parts))
    is_cut = sum(map(len, parts)) > room
    for done, part in enumerate(sorted(parts, key=len)):
        part.truncate(room // (len(parts) - done))
        room -= len(part)
    encoded = files.tokenizer.post_process(parts[0], None if pair is None else parts[1])
    if not encoded.ids:
        raise InvalidArgument("the text has no tokens")
    return EncodedText(encoded.ids, encoded.type_ids, is_cut)
