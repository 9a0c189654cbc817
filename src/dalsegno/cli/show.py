"""The command that shows one run."""

from textwrap import indent
from typing import Annotated

from rich.console import Console
from typer import Option

from dalsegno.cli import options
from dalsegno.cli.endings import Commands, print_ending
from dalsegno.cli.terminal import console, print_json, say, styled
from dalsegno.cli.tree import run_tree
from dalsegno.redacted_runs import RedactedRun
from dalsegno.runs import Runs
from dalsegno.timeline.requests import RequestView


def show(
    run: options.RunId,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Add prompts, replies, arguments, results and tracebacks.")
    ] = False,
    full: Annotated[bool, Option("--full", help="Like --verbose, with no long text cut.")] = False,
    all_steps: Annotated[bool, Option("--all", help="Show every step of a long workflow.")] = False,
    requests: Annotated[bool, Option("--requests", help="Print what each model was sent instead.")] = False,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Draw a run as a tree: tasks or steps, attempts, waits, fallbacks, tokens, cost and the ending."""
    stored, screen = Runs(store), console()
    shown = RedactedRun.read(stored, stored.find(run))
    if as_json:
        print_json(shown.request_dicts(stored.store) if requests else shown.to_dict())
    elif requests:
        views = shown.request_views(stored.store)
        for view in views:
            _print_request(screen, view)
        if not views:
            say("No model has answered or failed a request in this run.")
    else:
        screen.print(run_tree(shown, verbose=verbose or full, all_steps=all_steps, full=full))
        if not shown.run.is_complete:
            print_ending(screen, shown, Commands.for_run(store, shown))
        elif shown.concerns:
            screen.print(styled(shown.concerns, "yellow"))


def _print_request(screen: Console, view: RequestView) -> None:
    """Every line of stored text is indented, so none can pass for a heading. None is wrapped."""
    lines = [styled(view.heading, "bold")]
    lines += [styled(f"  {view.same}", "dim")] if view.same else []
    lines += [styled(f"  Unknown: {'; '.join(view.unknown)}.", "yellow")] if view.unknown else []
    for title, text in view.parts:
        lines += [styled(f"  {title}", "cyan"), styled(indent(text, "    "))]
    screen.print(*lines, sep="\n", end="\n\n", soft_wrap=True)
