"""Find what has changed since a snapshot, and write it as edits.

An edit is JSON data with these keys:

- `path`: the way to the object. A step is a key, or an item's index, its list's length and its digest.
- `op`: `set`, `move` (to a dict's end) or `delete` the member `at`; `append` from the index `at`; `replace`
  a list's items; `add` to a set or `remove` from it.
- `to`: the new value or items, with the paths of the objects that it refers to in `held`. In its place,
  `lost` has the arguments of a `Loss`.
- `was` and `is`: the digests, if they differ, of the context's fields that all these paths start at.
- `entry`: the digests of a dict's entry before and after a `set`, if it was absent or a plain value.
- `after`: the id of the previous change to that member.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from operator import is_
from typing import Any, NamedTuple

from dalsegno.failures import hiding_fields, redact_data
from dalsegno.failures.secret_names import is_secret_field, is_secret_name
from dalsegno.failures.secrets import only_given_secrets
from dalsegno.spec.data import exceeded_limit
from dalsegno.workflows.external.context_changes.losses import SECRET, Loss
from dalsegno.workflows.external.context_changes.marks import marks_of
from dalsegno.workflows.external.context_changes.objects import (
    JSON_SCALARS,
    Form,
    form_of,
    is_client,
    is_closable,
    members_of,
)
from dalsegno.workflows.external.context_changes.snapshot import Node, Snapshot
from dalsegno.workflows.external.context_changes.values import Encoder

MEMBER_OPS = ("set", "move", "delete")
_LARGE = "it is too large to record", "Keep a reference to it there, such as a path"
_SHARED = "another run's tool had it at the same time", "Give each run its own"
_ENVELOPE_DEPTH = 10

Edit = dict[str, Any]


class _Difference(NamedTuple):
    node: Node
    op: str
    at: Any = None
    to: Any = None


def slot_of(edit: Edit) -> str:
    """What the edit competes for with others, as a key of `Marks.latest`."""
    return repr(edit["at"]) if edit["op"] in MEMBER_OPS else ""


class Recorder:
    """Finds and writes the edits of one change.

    Args:
        after: Is given if tools are still at work, so that a change is in this record or in the next.
        shared: The ids of the objects that another run may have changed meanwhile.
    """

    def __init__(self, before: Snapshot, after: Snapshot | None, shared: set[int]) -> None:
        self._before, self._after, self._shared = before, after, shared
        self._encoder = Encoder(before, after)

    def edits(self, change_id: str) -> list[Edit]:
        found = [each for node in self._before.nodes.values() for each in self._differences(node)]
        if not found:
            return []
        root = self._before.root.members
        named = {k: v for k, v in root.items() if type(v) is str} if isinstance(root, dict) else {}
        with only_given_secrets(), hiding_fields(named):
            edits = [(each, self._edit(each)) for each in found]
        clients = {each.node.client for each, edit in edits if edit is None} - {None}
        kept = [(each.node, edit) for each, edit in edits if edit and each.node.client not in clients]
        for node, edit in kept:
            if after := marks_of(node.value).latest.get(slot_of(edit)):
                edit["after"] = after
        for node, edit in kept:
            marks_of(node.value).latest[slot_of(edit)] = change_id
            for each in node.lineage:
                marks_of(each.value).add(change_id)
        return [edit for _, edit in kept]

    def _differences(self, node: Node) -> Iterator[_Difference]:
        if node.form in (Form.OPAQUE, Form.TUPLE, Form.SCALAR):
            return
        old: Any = node.members
        later = self._after and self._after.nodes.get(id(node.value))
        new: Any = later.members if later and later.form is node.form else members_of(node.value, node.form)
        is_kept = len(old) == len(new) and all(map(is_, old, new))
        if isinstance(old, dict):
            if not (is_kept and all(map(is_, old.values(), new.values()))):
                yield from _changed_members(node, old, new)
        elif is_kept:
            return
        elif node.form is Form.SET:
            for op, items in (("remove", {*old} - {*new}), ("add", {*new} - {*old})):
                yield from [_Difference(node, op, None, list(items))] if items else ()
        elif len(new) < len(old) or not all(map(_is_same, old, new)):
            yield _Difference(node, "replace", None, new)
        elif len(new) > len(old):
            yield _Difference(node, "append", len(old), new[len(old) :])

    def _edit(self, difference: _Difference) -> Edit | None:
        """Return `None` for a change to a client's internals."""
        node, op, at, to = difference
        if not node.parent and is_closable(type(node.value)) and _is_private(node, at):
            return None
        encoder, field = self._encoder, _field(node, at)
        encoder.held = []
        edit: Edit = {"path": [], "op": "set", "at": None}  # all that is told if the way there is a secret
        try:
            edit |= _checked({"at": field if type(field) is str else None})
            edit |= _checked({"path": self._path(node), "op": op, "at": self._key(at)})
            value = encoder.encode(to) if op in MEMBER_OPS else [*map(encoder.encode, to)]
            if _is_in_secret(node, value):
                raise Loss(*SECRET)
            _checked({at if type(at) is str else "": value})
            if id(node.value) in self._shared:
                raise Loss(*_SHARED, is_minor=True)
            edit |= _checked({"held": [*map(self._path, encoder.held)]}) if encoder.held else {}
        except Exception as error:  # the tool has run, so nothing here may lose its result
            return self._lost(difference, edit, error if isinstance(error, Loss) else Loss(*_LARGE))
        edit |= {"to": value} | self._digests([field, *(_field(each, at) for each in encoder.held)])
        return edit | self._entry(difference)

    def _entry(self, difference: _Difference) -> dict[str, list[str]]:
        node, op, at, to = difference
        if not (op == "set" and node.parent and node.form is Form.MAPPING) or is_secret_name(str(at)):
            return {}
        assert self._after
        assert isinstance(node.members, dict)
        was = node.members.get(at)
        is_plain = was is None or issubclass(type(was), str | int | Enum)  # a time would differ in any case
        return {"entry": [self._before.digest(was), self._after.digest(to)]} if is_plain else {}

    def _lost(self, difference: _Difference, edit: Edit, loss: Loss) -> Edit | None:
        """Credentials and connections are renewed in ordinary runs, so the loss of one stops none."""
        node, op, at, to = difference
        is_secret, is_connection = loss.reason == SECRET[0], op in MEMBER_OPS and is_client(to)
        is_named = is_secret_name(str(at)) or _is_in_secret(node, to)
        is_credential = is_secret and (is_named or hasattr(type(to), "get_secret_value"))
        is_in_client = node.client or (not node.parent and is_closable(type(node.value)))
        way = [(node, at), *((each.parent, each.key) for each in node.lineage if each.parent)]
        is_private = any(_is_private(*each) for each in way)
        if is_in_client and (is_connection or is_credential or is_private):
            return None
        was = node.members.get(at) if isinstance(node.members, dict) else None
        if is_connection and (is_private or type(was) is type(to)):
            return None
        is_minor = loss.is_minor or is_connection or is_credential or (is_secret and type(to) is str)
        return edit | {"lost": [loss.reason, loss.cure, is_minor]} | self._digests([_field(node, at)])

    def _digests(self, fields: list[object]) -> dict[str, str]:
        self._after = self._after or Snapshot(self._before.root.value)
        was, now = self._before.digest_of_fields(fields), self._after.digest_of_fields(fields)
        return {} if was == now else {"was": was, "is": now}

    def _path(self, node: Node) -> list[Any]:
        return [
            self._key(each.key)
            if isinstance(each.parent.members, dict)
            else [each.key, len(each.parent.members), self._before.digest(each.value)]
            for each in node.lineage
            if each.parent
        ]

    def _key(self, key: object) -> Any:
        encoder = Encoder(self._before)
        data = encoder.encode(key)
        if encoder.held:
            raise Loss("it is under a key that is an object", "Use a name or a number as the key")
        return data


