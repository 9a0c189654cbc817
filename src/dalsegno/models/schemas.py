"""Put a JSON schema in the subset that providers enforce, where that leaves its meaning alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

_STRUCTURE = frozenset({"type", "enum", "const", "description", "required"})
_NOTES = frozenset({"title", "default", "examples", "deprecated", "readOnly", "$schema", "$comment"})
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_MAX_DEPTH = 10
_MAX_NODES = 1_000
_MAX_CHOICES = 1_000  # OpenAI's limit on the values of all enums together

BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"})


@dataclass(frozen=True)
class SchemaMode:
    """What an endpoint's JSON-schema mode can do.

    Attributes:
        with_tools: Whether the model can still call tools while the mode is on.
        keywords: The constraints that it takes, beyond types, enums and `formats`.
        formats: The string formats that it takes.
        max_optional: How many properties may be left out of `required`, in all.
        max_unions: How many values may have several types, in all.
    """

    with_tools: bool = False
    keywords: frozenset[str] = frozenset()
    formats: tuple[str, ...] = _FORMATS
    max_optional: float = math.inf
    max_unions: float = math.inf


@dataclass(frozen=True)
class Expressed:
    schema: dict[str, Any]
    all_required: bool


def express(schema: dict[str, Any] | None, mode: SchemaMode | None, *, has_tools: bool) -> Expressed | None:
    """`schema` with its references inlined and its objects closed, or `None` if `mode` can't carry it."""
    if schema is None or mode is None or (has_tools and not mode.with_tools):
        return None
    rewriter = _Rewriter(schema.get("$defs", {}), mode)
    try:
        result = rewriter.rewrite({key: value for key, value in schema.items() if key != "$defs"}, depth=0)
    except _InexpressibleError:
        return None
    if result.get("type") != "object" or rewriter.choices > _MAX_CHOICES:
        return None
    if rewriter.optional > mode.max_optional or rewriter.unions > mode.max_unions:
        return None
    return Expressed(result, all_required=not rewriter.optional)


class _InexpressibleError(Exception):
    pass


@dataclass
class _Rewriter:
    definitions: dict[str, Any]
    mode: SchemaMode
    nodes: int = 0
    choices: int = 0
    optional: int = 0
    unions: int = 0

    def rewrite(self, node: object, depth: int) -> dict[str, Any]:
        self.nodes += 1
        if not isinstance(node, dict) or depth > _MAX_DEPTH or self.nodes > _MAX_NODES:
            raise _InexpressibleError  # recursion ends here too
        node = self._dereference(node)
        result = {key: self._value(key, value, depth) for key, value in node.items() if key not in _NOTES}
        self.choices += len(result.get("enum", ()))
        self.unions += "anyOf" in result or isinstance(result.get("type"), list)
        if "anyOf" in result:
            return result
        if "type" not in result:
            raise _InexpressibleError  # any value at all
        if "array" in result["type"] and "items" not in result:
            raise _InexpressibleError
        return self._closed(result) if "object" in result["type"] else result

    def _dereference(self, node: dict[str, Any]) -> dict[str, Any]:
        if "$ref" not in node:
            return node
        target = self.definitions.get(node["$ref"].removeprefix("#/$defs/"))
        if not isinstance(target, dict):
            raise _InexpressibleError
        return target | {key: value for key, value in node.items() if key != "$ref"}

    def _value(self, key: str, value: Any, depth: int) -> Any:
        match key:
            case "properties":
                return {name: self.rewrite(child, depth + 1) for name, child in value.items()}
            case "items":
                return self.rewrite(value, depth + 1)
            case "anyOf":
                return [self.rewrite(child, depth + 1) for child in value]
            case "additionalProperties" if value is False:
                return value
            case "format" if value in self.mode.formats:
                return value
            case _ if key in _STRUCTURE or key in self.mode.keywords:
                return value
        raise _InexpressibleError

    def _closed(self, node: dict[str, Any]) -> dict[str, Any]:
        if not node.get("properties"):
            raise _InexpressibleError  # closing a dict would leave `{}` as its only value
        required = node.get("required", [])
        self.optional += len(node["properties"].keys() - required)
        return node | {"required": required, "additionalProperties": False}
