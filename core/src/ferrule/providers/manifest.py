"""A plugin's `ferrule.toml`: what it offers, known without importing it."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule.graph import DType
from ferrule.providers.contract import KernelList

SCHEMA_VERSION = 1
API_VERSION = "1.2"
_API_VERSIONS = ("1.0", "1.1", API_VERSION)  # Each only adds to the one before, so a plugin for any of them works.

_OPTION_TYPES: dict[str, type] = {"bool": bool, "int": int, "float": float, "str": str}
_SWITCHES = {"1": True, "true": True, "0": False, "false": False}
_TYPE_NAMES = {str(dtype): dtype for dtype in DType} | {"float32": DType.FLOAT, "float64": DType.DOUBLE}


class BadManifest(Exception):
    """The message completes "the plugin is set aside: ..."."""


@dataclass(frozen=True)
class Option:
    type: str
    default: Any
    help: str = ""
    choices: tuple[Any, ...] = ()

    def parse(self, given: object, subject: str) -> Any:
        """onnxruntime's programs give every option as a string."""
        try:
            value = _SWITCHES[str(given).lower()] if self.type == "bool" else _OPTION_TYPES[self.type](str(given))
        except (KeyError, ValueError):
            raise InvalidArgument(f"{subject} is {given!r}, but must be of type {self.type}") from None
        if self.choices and value not in self.choices:
            raise InvalidArgument(f"{subject} is {given!r}, but must be one of {', '.join(map(repr, self.choices))}")
        return value


@dataclass(frozen=True)
class Manifest:
    name: str
    kind: str = "provider"  # Or "extension", which adds only operators, rewrites or commands.
    api: str = ""
    schema: int = SCHEMA_VERSION
    version: str = ""
    description: str = ""
    aliases: tuple[str, ...] = ()  # The first is the name that onnxruntime's programs see.
    devices: tuple[str, ...] = ("cpu",)
    features: tuple[str, ...] = ()
    domains: tuple[str, ...] = ()  # Of the operators that it defines.
    commands: Mapping[str, str] = field(default_factory=dict)  # With a line of help each.
    options: Mapping[str, Option] = field(default_factory=dict)
    kernels: KernelList = field(default_factory=dict)

    @property
    def long_name(self) -> str:
        return self.aliases[0] if self.aliases else f"{self.name.title().replace('_', '')}ExecutionProvider"

    @property
    def names(self) -> set[str]:
        """All that it answers to, in lower case."""
        return {name.lower() for name in (self.name, self.long_name, *self.aliases)}

    def has_kernel(self, op: str, types: Iterable[DType] = ()) -> bool:
        if op not in self.kernels:
            return False
        accepted = self.kernels[op]
        return accepted is None or accepted.issuperset(types)

    def as_json(self) -> dict[str, Any]:
        kernels = {op: "*" if types is None else [str(t) for t in sorted(types)] for op, types in self.kernels.items()}
        return asdict(self) | {"kernels": kernels}


def parse_type(name: str) -> DType:
    """Raises KeyError for a name that is not ONNX's or NumPy's."""
    return _TYPE_NAMES[name.removeprefix("tensor(").removesuffix(")")]


def parse_manifest(text: str, version: str = "") -> Manifest:
    """`version` is that of the distribution."""
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadManifest(f"its ferrule.toml is not valid TOML: {error}") from None
    schema = _entry(table, "schema", int)
    if schema != SCHEMA_VERSION:
        raise BadManifest(f"its manifest has schema {schema}, and this Ferrule reads schema {SCHEMA_VERSION}")
    name = _entry(table, "name", str)
    kind = _entry(table, "kind", str, "provider")
    if not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise BadManifest(f"its manifest's name {name!r} must be lower-case letters, digits and underscores")
    if kind not in ("provider", "extension"):
        raise BadManifest(f"its manifest's kind is {kind!r}, but must be 'provider' or 'extension'")
    commands = _entry(table, "commands", dict, {})
    return Manifest(
        name,
        kind,
        _entry(table, "api", str),
        schema,
        version,
        _entry(table, "description", str, ""),
        *(_texts(table, key) for key in ("aliases", "devices", "features", "domains")),  # type: ignore[arg-type]
        commands={key: _entry(commands, key, str) for key in commands},  # type: ignore[misc]
        options={key: _option(key, entry) for key, entry in _entry(table, "options", dict, {}).items()},
        kernels={op: _kernel(op, types) for op, types in _entry(table, "kernels", dict, {}).items()},
    )


def check_api(manifest: Manifest) -> None:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        accepted = SpecifierSet(manifest.api)
    except InvalidSpecifier:
        raise BadManifest(f"its manifest's api is {manifest.api!r}, but must be a range such as '>=1,<2'") from None
    if not any(version in accepted for version in _API_VERSIONS):
        is_old = any(limit.operator.startswith("<") and API_VERSION not in limit for limit in accepted)
        raise BadManifest(
            f"it needs plugin API {manifest.api}, and this Ferrule has {API_VERSION}. "
            f"Upgrade {'the plugin' if is_old else 'Ferrule'}"
        )


def with_kernels(text: str, kernels: KernelList) -> str:
    """A manifest's text, with its last table, `[kernels]`, written anew."""
    lines = [re.split(r"^\[kernels\].*$", text, flags=re.MULTILINE)[0].rstrip(), "", "[kernels]"]
    for op, types in sorted(kernels.items()):
        listed = '"*"' if types is None else _spell(types)
        lines.append(f"{op} = {listed}" if op.isalnum() else f'"{op}" = {listed}')
    return "\n".join(lines) + "\n"


def _spell(types: frozenset[DType]) -> str:
    others = frozenset(DType) - types
    names = ", ".join(f'"{dtype}"' for dtype in sorted(others if len(others) < len(types) else types))
    return f"{{ except = [{names}] }}" if len(others) < len(types) else f"[{names}]"


def _entry(table: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = table.get(key, default)
    if value is None:
        raise BadManifest(f"its manifest lacks '{key}'")
    if not isinstance(value, kind):
        raise BadManifest(f"its manifest's '{key}' is {value!r}, but must be of type {kind.__name__}")
    return value


def _texts(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    return tuple(_entry({key: item}, key, str) for item in _entry(table, key, list, []))


def _option(name: str, entry: object) -> Option:
    if not isinstance(entry, dict) or str(entry.get("type")) not in _OPTION_TYPES:
        raise BadManifest(f"its manifest's option '{name}' needs a type: {', '.join(_OPTION_TYPES)}")
    default = _entry({f"{name}.default": entry.get("default")}, f"{name}.default", _OPTION_TYPES[entry["type"]])
    return Option(entry["type"], default, _entry(entry, "help", str, ""), tuple(_entry(entry, "choices", list, [])))


def _kernel(op: str, types: Any) -> frozenset[DType] | None:
    try:
        if isinstance(types, dict) and types.keys() == {"except"}:
            return frozenset(DType) - frozenset(map(parse_type, _texts(types, "except")))
        return None if types == "*" else frozenset(map(parse_type, _texts({op: types}, op)))
    except KeyError as error:
        raise BadManifest(f"its manifest's kernel '{op}' names the unknown type {error}") from None
