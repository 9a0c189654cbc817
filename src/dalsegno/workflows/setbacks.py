"""The failed and cancelled steps that the function may yet go on past.

A replay repeats a setback only if a later step followed it. That step's `step_started` records this.
"""

from dataclasses import replace

from dalsegno.journal.events import StepStarted
from dalsegno.journal.state import RunState
from dalsegno.workflows.branches import Branch

_Seen = tuple[Branch, int] | None  # where and at which tick an error was raised. `None` is everywhere


class Setbacks:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._failed: dict[str, _Seen] = {}
        self._cancelled: dict[str, None] = {}
        self._in_doubt: dict[tuple[str, str], tuple[str, _Seen]] = {}  # by parent and signature

    def note_failure(self, name: str, branch: Branch) -> None:
        step, call, seen = self._run.steps[name], self._run.tasks[name].handler_call, branch.branches.tick()
        if not step.is_followed:
            self._failed[name] = branch, seen
        if call and call.intent and call.used_key:
            self._in_doubt[step.started.parent, step.started.signature] = name, (branch, seen)

    def note_told(self, name: str) -> None:
        """A model is being told of the failure, so it is followed in whichever task its framework goes on."""
        if name in self._failed:
            self._failed[name] = None
        for place, (failed, _) in self._in_doubt.items():
            if failed == name:
                self._in_doubt[place] = name, None

    def note_cancel(self, name: str) -> None:
        self._cancelled[name] = None

    def forget_cancel(self, name: str) -> None:
        self._cancelled.pop(name, None)

    def followed_by(self, start: StepStarted, branch: Branch) -> StepStarted:
        """Add to a new step's start the setbacks that it is the first to follow.

        A step that repeats a failed one, which may have reached its provider, takes its idempotency key.
        """
        if not (self._failed or self._cancelled or self._in_doubt):
            return start
        failed = tuple(name for name, seen in self._failed.items() if not seen or branch.has_seen(*seen))
        for name in failed:
            del self._failed[name]
        cancelled, self._cancelled = tuple(self._cancelled), {}
        earlier = self._in_doubt.get((start.parent, start.signature))
        is_after = earlier and (not earlier[1] or branch.has_seen(*earlier[1]))
        if earlier and is_after and self._is_same_receiver(earlier[0], start):
            start = replace(start, retries=self._in_doubt.pop((start.parent, start.signature))[0])
        return replace(start, follows=failed, follows_cancelled=cancelled)

    def _is_same_receiver(self, name: str, start: StepStarted) -> bool:
        return self._run.steps[name].started.receiver == start.receiver or not start.has_other_receivers
