"""Renders a model's chat template to the text that `transformers` gives."""

from __future__ import annotations

import functools
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from packaging.version import Version

from ferrule.errors import InvalidArgument

__all__ = ["ChatTemplate"]

_OLDEST_JINJA = Version("3.1.6")  # A template can escape from the sandbox of earlier ones.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """A Jinja template that turns messages into a model's prompt. It comes with the model, so it runs in a sandbox.

    `source` is the template, or several by name: "tool_use" renders chats that have tools, and "default" the rest.
    `special_tokens` are variables of the template, such as `{"eos_token": "</s>"}`.
    """

    def __init__(self, source: str | Mapping[str, str], special_tokens: Mapping[str, str] | None = None) -> None:
        self._sources = {"default": source} if isinstance(source, str) else dict(source)
        self._special_tokens = dict(special_tokens or {})

    def render(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = False, **variables: Any
    ) -> str:
        """`variables` are JSON values that the template may read, such as `tools` or `enable_thinking`."""
        variables = {"tools": None, "documents": None, **self._special_tokens, **variables}
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InvalidArgument(f"none of the model's chat templates is named 'default': {sorted(self._sources)}")
        template = _compile(self._sources[name])
        turns = [_normalized(message) for message in messages]
        try:
            return template.render(variables, messages=turns, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # A template can raise anything.
            raise InvalidArgument(f"the model's chat template failed: {error}") from None


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates expect a field to be absent and not null, and disagree on what reasoning is called."""
    fields = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in fields:
            return {"thinking": fields[key]} | fields | {"reasoning_content": fields[key]}
    return fields


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    environment = _environment()
    try:
        return environment.from_string(source)
    except Exception as error:  # Jinja's own errors, and Python's for the code that it generates.
        where = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
        raise InvalidArgument(f"the model's chat template is not valid Jinja{where}: {error}") from None


@functools.cache
def _environment() -> Any:
    _require_jinja()
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """`{% generation %}` marks what the assistant says. It adds no text, and its body is a scope."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = parser.stream.expect("name:generation").lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _require_jinja() -> None:
    try:
        is_safe = Version(importlib.metadata.version("jinja2")) >= _OLDEST_JINJA
    except importlib.metadata.PackageNotFoundError:
        is_safe = False
    if not is_safe:
        raise InvalidArgument(f"a chat template needs a recent Jinja: pip install 'jinja2>={_OLDEST_JINJA}'")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter is for web pages: it sorts keys, and escapes quotes, brackets and accents."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
