"""The objects that a context holds at one moment, each with a shallow copy of its members."""

from __future__ import annotations

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any

from pydantic import BaseModel

from dalsegno.failures.secret_names import is_secret_field
from dalsegno.files import File
from dalsegno.workflows.external.context_changes import objects
from dalsegno.workflows.external.context_changes.objects import ABSENT, JSON_SCALARS, KEYED, Form

_BATCH = 500  # objects of one class, which compiled code copies and compares together


@dataclass(eq=False, slots=True)
class Node:
    """An object, and its key or index on the way to it."""

    value: Any
    parent: Node | None
    key: Any

    @property
    def lineage(self) -> list[Node]:
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[::-1]


class Snapshot:
    """An object that it has not taken is read as it is now.

    Attributes:
        copies: By an object's id, its members, or the fingerprint of a foreign one.
    """

    def __init__(self, context: object, home: str) -> None:
        self.context, self.home = context, home
        self.copies: dict[int, Any] = {}
        self.batches: list[list[Any]] = []
        self._nodes: dict[int, Node] = {}
        self._unvisited = deque([Node(context, None, None)])

    def take(self) -> Snapshot:
        level = [self.context]
        while level:
            by_class = defaultdict(list)
            for key, value in {id(each): each for each in level if type(each) not in JSON_SCALARS}.items():
                if key not in self.copies:
                    by_class[type(value)].append(value)
            level = []
            for values in by_class.values():
                if (form := self.form(values[0])) is not Form.SCALAR:
                    copies = objects.members_of(values, form)
                    self.copies.update(zip(map(id, values), copies, strict=True))
                    self.batches += (values[at : at + _BATCH] for at in range(0, len(values), _BATCH))
                    if form is not Form.FOREIGN:
                        level += chain.from_iterable(map(dict.values, copies) if form in KEYED else copies)
        return self

    def changed(self, later: Snapshot) -> Iterator[tuple[Node, Any]]:
        """Yield each object whose members are not the very same later, with those members."""
        for values in self.batches:
            old, form = [*map(self.copies.get, map(id, values))], self.form(values[0])
            new = [*map(later.members, values)] if later.copies else objects.members_of(values, form)
            if form is Form.FOREIGN or not _are_same(old, new):
                for value, was, now in zip(values, old, new, strict=True):
                    if (was and now and was != now) if form is Form.FOREIGN else not _are_same([was], [now]):
                        yield self.node(value), now

    def node(self, value: object) -> Node:
        """Find the shortest way to an object that was taken."""
        while id(value) not in self._nodes:
            node = self._unvisited.popleft()
            if id(node.value) in self.copies and self._nodes.setdefault(id(node.value), node) is node:
                members, form = self.copies[id(node.value)], self.form(node.value)
                pairs = (
                    () if form is Form.FOREIGN else members.items() if form in KEYED else enumerate(members)
                )
                if form is Form.OBJECT:
                    pairs = sorted(pairs, key=lambda pair: self.is_private(node.value, pair[0]))
                self._unvisited += (Node(each, node, key) for key, each in pairs if id(each) in self.copies)
        return self._nodes[id(value)]

    def form(self, value: Any) -> Form:
        cls: Any = type(value)
        return objects.form_of(cls, self.home)

    def members(self, value: Any) -> Any:
        is_taken = id(value) in self.copies
        return self.copies[id(value)] if is_taken else objects.members_of([value], self.form(value))[0]

    def can_change(self) -> bool:
        values = chain.from_iterable(self.take().batches)
        return any(self.members(each) is not None and not objects.is_frozen(type(each)) for each in values)

    def is_private(self, owner: object, key: Any) -> bool:
        cls = type(owner)
        field = cls.model_fields.get(key) if issubclass(cls, BaseModel) else None
        return self.form(owner) is Form.OBJECT and (key.startswith("_") or bool(field and field.exclude))

    def digest(self, value: object) -> str:
        """Equal for equal data in any process. Secrets and private members don't count."""
        text = self._text(value, {id(self.context)} - {id(value)})
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]

    def _text(self, value: Any, seen: set[int]) -> str:
        if type(value) in JSON_SCALARS:
            return repr(value)
        if (form := self.form(value)) is Form.SCALAR:
            return value.sha256 if isinstance(value, File) else f"{type(value).__name__}:{value}"
        if form is Form.FOREIGN or id(value) in seen:
            return type(value).__name__
        if not isinstance(value, tuple):  # whether two equal tuples are one object is up to Python
            seen.add(id(value))
        if form is Form.LIST:
            return f"[{','.join([self._text(each, seen) for each in self.members(value)])}]"
        parts = sorted(
            f"{self._text(key, seen)}={self._text(each, seen)}"
            for key, each in self.members(value).items()
            if not (is_secret(key, each) or (form is Form.OBJECT and self.is_private(value, key)))
        )
        return f"{type(value).__name__}({','.join(parts)})"


def _are_same(old: list[Any], new: list[Any]) -> bool:
    def flat(copies: list[Any]) -> Iterator[object]:
        return chain.from_iterable(chain(copies, map(dict.values, copies) if type(old[0]) is dict else ()))

    return [*map(len, old)] == [*map(len, new)] and all(map(is_, flat(old), flat(new)))


def is_secret(key: object, value: object) -> bool:
    shown = (
        value if type(value) in (*JSON_SCALARS, dict, list) else object
    )  # any other object's `==` may raise
    return type(key) is str and value is not ABSENT and is_secret_field(key, shown)
