"""Read a server's JSON data, in which any value may be missing or of another type."""

import json
from typing import Any

JsonObject = dict[str, Any]


def as_object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[JsonObject]:
    return [as_object(each) for each in value] if isinstance(value, list) else []


def as_string(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**53 else None


def as_json(value: object) -> str:
    """Return a call's arguments as text. Some servers send them as an object."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def joined_parts(content: object, kind: str, field: str | None = None) -> str:
    """Join the text of the parts of one type. Its field has the type's name unless `field` is given."""
    parts = (part for part in as_objects(content) if part.get("type") == kind)
    return "".join(as_string(part.get(field or kind)) for part in parts)
