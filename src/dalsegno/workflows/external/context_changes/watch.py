"""Watch a context while tools run, and give each call the changes to record with its result."""

from __future__ import annotations

import secrets
import threading
from functools import partial
from typing import Any

from dalsegno.spec.content import left_out
from dalsegno.spec.interception import running_call
from dalsegno.workflows.external.context_changes.children import note_made, reach_of
from dalsegno.workflows.external.context_changes.losses import Loss, Losses, is_minor
from dalsegno.workflows.external.context_changes.marks import CHANGES, forget_unused
from dalsegno.workflows.external.context_changes.recording import Recorder
from dalsegno.workflows.external.context_changes.restoring import Restorer
from dalsegno.workflows.external.context_changes.snapshot import Snapshot
from dalsegno.workflows.external.host import Host
from dalsegno.workflows.external.session import Session
from dalsegno.workflows.external.tool_step import ToolOutcome

_OLDER = "an earlier version of dalsegno recorded it", "Finish the run with that version"
_SETTLED = "that is unknown, since the call was settled", "If no tool changes it, make it a frozen dataclass"

_watching: set[_Log] = set()  # the logs with a running call, in any thread


class _Log:
    """The changes to one context in one execution, in order, however its tools overlap.

    A change is what has happened since the last call ended. Each call records all that are not on record yet.
    """

    def __init__(self, context: object, host: Host) -> None:
        self.snapshot = partial(Snapshot, context, host.function.package)
        self.losses = host.shared(Losses, partial(Losses, host))
        self.lock = threading.RLock()
        self.unrecorded: dict[str, dict[str, Any]] = {}
        self._host, self._run_id = host, host.function.replay.run.run_id
        self._made: set[str] = set()
        self._has_recorded = False
        self._running: list[str] = []  # the ids of the calls
        self._before = self.snapshot()
        self._contended: set[int] = set()  # the ids of the objects that another run may have changed

    def begin(self, call_id: str) -> None:
        self._running.append(call_id)
        if len(self._running) == 1:
            self._watch_afresh()

    def _watch_afresh(self) -> None:
        self._before = self.snapshot()
        if self._running:
            _watching.add(self)
            self._before.take()

    def end(self, call_id: str) -> None:
        self._running.remove(call_id)
        self._note(call_id)

    def _note(self, call_id: str) -> None:
        before, after, change_id = self._before, self.snapshot(), secrets.token_hex(6)
        recorder = Recorder(before, after, change_id, self._run_id)
        edits: dict[object, object] = {}  # the losses inside one private attribute are all alike
        owners: set[int] = set()  # the ids of the objects whose changes matter
        try:
            if self._running:  # so that what they do meanwhile is in this change or in the next
                after.take()
            for node, new in before.changed(after):
                found = recorder.edits(node, new, self._tell_others(node.value, new))
                edits |= {repr(edit) if "lost" in edit else id(edit): edit for edit in found}
                owners |= set() if all(map(is_minor, found)) else {id(node.value)}
            reach = reach_of(owners, self._host)
        except Exception as error:  # the tool has run, so nothing here may lose its result
            lost = [f"reading it raised {type(error).__name__}", "Keep data there"]
            edits[None], reach = {"path": [], "lost": lost}, {}
        self._before, self._contended = after, set()
        if not self._running:
            _watching.discard(self)
        if edits:
            self.unrecorded[change_id] = {
                "id": change_id,
                "call": call_id,
                "edits": [*edits.values()],
                **reach,
            }
            note_made(self.unrecorded[change_id], self._host)
            self._made.add(change_id)
            self._has_recorded = True
            forget_unused()

    def _tell_others(self, owner: object, members: object) -> bool:
        """Keep other logs from recording this change too. Return whether another run may have made it."""
        for other in _watching.copy() - {self}:
            if id(owner) not in (theirs := other._before.copies):
                continue
            if other._run_id == self._run_id:
                theirs[id(owner)] = members
            else:
                self._contended.add(id(owner))
                other._contended.add(id(owner))
        return id(owner) in self._contended

    def restore(self, change: dict[str, Any]) -> None:
        self.unrecorded.pop(change["id"], None)
        if change["id"] in self._made:
            return
        self._made.add(change["id"])
        if self._running:
            self._note(self._running[0])
        Restorer(self.snapshot(), change, self._run_id, self.losses, self._has_recorded).restore()
        note_made(change, self._host)
        self._watch_afresh()
        forget_unused()


class Watch:
    """Is entered around each attempt at one call. Inside a step it does nothing: only that is recorded."""

    def __init__(self, context: object, session: Session) -> None:
        host, self._session = session.host, session
        is_idle = context is None or host.inside
        self._log = None if is_idle else host.shared((_Log, id(context)), partial(_Log, context, host))
        self._call_id: str | None = None
        self.changes: dict[str, Any] | None = None

    def __enter__(self) -> None:
        self._call_id = running_call.get()
        if self._log:
            with self._log.lock:
                self._log.begin(self._call_id)

    def __exit__(self, *_: object) -> None:
        if self._log:
            with self._log.lock:
                self._log.end(self._call_id or "")
                self.changes = {CHANGES: [*self._log.unrecorded.values()]} if self._log.unrecorded else None

    def restore(self, changes: dict[str, Any] | None, outcome: ToolOutcome | None = None) -> None:
        """Make those of the call's recorded changes that this execution has not made."""
        if not (log := self._log):
            return
        call_id = outcome.call_id if outcome else ""
        with log.lock:
            if outcome and outcome.is_settled and log.snapshot().can_change():
                log.losses.add(Loss(*_SETTLED, is_minor=True), "", call_id)
            for name, recorded in (changes or {}).items():
                if name == CHANGES:
                    for change in recorded:
                        log.restore(change)
                else:
                    log.losses.add(Loss(*_OLDER), "", recorded[0]["call"] if name == "$changes" else call_id)

    async def record_failed(self, tool: str, key: object, outcome: ToolOutcome) -> None:
        """A call that failed has no result to carry its changes, so they take a step of their own."""

        async def changes() -> object:
            if self._call_id is None:
                return left_out("its changes to the context", None, "The run stopped as the call failed.")
            return self.changes

        if self._log:
            recorded = await self._session.run(f"{tool}.context", key, changes, idempotent=True)
            self.restore(recorded if isinstance(recorded, dict) else None, outcome)
