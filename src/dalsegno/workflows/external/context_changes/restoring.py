"""Make a recorded change again, wherever the context has the values that the tool found."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from dalsegno.workflows.external.context_changes.losses import Loss, Losses
from dalsegno.workflows.external.context_changes.marks import Edit, mark, marks_of, slot_of
from dalsegno.workflows.external.context_changes.objects import ABSENT, Form, set_member
from dalsegno.workflows.external.context_changes.snapshot import Snapshot
from dalsegno.workflows.external.context_changes.values import Decoder

_CURE = (
    "Give the agent the values that it had when the run began, take a time or a random id from a step, and "
    "let no hook or other task change them while a tool runs"
)
_GONE = "the object that it changed is not there", _CURE
_OTHER = "it has another value by now, which is kept", _CURE


class Restorer:
    """Restores one change. `now` is not taken, so only what the edits name is read.

    Args:
        is_late: A new call has changed the context already.
    """

    def __init__(self, now: Snapshot, change: Edit, run_id: str, losses: Losses, is_late: bool) -> None:
        self._now, self._change, self._run_id, self._losses = now, change, run_id, losses
        self._is_late = is_late
        self._id, self._decoder = change["id"], Decoder(now.home, self._held)

    def restore(self) -> None:
        """All is looked up first, since an edit may move the next one's object."""
        plans = [(edit, self._try(edit, partial(self._plan, edit))) for edit in self._change["edits"]]
        for edit, plan in plans:
            if plan:
                self._try(edit, plan)

    def _try(self, edit: Edit, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Loss as raised:
            loss = raised
        except Exception as error:
            loss = Loss(f"it does not fit the code as it is now ({type(error).__name__})", "Restore its type")
        steps = [*edit["path"], edit["at"]] if "at" in edit else edit["path"]
        keys = (each[0] if isinstance(each, list) else each for each in steps)
        field = ".".join(str(each.get("$data", "?") if isinstance(each, dict) else each) for each in keys)
        self._losses.add(loss, field, self._change["call"])
        return None

    def _plan(self, edit: Edit) -> Callable[[], None] | None:
        lineage = self._follow(edit["path"])
        for marks, step in zip(map(marks_of, lineage), edit["path"], strict=False):
            if self._id in marks.changes and ("" if isinstance(step, list) else repr(step)) in marks.runs:
                return None  # it has had the change, and a tool may have put another object there since
        owner, marks, is_there = lineage[-1], marks_of(lineage[-1]), len(lineage) > len(edit["path"])
        key = self._decoder.decode(edit["at"]) if is_there and "at" in edit else ABSENT
        digest = is_there and self._now.digest(
            owner if key is ABSENT else self._members(owner).get(key, ABSENT)
        )
        if digest != edit.get("was") and self._id in marks.changes:
            return None
        if "lost" in edit or not digest:
            raise Loss(*edit.get("lost", _GONE))
        span, made = edit.get("span"), 0
        if digest != edit["was"]:
            is_rival = marks.is_shared(slot_of(edit), self._run_id)
            began_the_same = edit.get("first") == (marks.first or digest)
            may_be_chance = is_rival or (self._is_late and slot_of(edit) in marks.runs)
            is_sum = not isinstance(edit.get("to", ""), bool | str)  # two calls may each have counted to 1
            if self._has_result(owner, edit, digest) and not (may_be_chance and is_sum):
                return None
            made = self._appended_already(owner, edit) if "first" in edit and not may_be_chance else 0
            if not (began_the_same or made):
                raise Loss(*_OTHER, is_minor=(is_rival or "shared" in edit) and not span)
            span = [len(owner), len(owner)]  # after what other calls have appended
        if span:
            marks.first = marks.first or (edit["first"] if made else digest)
            return partial(self._apply, lineage, edit, span, [*map(self._decoder.decode, edit["to"])][made:])
        return partial(self._apply, lineage, edit, key, self._decoder.decode(edit.get("to", ABSENT)))

    def _has_result(self, owner: Any, edit: Edit, digest: str) -> bool:
        """More items may have come after an append."""
        if "first" in edit:
            digest = self._now.digest(list(owner)[: edit["span"][0] + len(edit["to"])])
        return bool(digest == edit["is"])

    def _appended_already(self, owner: Any, edit: Edit) -> int:
        """Count the edit's first items that are there. A hook added them as the tool ran, and has again."""
        items, start = list(owner), edit["span"][0]
        new = items[start:]
        is_start = self._now.digest(items[:start]) == edit["was"] and len(new) <= len(edit["to"])
        recorded = [*map(self._decoder.decode, edit["to"][: len(new)])]
        return len(new) if is_start and self._now.digest(new) == self._now.digest(recorded) else 0

    def _apply(self, lineage: list[Any], edit: Edit, at: Any, value: Any) -> None:
        owner = lineage[-1]
        if "span" not in edit:
            for each in (ABSENT, value) if "moves" in edit else (value,):
                set_member(owner, self._now.form(owner), at, each)
        elif isinstance(owner, list):
            list.__setitem__(owner, slice(*at), value)
        else:
            items = list(owner)
            owner.clear()
            owner.extend([*items[: at[0]], *value, *items[at[1] :]])
        mark(lineage, edit, self._id, self._run_id)

    def _held(self, path: list[Any]) -> object:
        if len(lineage := self._follow(path)) <= len(path):
            raise Loss(*_GONE)
        return lineage[-1]

    def _follow(self, path: list[Any]) -> list[Any]:
        """Return the context, and the objects on the path for as far as they are there."""
        lineage = [self._now.context]
        for step in path:
            members = self._members(lineage[-1])
            if isinstance(step, list):  # an item is known by its content, since the order may differ
                items = chain(members[step[0] : step[0] + 1] if isinstance(members, list) else (), members)
                found = next((each for each in items if self._now.digest(each) in step[1:]), None)
            else:
                found = members.get(self._decoder.decode(step))
            if found is None:
                break
            lineage.append(found)
        return lineage

    def _members(self, owner: object) -> Any:
        """Each object is read once, however many edits it has."""
        if self._now.form(owner) in (Form.SCALAR, Form.FOREIGN):
            return {}
        return self._now.copies.setdefault(id(owner), self._now.members(owner))
