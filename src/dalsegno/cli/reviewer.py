"""A reviewer that asks the user at the terminal."""

import asyncio
import getpass
import os
import sys
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from rich.panel import Panel

from dalsegno.cli.endings import request_text, time_left
from dalsegno.cli.progress import ProgressPrinter
from dalsegno.cli.terminal import console, styled
from dalsegno.errors import ValidationError
from dalsegno.outputs import Action, ReviewRequest
from dalsegno.redacted_runs import redacted, with_secrets
from dalsegno.runtime.threads import Overdue, result_of, spawn
from dalsegno.spec.review import Decision

_FOLLOW_UPS = {Action.EDIT: "Use this instead", Action.REVISE: "What should change", Action.REJECT: "Why"}
_KEYS = {Action.APPROVE: "a", Action.EDIT: "e", Action.REVISE: "v", Action.REJECT: "r", Action.STOP: "s"}


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


class TerminalReviewer:
    """Asks one question at a time. "Later", or the end of input, parks the run."""

    def __init__(self, progress: ProgressPrinter) -> None:
        self._progress = progress
        self._console = console(stderr=True)
        self._lock = asyncio.Lock()
        self._next_line = partial(spawn, partial(os.read, sys.stdin.fileno(), 65_536))
        self._reading: Future[bytes] | None = None  # outlives a question that expires

    async def __call__(self, request: ReviewRequest) -> Decision | None:
        async with self._lock:
            if self._reading and self._reading.done():  # typed too late for an earlier question
                self._reading = None
            with self._progress.paused():
                place = "at step" if self._progress.is_workflow else "of task"
                title = styled(f"Review {place} {request.task_name}")
                body = request_text(redacted(request), with_deadline=False)
                self._console.print(Panel(body, title=title, title_align="left", border_style="cyan"))
                try:
                    decision = await self._decide(request)
                except (EOFError, asyncio.CancelledError) as reason:
                    self._console.print()
                    if isinstance(reason, EOFError):
                        return None
                    raise
                return decision and replace(decision, by=getpass.getuser())

    async def _decide(self, request: ReviewRequest) -> Decision | None:
        choices = {word: action for action in request.actions for word in (action.value, _KEYS[action])}
        menu = ", ".join(f"{action} ({_KEYS[action]})" for action in request.actions)
        while (word := (await self._ask(request, f"{menu}, later (l)")).lower()) not in ("l", "later"):
            action = choices.get(word)
            text = await self._ask(request, _FOLLOW_UPS[action]) if action in _FOLLOW_UPS else ""
            if action and (text or action not in (Action.EDIT, Action.REVISE)):
                try:
                    return with_secrets(request, Decision(action, text))
                except ValidationError as refusal:
                    self._console.print(styled(refusal, "red"))
        return None

    async def _ask(self, request: ReviewRequest, prompt: str) -> str:
        if request.deadline:
            self._console.print(styled(time_left(request.deadline), "yellow"))
        self._console.print(styled(f"{prompt}: ", "bold"), end="", soft_wrap=True)
        self._reading = self._reading or self._next_line()
        while True:
            try:
                typed = await result_of(self._reading, 1 if request.deadline else None)
                break
            except Overdue:
                assert request.deadline
                sys.stderr.write(f"\x1b7\x1b[1A\r\x1b[33m{time_left(request.deadline)}\x1b[0m\x1b[K\x1b8")
                sys.stderr.flush()  # the countdown is redrawn on the line above, and the cursor put back
        self._reading = None
        if not typed:
            raise EOFError
        return typed.decode(sys.stdin.encoding, "replace").strip()
