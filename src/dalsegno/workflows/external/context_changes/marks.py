"""Remember which changes each object has had, since it may outlive an execution or serve several runs."""

import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

Edit = dict[str, Any]

CHANGES = "$edits"  # each has an `id`, the `call` that made it, its `edits`, and in a child perhaps a `depth`

_MAX_OBJECTS = 4_096
_MAX_CHANGES = 100_000  # of one object


@dataclass
class Marks:
    """What tools have done to one object in this process.

    Attributes:
        changes: The ids of the changes to the object, or to what it holds.
        runs: For each member that was changed, the run that did it, or `None` for several. A list has one.
        first: The digest of a list before its first change.
    """

    changes: dict[str, None] = field(default_factory=dict)
    runs: dict[str, str | None] = field(default_factory=dict)
    first: str | None = None

    def is_shared(self, slot: str, run_id: str) -> bool:
        return self.runs.get(slot, run_id) != run_id


_lock = threading.RLock()
_marks: dict[int, tuple[object, Marks]] = {}  # by id: the object or a weak reference. The oldest comes first


def marks_of(value: object) -> Marks:
    with _lock:
        kept, marks = _marks.pop(id(value), (None, None))
        if marks is None or (isinstance(kept, weakref.ref) and kept() is not value):
            kept, marks = value, Marks()
            with suppress(TypeError):  # a dict or a list has no weak references
                kept = weakref.ref(value)
        _marks[id(value)] = kept, marks
        return marks


def slot_of(edit: Edit) -> str:
    return repr(edit["at"]) if "at" in edit else ""


def mark(lineage: list[object], edit: Edit, change_id: str, run_id: str) -> bool:
    """Note an edit of the last of these objects. Return whether another run has changed that member too."""
    with _lock:
        for marks in map(marks_of, lineage):
            marks.changes[change_id] = None
            if len(marks.changes) > _MAX_CHANGES:
                del marks.changes[next(iter(marks.changes))]
        is_shared = marks.is_shared(slot_of(edit), run_id)
        marks.runs[slot_of(edit)] = None if is_shared else run_id
        return is_shared


def forget_unused() -> None:
    with _lock:
        for key, entry in list(_marks.items()):
            is_weak = isinstance(entry[0], weakref.ref)
            is_unused = entry[0]() is None if is_weak else sys.getrefcount(entry[0]) <= 2  # type: ignore[operator]
            if is_unused or len(_marks) > _MAX_OBJECTS:
                del _marks[key]
