"""Live progress on standard error: a line for each thing that happens."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.text import Text

from dalsegno.cli.lines import item_line
from dalsegno.cli.terminal import console, styled
from dalsegno.journal import events
from dalsegno.journal.entries import Entry
from dalsegno.outputs import Event
from dalsegno.timeline.items import ItemReader
from dalsegno.timeline.tasks import StepSummary

_MILESTONES: dict[type[events.JournalEvent], tuple[str, str]] = {
    events.TaskStarted: ("started", "dim"),
    events.TaskFinished: ("done", "green"),
    events.ChildReturned: ("done", "green"),
    events.TaskSkipped: ("skipped", "dim"),
    events.TaskDeclined: ("declined", "yellow"),
}
_NARROWEST, _WIDEST = 14, 32  # the column of a workflow's step names, which are not known in advance


class ProgressPrinter:
    """A listener that prints the lines. A workflow has no `task_names`."""

    def __init__(self, task_names: list[str]) -> None:
        self.is_workflow = not task_names
        self._console = console(stderr=True)
        self._width = max(map(len, task_names), default=_NARROWEST)
        self._reader = ItemReader(is_workflow=self.is_workflow)
        self._opened: set[str] = set()  # steps whose first line stands for their task's start
        self._mutex = threading.Lock()
        self._held: list[Text] | None = None

    def __call__(self, public: Event) -> None:
        entry = Entry.from_public(public)
        if isinstance(entry.event, events.RunStarted | events.RunResumed):
            self._print(styled(f"Run {entry.run_id} {entry.type.removeprefix('run_')}", "bold"))
            return
        name = entry.event.task if isinstance(entry.event, events.TaskEvent) else ""
        self._width = max(self._width, min(len(name), _WIDEST))
        for text in self._lines(entry):
            self._print(Text.assemble(styled(f"  {name:{self._width}}  " if name else "  ", "bold"), text))

    def _lines(self, entry: Entry) -> Iterator[Text]:
        event, item = entry.event, self._reader.read(entry)
        if isinstance(event, events.StepStarted):
            self._opened.add(event.task)
            if event.kind == "model":
                yield styled(StepSummary(event.kind, event.subject).label(0), "dim")
            elif event.kind != "review":  # which has a line of its own
                yield styled(f"{event.kind} {event.subject}", "dim")
        if isinstance(event, events.TaskStarted) and event.task in self._opened:
            self._opened.remove(event.task)
        elif type(event) in _MILESTONES:
            yield styled(*_MILESTONES[type(event)])
        elif item and not item.is_minor:
            yield item_line(item)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold lines back while a person is being asked something."""
        held: list[Text] = []
        with self._mutex:
            self._held = held
        try:
            yield
        finally:
            self._held = None
            for text in held:
                self._print(text)

    def _print(self, text: Text) -> None:
        with self._mutex:
            if self._held is not None:
                self._held.append(text)
            elif self._console.is_terminal:
                self._console.print(text, no_wrap=True, overflow="ellipsis")
            else:
                self._console.print(text, soft_wrap=True)
