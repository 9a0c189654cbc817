"""Tell whether a value would come back from its JSON as another class or another value."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import datetime
from enum import Enum
from typing import Any

from dalsegno.models.surrogates import clean_text
from dalsegno.spec.details import SCALARS, members

SchemaKinds = dict[str, set[str]]  # the types of schema within each field, and under "" within the whole

_JSON = SCALARS | {list, dict}


def changed_class(value: Any, loaded: Any) -> tuple[type, type] | None:
    """Return the first model or dataclass that differs between the two, as it was and as it is loaded."""
    pairs, seen = [(value, loaded)], set()
    for old, new in pairs:  # which grows meanwhile
        was, now = _record_class(old), _record_class(new)
        if was and now and was is not now:
            return was, now
        if was is now and (id(old), id(new)) not in seen:
            seen.add((id(old), id(new)))
            others = members(new) or {}
            pairs += ((each, others.get(name)) for name, each in (members(old) or {}).items())
    return None


def _record_class(value: object) -> type | None:
    """A generic model counts as one class, whatever its parameters."""
    kind = type(value)
    if generic := getattr(kind, "__pydantic_generic_metadata__", None):
        return generic["origin"] or kind
    return kind if is_dataclass(kind) else None


def changed_parts(old: Any, new: Any, kinds: SchemaKinds, field: str = "", part: str = "it") -> Iterator[str]:
    """Name each part that is not loaded as it was. In a field with an `Any`, a part may become JSON data."""
    if "any" in kinds[field] and type(old) is not type(new) and type(new) in _JSON and new is not None:
        return
    if "union" not in kinds[field] and _is_unvalidated(old, new):
        return
    if type(old) in SCALARS or (was := members(old)) is None or (now := members(new)) is None:
        yield from () if _is_same(old, new) else [part]
    elif len(was) != len(now):
        yield part
    else:
        kind = _record_class(old)
        for (name, each), in_its_place in zip(was.items(), now.values(), strict=True):
            inner = (name, f"its {kind.__name__}.{name}") if kind and name in kinds else (field, part)
            yield from changed_parts(each, now.get(name, in_its_place), kinds, *inner)


def _is_unvalidated(old: Any, new: Any) -> bool:
    """Whether it is a default that loading has converted, as from text or under `use_enum_values`."""
    if isinstance(old, Enum):
        return bool(old.value == new)
    return isinstance(old, str | int | float) and type(new) not in _JSON


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, datetime) and isinstance(new, datetime) and old.tzinfo and new.tzinfo:
        return old == new and old.tzinfo.utcoffset(None) == new.tzinfo.utcoffset(None)  # a zone has none
    if isinstance(old, str) and clean_text(old) != old:  # a lone surrogate is always replaced
        return True
    with suppress(Exception):  # an array has no single truth
        has_no_equal = old != old or (type(old) is type(new) and old.__class__.__eq__ is object.__eq__)
        return bool(old == new or (has_no_equal and new is not None))
    return True


def schema_nodes(node: Any, name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each schema inside one of pydantic's core schemas, with its name if it is a field's."""
    if isinstance(node, dict) and isinstance(node.get("type"), str):
        yield node.get("name", name), node
        node = [each for key, each in node.items() if key not in ("default", "metadata", "serialization")]
    if isinstance(node, dict | list | tuple):
        for key, each in node.items() if isinstance(node, dict) else enumerate(node):
            yield from schema_nodes(each, str(key))


def schema_kinds(schema: Any) -> SchemaKinds:
    kinds = {"": {node["type"] for _, node in schema_nodes(schema)}}
    for name, node in schema_nodes(schema):
        if node["type"] in ("model-field", "dataclass-field"):
            inside = {each["type"] for _, each in schema_nodes(node)}
            kinds.setdefault(name, set()).update(kinds[""] if "definition-ref" in inside else inside)
    return kinds


def unstored_fields(schema: Any) -> Iterator[str]:
    """Name the private attributes and the excluded fields in a core schema."""
    for name, node in schema_nodes(schema):
        yield from getattr(node.get("cls"), "__private_attributes__", ())
        if node.get("serialization_exclude") and not name.startswith("_"):  # a dataclass's is compared later
            yield name
