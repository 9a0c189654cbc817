"""The failed and cancelled steps that the function may yet go on past, or try again.

A replay repeats a setback only if a later step followed it. That step's `step_started` records this.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from dalsegno.journal.events import StepStarted
from dalsegno.journal.state import RunState
from dalsegno.pipeline import Pipeline
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.steps import StepRequest

_Seen = tuple[Branch, int] | None  # where and at which tick an error was raised. `None` is everywhere
_UnderWay = tuple[StepRequest, Branch, asyncio.Task[None]]


class Setbacks:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._failed: dict[str, _Seen] = {}
        self._cancelled: dict[str, None] = {}
        self._unretried: defaultdict[tuple[str, str], dict[str, _Seen]] = defaultdict(dict)
        self._children: dict[str, Pipeline | None] = {}  # of those steps. Two may have one name
        self._under_way: dict[str, dict[str, _UnderWay]] = {}  # by signature and name
        self._left: defaultdict[tuple[str, str], dict[str, _Seen]] = defaultdict(dict)  # by `_likeness`
        self._with_agents: defaultdict[str, dict[str, _UnderWay]] = defaultdict(dict)  # children, by parent

    def note_failure(self, name: str, branch: Branch) -> None:
        if not self._run.steps[name].is_followed:
            self._failed[name] = branch, branch.branches.tick()

    def note_unfinished(self, name: str, request: StepRequest, branch: Branch) -> None:
        """The function got no result from the step, so the next equal one is its retry."""
        step = self._run.steps.get(name)
        if step and step.started.key is None and not (step.is_retried or name in self._children):
            self._children[name] = request.child
            self._unretried[step.started.parent, step.started.signature][name] = (
                branch,
                branch.branches.tick(),
            )
            if request.kind == "ask":
                self.note_left([name], branch)

    def note_left(self, names: Iterable[str], branch: Branch | None) -> None:
        """These are steps of unfinished agents, so the next equal one in another function is a retry."""
        for name in names:
            step, task = self._run.steps[name], self._run.tasks[name]
            has_acted = task.effects or any(call.intent for call in task.calls)
            if has_acted and step.started.key is None and not step.is_retried:
                left = self._left[_likeness(step.started)]
                is_everywhere = name in left and left[name] is None
                left[name] = (branch, branch.branches.tick()) if branch and not is_everywhere else None

    def note_under_way(
        self, name: str, request: StepRequest, branch: Branch, work: asyncio.Task[None]
    ) -> None:
        """Only an agent or a child can be cut off after a side effect."""
        if request.kind in ("ask", "run"):
            self._under_way.setdefault(request.signature, {})[name] = request, branch, work
        child = branch.scope if request.kind in ("ask", "model") else ""
        while child:
            start = self._run.steps[child].started
            if running := self._under_way.get(start.signature, {}).get(child):
                self._with_agents[start.parent][child] = running
            child = start.parent

    def note_at_rest(self, name: str, request: StepRequest) -> None:
        if request.kind == "run" and name in self._run.steps:
            self._with_agents[self._run.steps[name].started.parent].pop(name, None)
        if (equal := self._under_way.get(request.signature)) and equal.pop(name, None) and not equal:
            del self._under_way[request.signature]

    async def await_cancelled(self, request: StepRequest, branch: Branch) -> None:
        """Wait for the equal steps whose tasks are being cancelled, since this one may retry them.

        An agent or a child also waits for such children, since it may retry one of their agents.
        """
        children = self._with_agents.get(branch.scope, {}) if request.kind != "call" else {}
        for name, (_, its_branch, work) in [*children.items()]:
            if branch.has_cancelled(its_branch):
                await asyncio.wait([work])
                self.note_left(unfinished_in(self._run, name), None)  # the agent may go on in another task
        for name, (other, its_branch, work) in [*self._under_way.get(request.signature, {}).items()]:
            if branch.has_cancelled(its_branch):
                await asyncio.wait([work])
                if not self._run.tasks[name].is_over:
                    self.note_unfinished(name, other, its_branch)

    def note_told(self, name: str) -> None:
        """A model is being told of the failure, so it is followed in whichever task its framework goes on."""
        start = self._run.steps[name].started
        for noted in self._failed, self._unretried[start.parent, start.signature]:
            if name in noted:
                noted[name] = None

    def note_cancel(self, name: str) -> None:
        self._cancelled[name] = None

    def forget_cancel(self, name: str) -> None:
        self._cancelled.pop(name, None)

    def earlier_try(self, start: StepStarted, request: StepRequest, branch: Branch) -> str | None:
        """Return the step that this one retries. A step with a key is declared to be no other."""
        steps = self._run.steps
        equal = self._unretried.get((start.parent, start.signature), {}) if start.key is None else {}
        known = (name for name in _behind(branch, equal) if not steps[name].is_retried)
        same_child = (name for name in known if self._children[name] is request.child)
        return next((name for name in same_child if self._is_same_receiver(name, start)), None)

    def followed_by(self, start: StepStarted, request: StepRequest, branch: Branch) -> StepStarted:
        """Add to a new step's start the setbacks that it is the first to follow, and the one it retries."""
        if not (self._failed or self._cancelled or self._unretried or self._left):
            return start
        failed = []
        for name in _seen_by(branch, self._failed):
            seen = self._failed.pop(name)
            if seen and seen[0].has_lost_its_error():
                self.note_cancel(name)
            else:
                failed.append(name)
        cancelled, self._cancelled = tuple(self._cancelled), {}
        if retried := self._left_elsewhere(start, branch):
            del self._left[_likeness(start)][retried]
        elif retried := self.earlier_try(start, request, branch):
            del self._unretried[start.parent, start.signature][retried]
        return replace(start, follows=tuple(failed), follows_cancelled=cancelled, retries=retried)

    def _left_elsewhere(self, start: StepStarted, branch: Branch) -> str | None:
        """Return another function's step that this one retries. A child with a key starts from scratch."""
        if start.key is not None or not (equal := self._left.get(_likeness(start))):
            return None
        steps, keyed = self._run.steps, start.parent
        while keyed and steps[keyed].started.key is None:
            keyed = steps[keyed].started.parent
        for name in _behind(branch, equal):
            is_within = not keyed or name.startswith(f"{keyed}/")
            if is_within and steps[name].started.parent != start.parent and not steps[name].is_retried:
                return name
        return None

    def _is_same_receiver(self, name: str, start: StepStarted) -> bool:
        return self._run.steps[name].started.receiver == start.receiver or not start.has_other_receivers


def unfinished_in(run: RunState, child: str) -> Iterator[str]:
    """Yield the steps of a child's unfinished agents. They come from the journal, as a replay passes it over.

    If the child has not returned, nobody has the end of any other framework's run in it.
    """
    for name in run.descendants(child):
        if step := run.steps.get(name):
            is_cut_off = step.started.opening and not run.tasks[step.started.parent].is_over
            if (
                is_cut_off
                or step.is_unfinished
                or (step.started.kind == "ask" and not run.tasks[name].is_over)
            ):
                yield name


def _likeness(start: StepStarted) -> tuple[str, str]:
    return start.opening or start.receiver, start.signature


def _behind(branch: Branch, steps: dict[str, _Seen]) -> tuple[str, ...]:
    """The steps that the branch has seen, and then those whose tasks are being cancelled."""
    cancelled = (name for name, seen in steps.items() if seen and branch.has_cancelled(seen[0]))
    return *_seen_by(branch, steps), *cancelled


def _seen_by(branch: Branch, steps: dict[str, _Seen]) -> tuple[str, ...]:
    return tuple(name for name, seen in steps.items() if not seen or branch.has_seen(*seen))
