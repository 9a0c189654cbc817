"""Remember which changes each object has had, since it may outlive an execution or serve several runs."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass, field

_MAX_OBJECTS = 4_096
_MAX_CHANGES = 100_000  # of one object


@dataclass
class Marks:
    """What tools have done to one object in this process.

    Attributes:
        made: The ids of the changes to the object, or to what it holds.
        latest: The id of the latest change to each of its members. A list or a set has one, under "".
    """

    made: dict[str, None] = field(default_factory=dict)
    latest: dict[str, str] = field(default_factory=dict)

    def add(self, change_id: str) -> None:
        self.made[change_id] = None
        if len(self.made) > _MAX_CHANGES:
            del self.made[next(iter(self.made))]


_marks: dict[int, tuple[object, Marks]] = {}  # by id: the object or a weak reference. The oldest comes first


def marks_of(value: object) -> Marks:
    """The caller holds the lock on changes."""
    kept, marks = _marks.pop(id(value), (None, None))
    if marks is None or (isinstance(kept, weakref.ref) and kept() is not value):
        kept, marks = value, Marks()
        with suppress(TypeError):  # a dict or a list has no weak references
            kept = weakref.ref(value)
    _marks[id(value)] = kept, marks
    return marks


def forget_unused() -> None:
    for key, entry in list(_marks.items()):
        is_weak = isinstance(entry[0], weakref.ref)
        is_unused = entry[0]() is None if is_weak else sys.getrefcount(entry[0]) <= 2  # type: ignore[operator]
        if is_unused or len(_marks) > _MAX_OBJECTS:
            del _marks[key]
