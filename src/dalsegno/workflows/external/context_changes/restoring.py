"""Make a recorded change again, in the objects that the context holds now."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from numbers import Number
from typing import Any

from dalsegno.workflows.external.context_changes.classes import Classes
from dalsegno.workflows.external.context_changes.losses import Loss
from dalsegno.workflows.external.context_changes.marks import marks_of
from dalsegno.workflows.external.context_changes.objects import Form, delete_attribute, set_attribute
from dalsegno.workflows.external.context_changes.recording import MEMBER_OPS, Edit, slot_of
from dalsegno.workflows.external.context_changes.snapshot import Node, Snapshot
from dalsegno.workflows.external.context_changes.values import Decoder

_GONE = "the object that it changed is not there", "Give the agent what it had when the run began"
_NEWER = "it has another value by now", "Load it in a step"
_OVERTAKEN = "another call has changed it since", "Keep it apart for each run, or return it from the tool"


class Restorer:
    """Restores one change.

    Args:
        own_id: The start of the ids of the changes that this execution has recorded.
    """

    def __init__(self, context: object, change_id: str, own_id: str) -> None:
        self._now, self._id, self._own_id = Snapshot(context), change_id, own_id
        self._decoder = Decoder(Classes(self._now).find)

    def restore(self, edits: list[Edit]) -> Iterator[tuple[Loss, str]]:
        """Yield each loss and its field. All is looked up first, since an edit may move the next's object."""
        plans = []
        for edit in edits:
            try:
                plans.append((edit, self._plan(edit)))
            except Exception as error:
                yield _as_loss(error), _field(edit)
        for edit, plan in plans:
            try:
                if plan:
                    plan()
            except Exception as error:
                yield _as_loss(error), _field(edit)

    def _plan(self, edit: Edit) -> Callable[[], None] | None:
        nodes = self._follow(edit["path"])
        node = nodes[-1] if len(nodes) > len(edit["path"]) else None
        digest = self._digest(edit)
        is_as_it_was = digest == edit.get("was")
        if self._has_had(nodes, edit, node) and not (node and is_as_it_was):
            return None
        latest = marks_of(node.value).latest.get(slot_of(edit)) if node else None
        rival = None if is_as_it_was or latest == edit.get("after") else latest
        if digest == edit.get("is") and not rival:  # the function's own code made it, while the call ran
            return None
        if "lost" in edit:
            raise Loss(*edit["lost"])
        held = [self._follow(path)[len(path) :] for path in edit.get("held", ())]
        if not (node and all(held)) or node.form is Form.OPAQUE:
            raise Loss(*_GONE)
        self._decoder.held = [each.value for (each,) in held]
        op, at, to = edit["op"], self._decoder.decode(edit["at"]), edit["to"]
        value = self._decoder.decode(to) if op in MEMBER_OPS else [*map(self._decoder.decode, to)]
        if rival:
            return self._plan_among_others(nodes, edit, at, value, rival)
        if "entry" in edit and isinstance(node.members, dict):
            entry = node.members.get(at)
            if entry is not None and self._now.digest(entry) not in edit["entry"]:  # as read from a file
                raise Loss(*_NEWER, is_minor=True)
        return partial(self._apply, nodes, edit, at, value)

    def _plan_among_others(
        self, nodes: list[Node], edit: Edit, at: Any, value: Any, latest: str
    ) -> Callable[[], None] | None:
        """The member's latest change is not the one that this change followed."""
        node, op = nodes[-1], edit["op"]
        (execution, _, number), (other, _, others_number) = self._id.partition("-"), latest.partition("-")
        if op in ("add", "remove") or (execution == other and int(number) >= int(others_number)):
            return partial(self._apply, nodes, edit, at, value)
        if execution == other:  # their results were recorded in another order than they came in
            if op != "append" or node.members[at : at + len(value)] == value:
                return None
            return partial(self._apply, nodes, edit, at, [*value, *node.members[at:]])
        if op == "append":
            return partial(self._apply, nodes, edit, len(node.members), value)
        if node.client and isinstance(value, Number):  # its count of requests, say
            return None
        is_shared_field = op in MEMBER_OPS and other != self._own_id  # no run can rely on such a one
        raise Loss(*_OVERTAKEN, is_minor=is_shared_field)

    def _has_had(self, nodes: list[Node], edit: Edit, node: Node | None) -> bool:
        """Whether the objects have outlived this change. The one that it changed may have moved since."""
        for parent, step in zip(nodes, edit["path"], strict=False):
            marks = marks_of(parent.value)
            if self._id in marks.made and (not node or isinstance(step, list) or repr(step) in marks.latest):
                return True
        return bool(node and self._id in marks_of(node.value).made)

    def _digest(self, edit: Edit) -> str:
        starts = ((path or [edit["at"]])[0] for path in (edit["path"], *edit.get("held", ())))
        return self._now.digest_of_fields(map(self._decoder.decode, starts))

    def _follow(self, path: list[Any]) -> list[Node]:
        """Return the context's node, and those on the path for as far as they are there."""
        nodes = [self._now.root]
        for step in path:
            members = nodes[-1].members
            if isinstance(step, list):
                found = self._item(nodes[-1], *step)
            else:
                found = members.get(self._decoder.decode(step)) if isinstance(members, dict) else None
            if (node := self._now.nodes.get(id(found))) is None:
                break
            nodes.append(node)
        return nodes

    def _item(self, node: Node, index: int, length: int, digest: str) -> object:
        """Find an item by its content, or else by its place: it may have a random id."""
        items = node.members if isinstance(node.members, list) else []
        for candidates in (items[index : index + 1], items):
            for each in candidates:
                if id(each) in self._now.nodes and self._now.digest(each) == digest:
                    return each
        is_ordered = not isinstance(node.value, set | frozenset)
        return items[index] if is_ordered and len(items) == length else None

    def _apply(self, nodes: list[Node], edit: Edit, at: Any, value: Any) -> None:
        target, op = nodes[-1].value, edit["op"]
        if op in ("add", "remove"):
            (target.update if op == "add" else target.difference_update)(value)
        elif op not in MEMBER_OPS:
            items = list(target)
            items[slice(at, at + len(value)) if op == "append" else slice(None)] = value
            target.clear()
            target.extend(items)
        elif nodes[-1].form is Form.MAPPING:
            if op != "set":
                target.pop(at, None)
            if op != "delete":
                target[at] = value
        elif op == "delete":
            delete_attribute(target, at)
        else:
            set_attribute(target, at, value)
        marks_of(target).latest[slot_of(edit)] = self._id
        for each in nodes:
            marks_of(each.value).add(self._id)


def _as_loss(error: Exception) -> Loss:
    reason = f"it does not fit the code as it is now ({type(error).__name__})"
    return error if isinstance(error, Loss) else Loss(reason, "Restore the field's type")


def _field(edit: Edit) -> str:
    steps = [*edit["path"], edit["at"]] if edit["op"] in MEMBER_OPS else edit["path"]
    keys = (each[0] if isinstance(each, list) else each for each in steps if each is not None)
    return ".".join(str(each.get("$data") if isinstance(each, dict) else each) for each in keys) or "items"
