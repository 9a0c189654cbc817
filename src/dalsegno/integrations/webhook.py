"""Tell a chat channel, or any URL that takes JSON, when a run needs a person."""

from __future__ import annotations

import base64
import html
import json
import logging
import os
import shlex
import threading
import time
from collections import deque
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure, classify, register_secret
from dalsegno.journal.codec import moment
from dalsegno.outputs import Event
from dalsegno.recovery import Recovery
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.runtime.threads import spawn
from dalsegno.validation import Validator, is_url

MAX_QUEUED = 1_000
EXIT_WAIT = 5.0  # seconds that an exiting process waits for its alerts
REVIEWER_WAIT = 1.0  # a review that the ensemble's own reviewer decides this fast is not announced

log = logging.getLogger("dalsegno.webhook")


@dataclass(frozen=True)
class _Alert:
    text: str
    facts: dict[str, Any]
    is_ripe: threading.Event = field(default_factory=threading.Event)
    made_at: float = field(default_factory=time.monotonic)


class Webhook:
    """A listener that posts Slack-compatible JSON for each waiting review and each `needs_human_review`.

    An alert names the run, the task and the kind of failure. It holds no prompt, output or failure text.
    It is sent from another thread, and one that can't be delivered is logged to `dalsegno.webhook`.

    Args:
        url: Treated as a secret.
        name: Begins each message, to tell pipelines or environments apart.
        timeout: For each request.
    """

    def __init__(
        self, url: str, *, name: str = "", recovery: Recovery | None = None, timeout: Duration = 10
    ) -> None:
        with Validator("Webhook") as problems:
            problems.instance("name", name, str, "some text", optional=False)
            problems.instance("recovery", recovery, Recovery)
            problems.duration("timeout", timeout)
        self._endpoint = _Endpoint(url, seconds(timeout))
        self._name, self._recovery = name, recovery or Recovery()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._queue: deque[_Alert] = deque()  # an alert stays at its head until it is dealt with
        self._decided: set[str] = set()
        self._failures: dict[str, dict[str, str]] = {}  # what is about to end each run

    def __repr__(self) -> str:
        return f"Webhook(name={self._name!r})"

    def __call__(self, event: Event) -> None:
        if self._pid != os.getpid():  # a fork has the queue, and not the thread
            self._start_afresh()
        with self._changed:
            match event.type:
                case "review_requested":
                    self._enqueue(_review_alert(event))
                case "review_decided":
                    self._ripen("request_id", event.data["id"], is_moot=True)
                case "run_parked":
                    self._ripen("run_id", event.run_id)
                case "task_failed" if event.data["then"] == "stop":
                    failure = {"task": event.data["task"], "kind": event.data["failure"]["kind"]}
                    self._failures[event.run_id] = failure
                case "run_finished" | "run_interrupted" | "run_resumed":
                    failure = self._failures.pop(event.run_id, {})
                    if event.data.get("needs_human_review"):
                        self._enqueue(_escalation_alert(event, failure))

    def flush(self, timeout: Duration = EXIT_WAIT) -> bool:
        """Wait until each alert so far is delivered or given up, and return whether that was in time.

        A process that exits normally does so by itself. One that is frozen between requests should call this.
        """
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, seconds(timeout))

    def _ripen(self, key: str, value: str, *, is_moot: bool = False) -> None:
        for alert in self._queue:
            if alert.facts.get(key) == value:
                if is_moot and not alert.is_ripe.is_set():
                    self._decided.add(value)
                alert.is_ripe.set()

    def _enqueue(self, alert: _Alert) -> None:
        if len(self._queue) >= MAX_QUEUED:
            log.warning("Dropped the alert for run %s: %d are queued.", alert.facts["run_id"], MAX_QUEUED)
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
                    self._decided.discard(self._queue.popleft().facts.get("request_id"))
                else:
                    log.warning("The process is exiting with alerts unsent (%d).", len(self._queue))
                    self._queue.clear()
                self._changed.notify_all()
                if not self._queue:
                    return

    def _send_next(self) -> None:
        with self._changed:
            alert = self._queue[0]
        alert.is_ripe.wait(alert.made_at + REVIEWER_WAIT - time.monotonic())
        if alert.facts.get("request_id") in self._decided:
            return
        text = f"[{self._name}] {alert.text}" if self._name else alert.text
        body = json.dumps({"text": html.escape(text, quote=False), "dalsegno": alert.facts}).encode()
        try:
            self._recovery.call(self._endpoint.webhook, body, timeout=self._endpoint.timeout + 1)
        except Failure as failure:
            log.warning("The alert for run %s was not delivered: %s", alert.facts["run_id"], failure)


def _review_alert(event: Event) -> _Alert:
    task, tool = event.data["task"], event.data["tool"]
    deadline = event.data["deadline"] and moment(event.data["deadline"])
    subject = f"{tool!r} in task {task!r}" if tool else f"task {task!r}"
    until = f", until {deadline:%Y-%m-%d %H:%M} UTC" if deadline else ""
    facts = {"event": "review_requested", "run_id": event.run_id, "request_id": event.data["id"]}
    facts |= {"task": task, "tool": tool, "deadline": deadline and deadline.isoformat()}
    return _Alert(f"Run {event.run_id} waits for a review of {subject}{until}. {_how_to_see(event)}", facts)


def _escalation_alert(event: Event, failure: dict[str, str]) -> _Alert:
    reason = event.data["exit_reason"]
    why = f" Task {failure['task']!r} failed: {failure['kind']}." if failure else ""
    alert = _Alert(
        f"Run {event.run_id} needs a person: it ended as {reason}.{why} {_how_to_see(event)}",
        {"event": "needs_human_review", "run_id": event.run_id, "exit_reason": reason, **failure},
    )
    alert.is_ripe.set()
    return alert


def _how_to_see(event: Event) -> str:
    return f"See `dalsegno show {shlex.quote(event.run_id)}`."


class _NoRedirects(HTTPRedirectHandler):
    """A redirected POST would become a GET, and its 200 would pass for a delivery."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


class _Endpoint:
    """The only holder of the URL. It posts with urllib, since httpx logs the URL of each request."""

    def __init__(self, url: str, timeout: float) -> None:
        if not (is_url(url) and url.isascii() and len(url.split()) == 1):
            raise ValidationError("Webhook: url is not an http:// or https:// address. Give the whole URL.")
        parts = urlsplit(url.strip())
        login, _, host = parts.netloc.rpartition("@")
        self.timeout = timeout
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "dalsegno"}
        if login:
            self._headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        if parts.path.strip("/") or parts.query:
            register_secret(self._url)

    def webhook(self, body: bytes) -> None:
        """Post once. A failure has none of the reply's text, which may well quote the URL."""
        request = Request(self._url, body, self._headers)
        try:
            build_opener(_NoRedirects).open(request, timeout=self.timeout).close()
        except Exception as error:
            failure = classify(error)
            status = failure.status_code
            message = "It was refused." if status else f"{type(getattr(error, 'reason', error)).__name__}."
        else:
            return
        raise failure.replace(message=message, partial_text=None, traceback=None)
