"""Tell a chat channel, or any URL that takes JSON, when a run needs a person."""

from __future__ import annotations

import html
import json
import logging
import os
import shlex
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any

from dalsegno.failures import Failure
from dalsegno.integrations.webhook_endpoint import Endpoint
from dalsegno.journal import events
from dalsegno.journal.codec import moment
from dalsegno.journal.entries import Entry, UnhandledFailure, is_within, is_workflow, unhandled_after
from dalsegno.outputs import Event
from dalsegno.recovery import Recovery
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.runtime.threads import spawn
from dalsegno.spec.data import digest
from dalsegno.validation import Validator

MAX_QUEUED = 1_000
EXIT_WAIT = 5.0  # seconds that an exiting process waits for its alerts
REVIEWER_WAIT = 1.0  # a review that the ensemble's own reviewer decides this fast is not announced

log = logging.getLogger("dalsegno.webhook")


@dataclass(frozen=True)
class _Alert:
    id: str
    text: str
    fields: dict[str, Any]
    is_due: threading.Event = field(default_factory=threading.Event)
    made_at: float = field(default_factory=time.monotonic)


class Webhook:
    """A listener that posts Slack-compatible JSON for each waiting review and each `needs_human_review`.

    An alert names the run, the task and the kind of failure. It holds no prompt, output or failure text.
    It is sent from another thread, and one that can't be delivered is logged to `dalsegno.webhook`.

    A review's alert has `event` ("review_requested"), `run_id`, `request_id`, `task`, `tool` and `deadline`.
    A review that is decided or cancelled within a second causes none. In a workflow, `task` is the step, or
    null if the workflow's own code raised.

    Posts are retried by `recovery`, and follow no redirect. A retry may post twice, but a signed alert keeps
    its `webhook-id`. An alert that finds 1,000 ahead of it is dropped and logged. At exit, the process waits
    up to 5 s for its alerts.

    Args:
        url: Treated as a secret.
        secret: Signs each post as Standard Webhooks says. It is `whsec_` and then base64.
        name: Begins each message, to tell pipelines or environments apart.
        timeout: For each request.
    """

    def __init__(
        self,
        url: str,
        *,
        secret: str | None = None,
        name: str = "",
        recovery: Recovery | None = None,
        timeout: Duration = 10,
    ) -> None:
        with Validator("Webhook") as problems:
            problems.instance("name", name, str, "some text", optional=False)
            problems.instance("recovery", recovery, Recovery)
            problems.duration("timeout", timeout)
        self._endpoint = Endpoint(url, seconds(timeout), secret)
        self._name, self._recovery = name, recovery or Recovery()
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._queue: deque[_Alert] = deque()  # an alert stays at its head until it is dealt with
        self._withdrawn: set[str] = set()
        self._failures: dict[str, UnhandledFailure] = {}  # by run
        self._workflows: set[str] = set()  # the runs under way that are a workflow's

    def __repr__(self) -> str:
        return f"Webhook(name={self._name!r})"

    def __call__(self, public: Event) -> None:
        if self._pid != os.getpid():  # a forked process has the queue, but not the thread
            self._reset()
        entry = Entry.from_public(public)
        with self._changed:
            self._handle(entry)

    def _handle(self, entry: Entry) -> None:
        run_id, event = entry.run_id, entry.event
        failure = unhandled_after(event, self._failures.pop(run_id, None))
        noun = "step" if run_id in self._workflows else "task"
        match event:
            case events.RunStarted() | events.RunResumed() if event.owner and is_workflow(event):
                self._workflows.add(run_id)
            case events.ReviewRequested():
                self._enqueue(_review_alert(_message_id(entry), run_id, event, noun))
            case events.ReviewDecided():
                self._withdraw(lambda fields: fields.get("request_id") == event.id)
            case events.StepAbandoned():
                self._withdraw(
                    lambda fields: fields["run_id"] == run_id and is_within(fields.get("task"), event.task)
                )
            case events.RunParked():
                for alert in self._queue:
                    if alert.fields["run_id"] == run_id:
                        alert.is_due.set()
            case events.RunFinished(needs_human_review=True):
                self._enqueue(_escalation_alert(_message_id(entry), run_id, event, failure, noun))
        if isinstance(event, events.RunParked | events.RunFinished | events.RunInterrupted):
            self._workflows.discard(run_id)
        elif failure:
            self._failures[run_id] = failure

    def flush(self, timeout: Duration = EXIT_WAIT) -> bool:
        """Wait until each alert so far is delivered or given up, and return whether that was in time.

        A process that exits normally does so by itself. One that is frozen between requests should call this.
        """
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, seconds(timeout))

    def _withdraw(self, is_closed: Callable[[dict[str, Any]], bool]) -> None:
        """Drop the alerts of reviews that have closed before their alerts were due."""
        for alert in self._queue:
            if not alert.is_due.is_set() and is_closed(alert.fields):
                self._withdrawn.add(alert.fields["request_id"])
                alert.is_due.set()

    def _enqueue(self, alert: _Alert) -> None:
        if len(self._queue) >= MAX_QUEUED:
            log.warning("Dropped the alert for run %s: %d are queued.", alert.fields["run_id"], MAX_QUEUED)
            return
        if not self._queue:  # not a daemon, so that an exiting process waits for it
            threading.Thread(target=self._drain, name="dalsegno-webhook", daemon=False).start()
        self._queue.append(alert)

    def _drain(self) -> None:
        give_up = None
        while True:
            sending = spawn(self._send_next)
            while not wait([sending], timeout=0.1).done:
                if give_up is None and not threading.main_thread().is_alive():
                    give_up = time.monotonic() + EXIT_WAIT
                if give_up and time.monotonic() > give_up:
                    break
            with self._changed:
                if sending.done():
                    self._withdrawn.discard(self._queue.popleft().fields.get("request_id"))
                else:
                    log.warning("The process is exiting with alerts unsent (%d).", len(self._queue))
                    self._queue.clear()
                self._changed.notify_all()
                if not self._queue:
                    return

    def _send_next(self) -> None:
        with self._changed:
            alert = self._queue[0]
        alert.is_due.wait(alert.made_at + REVIEWER_WAIT - time.monotonic())
        if alert.fields.get("request_id") in self._withdrawn:
            return
        text = f"[{self._name}] {alert.text}" if self._name else alert.text
        body = json.dumps({"text": html.escape(text, quote=False), "dalsegno": alert.fields}).encode()
        try:
            self._recovery.call(self._endpoint.webhook, body, alert.id, timeout=self._endpoint.timeout + 1)
        except Failure as failure:
            log.warning("The alert for run %s was not delivered: %s", alert.fields["run_id"], failure)


