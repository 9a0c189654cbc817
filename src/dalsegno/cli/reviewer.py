"""A reviewer that asks the user at the terminal."""

import asyncio
import os
import sys
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from dalsegno.cli.cards import change_lines, review_panel
from dalsegno.cli.endings import time_left
from dalsegno.cli.progress import ProgressPrinter
from dalsegno.cli.terminal import console, preview, styled
from dalsegno.errors import ValidationError
from dalsegno.formatting import plain
from dalsegno.outputs import Action, ReviewRequest
from dalsegno.redacted_runs import RedactedRun
from dalsegno.runs import Runs, person_named
from dalsegno.runtime.threads import Overdue, in_thread, result_of, spawn
from dalsegno.spec.review import Decision

_READING_TIME = 1  # seconds in which a new question takes no keys
_TOLD = "(the model is told, and may repeat it to a customer)"
_FOLLOW_UPS = {Action.REVISE: f"What should change {_TOLD}", Action.REJECT: f"Why {_TOLD}"}
_KEYS = {Action.APPROVE: "a", Action.EDIT: "e", Action.REVISE: "v", Action.REJECT: "r", Action.STOP: "s"}


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


class TerminalReviewer:
    """Asks one question at a time. "Later", or the end of input, parks the run."""

    def __init__(self, progress: ProgressPrinter, runs: Runs) -> None:
        self._progress, self._runs = progress, runs
        self._console = console(stderr=True)
        self._lock = asyncio.Lock()
        self._read_line = partial(os.read, sys.stdin.fileno(), 65_536)
        self._reading: Future[bytes] | None = None  # outlives a question that expires

    async def __call__(self, request: ReviewRequest) -> Decision | None:
        async with self._lock:
            shown = await in_thread(RedactedRun.read, self._runs, request.run_id)
            with self._progress.paused():
                title = f"Review {'at step' if self._progress.is_workflow else 'of task'} {request.task_name}"
                self._console.print(review_panel(request, shown, title, with_deadline=False))
                try:
                    await self._drop_early_keys()
                    decision = await self._decide(request, shown)
                except (EOFError, asyncio.CancelledError) as reason:
                    self._console.print()
                    if isinstance(reason, EOFError):
                        return None
                    self._say_who_came_first(request)
                    raise
                return decision and replace(decision, by=person_named(None))

    def _say_who_came_first(self, request: ReviewRequest) -> None:
        shown = RedactedRun.read(self._runs, request.run_id)
        if shown.reviews[request.id].action:
            self._console.print(styled(shown.outcome(request.id), "yellow"))

    async def _drop_early_keys(self) -> None:
        """What was typed before a question could be read was meant for an earlier one."""
        import termios

        await asyncio.sleep(_READING_TIME)
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        if self._reading and self._reading.done():
            self._reading = None

    async def _decide(self, request: ReviewRequest, shown: RedactedRun) -> Decision | None:
        choices = {word: action for action in request.actions for word in (action.value, _KEYS[action])}
        menu = ", ".join(f"{action} ({_KEYS[action]})" for action in request.actions)
        while (word := (await self._ask(request, f"{menu}, later (l)")).lower()) not in ("l", "later"):
            action = choices.get(word)
            text = await self._ask(request, _FOLLOW_UPS[action]) if action in _FOLLOW_UPS else ""
            if action is Action.EDIT:
                text = await self._edit(request, shown)
            if action and (text or action not in (Action.EDIT, Action.REVISE)):
                return Decision(action, text)
        return None

    async def _edit(self, request: ReviewRequest, shown: RedactedRun) -> str:
        """Ask for an edit until it fits and is confirmed. Return nothing if the person gives up."""
        target = shown.editable(request.id)
        typed = {field.name: plain(field.text) for field in target.fields}
        while True:
            try:
                for field in target.fields:
                    prompt = f"{field.name}, {field.schema.describe()} [{preview(typed[field.name])}]"
                    typed[field.name] = await self._ask(request, prompt) or typed[field.name]
                if typed:
                    text = target.from_fields(typed)
                elif text := await self._ask(
                    request, "Use this instead" if target.text else f"Answer {_TOLD}"
                ):
                    text = target.from_text(text)
                break
            except ValidationError as refusal:
                self._console.print(styled(refusal, "red"))
        if not (text and target.text):
            return text
        self._console.print(styled(change_lines(shown.changes(request.id, text))))
        answer = await self._ask(request, "Approve with this edit? (y/n)")
        return text if answer.lower() in ("y", "yes") else ""

    async def _ask(self, request: ReviewRequest, prompt: str) -> str:
        if request.deadline:
            self._console.print(styled(time_left(request.deadline), "yellow"))
        self._console.print(styled(f"{prompt}: ", "bold"), end="", soft_wrap=True)
        self._reading = self._reading or spawn(self._read_line)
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
