"""Which recorded step a workflow's step in a trial replays.

A resume accepts only an equal step. A trial is more lenient, since a fault that the function catches may
change the prompts and arguments of all that follows.
"""

from collections import defaultdict
from collections.abc import Sequence

from dalsegno.journal.codec import EventRow, decode_event
from dalsegno.journal.events import StepStarted
from dalsegno.journal.state import RunState, StepState


class StepMatcher:
    """Matches the steps in a trial's journal as that grows.

    Attributes:
        changed: The recorded steps that were matched by a step with another prompt or other arguments.
    """

    def __init__(self, run: RunState) -> None:
        self.changed: dict[str, None] = {}
        self._run_id = run.run_id
        self._by_place: dict[object, StepStarted] = {}
        self._by_subject: defaultdict[object, list[StepStarted]] = defaultdict(list)
        for step in (each.started for name, each in run.steps.items() if not run.tasks[name].is_dropped):
            self._by_place[step.parent, _place(step)] = step
            self._by_subject[step.parent, step.kind, step.subject].append(step)
        self._names: dict[str, str | None] = {"": ""}
        self._used: set[str] = set()
        self._added: set[int] = set()
        self._rows_read = 0
        self._is_replaying = False

    def recorded_name(self, name: str, rows: Sequence[EventRow], step: StepState | None = None) -> str | None:
        """The recorded step for the step that has this name in `rows`, if there is one.

        Args:
            step: Its state, since its start may be stored only with the next commit.
        """
        for row in rows[self._rows_read :]:
            self._is_replaying |= row.type == "run_resumed" and len(self._names) > 1
            if row.type == "step_started" and isinstance(
                started := decode_event(self._run_id, row), StepStarted
            ):
                self._add(started, row.seq)
        self._rows_read = len(rows)
        if step:
            self._add(step.started, step.started_seq)
        return self._names[name]

    def _add(self, step: StepStarted, seq: int) -> None:
        if seq in self._added:
            return
        self._added.add(seq)
        match = self._find(step, self._names[step.parent])
        self._names[step.task] = match.task if match else None
        if match:
            self._used.add(match.task)
            if match.signature != step.signature:
                self.changed[match.task] = None

    def _find(self, step: StepStarted, parent: str | None) -> StepStarted | None:
        if exact := self._by_place.get((parent, _place(step))):
            return exact
        similar = self._by_subject[parent, step.kind, step.subject]
        replaced = [each for each in similar if step.replaces and each.task == self._names[step.replaces]]
        equal = [each for each in similar if each.signature == step.signature]
        candidates = (
            *replaced,
            *(each for each in equal if each.task not in self._used),
            *equal[-1:],  # the function tries a failed step again
            *(each for each in similar if each.task not in self._used),
            *(similar[-1:] if self._is_replaying else ()),  # a resume takes a changed step again
        )
        return next(iter(candidates), None)


def _place(step: StepStarted) -> object:
    return (step.signature, step.branch, step.count) if step.key is None else (step.kind, step.key)
