"""Which recorded step a step of the function is, and which recorded steps the replay has yet to reach."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

from dalsegno.errors import ValidationError
from dalsegno.journal.events import StepStarted
from dalsegno.journal.state import Call, RunState, StepState
from dalsegno.workflows.branches import OWN_THREADS, Branch
from dalsegno.workflows.live_branches import Branches
from dalsegno.workflows.receivers import Receivers
from dalsegno.workflows.sequencer import Moment, end_of, start_of


def is_replayed(run: RunState, name: str) -> bool:
    """Whether the step's outcome is on record: a result, or an error that the function went on past."""
    if not (step := run.steps.get(name)):
        return False
    return run.tasks[name].is_over or bool(step.error and step.is_followed and _keeps_setback(run, step))


def is_cancelled_again(run: RunState, name: str) -> bool:
    """Whether a replay leaves the step pending, since the function cancelled it and went on."""
    return run.steps[name].awaits_cancel and _keeps_setback(run, run.steps[name])


def _keeps_setback(run: RunState, step: StepState) -> bool:
    """`retry_failed` takes only a loop's last try afresh, since that one may have succeeded."""
    return step.is_retried or not run.retries_failed


def effects_of(run: RunState, name: str) -> list[Call]:
    """A task's calls that have had a side effect, or may have had one."""

    def counts(call: Call) -> bool:
        has_only_failed = call.last_failure is not None and not call.used_key  # as a lookup might have
        return call.intent is not None and (call.took_effect or call.is_unsettled or not has_only_failed)

    return [call for call in run.tasks[name].calls if counts(call) and not call.is_waived]


def _place(step: StepStarted) -> str:
    return f"{step.count} {step.signature} {step.branch} {step.parent}"  # only the last may have a space


def _worker(step: StepStarted) -> tuple[str, str]:
    """The step's function, and the task or job of that function's own from which the step came."""
    return step.parent, step.branch[1:].partition("/")[0]


