"""JSON schemas as the journal keeps them, so that a reader with no pipeline code can check what people type.

The check is no stricter than pydantic's. It can't run a type's own validators: the run does, when it goes on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dalsegno.journal.codec import as_text
from dalsegno.spec.type_codecs import TypeCodec

_LIMITS = {
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "minLength": "min_length",
    "maxLength": "max_length",
    "minItems": "min_length",
    "maxItems": "max_length",
}
_SIGNS = {"ge": "at least {}", "le": "at most {}", "gt": "more than {}", "lt": "less than {}"}
_SIGNS |= {"min_length": "length {} or more", "max_length": "length {} or less"}
_CORE_TYPES = {"string": "str", "number": "float", "integer": "int", "boolean": "bool", "array": "list"}
_CORE_TYPES |= {"object": "dict", "null": "none"}
_WORDS = {"string": "text", "number": "a number", "integer": "a whole number", "boolean": "true or false"}
_WORDS |= {"object": "an object", "null": "null"}
_PLAIN_KEYWORDS = {*_LIMITS, "type", "format", "enum", "required", "description", "$ref"}


def compact(schema: dict[str, Any]) -> dict[str, Any]:
    """Keep what a form needs. Defaults and examples go, since they may hold secrets."""
    kept = {key: value for key, value in schema.items() if key in _PLAIN_KEYWORDS}
    for key, value in schema.items():
        match key, value:
            case "properties" | "$defs", dict():
                kept[key] = {
                    name: compact(each) if isinstance(each, dict) else {} for name, each in value.items()
                }
            case "anyOf" | "oneOf", list():
                kept["anyOf"] = [compact(each) if isinstance(each, dict) else {} for each in value]
            case "items" | "additionalProperties", dict():
                kept[key] = compact(value)
            case "additionalProperties", False:
                kept[key] = False
            case "const", _:
                kept["enum"] = [value]
            case "type", list():
                kept["anyOf"] = [{"type": each} for each in kept.pop("type")]
    return kept


@lru_cache(maxsize=256)
def schema_to_record(codec: TypeCodec | None) -> dict[str, Any] | None:
    """Return `None` for a type that takes any text, has no value, or has no JSON schema."""
    if codec and codec.name not in ("Any", "str", "NoneType"):
        with suppress(Exception):
            return compact(codec.schema)
    return None


@dataclass(frozen=True)
class Schema:
    """One part of a recorded schema, with the definitions that it may refer to."""

    keywords: dict[str, Any]
    definitions: dict[str, Any]

    @classmethod
    def of(cls, recorded: dict[str, Any]) -> Schema:
        return cls({}, recorded.get("$defs", {}))._part(recorded)

    def _part(self, keywords: dict[str, Any]) -> Schema:
        named = self.definitions.get(keywords.get("$ref", "").removeprefix("#/$defs/"), {})
        return Schema(named | keywords, self.definitions)

    @property
    def type(self) -> str:
        return str(self.keywords.get("type", ""))

    @property
    def properties(self) -> dict[str, Schema]:
        return {name: self._part(each) for name, each in self.keywords.get("properties", {}).items()}

    @property
    def required(self) -> list[str]:
        return list(self.keywords.get("required", ()))

    @property
    def alternatives(self) -> list[Schema]:
        return [*map(self._part, self.keywords.get("anyOf", ()))]

    @property
    def without_null(self) -> Schema:
        """For an optional value, the schema of the value."""
        others = [each for each in self.alternatives if each.type != "null"]
        return others[0] if len(others) == 1 else self

    @property
    def limits(self) -> dict[str, Any]:
        return {_LIMITS[key]: value for key, value in self.keywords.items() if key in _LIMITS}

    def describe(self, depth: int = 3) -> str:
        """Say in words what fits."""
        if not depth:
            return "…"
        if "enum" in self.keywords:
            return f"one of {', '.join(map(as_text, self.keywords['enum']))}"
        if self.alternatives:
            return " or ".join(each.describe(depth - 1) for each in self.alternatives)
        if self.properties:
            parts = (f'"{name}": {each.describe(depth - 1)}' for name, each in self.properties.items())
            return f"{{{', '.join(parts)}}}"
        if self.type == "array":
            kind = f"[{self._part(self.keywords.get('items', {})).describe(depth - 1)}, …]"
        else:
            kind = self.keywords.get("format") or _WORDS.get(self.type, "any value")
        limits = " and ".join(_SIGNS[name].format(value) for name, value in self.limits.items())
        return f"{kind} ({limits})" if limits else kind

    def problems(self, value: Any, path: str = "") -> Iterator[str]:
        """Say where the value does not fit, without quoting it."""
        schema = self if value is None else self.without_null
        if not schema._fits(value):
            yield f"{path or 'It'} must be {self.describe()}."
        elif isinstance(value, list):
            items = schema._part(schema.keywords.get("items", {}))
            for n, item in enumerate(value):
                yield from items.problems(item, f"{path}[{n}]")
        elif isinstance(value, dict):
            yield from schema._problems_in_object(value, f"{path}." if path else "")

    def _problems_in_object(self, value: dict[str, Any], prefix: str) -> Iterator[str]:
        properties, others = self.properties, self.keywords.get("additionalProperties", {})
        yield from (f"{prefix}{name} is missing." for name in self.required if name not in value)
        for name, each in value.items():
            if name in properties or others is not False:
                yield from (properties.get(name) or self._part(others)).problems(each, prefix + name)
            else:
                yield f"There is no field {prefix}{name[:60]}."

    def _fits(self, value: Any) -> bool:
        from pydantic_core import SchemaValidator

        if "enum" in self.keywords:
            return value in self.keywords["enum"]
        if self.alternatives:
            return any(not any(each.problems(value)) for each in self.alternatives)
        if self.type not in _CORE_TYPES:
            return True
        finite = {"allow_inf_nan": False} if self.type == "number" else {}
        validator = SchemaValidator({"type": _CORE_TYPES[self.type], **self.limits, **finite})
        return validator.isinstance_python(value)
