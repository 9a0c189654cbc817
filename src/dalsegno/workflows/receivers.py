"""Tells apart equal steps that go to different objects, such as `ann.charge(5)` and `bob.charge(5)`.

A receiver is a method's object, a function with its closure, or an agent. It can't count as an argument,
since a long-lived client changes between resumes. So it decides only once a run has shown that there are
several.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dalsegno.failures.secret_names import is_secret_field
from dalsegno.journal.events import StepStarted
from dalsegno.journal.state import RunState
from dalsegno.spec.data import digest


class Receivers:
    """The receivers of one function's steps. Each is known by its plain fields when it was first used."""

    def __init__(self, run: RunState, parent: str) -> None:
        recorded = (run.steps[name].started for name in run.children.get(parent, ()) if name in run.steps)
        self._had_several = {step.subject for step in recorded if step.has_other_receivers}
        self._digests: dict[int, tuple[object, str]] = {}  # it holds the object, so that no id is used twice
        self._seen: defaultdict[str, set[str]] = defaultdict(set)
        self._taken_over: set[tuple[str, str]] = set()

    def see(self, subject: str, receiver: object) -> str:
        """Note that a step is meant for this object, and return the object's digest."""
        if id(receiver) not in self._digests:
            self._digests[id(receiver)] = receiver, digest(_plain_fields(receiver) or _origin(receiver))[:12]
        self._seen[subject].add(found := self._digests[id(receiver)][1])
        return found

    def has_several(self, subject: str) -> bool:
        return len(self._seen[subject]) > 1

    def fits(self, step: StepStarted, recorded: StepStarted) -> bool:
        """Whether the two have the same receiver, or the run's only one has changed."""
        is_only = step.subject not in self._had_several and len(self._seen[step.subject]) == 1
        return step.receiver == recorded.receiver or is_only

    def note_match(self, step: StepStarted, recorded: StepStarted) -> None:
        if step.receiver != recorded.receiver and step.key is None:
            self._taken_over.add((recorded.signature, recorded.receiver))

    def has_lost_its_record(self, step: StepStarted) -> bool:
        """Whether this step's record went to another receiver, which then seemed to be the only one."""
        return step.key is None and (step.signature, step.receiver) in self._taken_over


def _plain_fields(receiver: object) -> dict[str, Any]:
    fields: Mapping[str, Any] = getattr(receiver, "__dict__", {})
    if inspect.isfunction(receiver):
        fields = {}
        for name, cell in zip(receiver.__code__.co_freevars, receiver.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                fields[name] = cell.cell_contents
    return {
        name: repr(value)
        for name, value in fields.items()
        if type(value) in (str, int, bool) and name != "model" and not is_secret_field(name, value)
    }


def _origin(receiver: object) -> dict[str, Any]:
    """Where a function is defined, which tells `mail.send` from `sms.send`. A script's module name varies."""
    code = getattr(inspect.unwrap(receiver), "__code__", None) if inspect.isfunction(receiver) else None
    return {"file": Path(code.co_filename).name, "name": code.co_qualname} if code else {}