class History:
    """The steps that were on record when this execution began."""

    def __init__(self, run: RunState, branches: Branches) -> None:
        self._run, self._branches = run, branches
        self._unreached = {name: step.started for name, step in run.steps.items()}
        self._reached: list[StepStarted] = []
        self._keyed: dict[tuple[str, str], str] = {}
        self._placed: dict[str, str] = {}
        for name, step in self._unreached.items():
            if step.key is not None:
                self._keyed[step.parent, step.key] = name
            else:
                self._placed[_place(step)] = name
        self._replaced_by = {step.replaces: name for name, step in self._unreached.items() if step.replaces}
        self._used_keys: set[tuple[str, str]] = set()
        self._names, self._numbers = set(run.order), Counter[str]()
        self._seq = run.seq
        self._traders: set[tuple[str, str]] = set()  # see `_worker`
        self.unreached_effects = {name for name in run.order if effects_of(run, name)}

    @cached_property
    def _alike(self) -> dict[tuple[str, str], list[str]]:
        """The steps with no key, by parent and signature, the first one last. Only a new step needs them."""
        found = defaultdict(list)
        for name, step in reversed(self._unreached.items()):
            if step.key is None:
                found[step.parent, step.signature].append(name)
        return found

    @cached_property
    def _by_branch(self) -> dict[tuple[str, str], list[str]]:
        """The steps that new ones may replace, the first one last. A replay with no new step needs none."""
        found = defaultdict(list)
        for name, step in reversed(self._unreached.items()):
            if step.key is None and not step.replaces:
                found[step.parent, step.branch].append(name)
        return found

    @property
    def is_exhausted(self) -> bool:
        return not self._unreached

    @property
    def size(self) -> int:
        """The steps of the run, with those that are about to be recorded."""
        return len(self._names)

    def moments(self) -> list[Moment]:
        steps = self._run.steps.items()
        starts = [(step.started_seq, start_of(name)) for name, step in steps]
        ends = [(step.ended_seq, end_of(name)) for name, step in steps if self._ends_as_before(name)]
        return [moment for _, moment in sorted(starts + ends)]

    def _ends_as_before(self, name: str) -> bool:
        run, step = self._run, self._run.steps[name]
        return is_replayed(run, name) or bool(
            (step.is_abandoned or step.error) and is_cancelled_again(run, name)
        )

    def find(self, step: StepStarted, receivers: Receivers) -> str | None:
        """The step that was recorded under this key, or in this very place."""
        if step.key is None:
            name = self._placed.get(_place(step))
            return name if name in self._unreached and receivers.fits(step, self._unreached[name]) else None
        if (step.parent, step.key) in self._used_keys:
            raise ValidationError(
                f"The key {step.key!r} was used twice in one run. Give each step its own, such as one with "
                "the loop's index in it."
            )
        self._used_keys.add((step.parent, step.key))
        return self._keyed.get((step.parent, step.key))

    def has_equal(self, step: StepStarted) -> bool:
        names = self._alike.get((step.parent, step.signature)) if step.key is None else None
        while names and names[-1] not in self._unreached:
            names.pop()
        return bool(names)

    def find_moved(
        self, step: StepStarted, branch: Branch, receivers: Receivers, *, is_stuck: bool
    ) -> str | None:
        """An equal step that was recorded in another place, and that no other branch has a claim on."""

        def is_free(recorded: StepStarted) -> bool:
            is_claimed = self._branches.may_come_for(recorded.branch, branch, is_stuck=is_stuck)
            return not is_claimed and receivers.fits(step, recorded)

        alike = reversed(self._alike.get((step.parent, step.signature), ()))
        candidates = (self._unreached[name] for name in alike if name in self._unreached)
        free = filter(is_free, candidates)
        if (first := next(free, None)) is None:
            return None
        # Threads come in any order, so nothing says which of several jobs this one was.
        return None if branch.jobs() and any(each.branch != first.branch for each in free) else first.task

    def note_match(self, step: StepStarted, recorded: StepStarted) -> None:
        """A step that has moved shows that its workers have other work now. Bare threads always may have."""
        if step.branch != recorded.branch or step.branch == OWN_THREADS:
            self._traders |= {_worker(step), _worker(recorded)}

    def swaps(self, parent: str) -> Iterator[str]:
        """Describe the equal steps of such workers whose recorded results differ."""
        equal = defaultdict(list)
        for step in self._reached if self._traders else ():
            if step.key is None and step.parent == parent and _worker(step) in self._traders:
                equal[step.subject, step.signature, step.receiver].append(step)
        for (subject, _, _), steps in equal.items():
            is_spread = len({step.branch for step in steps}) > 1 or steps[0].branch == OWN_THREADS
            if is_spread and len({self._recorded_result(step.task) for step in steps}) > 1:
                yield (
                    f"Equal steps of {subject!r} may have got each other's results in a replay, because "
                    "their threads or tasks get their work in no fixed order. Give each of them a key."
                )

    def _recorded_result(self, name: str) -> str | None:
        draft = self._run.tasks[name].draft
        return draft.raw if draft and draft.id <= self._seq else None

    def find_replaced(self, step: StepStarted) -> str | None:
        """The step that this branch took next before, if it had the same agent, tool or child."""
        names = self._by_branch.get((step.parent, step.branch))
        while names and not {names[-1], self._latest(names[-1])} <= self._unreached.keys():
            names.pop()
        if not names or step.key is not None:
            return None
        earlier = self._unreached[self._latest(names[-1])]
        if (earlier.kind, earlier.subject) != (step.kind, step.subject):
            return None
        self._replaced_by[earlier.task] = ""  # so that no other step takes its place too
        return earlier.task

    def _latest(self, name: str) -> str:
        """The step that now stands in this one's place."""
        while name in self._replaced_by:
            name = self._replaced_by[name]
        return name

    def reach(self, name: str, *, with_descendants: bool = False) -> list[str]:
        """Note that the replay has come to a step, and return the names that this covers."""
        names = [name, *self._run.descendants(name)] if with_descendants else [name]
        for each in names:
            self.unreached_effects.discard(each)
            if step := self._unreached.pop(each, None):
                self._reached.append(step)
        return names

    def places_until(self, seq: int) -> set[tuple[str, str]]:
        """The scopes and branches of the unreached steps that had started by that event."""
        return {
            (step.parent, step.branch)
            for name, step in self._unreached.items()
            if self._run.steps[name].started_seq <= seq and step.parent not in self._unreached
        }

    def has_reached_one_of(self, branch: Branch) -> bool:
        """Whether a recorded step shows that the branch, or one that led to it, has kept its name."""
        own = {(each.scope, each.path) for each in (branch, *branch.above()) if not each.is_root}
        return not own.isdisjoint((step.parent, step.branch) for step in self._reached)

    def unreached(self, parent: str) -> Iterator[str]:
        return (name for name in self._run.children.get(parent, ()) if name in self._unreached)

    def new_name(self, parent: str, wanted: str) -> str:
        """A name that no other step of the run has, such as "search#2"."""
        base = name = f"{parent}/" * bool(parent) + wanted.replace("/", "-")  # a slash marks a child
        while name in self._names:
            self._numbers[base] += 1
            name = f"{base}#{self._numbers[base] + 1}"
        self._names.add(name)
        return name
