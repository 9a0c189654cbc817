"""A run's items, grouped by task. A workflow's steps are tasks, and a child's are nested in its step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from dalsegno.call_texts import call_text
from dalsegno.engine.requests.rebuild import rebuild_prompts
from dalsegno.formatting import counted
from dalsegno.journal import events
from dalsegno.journal.entries import Entry
from dalsegno.journal.state import RunState
from dalsegno.outputs import EnsembleOutput, Status, TaskOutput, Usage
from dalsegno.spec.templates import render
from dalsegno.timeline.display import Display, with_file_labels
from dalsegno.timeline.items import ItemReader, TimelineItem
from dalsegno.timeline.running import running_items
from dalsegno.timeline.selection import Detail, select_steps
from dalsegno.timeline.states import StatusReader, TaskStatus

_FUNCTION = ""  # the name under which a workflow's own events are grouped
_FIRST_ITEMS = 3  # of a long task; they have its prompt


@dataclass(frozen=True)
class StepSummary:
    """What a workflow asked for. `prompt` is that of a model or a reviewer."""

    kind: events.StepKind
    subject: str
    arguments: dict[str, Any] = field(default_factory=dict)
    prompt: str = ""

    def label(self, width: int) -> str:
        """Cut the arguments to `width` characters. Redact first, since a secret that is cut is not found."""
        if self.kind in ("call", "run"):
            return f"{self.kind} {call_text(self.subject, self.arguments, width)}"
        if self.kind == "model":
            return "model call" if self.subject == "model" else f"model call of {self.subject}"
        return f"ask {self.subject}" if self.kind == "ask" else "review"


@dataclass(frozen=True)
class Gap:
    """How many of a long task's items are left out, and the event of the one that follows them."""

    count: int
    before: int


@dataclass(frozen=True)
class TaskTimeline:
    """One task's part of the timeline. That of a workflow's own function comes last, and has no name.

    Attributes:
        reason: Why it has no output.
        usage: All that it and its children spent, also on failed attempts and before it started over.
    """

    name: str
    status: TaskStatus
    reason: str = ""
    step: StepSummary | None = None
    items: list[TimelineItem] = field(default_factory=list)
    output: TaskOutput | None = None
    usage: Usage = field(default_factory=Usage)
    children: list[TaskTimeline | OmittedSteps] = field(default_factory=list)
    gap: Gap | None = None


@dataclass(frozen=True)
class OmittedSteps:
    """Consecutive steps of a long workflow that are only counted, by status."""

    counts: dict[TaskStatus, int]

    def __str__(self) -> str:
        by_status = " · ".join(f"{count:,} {status}" for status, count in self.counts.items())
        return f"{counted(sum(self.counts.values()), 'step')} not shown ({by_status})"


