"""Find a recorded value's class. A stored name imports nothing, and selects only a class of data."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import cached_property
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from dalsegno.workflows.external.context_changes.losses import Loss
from dalsegno.workflows.external.context_changes.objects import Form, form_of, is_closable
from dalsegno.workflows.external.context_changes.snapshot import Snapshot

_OBJECTS = (Form.RECORD, Form.PLAIN)


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}".removeprefix("builtins:")


class Classes:
    """A plain class counts only if the context holds or annotates it, or a class of the same module."""

    def __init__(self, context: Snapshot) -> None:
        self._context = context
        self._found: dict[str, type] = {}

    def find(self, name: str) -> type:
        if name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def _search(self, name: str) -> type:
        module, _, path = name.rpartition(":")
        loaded: Any = sys.modules.get(module or "builtins")
        for part in path.split("."):
            loaded = getattr(loaded, "__dict__", {}).get(part)  # `getattr` could import it
        found = [loaded] if isinstance(loaded, type) else []
        if not found:  # it is local, or its module was `__main__`
            named = [each for each in self._known if each.__qualname__ == path]
            found = [each for each in named if each.__module__ == module] or named
        if len(found) == 1 and self._is_data(found[0]):
            return found[0]
        short = path.rpartition(".")[2]
        raise Loss(
            f"its class {short} is unknown here",
            f"Name {short} in the annotation of that field, or make it a dataclass at the top of a module",
        )

    def _is_data(self, cls: type) -> bool:
        if (form := form_of(cls)) is not Form.PLAIN:
            return form is not Form.OPAQUE
        return not is_closable(cls) and any(cls.__module__ == each.__module__ for each in self._known)

    @cached_property
    def _known(self) -> set[type]:
        pending: list[Any] = []
        for node in self._context.nodes.values():
            members = node.members.values() if isinstance(node.members, dict) else node.members
            pending += {type(node.value), *map(type, members)}
        known: set[type] = set()
        for each in pending:  # which grows meanwhile
            if origin := get_origin(each):
                pending += [origin, *get_args(each)]
            elif isinstance(each, type) and each not in known:
                known.add(each)
                pending += _annotations(each) if form_of(each) in _OBJECTS else ()
        return known


def _annotations(cls: Any) -> list[Any]:
    if issubclass(cls, BaseModel):
        return [field.annotation for field in cls.model_fields.values()]
    found: list[Any] = []
    for annotated in (cls, cls.__init__):
        with suppress(Exception):  # it may name what only a type checker sees
            found += get_type_hints(annotated).values()
    return found