def _message_id(entry: Entry) -> str:
    """Name an alert after its event, so that whichever process posts it gives it the same id."""
    return f"msg_{digest(entry.run_id, entry.seq, entry.at.isoformat())}"


def _review_alert(message_id: str, run_id: str, review: events.ReviewRequested, noun: str) -> _Alert:
    deadline = moment(review.deadline) if review.deadline else None
    place = f"{noun} {review.task!r}"
    subject = (
        f"of {review.tool!r} in {place}" if review.tool else f"{'at' if noun == 'step' else 'of'} {place}"
    )
    until = f", until {deadline:%Y-%m-%d %H:%M} UTC" if deadline else ""
    fields = {
        "event": "review_requested",
        "run_id": run_id,
        "request_id": review.id,
        "task": review.task,
        "tool": review.tool,
        "deadline": deadline and deadline.isoformat(),
    }
    return _Alert(
        message_id, f"Run {run_id} waits for a review {subject}{until}. {_how_to_see(run_id)}", fields
    )


def _escalation_alert(
    message_id: str, run_id: str, ending: events.RunFinished, failure: UnhandledFailure | None, noun: str
) -> _Alert:
    fields: dict[str, Any] = {
        "event": "needs_human_review",
        "run_id": run_id,
        "exit_reason": ending.exit_reason,
    }
    why = ""
    if failure:
        fields |= {"task": failure.task, "kind": failure.kind}
        what = (
            f"{noun.title()} {failure.task!r} failed" if failure.task else "The workflow raised an exception"
        )
        why = f" {what}: {failure.kind}." if failure.kind else f" {what}."
    alert = _Alert(
        message_id,
        f"Run {run_id} needs a person: it ended as {ending.exit_reason}.{why} {_how_to_see(run_id)}",
        fields,
    )
    alert.is_due.set()
    return alert


def _how_to_see(run_id: str) -> str:
    return f"See `dalsegno show {shlex.quote(run_id)}`."
