"""The files beside a model that turn text into tokens: its tokenizer, chat template and settings."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule.generation.chat import ChatTemplate

__all__ = ["TextFiles"]

_INSTALL = "generating text needs these packages: pip install 'tokenizers>=0.21,<1' 'jinja2>=3.1.6'"
_LOOKBACK = 8  # Tokens. Whether a word gets its space depends on what came before.
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class TextFiles:
    """Looks in the model's folder and then in its parent, since hubs keep the model in `onnx/`."""

    def __init__(self, model: Path) -> None:
        self._folders: tuple[Path, ...] = model.absolute().parent, model.absolute().parent.parent
        try:
            import tokenizers
        except ImportError:
            raise InvalidArgument(_INSTALL) from None
        if not tokenizers.__version__.startswith("0."):  # Version 1 has another interface.
            raise InvalidArgument(f"tokenizers {tokenizers.__version__} is installed, but {_INSTALL}")
        path = self.find("tokenizer.json")
        if path is None:
            raise NoSuchFile(f"there is no tokenizer.json beside '{model}'. Copy the model's own into its folder.")
        self._folders = (path.parent,) if path.parent == self._folders[0] else self._folders
        try:
            self.tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing more specific.
            raise InvalidArgument(f"'{path}' is not a tokenizer: {error}") from None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self._tokenizer_config = self._json("tokenizer_config.json")
        self.runtime = self._json("genai_config.json")
        self.settings = self.runtime.get("model", {}) | self._json("config.json") | self._json("generation_config.json")

    def find(self, name: str) -> Path | None:
        return next((folder / name for folder in self._folders if (folder / name).is_file()), None)

    def _json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        try:
            found = {} if path is None else json.loads(path.read_bytes())
        except ValueError as error:
            raise InvalidArgument(f"'{path}' is not JSON: {error}") from None
        if not isinstance(found, dict):
            raise InvalidArgument(f"'{path}' must hold a JSON object")
        return found

    @functools.cached_property
    def _special_tokens(self) -> dict[str, str]:
        """By the names that templates use, such as `bos_token`."""
        config = self._tokenizer_config
        if "added_tokens_decoder" not in config:  # The older layout, in which the other file has the last word.
            config = config | self._json("special_tokens_map.json")
        named = {name: token for name, token in config.items() if name.endswith("_token")}
        if isinstance(config.get("extra_special_tokens"), dict):
            named |= config["extra_special_tokens"]
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @property
    def end_token(self) -> int | None:
        """The one that ends a text."""
        named = self.tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        return min(self.stop_tokens, default=None) if named is None else named

    @property
    def stop_tokens(self) -> set[int]:
        given = self.settings.get("eos_token_id")
        tokens = [
            *(given if isinstance(given, list) else [given]),
            self.tokenizer.token_to_id(self._special_tokens.get("eos_token", "")),
        ]
        return {token for token in tokens if isinstance(token, int)}

    @property
    def context_length(self) -> int | None:
        settings = self.settings.get("text_config", {}) | self.settings
        lengths = (settings.get(name) for name in ("context_length", "max_position_embeddings", "n_positions"))
        return next((length for length in lengths if isinstance(length, int)), None)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate | None:
        paths = {name: self.find(file) for name, file in _TEMPLATE_FILES.items()}
        try:
            source: Any = {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}
        except UnicodeError as error:
            raise InvalidArgument(f"the chat template in '{self._folders[-1]}' is not UTF-8: {error}") from None
        source = source or self._tokenizer_config.get("chat_template")
        if isinstance(source, list):
            source = {entry.get("name"): entry.get("template") for entry in source}
        return ChatTemplate(source, self._special_tokens) if source else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A rendered chat has its special tokens already."""
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def stream(self, context: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """A character that spans tokens comes once it is whole."""
        return filter(None, map(piece_decoder(self.tokenizer, context), tokens))


def piece_decoder(tokenizer: Any, context: list[int]) -> Callable[[int], str]:
    """From each next token to the text that it completes."""
    from tokenizers.decoders import DecodeStream

    decoder = DecodeStream(skip_special_tokens=True)
    for token in context[-_LOOKBACK:]:
        decoder.step(tokenizer, token)
    return lambda token: decoder.step(tokenizer, token) or ""
