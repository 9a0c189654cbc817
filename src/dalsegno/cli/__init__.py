"""The `dalsegno` command. Each subcommand is a thin call to the Python API."""

import signal
import sys
from asyncio import CancelledError
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

from rich.panel import Panel
from typer import Exit, Typer

from dalsegno.cli import deciding, drill, locate, looking, running, ui, working
from dalsegno.cli.terminal import console, print_json, styled
from dalsegno.errors import RunMismatchError, RunNotFoundError, ValidationError
from dalsegno.failures import EnsembleError

app = Typer(
    help="Run LLM agent pipelines that expect to fail, and pick them up where they stopped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so secrets
)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which leaves a run just as Ctrl-C does."""


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


def _explained(command: Callable[..., None]) -> Callable[..., None]:
    """Turn dalsegno's errors into a short panel and an exit code."""

    @wraps(command)
    def explained(**given: Any) -> None:
        try:
            command(**given)
        except KeyboardInterrupt as interruption:
            raise Exit(
                128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
            ) from None
        except EnsembleError as error:
            _explain(type(error).__name__, "\n".join([str(error), *getattr(error, "__notes__", ())]), given)
            raise Exit(
                2 if isinstance(error, ValidationError | RunNotFoundError | RunMismatchError) else 1
            ) from None
        except (SystemExit, CancelledError) as error:  # its code must not pass for one of ours
            _explain(
                type(error).__name__, "Code that was running ended the command. Runs can be resumed.", given
            )
            raise Exit(1) from None

    return explained


def _explain(name: str, message: str, given: dict[str, Any]) -> None:
    console(stderr=True).print(Panel(styled(message), title=name, title_align="left", border_style="red"))
    if given.get("as_json"):
        print_json({"error": name, "message": message})


def _add(group: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(rich_help_panel=group)(_explained(command))


_add("Run", running.run, running.check, running.resume, running.rollback, drill.drill)
_add("Look", looking.runs, looking.show, looking.stats, ui.ui, looking.reindex)
_add("Decide", deciding.review, deciding.settle, deciding.prune)
_add("Background", working.submit, working.worker, working.cancel)
_add("More", locate.locate)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="dalsegno")
