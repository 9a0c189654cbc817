"""Read a call's arguments by the tool's JSON schema, and correct a model's common encoding mistakes.

This comes before the tool's own validation, which would take `true` for 1 and "NaN" for a number.
"""

import json
import math
import sys
from collections.abc import Iterator
from typing import Any

from dalsegno.spec.type_codecs import SchemaError

_Schema = dict[str, Any]

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_SURE_FITS = ((str, "string"), (int, "integer"), (bool, "boolean"))


def load_arguments(text: str) -> Any:
    """Parse the JSON text of a call's arguments. Raises `SchemaError`."""
    try:
        return json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"Invalid JSON: {error}") from None


def read_arguments(sent: Any, schema: _Schema) -> dict[str, Any]:
    """Return the arguments, with `null` read as none and JSON in a string decoded where no string fits.

    Raises:
        SchemaError: They are not an object, or they hold a NaN, an infinity, or a boolean in a number's
            place.
    """
    try:
        arguments = {} if sent is None else _Reader(schema).read(sent, [{"type": "object", **schema}], ())
    except RecursionError:
        raise SchemaError("They are nested too deeply") from None
    if not isinstance(arguments, dict):
        raise SchemaError("Input should be an object")
    return arguments


class _Reader:
    def __init__(self, root: _Schema) -> None:
        self._root = root

    def read(self, value: Any, schemas: list[Any], path: tuple[object, ...]) -> Any:
        """Read a value that has to fit one of `schemas`. With none, anything fits."""
        if len(schemas) == 1 and (type(value), _as_dict(schemas[0]).get("type")) in _SURE_FITS:
            return value
        options = [option for schema in schemas for option in self._options(schema, ())]
        types = {name for option in options for name in _types(option)}
        if isinstance(value, str) and not types & {"string", "any"}:
            value = _decoded(value, types)
        if isinstance(value, dict):
            options = [option for option in options if _could_be(option, value)] or options
            return {
                key: self.read(item, _property(options, key), (*path, key)) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.read(item, _item(options, n), (*path, n)) for n, item in enumerate(value)]
        if problem := _number_problem(value, options, types):
            raise SchemaError(f"{'.'.join(map(str, path))}: {problem}".removeprefix(": "))
        return value

    def _options(self, schema: Any, followed: tuple[str, ...]) -> Iterator[_Schema]:
        """Yield the plain schemas that `schema` stands for, through references and combinations."""
        if not isinstance(schema, dict):
            return
        if schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref")):
            yield schema
            return
        parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _as_list(schema.get(key))]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            parts.append(self._resolve(reference))
            followed += (reference,)
        if not parts or "type" in schema or "properties" in schema:
            yield schema
        for part in parts:
            for option in self._options(part, followed):
                if _types(option) != ["any"] or not ("type" in schema or "allOf" in schema):
                    yield option

    def _resolve(self, reference: str) -> Any:
        """Follow a reference inside the schema. One to anywhere else is never fetched."""
        target: Any = self._root if reference.startswith("#") else {}
        for step in reference.split("/")[1:]:
            target = _as_dict(target).get(step.replace("~1", "/").replace("~0", "~"), {})
        return target


def _types(schema: _Schema) -> list[str]:
    if isinstance(declared := schema.get("type"), str | list):
        return [declared] if isinstance(declared, str) else list(map(str, declared))
    if values := [schema["const"]] if "const" in schema else _as_list(schema.get("enum")):
        return [_TYPE_NAMES.get(type(value), "null") for value in values]
    return ["object" if "properties" in schema else "any"]


def _decoded(text: str, types: set[str]) -> Any:
    if not types & {"array", "object"}:
        return text
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, list | dict) and _TYPE_NAMES[type(value)] in types else text


def _could_be(option: _Schema, value: dict[str, Any]) -> bool:
    """Whether an object has the required keys and the tag of this member of a union."""
    properties = _as_dict(option.get("properties")).items()
    tags = {key: each["const"] for key, each in properties if "const" in _as_dict(each)}
    has_required = all(str(key) in value for key in _as_list(option.get("required")))
    return has_required and all(value.get(key, tag) == tag for key, tag in tags.items())


def _property(options: list[_Schema], key: str) -> list[Any]:
    if listed := [each["properties"][key] for each in options if key in _as_dict(each.get("properties"))]:
        return listed
    patterned = [schema for each in options for schema in _as_dict(each.get("patternProperties")).values()]
    return patterned + [each.get("additionalProperties") for each in options]


def _item(options: list[_Schema], index: int) -> list[Any]:
    def item(option: _Schema) -> Any:
        by_position = _as_list(option.get("prefixItems") or option.get("items"))
        return by_position[index] if index < len(by_position) else option.get("items")

    return [item(option) for option in options]


def _number_problem(value: object, options: list[_Schema], types: set[str]) -> str | None:
    wants_number = bool(types & {"number", "integer"}) and "any" not in types
    if isinstance(value, bool):
        return "Input should be a number, not a boolean" if wants_number and "boolean" not in types else None
    if isinstance(value, str) and wants_number:
        takes_any_text = any(
            "string" in _types(o) and not o.keys() & {"format", "enum", "const"} for o in options
        )
        is_finite = takes_any_text or _is_finite_text(value)
    elif isinstance(value, int) and "number" in types and "integer" not in types:
        is_finite = abs(value) <= sys.float_info.max
    else:
        is_finite = not isinstance(value, float) or math.isfinite(value)
    return None if is_finite else "Input should be a finite number"


def _is_finite_text(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return True  # it is no number at all, which the tool's own validation will say


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _as_dict(value: object) -> _Schema:
    return value if isinstance(value, dict) else {}
