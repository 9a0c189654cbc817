"""The `dalsegno` command. Each subcommand is a thin call to the Python API."""

import gc
import os
import signal
import sys
from asyncio import CancelledError
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import FrameType
from typing import Annotated, Any

from rich.panel import Panel
from typer import Exit, Option, Typer

from dalsegno.cli.terminal import console, print_json, styled
from dalsegno.errors import RunMismatchError, RunNotFoundError, ValidationError
from dalsegno.failures import EnsembleError

_READER_LEFT = 141  # as a shell reports SIGPIPE

# For each panel of the help: its commands, by the module that has them.
_COMMANDS = {
    "Run": {"run": ["run", "check", "rollback"], "resume": ["resume", "dismiss"], "drill": ["drill"]},
    "Look": {"show": ["show"], "inspect": ["runs", "stats"], "ui": ["ui"], "export": ["export"]},
    "Decide": {"review": ["review", "settle"]},
    "Background": {"worker": ["submit", "worker", "cancel"]},
    "More": {"maintenance": ["prune", "reindex"], "locate": ["locate"]},
}


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which interrupts a run as Ctrl-C does."""


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


def _with_error_panel(command: Callable[..., None]) -> Callable[..., None]:
    """Turn dalsegno's errors into a short panel and an exit code."""

    @wraps(command)
    def wrapper(**given: Any) -> None:
        try:
            command(**given)
        except KeyboardInterrupt as interruption:
            raise Exit(
                128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
            ) from None
        except BrokenPipeError:  # the reader has left, as `head` does
            for stream in (1, 2):  # or Python would complain as it flushes them at exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            raise Exit(_READER_LEFT) from None
        except EnsembleError as error:
            _print_error(
                type(error).__name__, "\n".join([str(error), *getattr(error, "__notes__", ())]), given
            )
            raise Exit(
                2 if isinstance(error, ValidationError | RunNotFoundError | RunMismatchError) else 1
            ) from None
        except (SystemExit, CancelledError) as error:  # its exit code must not be mistaken for ours
            _print_error(
                type(error).__name__, "Code that was running ended the command. Runs can be resumed.", given
            )
            raise Exit(1) from None

    return wrapper


def _print_error(name: str, message: str, given: dict[str, Any]) -> None:
    console(stderr=True).print(Panel(styled(message), title=name, title_align="left", border_style="red"))
    if given.get("as_json"):
        print_json({"error": name, "message": message})


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"dalsegno {version('dalsegno')}")
        raise Exit


def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None: ...


def build_app(wanted: str | None = None) -> Typer:
    """Build the app with only the `wanted` command, to save imports, or else with every command."""
    app = Typer(
        help="Run LLM agent pipelines that expect to fail, and pick them up where they stopped.",
        callback=_root,  # without one, a lone command would take the program's place
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so secrets
    )
    commands = [
        (panel, module, name)
        for panel, modules in _COMMANDS.items()
        for module, names in modules.items()
        for name in names
    ]
    for panel, module, name in [command for command in commands if command[2] == wanted] or commands:
        app.command(rich_help_panel=panel)(
            _with_error_panel(getattr(import_module(f"{__name__}.{module}"), name))
        )
    return app


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.disable()  # imports make little garbage, and looking for it is a tenth of a short command
    app = build_app(sys.argv[1] if len(sys.argv) > 1 else None)
    gc.freeze()
    gc.enable()
    app(prog_name="dalsegno")
