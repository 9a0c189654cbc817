"""Live progress on standard error: a line for each thing that happens."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.text import Text

from dalsegno.cli.lines import line
from dalsegno.cli.terminal import console, styled
from dalsegno.outputs import Event
from dalsegno.timeline import step_of

_MILESTONES = {
    "task_started": ("started", "dim"),
    "task_finished": ("done", "green"),
    "task_skipped": ("skipped", "dim"),
    "task_declined": ("declined", "yellow"),
}


class ProgressPrinter:
    """A listener."""

    def __init__(self, task_names: list[str]) -> None:
        self._console = console(stderr=True)
        self._width = max(map(len, task_names), default=12)
        self._mutex = threading.Lock()
        self._held: list[Text] | None = None

    def __call__(self, event: Event) -> None:
        if event.type in ("run_started", "run_resumed"):
            self._print(styled(f"Run {event.run_id} {event.type.removeprefix('run_')}", "bold"))
        elif text := _news(event):
            self._print(Text.assemble(styled(f"  {event.task_name:{self._width}}  ", "bold"), text))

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


def _news(event: Event) -> Text | None:
    if event.type in _MILESTONES:
        return styled(*_MILESTONES[event.type])
    step = step_of(event)
    return line(step) if step else None
