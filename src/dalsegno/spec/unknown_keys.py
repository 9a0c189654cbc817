"""Find the keys of a typed output that pydantic ignored while it gave a field its default.

`{"Allergens": ["peanut"]}` would otherwise be read as an empty list of allergens. The check validates
against two stricter copies of the type, so aliases, unions and validators work as they do in the type.
"""

from collections.abc import Callable
from typing import Any

from pydantic_core import CoreSchema, ErrorDetails, SchemaValidator, ValidationError

Node = dict[str, Any]

_WITH_FIELDS = ("model-fields", "dataclass-args", "typed-dict")
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_NO_SCHEMAS = ("default", "metadata", "serialization", "config", "expected", "members")


class UnknownKeys:
    def __init__(self, schema: CoreSchema) -> None:
        self._without_extras = _validator(schema, _forbid_extras)
        self._without_defaults = _validator(schema, _require_fields)

    def find(self, text: str) -> list[str]:
        """Return the paths of the unknown keys in JSON that fits the type, if any field took its default."""
        unknown = [error for error in _errors(self._without_extras, text) if error["type"] in _UNKNOWN_KEY]
        if not unknown or not _errors(self._without_defaults, text):
            return []
        return [".".join(map(str, error["loc"])) for error in unknown]


def _errors(validator: SchemaValidator, text: str) -> list[ErrorDetails]:
    try:
        validator.validate_json(text, by_name=True)
    except ValidationError as error:
        return error.errors(include_url=False, include_input=False)
    return []


def _validator(schema: CoreSchema, tighten: Callable[[Node, Node], Node]) -> SchemaValidator:
    def copy(node: Any, config: Node) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(copy(each, config) for each in node)
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):  # fields by name, or a union's members by tag
            return {key: copy(each, config) for key, each in node.items()}
        config = node.get("config", config)
        node = {key: each if key in _NO_SCHEMAS else copy(each, config) for key, each in node.items()}
        if node.get("custom_init"):  # it would call the class's own validator
            node["custom_init"] = False
        if node["type"] in ("model", "dataclass"):
            node["cls"] = _stand_in(node["cls"])
        return tighten(node, config) if node["type"] in _WITH_FIELDS else node

    return SchemaValidator(copy(schema, {}))


def _stand_in(real: type) -> type:
    """Return a class that makes instances of `real`. Given `real`, pydantic would use its own validator."""

    class SameInstances(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    return SameInstances(real.__name__, (), {"__new__": lambda _: object.__new__(real)})


def _forbid_extras(node: Node, config: Node) -> Node:
    allows_extras = (node.get("extra_behavior") or config.get("extra_fields_behavior")) == "allow"
    return node if allows_extras else {**node, "extra_behavior": "forbid"}


def _require_fields(node: Node, config: Node) -> Node:
    fields = node["fields"]
    for field in fields.values() if isinstance(fields, dict) else fields:
        if field["schema"]["type"] == "default" and field.get("init", True):
            field["schema"] = field["schema"]["schema"]
        if field["type"] == "typed-dict-field":
            field["required"] = True
    return node
