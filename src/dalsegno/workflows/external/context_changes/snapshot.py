"""The objects that a context holds at one moment, each with a shallow copy of its members."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass
from typing import Any

from dalsegno.failures.secret_names import is_secret_field
from dalsegno.files import File
from dalsegno.workflows.external.context_changes.objects import (
    INERT,
    JSON_SCALARS,
    Form,
    Members,
    form_of,
    may_be_client,
    members_of,
)


@dataclass(eq=False, slots=True)
class Node:
    """An object, and the shortest way to it.

    Attributes:
        key: Its name, key or index in its parent.
        client: The nearest object that may be a client, among this one and its parents but the context.
    """

    value: Any
    form: Form
    members: Members
    parent: Node | None = None
    key: Any = None
    client: Node | None = None

    @property
    def lineage(self) -> list[Node]:
        """The nodes from the context to this one."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[::-1]


class Snapshot:
    """It does not look into a client, nor into an object such as an array, whose state is no attributes."""

    def __init__(self, context: object) -> None:
        form = Form.MAPPING if issubclass(type(context), MutableMapping) else form_of(type(context))
        form = Form.PLAIN if form is Form.OPAQUE else form
        self.root = Node(context, form, [] if form is Form.SCALAR else members_of(context, form))
        self.nodes = {id(context): self.root}
        self._known_data: set[int] = set()
        self._known_clients: set[int] = set()  # and all else that holds what is no data
        self._digests: dict[int, str] = {}
        pending = [self.root]
        for node in pending:  # which grows meanwhile
            members = node.members
            for key, member in members.items() if isinstance(members, dict) else enumerate(members):
                cls = type(member)
                if not (cls in JSON_SCALARS or id(member) in self.nodes or form_of(cls) is Form.SCALAR):
                    self.nodes[id(member)] = child = self._node(member, node, key)
                    pending.append(child)

    def _node(self, value: object, parent: Node, key: object) -> Node:
        form, is_active = form_of(type(value)), may_be_client(type(value))
        if form is Form.OPAQUE or (is_active and not self._is_all_data(value)):
            return Node(value, Form.OPAQUE, [], parent, key, parent.client)
        node = Node(value, form, members_of(value, form), parent, key, parent.client)
        node.client = node if is_active else node.client
        return node

    def _is_all_data(self, value: object) -> bool:
        pending = [value]
        holders: dict[int, int | None] = {id(self.root.value): None, id(value): None}  # all by id
        for each in pending:  # which grows meanwhile
            if issubclass(type(each), INERT):
                continue
            if (form := form_of(type(each))) is Form.OPAQUE or id(each) in self._known_clients:
                holder: int | None = id(each)
                while holder := holder and holders[holder]:
                    self._known_clients.add(holder)
                return False
            if form is not Form.SCALAR and id(each) not in self._known_data:
                members = members_of(each, form)
                for member in members.values() if isinstance(members, dict) else members:
                    if type(member) not in JSON_SCALARS and id(member) not in holders:
                        holders[id(member)] = id(each)
                        pending.append(member)
        self._known_data.update(holders)
        return True

    def members(self, value: object, form: Form) -> Members:
        """Return the members as they were, or as they are if the context did not hold the object."""
        node = self.nodes.get(id(value))
        return node.members if node and node.form is form else members_of(value, form)

    def digest(self, value: object) -> str:
        """Equal for equal data in any process. Secrets don't count, and a client counts by its class."""
        if id(value) not in self.nodes:
            return _hashed([self._text(value, set())])
        if id(value) not in self._digests:
            try:
                text = self._text(value, {id(self.root.value)} - {id(value)})
            except RecursionError:
                text = ""
            self._digests[id(value)] = _hashed([text])
        return self._digests[id(value)]

    def digest_of_fields(self, keys: Iterable[object]) -> str:
        """The digest of these fields of the context, or of all of it if it has no fields."""
        members = self.root.members
        if isinstance(members, list):
            return self.digest(self.root.value)
        held = {key: members[key] for key in keys if key in members}
        return _hashed(self.digest(each) for key, each in held.items() if not _is_secret(key, each))

    def _text(self, value: object, seen: set[int]) -> str:
        if type(value) in JSON_SCALARS:
            return repr(value)
        if (node := self.nodes.get(id(value))) is None:
            return value.sha256 if isinstance(value, File) else repr(value)
        if node.form is not Form.TUPLE and id(value) in seen:
            return "..."
        seen.add(id(value))
        if isinstance(members := node.members, dict):
            pairs = (each for each in members.items() if not _is_secret(*each))
            parts = [f"{key!r}:{self._text(each, seen)}" for key, each in pairs]
        else:
            parts = [self._text(each, seen) for each in members]
        if node.form in (Form.RECORD, Form.PLAIN) or issubclass(type(value), set | frozenset):
            parts.sort()
        return f"{type(value).__name__}({','.join(parts)})"


def _is_secret(key: object, value: object) -> bool:
    return type(key) is str and type(value) in JSON_SCALARS and is_secret_field(key, value)


def _hashed(texts: Iterable[str]) -> str:
    return hashlib.sha256(",".join(texts).encode(errors="replace")).hexdigest()[:12]