class Timeline:
    """`state` is the fold of `entries`. While a run goes on, `run` may be newer than both."""

    def __init__(self, run: EnsembleOutput, state: RunState, entries: Sequence[Entry]) -> None:
        self._run, self._state, self._all = run, state, entries
        self._outputs = {each.task_name: each for each in (*run.completed_outputs, *run.pending_outputs)}
        self._resumes = [entry for entry in entries if isinstance(entry.event, events.RunResumed)]
        self._entries: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            if isinstance(entry.event, events.TaskEvent):
                self._entries[entry.event.task].append(entry)
            elif isinstance(entry.event, events.WorkLeftUndone):
                self._entries[entry.event.step or _FUNCTION].append(entry)
            elif isinstance(entry.event, events.RunReturned | events.RunRaised | events.TimeRead):
                self._entries[_FUNCTION].append(entry)
        is_workflow = state.start.is_workflow
        self._top = state.children[""] if is_workflow else list(dict.fromkeys([*state.order, *self._entries]))
        self._parents: dict[str, str] = {}
        self.statuses: dict[str, TaskStatus] = {}
        self._add_statuses(StatusReader(run, state), self._top, "")

    @cached_property
    def display(self) -> Display:
        return Display(self._state, self._all)

    def tasks(self, *, all_steps: bool = False, last: int | None = None) -> list[TaskTimeline | OmittedSteps]:
        """An ensemble's tasks are all shown. So are a long workflow's steps, with `all_steps`.

        Args:
            last: A task keeps only its first few items and this many of its last.
        """
        if all_steps or not self._state.start.is_workflow:
            chosen = dict.fromkeys(self.statuses, Detail.FULL)
        else:
            drifted = {name for name in self._state.steps if self._has_drifted(name)}
            chosen = select_steps(self.statuses, self._parents, drifted)
        return self._displayed([*self._siblings(self._top, chosen), *self._function()], last)

    def task(self, name: str, *, last: int | None, before: int | None = None) -> TaskTimeline | None:
        """Return one task without its children, and with only the items before the event `before`."""
        found = [self._task(name, {name: Detail.FULL})] if name in self.statuses else [*self._function()]
        if not (found and found[0].name == name):
            return None
        items = [item for item in found[0].items if before is None or item.seq < before]
        (task,) = self._displayed([replace(found[0], items=items, children=[])], last)
        return task if isinstance(task, TaskTimeline) else None

    def items_of(self, seq: int) -> list[TimelineItem]:
        """Return the items of one event, without the prompt, which its request has."""
        name = next(
            (name for name, entries in self._entries.items() if any(e.seq == seq for e in entries)), None
        )
        return [] if name is None else [self._displayed_item(i) for i in self._items(name) if i.seq == seq]

    def reason(self, name: str) -> str:
        step = self._state.steps.get(name)
        if step and step.error and self.statuses[name] in (TaskStatus.FAILED, TaskStatus.CAUGHT):
            return str(step.error["problem"])
        return self._run.missing.get(name, "")

    def _add_statuses(self, reader: StatusReader, names: Iterable[str], parent: str) -> None:
        for name in names:
            last = self._entries[name][-1].event if self._entries[name] else None
            self._parents[name] = parent
            self.statuses[name] = reader.status(name, last, self.statuses.get(parent))
            self._add_statuses(reader, self._state.children.get(name, ()), name)

    def _siblings(
        self, names: Iterable[str], chosen: dict[str, Detail]
    ) -> Iterator[TaskTimeline | OmittedSteps]:
        for is_shown, group in groupby(names, chosen.__contains__):
            if is_shown:
                yield from (self._task(name, chosen) for name in group)
            else:
                omitted = (each for name in group for each in (name, *self._state.descendants(name)))
                yield OmittedSteps(Counter(self.statuses[name] for name in omitted))

    def _task(self, name: str, chosen: dict[str, Detail]) -> TaskTimeline:
        children = list(self._siblings(self._state.children.get(name, ()), chosen))
        heading = TaskTimeline(
            name,
            self.statuses[name],
            self.reason(name),
            self._step(name),
            usage=self._usage(name),
            children=children,
        )
        if chosen[name] is Detail.HEADING:
            return heading
        return replace(heading, items=list(self._items(name)), output=self._outputs.get(name))

    def _usage(self, name: str) -> Usage:
        found = (
            entry.event for each in (name, *self._state.descendants(name)) for entry in self._entries[each]
        )
        return sum(
            (e.usage for e in found if isinstance(e, events.ModelReplied | events.AttemptFailed)), Usage()
        )

    def _displayed(
        self, tasks: list[TaskTimeline | OmittedSteps], last: int | None
    ) -> list[TaskTimeline | OmittedSteps]:
        """Shorten the tasks, and then add their prompts and prepare their content to be shown."""
        tasks = _each_task(tasks, lambda task: _shortened(task, last))
        attempts = {item.seq for task in _flat(tasks) for item in task.items if item.has_request}
        prompts = rebuild_prompts(self._all, attempts) if attempts else {}

        def with_prompt(item: TimelineItem) -> TimelineItem:
            if not (item.has_request and item.seq in prompts):
                return item
            system, message = prompts[item.seq]
            prompt = ({"system prompt": system} if system else {}) | {"prompt": with_file_labels(message)}
            return replace(item, details=prompt | item.details)

        def displayed(task: TaskTimeline) -> TaskTimeline:
            step, output, named = task.step, task.output, self.display.named
            return replace(
                task,
                items=[self._displayed_item(with_prompt(item)) for item in task.items],
                step=step and replace(step, arguments=named(step.arguments)),
                output=output and replace(output, raw=named(output.raw)),
            )

        return _each_task(tasks, displayed)

    def _displayed_item(self, item: TimelineItem) -> TimelineItem:
        return replace(
            item, details={name: self.display.content(each) for name, each in item.details.items()}
        )

    def _function(self) -> Iterator[TaskTimeline]:
        if not self._entries.get(_FUNCTION):
            return
        last, resumed = self._entries[_FUNCTION][-1], self._resumes[-1].seq if self._resumes else 0
        if isinstance(last.event, events.RunReturned) and last.seq > resumed:
            status = TaskStatus.RETURNED
        elif isinstance(last.event, events.RunRaised) and last.seq > resumed:
            status = TaskStatus.FAILED
        else:
            status = TaskStatus.RUNNING if self._run.status is Status.RUNNING else TaskStatus.UNFINISHED
        output = None if self._run.raw is None else TaskOutput(_FUNCTION, self._run.raw)
        yield TaskTimeline(_FUNCTION, status, items=list(self._items(_FUNCTION)), output=output)

    def _items(self, name: str) -> Iterator[TimelineItem]:
        reader, entries = ItemReader(is_workflow=self._state.start.is_workflow), self._entries[name]
        previous = entries[0].seq if entries else 0
        for entry in entries:
            for resume in [each for each in self._resumes if previous < each.seq < entry.seq][-1:]:
                yield TimelineItem(resume.seq, resume.at, "plain", "The run resumed")
            previous = entry.seq
            if isinstance(entry.event, events.StepStarted) and not self._has_drifted(name):
                continue
            if isinstance(entry.event, events.TaskStarted) and self._state.children.get(name):
                continue  # a child's items are drawn after its steps
            if item := reader.read(entry):
                yield item
        if self.statuses.get(name) is TaskStatus.RUNNING and not self._state.children.get(name):
            latest = self._resumes[-1:]
            since = [*latest, *(entry for entry in entries if not latest or entry.seq > latest[0].seq)]
            yield from running_items(self._state.tasks[name], since)

    def _has_drifted(self, name: str) -> bool:
        """A step that was merely inserted has not: the function went on to reach the recorded one too."""
        start = self._state.steps[name].started
        has_returned = self._state.tasks[start.parent].is_over if start.parent else self._state.returned
        return start.replaces is not None and (
            self._state.tasks[start.replaces].is_dropped or not has_returned
        )

    def _step(self, name: str) -> StepSummary | None:
        if name not in self._state.steps:
            return None
        start, task = self._state.steps[name].started, self._state.tasks[name]
        if start.kind == "ask":
            prompt = render(task.started.description, {}) if task.started else ""
            return StepSummary("ask", start.subject, prompt=prompt)
        if start.kind == "review":
            prompts = [gate.request.prompt for gate in task.gates.values()]
            return StepSummary("review", start.subject, prompt=prompts[-1] if prompts else "")
        is_blocked = any(self._state.tasks[each].is_input_blocked for each in self._state.descendants(name))
        return StepSummary(start.kind, start.subject, {} if is_blocked else start.arguments or {})


def _shortened(task: TaskTimeline, last: int | None) -> TaskTimeline:
    if last is None or (count := len(task.items) - _FIRST_ITEMS - last) <= 0:
        return task
    kept = task.items[-last:]
    return replace(task, items=[*task.items[:_FIRST_ITEMS], *kept], gap=Gap(count, kept[0].seq))


def _each_task(
    tasks: Iterable[TaskTimeline | OmittedSteps], change: Callable[[TaskTimeline], TaskTimeline]
) -> list[TaskTimeline | OmittedSteps]:
    return [
        change(replace(task, children=_each_task(task.children, change)))
        if isinstance(task, TaskTimeline)
        else task
        for task in tasks
    ]


def _flat(tasks: Iterable[TaskTimeline | OmittedSteps]) -> Iterator[TaskTimeline]:
    for task in tasks:
        if isinstance(task, TaskTimeline):
            yield task
            yield from _flat(task.children)