def _changed_members(node: Node, old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[_Difference]:
    yield from (_Difference(node, "delete", key) for key in old if key not in new)
    order, is_in_order = iter(old), True
    for key, value in new.items():
        is_in_order = node.form is not Form.MAPPING or (is_in_order and key in order)
        if key in old and not is_in_order:
            yield _Difference(node, "move", key, value)
        elif key not in old or not _is_same(old[key], value):
            yield _Difference(node, "set", key, value)


def _is_same(old: object, new: object) -> bool:
    """Unlike `==`, this tells 1 from `True`, and an object from its copy."""
    is_alike = type(old) is type(new) and form_of(type(old)) is Form.SCALAR
    return old is new or (is_alike and old == new and repr(old) == repr(new))


def _is_private(node: Node, key: object) -> bool:
    return node.form in (Form.RECORD, Form.PLAIN) and str(key).startswith("_")


def _field(node: Node, at: object) -> object:
    """The context's field that holds this member of the node."""
    return node.lineage[1].key if node.parent else at


def _is_in_secret(node: Node, value: object) -> bool:
    """Whether a name on the way to the node, such as `api_keys`, makes its new member a secret."""
    shown = value if type(value) in JSON_SCALARS else ...  # any other object's `==` may raise
    return any(type(each.key) is str and is_secret_field(each.key, shown) for each in node.lineage)


def _checked(data: dict[str, Any]) -> dict[str, Any]:
    nested: object = data
    for _ in range(_ENVELOPE_DEPTH):
        nested = [nested]
    if exceeded_limit(nested):
        raise Loss(*_LARGE)
    if redact_data(data) != data:
        raise Loss(*SECRET)
    return data
