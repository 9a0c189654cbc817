"""Terminal output. Stored text is never interpreted as markup or as escape sequences."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from rich.console import Console
from rich.text import Text

from dalsegno.formatting import plain
from dalsegno.outputs import EnsembleOutput, RunSummary

_STYLES = {"completed": "green", "error": "red", "running": "cyan"}


def styled(text: object, style: str = "") -> Text:
    return Text(plain(str(text)), style)


def preview(text: str, width: int = 100) -> str:
    line = " ".join(text[: 4 * width].split())
    return line if len(line) <= width and len(text) <= 4 * width else line[: width - 1] + "…"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise as `print` does. Rich would exit, even from a listener in the middle of a run."""
        self.quiet = True
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def stdout_reserved() -> Iterator[TextIO]:
    """Send all that users' code and its subprocesses print to standard error. Yields the real output."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as results, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield results
        finally:
            os.dup2(results.fileno(), 1)


def say(text: str) -> None:
    """Print a line on standard output, without wrapping it."""
    print(plain(text), flush=True)


def tell(text: str, style: str = "") -> None:
    """Print a line on standard error, without wrapping it."""
    console(stderr=True).print(styled(text, style), soft_wrap=True)


def print_json(value: object) -> None:
    json.dump(value, sys.stdout)
    print(flush=True)


def status_text(run: EnsembleOutput | RunSummary) -> Text:
    """A run's exit reason, else its status, with the labels that qualify it."""
    word = run.exit_reason or run.status
    text = styled(word, f"bold {_STYLES.get(word, 'yellow')}")
    for label, holds in (
        ("degraded", run.degraded),
        ("rolled back", run.rolled_back),
        ("needs a person", run.needs_human_review),
    ):
        if holds:
            text.append(f", {label}", "yellow")
    return text
