"""Watch a context while tools run, and give each call the changes to record with its result."""

from __future__ import annotations

import secrets
import threading
from functools import partial
from itertools import count
from typing import Any

from dalsegno.spec.content import left_out
from dalsegno.spec.interception import running_call
from dalsegno.workflows.external.context_changes import whole_fields
from dalsegno.workflows.external.context_changes.losses import SECRET, Loss, Losses
from dalsegno.workflows.external.context_changes.marks import forget_unused
from dalsegno.workflows.external.context_changes.recording import Recorder
from dalsegno.workflows.external.context_changes.restoring import Restorer
from dalsegno.workflows.external.context_changes.snapshot import Snapshot
from dalsegno.workflows.external.host import Host
from dalsegno.workflows.external.session import Session

_CHANGES = "$changes"  # each has an `id`, the `call` that made it, and its `edits`

_lock = threading.RLock()  # runs in different threads may share a context
_numbers = count()
_watchers: dict[int, set[_Log]] = {}  # by an object's id, the logs whose running calls may change it


class _Log:
    """The changes to one context in one execution, in order, however its tools overlap.

    A change is what has happened since the last call ended. Each call records all that are not on record yet.
    """

    def __init__(self, context: object, host: Host) -> None:
        self.context, self._id = context, host.shared(_Log, partial(secrets.token_hex, 4))
        self.losses = host.shared(Losses, partial(Losses, host))
        self.unrecorded: dict[str, dict[str, Any]] = {}
        self._made: set[str] = set()
        self._running: list[str] = []  # the ids of the calls
        self._before: Snapshot | None = None
        self._run_id = host.function.replay.run.run_id
        self._shared: set[int] = set()  # the ids of the objects that another run's call has had meanwhile

    def begin(self, call_id: str) -> None:
        self._running.append(call_id)
        if not self._before:
            self._watch_afresh()

    def _watch_afresh(self) -> None:
        now = Snapshot(self.context) if self._running else None
        for key in self._before.nodes if self._before else ():
            _watchers[key].remove(self)
            if not _watchers[key]:
                del _watchers[key]
        self._before, self._shared = now, set()
        for key in now.nodes if now else ():
            for other in (logs := _watchers.setdefault(key, set())):
                if other._run_id != self._run_id:
                    self._shared.add(key)
                    other._shared.add(key)
            logs.add(self)

    def end(self, call_id: str) -> None:
        self._running.remove(call_id)
        self._note(call_id)

    def _note(self, call_id: str) -> None:
        assert self._before
        before, shared = self._before, self._shared
        self._watch_afresh()
        change_id = f"{self._id}-{next(_numbers)}"
        if edits := Recorder(before, self._before, shared).edits(change_id):
            self.unrecorded[change_id] = {"id": change_id, "call": call_id, "edits": edits}
            self._made.add(change_id)
            forget_unused()

    def restore(self, change: dict[str, Any]) -> None:
        self.unrecorded.pop(change["id"], None)
        if change["id"] in self._made:
            return
        self._made.add(change["id"])
        if self._running:
            self._note(self._running[0])
        for loss, field in Restorer(self.context, change["id"], self._id).restore(change["edits"]):
            self.losses.add(loss, field, change["call"])
        self._watch_afresh()
        forget_unused()


class Watch:
    """Is entered around each attempt at one call. Inside a step it does nothing: only that is recorded."""

    def __init__(self, context: object, session: Session) -> None:
        host, self._session = session.host, session
        is_idle = context is None or host.inside or type(context).__module__ == "unittest.mock"
        self._log = None if is_idle else host.shared((_Log, id(context)), partial(_Log, context, host))
        self._call_id: str | None = None
        self.changes: dict[str, Any] | None = None

    def __enter__(self) -> None:
        self._call_id = running_call.get()
        if self._log:
            with _lock:
                self._log.begin(self._call_id)

    def __exit__(self, *_: object) -> None:
        if self._log:
            with _lock:
                self._log.end(self._call_id or "")
                self.changes = {_CHANGES: [*self._log.unrecorded.values()]} if self._log.unrecorded else None

    def restore(self, changes: dict[str, Any] | None) -> None:
        """Make those of the call's recorded changes that this execution has not made."""
        if not (self._log and changes):
            return
        with _lock:
            for name, recorded in changes.items():
                if name == _CHANGES:
                    for change in recorded:
                        self._log.restore(change)
                elif "value" in recorded:
                    whole_fields.assign(self._log.context, name, recorded["value"])
                else:
                    self._log.losses.add(Loss(*SECRET), name)

    async def record_failed(self, tool: str, key: object) -> None:
        """A call that failed has no result to carry its changes, so they take a step of their own."""

        async def changes() -> object:
            if self._call_id is None:
                return left_out("its changes to the context", None, "The run stopped as the call failed.")
            return self.changes

        if self._log:
            recorded = await self._session.run(f"{tool}.context", key, changes, idempotent=True)
            self.restore(recorded if isinstance(recorded, dict) else None)
