"""Give a tool's schema a plain object at its root. OpenAI and Anthropic refuse any other."""

from __future__ import annotations

import json
from typing import Any

from dalsegno.models.formats.values import JsonObject

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_REFUSED = (*_COMBINATORS, "not", "enum", "const", "$ref")
_MAX_NODES = 200


def plain_object(schema: JsonObject) -> JsonObject:
    """Merge the root's branches into one object, which takes all the arguments that any branch takes.

    The description states the rule that this loses, and the tool still checks its arguments.
    """
    moved = {key: schema[key] for key in _REFUSED if key in schema}
    if not moved:
        return schema if "type" in schema else {"type": "object", **schema}
    properties, required = _Merger(schema).merge(schema)
    rule = f"The arguments must also fit this schema: {json.dumps(moved, ensure_ascii=False, default=str)}"
    plain = {key: value for key, value in schema.items() if key not in moved} | {
        "type": "object",
        "properties": properties,
        "required": required,
        "description": f"{schema.get('description', '')}\n\n{rule}".strip(),
    }
    for key in _COMBINATORS:  # a property may refer to one in another branch
        if f'"#/{key}/' in (text := json.dumps(plain, default=str)):
            plain = json.loads(text.replace(f'"#/{key}/', f'"#/$defs/{key}_'))
            branches = json.loads(json.dumps(schema.get(key, [])).replace(f'"#/{key}/', f'"#/$defs/{key}_'))
            plain["$defs"] = plain.get("$defs", {}) | {f"{key}_{n}": each for n, each in enumerate(branches)}
    return plain


class _Merger:
    def __init__(self, root: JsonObject) -> None:
        self._root, self._nodes = root, 0

    def merge(self, node: object) -> tuple[JsonObject, list[str]]:
        """Return every property that a schema names, and those that it always requires."""
        self._nodes += 1
        if not isinstance(node, dict) or self._nodes > _MAX_NODES:  # recursion ends here too
            return {}, []
        parts = [self.merge(each) for each in [self._target(node.get("$ref")), *_listed(node, "allOf")]]
        parts += [_either([self.merge(each) for each in _listed(node, key)]) for key in ("anyOf", "oneOf")]
        own = node.get("properties")
        properties, required = dict(own) if isinstance(own, dict) else {}, _listed(node, "required")
        for more, needed in parts:
            required += [name for name in needed if name not in required]
            for name, value in more.items():
                known = properties.get(name)
                are_objects = isinstance(known, dict) and isinstance(value, dict)
                properties[name] = value | known if are_objects else value
        return properties, required

    def _target(self, reference: object) -> object:
        if not (isinstance(reference, str) and reference.startswith("#/")):
            return None
        node: object = self._root
        for step in reference.split("/")[1:]:
            node = node.get(step) if isinstance(node, dict) else None
        return node


def _either(branches: list[tuple[JsonObject, list[str]]]) -> tuple[JsonObject, list[str]]:
    choices: dict[str, list[object]] = {}
    for properties, _ in branches:
        for name, value in properties.items():
            if value not in choices.setdefault(name, []):
                choices[name].append(value)
    merged = {name: values[0] if len(values) == 1 else {"anyOf": values} for name, values in choices.items()}
    first = branches[0][1] if branches else []
    return merged, [name for name in first if all(name in required for _, required in branches)]


def _listed(node: JsonObject, key: str) -> list[Any]:
    return list(node[key]) if isinstance(node.get(key), list) else []
