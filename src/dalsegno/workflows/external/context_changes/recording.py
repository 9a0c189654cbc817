"""Write what has changed since a snapshot as edits. An edit is JSON data with these keys:

- `path`: the way to the object. A step is a key, or an item's index and its digests before and after.
- `at`: the member's key. For a list, `span` has the range of items that the new ones replace.
- `was` and `is`: the digests of the member, or of the whole list, before and after.
- `to`: the new value or items, unless a member is deleted. In its place, `lost` has a `Loss`'s arguments.
- `moves`: the entry goes to its dict's end.
- `first`: for an append, the digest of the list before any tool changed it.
- `shared`: another run has changed this member too.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

from dalsegno.failures import hiding, hiding_fields, redact_data
from dalsegno.failures.secrets import only_given_secrets
from dalsegno.spec.data import exceeded_limit
from dalsegno.workflows.external.context_changes.losses import PRIVATE, SECRET, Loss, not_data
from dalsegno.workflows.external.context_changes.marks import Edit, mark, marks_of
from dalsegno.workflows.external.context_changes.objects import ABSENT, Form, is_closable, is_record
from dalsegno.workflows.external.context_changes.snapshot import Node, Snapshot, is_secret
from dalsegno.workflows.external.context_changes.values import Encoder

_LARGE = "it is too large to record, or holds itself", "Keep a reference to it there, such as a path"
_AT_ONCE = "another run's tool had it at the same time", "Give each run its own"
_WITH_SECRET = "it belongs to a credential, which is not recorded", SECRET[1]
_EXPIRY = re.compile(
    r"(\w*token_|auth_|session_)?(expir(y|es|ation)(_at|_in|_on|_time)?|valid_until)", re.IGNORECASE
)
_ENVELOPE_DEPTH = 10


class Recorder:
    """Writes the edits of one change."""

    def __init__(self, before: Snapshot, after: Snapshot, change_id: str, run_id: str) -> None:
        self._before, self._after, self._id, self._run_id = before, after, change_id, run_id
        self._encoder, self._step = Encoder(before, after, self._path), cache(self._step_to)

    @cached_property
    def _hiding_secrets(self) -> AbstractContextManager[object]:
        """The context is searched once, however many of its objects have changed."""
        return hiding(self._before.context)

    def edits(self, node: Node, new: Any, is_contended: bool) -> list[Edit]:
        """`is_contended` says that another run may have made these changes."""
        root, edits, has_logged_in = self._before.members(self._before.context), [], False
        named = {k: v for k, v in root.items() if type(v) is str} if isinstance(root, dict) else {}
        with only_given_secrets(), self._hiding_secrets, hiding_fields(named):
            for key, was, now, extra in self._differences(node, new):
                edit: Edit = {"path": []}
                way = node.lineage[1:] + ([] if key is ABSENT else [Node(now, node, key)])
                try:
                    self._write_place(edit, way, key, was, now)
                    edit |= extra | {"was": self._before.digest(was)}
                    edit["is"] = self._after.digest(was if key is ABSENT else now)
                    if is_contended:
                        raise Loss(*_AT_ONCE, is_minor=True)
                    edit |= self._value(node, edit, now)
                except Exception as error:  # the tool has run, so nothing here may lose its result
                    loss = error if isinstance(error, Loss) else Loss(*_LARGE)
                    is_minor = loss.is_minor or self._is_renewed(way, was if now is ABSENT else now)
                    edit["lost"] = [loss.reason, loss.cure, is_minor]
                    has_logged_in |= self._is_login(key, now)
                    if edit.get("was") == edit.pop("is", None):  # so it can't tell if the change was made
                        edit.pop("was", None)
                lineage = [each.value for each in node.lineage[: len(edit["path"]) + 1]]
                edits.append(edit | {"shared": True} if mark(lineage, edit, self._id, self._run_id) else edit)
        if not has_logged_in:
            return edits
        # A replay has no credential, so it must not find the object logged in.
        if node.parent and self._is_plain(node.value):
            return [edit for edit in edits if "lost" in edit]
        expiry = {"lost": [*_WITH_SECRET, True]}
        return [edit | expiry if _EXPIRY.fullmatch(str(edit.get("at"))) else edit for edit in edits]

    def _differences(self, node: Node, new: Any) -> Iterator[tuple[Any, Any, Any, Edit]]:
        """Yield each key, its values before and after, and its edit's options. A list has no key."""
        if isinstance(old := self._before.members(node.value), bytes):
            yield ABSENT, node.value, node.value, {}
        elif isinstance(old, list):
            start = sum(takewhile(bool, map(self._is_same, old, new)))
            kept = sum(takewhile(bool, map(self._is_same, old[start:][::-1], new[start:][::-1])))
            if not start == len(old) == len(new):
                yield ABSENT, node.value, new[start : len(new) - kept], {"span": [start, len(old) - kept]}
        else:
            yield from ((key, old[key], ABSENT, {}) for key in old if key not in new)
            order, is_in_order = iter(old), True
            for key, value in new.items():
                is_in_order = not isinstance(node.value, dict) or (is_in_order and key in order)
                if key not in old or not (is_in_order and self._is_same(old[key], value)):
                    yield (
                        key,
                        old.get(key, ABSENT),
                        value,
                        {} if is_in_order or key not in old else {"moves": True},
                    )

    def _is_same(self, old: object, new: object) -> bool:
        """Unlike `==`, this tells 1 from `True`, and an object from its copy. Reconnecting is no change."""
        if old is new or type(old) is not type(new):
            return old is new
        if (form := self._before.form(old)) is Form.SCALAR:
            return repr(old) == repr(new) and old == new
        return form is Form.FOREIGN and is_closable(type(old))

    def _write_place(self, edit: Edit, way: list[Node], key: object, was: object, now: object) -> None:
        """Go in from the context, so that a lost edit still says as much as may be stored."""
        for each in way:
            is_hidden = self._is_private(each) or is_secret(each.key, now) or is_secret(each.key, was)
            if is_hidden or (each is way[-1] and key is not ABSENT):
                edit["at"] = _checked(self._encoder.encode(each.key))
            else:
                edit["path"].append(self._step(each))
            if is_hidden:
                raise Loss(*(PRIVATE if self._is_private(each) else SECRET))

    def _value(self, node: Node, edit: Edit, now: Any) -> Edit:
        if "at" in edit:
            return {} if now is ABSENT else {"to": _checked(self._encoder.encode(now))}
        if "span" not in edit:
            raise not_data(type(now))
        marks = marks_of(node.value)
        marks.first = marks.first or edit["was"]
        first = {"first": marks.first} if edit["span"][0] == len(self._before.members(node.value)) else {}
        return {"to": _checked([*map(self._encoder.encode, now)]), **first}

    def _step_to(self, node: Node) -> Any:
        assert node.parent
        if self._before.form(node.parent.value) in (Form.LIST, Form.SET):
            return [node.key, self._before.digest(node.value), self._after.digest(node.value)]
        return _checked(self._encoder.encode(node.key))

    def _path(self, node: Node) -> list[Any]:
        if any(map(self._is_private, node.lineage)):
            raise Loss(*PRIVATE)
        return [*map(self._step, node.lineage[1:])]

    def _is_private(self, node: Node) -> bool:
        return bool(node.parent and self._before.is_private(node.parent.value, node.key))

    def _is_renewed(self, way: list[Node], value: object) -> bool:
        """Whether it is a credential, a connection or a private cache, which ordinary runs make afresh."""
        owners = [each.parent.value for each in way if each.parent and self._is_private(each)]
        held = Snapshot(value, self._before.home).take().batches if owners else ()
        is_cache = any(self._after.form(each[0]) is Form.FOREIGN for each in held)
        return (
            is_cache
            or any(self._is_login(each.key, value) for each in way)
            or any(map(self._is_client, owners))
        )

    def _is_login(self, key: object, value: object) -> bool:
        return is_secret(key, value) or hasattr(type(value), "get_secret_value") or self._is_client(value)

    def _is_client(self, value: object) -> bool:
        held = self._after.members(value).values() if self._is_plain(value) else ()
        return any(is_closable(type(each)) for each in (value, *held))

    def _is_plain(self, value: object) -> bool:
        return self._before.form(value) is Form.OBJECT and not is_record(type(value))


def _checked(data: Any) -> Any:
    nested: object = data
    for _ in range(_ENVELOPE_DEPTH):
        nested = [nested]
    if exceeded_limit(nested):
        raise Loss(*_LARGE)
    if redact_data(data) != data:
        raise Loss(*SECRET)
    return data
